"""How far to trust a policy that was learned from logs, by data that it has not seen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trimtab.envs.plants.model import PlantModel
from trimtab.fitting.replaying import Acting, returns
from trimtab.monitor.verdict import radius
from trimtab.policy.loaded import Policy
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure
from trimtab.store.datasets.recordings import Recording

COLUMNS = ("estimated_return", "estimated_low", "estimated_high", "logged_return", "stray")
ROWS, LEAD, MOST_STRETCHES = 4_096, 40, 40
FORM_ERROR = 0.12
"""What the range allows for errors that both models share, as a share of the gain and the cost."""
INCLUDES = "The logged return includes the cost of any test signal, and of any moves by hand."
WORSE = 1.5
"""A plant disappoints more often than it surprises, so the range reaches this much farther down."""


class Estimate(NamedTuple):
    logged_return: float
    stray: float
    """The root mean square of the distance to the logged actions, as a share of their range."""
    estimated_return: float | None = None
    """The likeliest value in the range, or None where there is no range to trust."""
    estimated_low: float | None = None
    estimated_high: float | None = None
    why_no_estimate: str | None = None

    def __str__(self) -> str:
        logged, low, high = figure(self.logged_return), self.estimated_low, self.estimated_high
        if low is None or high is None:
            text = f"no estimate, as {self.why_no_estimate}. The held-out logs return {logged}"
            return f"{text}; actions stray from the logged ones by {self.stray:.1%} of their range"
        text = f"on held-out logs, a return of {figure(low)} to {figure(high)}"
        doubt = "" if low > self.logged_return else ", so no gain is shown"
        return f"{text} against the logged {logged}{doubt}. {INCLUDES}"


class Estimator:
    def __init__(
        self,
        interface: Interface,
        held_out: Sequence[Recording],
        judge: PlantModel | None,
        doubt: str,
    ) -> None:
        """`judge` is a model of the held-out data alone, and `doubt` why it cannot be asked."""
        self._interface, self._judge, self._doubt = interface, judge, doubt
        self._frames = np.concatenate([each.frames for each in held_out])
        self._actions = np.concatenate([each.actions for each in held_out])
        self._logged = float(np.mean([each.rewards.sum(dtype=float) for each in held_out]))
        starts = np.cumsum([0, *(len(each.frames) for each in held_out)])
        pairs = zip(starts, held_out, strict=False)
        self._history = np.concatenate([at + each.history(interface)[:-1] for at, each in pairs])

    def __call__(self, policy: Any) -> Estimate:
        known = self._logged, self._stray(policy)
        if self._judge is None or self._doubt:
            return Estimate(*known, why_no_estimate=self._doubt)
        arrays = self._judge.arrays
        ceiling = float(arrays["reward.ends"][0] * arrays["held_out_steps"].mean())
        gains = self._gains(self._judge, policy)
        likely, low, high = (min(self._logged + gain, ceiling) for gain in gains)
        return Estimate(*known, likely, low, high)

    def _gains(self, judge: PlantModel, policy: Policy) -> tuple[float, float, float]:
        """Return the likeliest, the least and the most that the policy gains in a stretch."""
        first, lengths = judge.arrays["held_out"], judge.arrays["held_out_steps"]
        usual, chosen = lengths.mean(), slice(None, None, len(first) // MOST_STRETCHES + 1)
        first, lengths = first[chosen], lengths[chosen]
        lead = np.minimum(LEAD, lengths // 4) * (judge.arrays["position"][first] > 0)
        ours, theirs = returns(judge, acting_of(policy), first, lead, lengths)
        counted = lengths - lead
        gains = (ours - theirs).sum(1) * usual / counted.sum()
        gain, by_luck = float(gains.mean()), abs(gains.mean())
        if len(first) > 3:
            # Both controllers met the same luck, so only what that does not explain is in doubt.
            luck, each = np.c_[counted, theirs], ours.mean(0) - theirs
            left = each - luck @ np.linalg.lstsq(luck, each)[0]
            by_luck = radius((left * usual / counted.mean()).tolist(), count=len(first) - 1)
        size = min(abs(self._logged + gain), abs(gain) + abs(self._logged) / 4) + abs(gain) / 3
        width = float(np.hypot(by_luck, 2.5 * gains.std(ddof=1)) + FORM_ERROR * size)
        # At worst, the steps before the policy took over would have gained nothing.
        least = min(gain, gain * float(counted.sum() / lengths.sum()))
        return gain, least - WORSE * width, gain + width

    def _stray(self, policy: Any) -> float:
        interface, squares = self._interface, 0.0
        for first in range(0, len(self._actions), ROWS):
            history = self._history[first : first + ROWS]
            stacked = self._frames[history].reshape(len(history), -1)
            own = interface.bounds.as_learned(policy.act_in(interface, stacked))
            squares += float(((own - self._actions[first : first + ROWS]) ** 2).sum())
        return float(np.sqrt(squares / self._actions.size)) / 2


def acting_of(policy: Policy) -> Acting:
    """Run a policy on a batch of plants, whoever is in charge of them."""
    chain, state = policy.chain, None

    def act(readings: np.ndarray, applied: np.ndarray | None) -> np.ndarray:
        nonlocal state
        before = chain.start(len(readings)) if state is None else chain.track(state, applied)
        observation, state = chain.observe(before, readings)
        return np.asarray(chain.act(state, policy.unit_actions(observation)))

    return act
