"""Runs the user's own controller, such as a PID."""

import copy
import inspect
import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.references import blame
from trimtab.policy.stateless import RepeatCheck
from trimtab.spaces.interface import Actions, Interface
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import as_numbers, nested, show

MOST_STEPS, MOST_NUMBERS = 100_000, 2**23
"""The most of an episode that is kept for replaying: in steps, and in numbers of observations."""

_last_reset_by: "weakref.WeakValueDictionary[int, Baseline]" = weakref.WeakValueDictionary()
"""Maps a controller's id to the baseline that last reset it, to notice two that share it."""


class Baseline:
    def __init__(self, given: Any, bounds: Actions, is_shared: bool = False) -> None:
        """Take a controller, or a class or a factory of one, and copy it if it `is_shared`."""
        if not callable(given):
            raise UsageError(f"baseline should be a class or a function, got {show(given)}.")
        self._bounds, self._is_shared = bounds, is_shared
        self._given = _guarded(copy.deepcopy, given) if is_shared else given
        self._is_factory = _may_be_a_factory(given)
        self._controller: Any = None
        self._check = RepeatCheck(self._fresh, self._action)
        self._is_first = True

    def reset(self) -> None:
        if not _reset_of(self._controller):  # Without reset(), each episode needs a new one.
            self._controller = self._fresh()
        if reset := _reset_of(self._controller):
            _guarded(reset)
            if self._is_shared:
                _last_reset_by[id(_owner(self._controller))] = self
        self._is_first = True

    def __call__(self, observation: Any) -> np.ndarray:
        """Return the controller's action [A] in [-1, 1] units, clipped to the bounds."""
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
        if self._is_factory:  # The check made other controllers, which may share its state.
            self._controller = self._fresh()

    def _action(self, controller: Any, observation: Any) -> np.ndarray:
        """Return the controller's action [M] in the environment's units."""
        return flat_action(_guarded(controller, observation), self._bounds)

    def completed(self, encoded: np.ndarray, observation: Any, is_first: bool) -> np.ndarray:
        """Append the action for an observation to its encoded fields, which makes a reading."""
        if is_first:
            self.reset()
        return np.concatenate([encoded, self(observation)])


class RewindingBaseline(Baseline):
    """A private copy of a baseline that advances once a step, however often a step is asked for.

    It takes a step back by a copy of the controller, or else by replaying the episode.
    """

    def __init__(self, given: Any, interface: Interface) -> None:
        super().__init__(_guarded(copy.deepcopy, given), interface.bounds)
        if self._is_factory and _owner(made := self._fresh()) is _owner(self._fresh()):
            self._given, self._is_factory = _guarded(copy.deepcopy, made), False  # `lambda: pid`
        self._fields = interface.fields
        self._sizes = [1 + math.prod(field.shape) for field in self._fields]
        self._past = deque[bytes](maxlen=min(MOST_STEPS, MOST_NUMBERS // sum(self._sizes)))
        self._position, self._record, self._answer = 0, b"", np.zeros(0)
        self._before: Any = None
        """A copy of the controller from before its latest step, if one could be made."""

    def source(self) -> Any:
        """Return what makes another baseline like this one, with which it shares nothing."""
        return copy.deepcopy(self._given)

    def at(self, position: int, observation: Any) -> np.ndarray:
        """Return the action [A] at a step of the episode: the first, the latest or the next."""
        arrays = (as_numbers(field.find(observation)) for field in self._fields)
        # Keep each dtype, as the controller's arithmetic depends on it.
        record = b"".join(np.append(float(ord(x.dtype.char)), x).tobytes() for x in arrays)
        if position > self._position:
            self._past.append(self._record)
        elif position and record == self._record:
            return self._answer
        elif position and self._before is not None:
            self._controller = self._before
        else:
            self.replay(self.past(position), position)
        self._position, self._record, self._before = position, b"", self._copy()
        self._answer = self(observation)
        self._record = record
        return self._answer

    def past(self, position: int) -> np.ndarray:
        """Return the observations [T, N] before this step, as far back as they are kept."""
        rows = np.frombuffer(b"".join(self._past)).reshape(-1, sum(self._sizes))
        return rows[: len(rows) - (self._position - position) if position else 0]

    def replay(self, past: np.ndarray, position: int) -> np.ndarray:
        """Start anew, go through the observations before this step, and return the last action."""
        self.reset()
        self._past.clear()
        for row in past:
            self._past.append(row.tobytes())
            parts = zip(self._fields, np.split(row, np.cumsum(self._sizes)[:-1]), strict=True)
            arrays = {f.path: x[1:].astype(chr(int(x[0]))).reshape(f.shape)[()] for f, x in parts}
            self._answer = self(nested(arrays))
        self._position, self._record, self._before = position, b"", self._copy()
        return self._answer

    def _copy(self) -> Any:
        """Copy the controller, or return None where the copy could share its state."""
        owner = _owner(self._controller)
        if self._controller is self._given and not _reset_of(owner):
            return self._controller  # A plain function, which has been checked to keep no state.
        parts = owner, *getattr(owner, "__dict__", {}).values()
        if not (inspect.isfunction(owner) or any(getattr(x, "__closure__", None) for x in parts)):
            with suppress(Exception):  # It may hold a lock or a solver's handle.
                return copy.deepcopy(self._controller)
        return None


def flat_action(action: Any, bounds: Actions, demand: str = "") -> np.ndarray:
    """Check another controller's action, and give it as [M] in the environment's units."""
    try:
        flat = bounds.flat(action).copy()
    except (TypeError, ValueError, LookupError):
        flat = np.full(math.prod(bounds.shape), math.nan)
    wanted, fits = f"{len(flat)} finite number(s)", math.isfinite(flat.sum())
    if isinstance(bounds, Mixed):
        wanted, fits = str(bounds), fits and bounds.allows(flat)[bounds.is_discrete].all()
    if demand and not fits:
        raise UsageError(f"{demand} {wanted}, but got {action!r:.200}")
    if not fits:
        raise UsageError(f"The baseline should return {wanted}, but returned {action!r:.200}")
    return flat


def _owner(controller: Any) -> Any:
    """Return the object behind a method such as `pid.update`, or else the controller itself."""
    controller = controller.func if isinstance(controller, partial) else controller
    return getattr(controller, "__self__", controller)


def _reset_of(controller: Any) -> Any:
    return getattr(_owner(controller), "reset", None)


def _may_be_a_factory(given: Any) -> bool:
    """Say whether to try calling it with no argument. What it returns then settles the matter."""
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
