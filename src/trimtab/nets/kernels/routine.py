"""Runs a function of small NumPy arrays as one call to C, where NumPy would make dozens."""

import ctypes
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from trimtab.core.trees import assign, mapped
from trimtab.core.types import Tree
from trimtab.nets.kernels import loading
from trimtab.nets.kernels.tracer import OPERATION, STEP, Tape

NEVER, WHEN_IT_PAYS = -1, 100
"""Values of `after`. Waiting suits only code that gives NumPy's bits: no sums, tanh or exp."""


class Routine:
    """Calls `function(step, *trees)` on the same arrays each time. It is traced `after` n calls.

    The function may write into the trees, and must change nothing else. Each call returns the same
    arrays, with its results. If the function cannot be traced, NumPy goes on running it.
    """

    def __init__(self, function: Callable[..., Tree], *trees: Tree, after: int = 0) -> None:
        self._function, self._trees, self._after = function, trees, after
        self._calls = 0
        self.results: Tree = None
        self._steps: float = 0
        """The steps that the trace serves, or 0 if there is none."""

    def __call__(self, step: int = 0) -> Tree:
        if step < self._steps:
            self._run(step)
            return self.results
        if self._calls == self._after:
            self.prepare()
            return self(step)
        self._calls += 1
        self._keep(results := self._function(step, *self._trees))
        assign(self.results, results)
        return self.results

    def prepare(self) -> None:
        """Trace the function now, unless it never should be."""
        if self._after != NEVER and loading.library_or_none():
            # Whatever the tracer lacks ends in one of these. A real fault shows again in NumPy.
            with suppress(NotImplementedError, TypeError, AttributeError, LookupError, ValueError):
                self._trace()
        self._after = NEVER

    def _keep(self, results: Tree) -> None:
        if self.results is None:
            self.results = mapped(lambda each: np.zeros(each.shape, each.dtype), results)

    def _trace(self) -> None:
        tape = Tape(_kinds())
        self._keep(results := self._function(STEP, *mapped(tape.given, self._trees)))
        assign(mapped(tape.given, self.results), results)
        table = np.array(tape.operations, OPERATION)
        # Unlike a plain call through ctypes, this keeps the interpreter's lock.
        form = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        run = form(("trimtab_operate", loading.library()))
        self._run = partial(run, table.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(table)))
        self._kept, self._steps = tape.kept, tape.steps


def is_traceable(network: Any, chooser: Any = None) -> bool:
    """Return whether a learner or layers, and any search, are sure to be pure, as trimtab's are."""
    return _is_own(network) and (not chooser or chooser.is_pure)


def _is_own(part: Any) -> bool:
    if isinstance(part, tuple):
        return all(map(_is_own, part))
    if not type(part).__module__.startswith("trimtab."):
        return not callable(part) and not dataclasses.is_dataclass(part)
    return all(_is_own(getattr(part, name, ())) for name in ("layers", "policy"))


@cache
def _kinds() -> dict[str, int]:
    names = ctypes.PYFUNCTYPE(ctypes.c_char_p)(("trimtab_operations", loading.library()))()
    return {name: kind for kind, name in enumerate(names.decode().split())}
