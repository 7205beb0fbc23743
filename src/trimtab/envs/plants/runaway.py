"""Detects that a plant's state has run away, and computes the cost of the step that ends it."""

import math
import warnings
from collections.abc import Mapping
from functools import cache

from trimtab.spaces.observations import LARGEST

LARGEST_REWARD, LARGEST_CHARGE = 1e30, 1e35
"""Limits on one step's reward and on the charge for the steps left. Sums still fit in float32."""
_ADVICE = "give plant.ends, as in 'abs(y) > 10', and a cost for that in plant.reward."


class Growth:
    """Tracks the peak of each observed number over one episode of `steps` steps."""

    def __init__(self, first: Mapping[str, float], steps: int) -> None:
        # A number that is huge from the start is a placeholder, and has not run away.
        self._peaks = {name: abs(value) for name, value in first.items() if abs(value) < LARGEST}
        self._steps = steps
        self._earlier: list[dict[str, float]] = []

    def overflows(self, values: Mapping[str, float], step: int) -> dict[str, float]:
        """Return the values that have grown too large to learn from, clipped to the limit."""
        self._peaks = peaks = {k: max(peak, abs(values[k])) for k, peak in self._peaks.items()}
        if step in (self._steps // 4, self._steps // 2):
            self._earlier.append(peaks)
        if step == self._steps and len(self._earlier) == 2:
            quarter, half = self._earlier
            # Exponential growth may be intended, so it only warns and does not end the episode.
            for name in (k for k in peaks if 0 < 30 * quarter[k] < half[k] < peaks[k] / 1000):
                say_once(
                    f"{name} grew exponentially for a whole episode. If it should not, {_ADVICE}"
                )
        return {k: math.copysign(LARGEST, values[k]) for k in peaks if peaks[k] > LARGEST}


def last_reward(reward: float, steps_left: int) -> float:
    """Charge this step's cost for each remaining step too, so that running away never pays."""
    say_once(
        "The plant ran away. That ends an episode, and each step that was left costs as much as "
        f"the last one. To choose where episodes end, {_ADVICE}"
    )
    reward = min(max(reward, -LARGEST_REWARD), LARGEST_REWARD)
    return max(reward + min(reward, 0) * steps_left, -LARGEST_CHARGE)


@cache
def say_once(text: str) -> None:
    """Warn once per process, since a run makes many copies of a plant that would all warn."""
    warnings.warn(text, stacklevel=1)
