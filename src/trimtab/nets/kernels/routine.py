"""Runs a function of small NumPy arrays as one call to C, where NumPy would make dozens."""

import ctypes
import dataclasses
import threading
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
        self._calls, self._results = 0, None
        self._steps: float = 0
        """The steps that the trace serves, or 0 if there is none."""
        self.lock = threading.Lock()
        """For a caller that shares the routine between threads."""

    def __call__(self, step: int = 0) -> Tree:
        if step < self._steps:
            self._run(step)
            return self._results
        self._calls += 1
        if self._calls - 1 == self._after and loading.library_or_none():
            with suppress(NotImplementedError, TypeError, AttributeError, LookupError, ValueError):
                self._trace()
            if step < self._steps:
                return self(step)
        self._keep(results := self._function(step, *self._trees))
        assign(self._results, results)
        return self._results

    def __getstate__(self) -> Any:
        return self._function, self._trees, self._after

    def __setstate__(self, state: Any) -> None:
        Routine.__init__(self, state[0], *state[1], after=state[2])

    def _keep(self, results: Tree) -> None:
        if self._results is None:
            self._results = mapped(lambda each: np.zeros(each.shape, each.dtype), results)

    def _trace(self) -> None:
        tape = Tape(_kinds())
        self._keep(results := self._function(STEP, *mapped(tape.given, self._trees)))
        assign(mapped(tape.given, self._results), results)
        table = np.array(tape.operations, OPERATION)
        # Unlike a plain call through ctypes, this keeps the interpreter's lock.
        form = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        run = form(("trimtab_operate", loading.library()))
        self._run = partial(run, table.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(table)))
        self._kept, self._steps = tape.kept, tape.steps


def is_own(part: Any) -> bool:
    """Return whether a learner or layers are trimtab's. A user's may be impure, unfit to trace."""
    if isinstance(part, tuple):
        return all(map(is_own, part))
    if not type(part).__module__.startswith("trimtab."):
        return not callable(part) and not dataclasses.is_dataclass(part)
    return all(is_own(getattr(part, name, ())) for name in ("layers", "policy"))


@cache
def _kinds() -> dict[str, int]:
    names = ctypes.PYFUNCTYPE(ctypes.c_char_p)(("trimtab_operations", loading.library()))()
    return {name: kind for kind, name in enumerate(names.decode().split())}
