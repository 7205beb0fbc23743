"""Finds whether the bounds of the actions are far wider than the actions that make sense."""

from collections.abc import Callable

import numpy as np

from trimtab.monitor.evaluation import Actor, Evaluation
from trimtab.monitor.references import Blind
from trimtab.spaces.actions import Bounds

SHARES = (0.1, 0.03, 0.01, 0.003, 0.001)
"""The sizes of random actions that are tried, as shares of the bounds."""
USUAL_BOUND = 3


def are_wide(bounds: Bounds) -> bool:
    """Tell whether the bounds look like an actuator's limits, and not like normalized ones."""
    return bool(bounds.arrays[3].min() > USUAL_BOUND)


def harmless_spread(
    bounds: Bounds, play: Callable[[Actor], Evaluation | None], at_random: float, earned: float
) -> tuple[str, float] | None:
    """Return a center, and the largest share of the bounds that can be explored around it.

    `play` plays the same episodes each time. The result is None if a tenth of the bounds does
    little harm, or if no constant action beats the return `at_random`. Within usual bounds, it
    also has to beat what training has `earned`.
    """

    def return_near(center: str, share: float) -> float:
        rng, middle = np.random.default_rng(0), bounds.center(center)
        played = play(Blind(lambda: (middle + rng.uniform(-share, share, bounds.size)).clip(-1, 1)))
        return played.mean if played and not any(played.failures) else np.nan

    centers = ["zero", "middle"][: 1 + bounds.center("zero").any()]
    still = {center: return_near(center, 0) for center in centers}
    center = max(still, key=still.__getitem__)
    tolerance = (still[center] - at_random) / 2
    if are_wide(bounds):  # Under a squared cost, half the loss is still huge.
        tolerance = min(tolerance, abs(still[center]) / 2)
    elif earned >= still[center]:
        return None
    for share in SHARES if tolerance > 0 else ():
        if return_near(center, share) >= still[center] - tolerance:
            return None if share == SHARES[0] else (center, share)
    return None
