"""Checks and screens what the user's loop tells a `trimtab.Agent`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.types import Weights
from trimtab.envs.goals import REWARD, TERMINATED
from trimtab.envs.simulators.results import read_info
from trimtab.envs.spaces import declared_range
from trimtab.policy.ranges import EXTREMES, TRAINED, TrainedRanges
from trimtab.policy.stages.screen import BELIEVED_AT, Screen
from trimtab.spaces.interface import Actions, Interface
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import LARGEST, show


class Screened(NamedTuple):
    frame: np.ndarray
    """The encoded fields, with a stand-in for each number that was rejected."""
    streaks: np.ndarray
    """For each public number, the steps in a row in which it has been doubted."""
    outside: int = 0
    rejected: int = 0


class LearningScreen:
    """Screens readings as a policy does, but believes a value that persists."""

    def __init__(self, interface: Interface, space: Any = None) -> None:
        """What lies within the finite bounds of the observation's `space` is never rejected."""
        self._public = interface.public
        self._span = slice(interface.layout.privileged, interface.features.start)
        size = self._span.stop - self._span.start
        self.last = Screened(np.zeros(interface.fields_size, np.float32), np.zeros(size, np.int32))
        """The reading of the last step that was observed."""
        ends = np.full((4, size), [[-LARGEST], [LARGEST], [LARGEST], [-LARGEST]], np.float32)
        if space is not None:
            declared = declared_range(space, interface.fields)[:, self._span]
            declared -= interface.origins[self._span]
            ends[2:] = np.where(abs(declared) < LARGEST, declared, ends[2:])
        self.use(ends)

    def use(self, ends: np.ndarray) -> None:
        """Screen by these ends [4, F]: the range of training, and then its extremes."""
        ranges = TrainedRanges(self._public, dict(zip((*TRAINED, *EXTREMES), ends, strict=True)))
        self.ends, self._screen = (
            ends,
            Screen(ranges, self._public.has_state, signals=ends.shape[1]),
        )

    def follow(self, weights: Weights) -> None:
        """Screen by the ranges among a policy's weights, if it has any.

        Only the first extremes count. Later ones may be a stuck sensor's, which was believed.
        """
        if TRAINED[0] in weights:
            rows = np.array([weights[name] for name in (*TRAINED, *EXTREMES)])
            rows = rows[:, -self._public.layout.numbers :][:, : self.ends.shape[1]]
            is_first = self.ends[1, :1] == np.float32(LARGEST)
            known = np.where(is_first, rows[2:], rows[:2])
            rows[2:] = np.minimum(self.ends[2], known[0]), np.maximum(self.ends[3], known[1])
            self.use(rows)

    def __call__(self, frame: np.ndarray, before: Screened, is_first: bool) -> Screened:
        """Screen the frame that follows `before`. Nothing changes, so a step can be read again."""
        state = {"started": np.bool_(not is_first), "held": before.frame[self._span]}
        kept, flags = self._screen.observe(state, signals := frame[self._span])
        if not flags["rejected"][0]:
            return Screened(frame, 0 * before.streaks, int(flags["outside"][0]))
        (low, high), held = self._screen.ranges.possible, state["held"]
        goes_on = ((held < low) | (held > high)) & (abs(signals - held) < (high - low) / 2)
        streaks = (before.streaks + 1) * ((kept != signals) & ~goes_on)
        is_rejected, frame = (streaks > 0) & (streaks < BELIEVED_AT), frame.copy()
        frame[self._span] = np.where(is_rejected, kept, signals)
        rejected = min(self._screen.ranges.owners[is_rejected], default=0)
        return Screened(frame, streaks, int(flags["outside"][0]), int(rejected))


@contextmanager
def as_part_of(method: str) -> Iterator[None]:
    """Report an error in the inputs as a misuse of this method."""
    try:
        yield
    except TrimtabError as error:
        raise UsageError(f"{method}(): {str(error).rstrip('.')}.") from error.__cause__


def take_judges(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the functions that judge goals from the settings, and return them."""
    return {name: settings.pop(name) for name in (REWARD, TERMINATED) if name in settings}


def read_limited(info: Any, keys: tuple[str, ...]) -> np.ndarray:
    """Return the numbers in `info` that limits are set on, as an `Outcome` holds them."""
    numbers = read_info(info if keys else {}, keys)
    for key, number in zip(keys, numbers[1:], strict=True):
        if not math.isfinite(number):
            raise UsageError(
                f"limits names {key}, which is neither among observation_names nor a finite number "
                f"in info={show(info)}. Correct the name, or pass it in info at every step"
            )
    return np.array([numbers])


def read_applied(action: Any, actions: Actions) -> np.ndarray:
    """Check an action in the environment's form, and return it as [1, A] in [-1, 1] units."""
    wanted = f"be {actions}" if isinstance(actions, Mixed) else f"have the shape {actions.shape}"
    try:
        flat = actions.flat(action)
    except (TypeError, ValueError, LookupError):
        raise UsageError(f"action should {wanted}, got {show(action)}") from None
    for index in np.flatnonzero(~actions.allows(flat)).tolist():
        raise UsageError(f"action[{index}] is {flat[index]:g}, not {actions.describe_range(index)}")
    return actions.encode(flat)[None]
