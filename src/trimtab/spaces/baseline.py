"""The user's own controller, such as a PID."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.references import blame
from trimtab.spaces.interface import Actions
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import show


class Baseline:
    def __init__(self, given: Any, bounds: Actions, is_shared: bool = False) -> None:
        """`given` is a controller, or a class or a factory of one. A shared one is copied."""
        if not callable(given):
            raise UsageError(f"baseline should be a class or a function, got {show(given)}.")
        self._bounds, self._is_made = bounds, _makes_one(given)
        self._given = _guarded(copy.deepcopy, given) if is_shared else given
        self._controller: Any = None

    def reset(self) -> None:
        if not _reset_of(self._controller):  # Then only a new one is sure to have no past.
            if self._is_made:
                self._controller = _guarded(self._given)
            elif _reset_of(self._given):
                self._controller = self._given
            else:
                self._controller = _guarded(copy.deepcopy, self._given)
        if reset := _reset_of(self._controller):
            _guarded(reset)

    def __call__(self, observation: Any) -> np.ndarray:
        """Its action [A] in [-1, 1] units, clipped to the bounds."""
        if self._controller is None:
            self.reset()
        action = _guarded(self._controller, observation)
        try:
            flat = self._bounds.flat(action)
        except (TypeError, ValueError, LookupError):
            flat = np.full(math.prod(self._bounds.shape), math.nan)
        wanted, fits = f"{len(flat)} finite number(s)", math.isfinite(flat.sum())
        if isinstance(mixed := self._bounds, Mixed):
            wanted, fits = str(mixed), fits and mixed.allows(flat)[mixed.is_discrete].all()
        if not fits:
            raise UsageError(f"The baseline should return {wanted}, but returned {action!r:.200}")
        return self._bounds.encode(flat)


def _reset_of(controller: Any) -> Any:
    """A method, such as `pid.update`, is reset through its object."""
    return getattr(getattr(controller, "__self__", controller), "reset", None)


def _makes_one(given: Callable[..., Any]) -> bool:
    if isinstance(given, type):
        return True
    try:
        inspect.signature(given).bind()
    except (TypeError, ValueError):
        return False
    return inspect.isfunction(given) or hasattr(given, "func")


def _guarded(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Exception as error:
        raise UsageError(f"The baseline raised {blame(error)}") from error
