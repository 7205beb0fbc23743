"""Tells when a plant has run away, and what the step in which it did so costs."""

import math
import warnings
from collections.abc import Mapping
from functools import cache

from trimtab.spaces.observations import LARGEST

LARGEST_REWARD, LARGEST_CHARGE = 1e30, 1e35
"""For a step, and for all that an episode has left. Sums of them still fit in float32."""
_ADVICE = "give plant.ends, as in 'abs(y) > 10', and a cost for that in plant.reward."


class Growth:
    """Watches the observed numbers of one episode of `steps` steps."""

    def __init__(self, first: Mapping[str, float], steps: int) -> None:
        # A number that is huge from the start is a placeholder, and has not run away.
        self._peaks = {name: abs(value) for name, value in first.items() if abs(value) < LARGEST}
        self._steps = steps
        self._earlier: list[dict[str, float]] = []

    def overflows(self, values: Mapping[str, float], step: int) -> dict[str, float]:
        """The values that are too large to learn from, each cut to the largest that is not."""
        self._peaks = peaks = {k: max(peak, abs(values[k])) for k, peak in self._peaks.items()}
        if step in (self._steps // 4, self._steps // 2):
            self._earlier.append(peaks)
        if step == self._steps and len(self._earlier) == 2:
            quarter, half = self._earlier
            # Exponential growth may also be meant, so it ends no episode.
            for name in (k for k in peaks if 0 < 30 * quarter[k] < half[k] < peaks[k] / 1000):
                say_once(
                    f"{name} grew exponentially for a whole episode. If it should not, {_ADVICE}"
                )
        return {k: math.copysign(LARGEST, values[k]) for k in peaks if peaks[k] > LARGEST}


def last_reward(reward: float, steps_left: int) -> float:
    """Each step that is left costs as much as this one, so that running away saves no cost."""
    say_once(
        "The plant ran away. That ends an episode, and each step that was left costs as much as "
        f"the last one. To choose where episodes end, {_ADVICE}"
    )
    reward = min(max(reward, -LARGEST_REWARD), LARGEST_REWARD)
    return max(reward + min(reward, 0) * steps_left, -LARGEST_CHARGE)


@cache
def say_once(text: str) -> None:
    """A run makes many copies of a plant, and all would say the same."""
    warnings.warn(text, stacklevel=1)
