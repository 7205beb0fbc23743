"""The user's own controller, such as a PID."""

import copy
import inspect
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.references import blame
from trimtab.policy.stateless import RepeatCheck
from trimtab.spaces.interface import Actions
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import show

_last_reset_by: "weakref.WeakValueDictionary[int, Baseline]" = weakref.WeakValueDictionary()
"""By the id of a controller, to notice two episodes that run on the same one."""


class Baseline:
    def __init__(self, given: Any, bounds: Actions, is_shared: bool = False) -> None:
        """`given` is a controller, or a class or a factory of one. A shared one is copied."""
        if not callable(given):
            raise UsageError(f"baseline should be a class or a function, got {show(given)}.")
        self._bounds, self._is_shared = bounds, is_shared
        self._given = _guarded(copy.deepcopy, given) if is_shared else given
        self._is_factory = _may_be_a_factory(given)
        self._controller: Any = None
        self._check = RepeatCheck(self._fresh, self._action)
        self._is_first = True

    def reset(self) -> None:
        if not _reset_of(self._controller):  # Then only a new one can be without a past.
            self._controller = self._fresh()
        if reset := _reset_of(self._controller):
            _guarded(reset)
            if self._is_shared:
                _last_reset_by[id(_owner(self._controller))] = self
        self._is_first = True

    def __call__(self, observation: Any) -> np.ndarray:
        """Its action [A] in [-1, 1] units, clipped to the bounds."""
        if self._controller is None:
            self.reset()
        if _reset_of(self._controller):
            self._require_unshared()
        elif not isinstance(self._given, type):
            self._require_no_past(observation)
        self._is_first = False
        return self._bounds.encode(self._action(self._controller, observation))

    def _fresh(self) -> Any:
        if not self._is_factory:
            return self._given if _reset_of(self._given) else _guarded(copy.deepcopy, self._given)
        try:
            made = _guarded(self._given)
        except UsageError:
            if isinstance(self._given, type) or not _accepts(self._given, None):
                raise
            made = None
        if callable(made):
            return made
        if isinstance(self._given, type) or not _accepts(self._given, None):
            raise UsageError(f"The baseline should make a controller, but gave {show(made)}.")
        self._is_factory = False  # It is a controller whose argument is optional, as with *args.
        return self._fresh()

    def _require_unshared(self) -> None:
        if self._is_shared and _last_reset_by.get(id(_owner(self._controller))) is not self:
            raise UsageError(
                "Several episodes at once would share the state of one baseline controller. "
                "Pass its class, or a factory that makes a new one at each call."
            )

    def _require_no_past(self, observation: Any) -> None:
        # A function cannot be copied, so each of its calls must be like the first of an episode.
        is_uncopied = self._controller is self._given
        if not (self._is_first or (is_uncopied and not self._check.is_full)):
            return
        if not self._check.repeats(observation):
            raise UsageError(
                "The baseline gave two actions for one observation, so it keeps a state, and it "
                "has no reset() to clear that between episodes. Pass the controller itself, as in "
                "baseline=pid, or a class with __call__(observation) that keeps its state in self. "
                "Use a class too if the controller is only random."
            )
        if self._is_factory:  # Making one may have disturbed the last.
            self._controller = self._fresh()

    def _action(self, controller: Any, observation: Any) -> np.ndarray:
        """The controller's action [M] in the environment's units."""
        return flat_action(_guarded(controller, observation), self._bounds)

    def completed(self, encoded: np.ndarray, observation: Any, is_first: bool) -> np.ndarray:
        """Append the action for an observation to its encoded fields, which makes a reading."""
        if is_first:
            self.reset()
        return np.concatenate([encoded, self(observation)])


def flat_action(action: Any, bounds: Actions) -> np.ndarray:
    """Check what a baseline returned, and give it as [M] in the environment's units."""
    try:
        flat = bounds.flat(action).copy()
    except (TypeError, ValueError, LookupError):
        flat = np.full(math.prod(bounds.shape), math.nan)
    wanted, fits = f"{len(flat)} finite number(s)", math.isfinite(flat.sum())
    if isinstance(bounds, Mixed):
        wanted, fits = str(bounds), fits and bounds.allows(flat)[bounds.is_discrete].all()
    if not fits:
        raise UsageError(f"The baseline should return {wanted}, but returned {action!r:.200}")
    return flat


def _owner(controller: Any) -> Any:
    """The object behind a method such as `pid.update`, or else the controller itself."""
    controller = controller.func if isinstance(controller, partial) else controller
    return getattr(controller, "__self__", controller)


def _reset_of(controller: Any) -> Any:
    return getattr(_owner(controller), "reset", None)


def _may_be_a_factory(given: Any) -> bool:
    """A function that can be called either way is tried, and judged by what it returns."""
    is_function = inspect.isfunction(given) or isinstance(given, partial)
    return isinstance(given, type) or (
        _accepts(given) and (is_function or not _accepts(given, None))
    )


def _accepts(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _guarded(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Exception as error:
        raise UsageError(f"The baseline raised {blame(error)}") from error
