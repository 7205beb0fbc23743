"""How far to trust a policy that was learned from logs, by episodes that it has not seen.

A policy's return exceeds the logged controller's by the sum, over the logged steps, of what its own
action gains on the logged one (Kakade and Langford 2002). The critic says what each gains.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.valuer import ROWS, Valuer
from trimtab.assembly.offline import NO_TEST_SIGNAL
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure
from trimtab.store.datasets.excitation import LEAST_NOISE
from trimtab.store.datasets.recordings import Recording

COLUMNS = ("estimated_return", "logged_return", "stray")
LEAST_UPDATES = 2_000


class Estimate(NamedTuple):
    estimated_return: float | None
    """The policy's expected return, or None where there is no figure to trust."""
    logged_return: float
    stray: float
    """The root mean square of the distance to the logged actions, as a share of their range."""
    why_no_estimate: str | None = None

    def __str__(self) -> str:
        logged = figure(self.logged_return)
        if self.estimated_return is None:
            text = f"no estimate, as {self.why_no_estimate}. The held-out logs return {logged}"
        else:
            text = f"on held-out logs, an estimated return of {figure(self.estimated_return)}"
            text += f" against the logged {logged}"
        return f"{text}; actions stray from the logged ones by {self.stray:.1%} of their range"


class Estimator:
    def __init__(
        self, value: Valuer, interface: Interface, held_out: Sequence[Recording], doubt: str
    ) -> None:
        """Prepare the held-out rows. `doubt`, unless empty, is why they support no estimate."""
        self._value, self._doubt = value, doubt
        self._interface, self._episodes = interface, len(held_out)
        self._frames = np.concatenate([each.frames for each in held_out])
        self._actions = np.concatenate([each.actions for each in held_out])
        self._logged = float(np.mean([each.rewards.sum(dtype=float) for each in held_out]))
        best = max(float(each.rewards.max()) for each in held_out)
        self._ceiling = best * len(self._actions) / len(held_out)
        starts = np.cumsum([0, *(len(each.frames) for each in held_out)])
        pairs = zip(starts, held_out, strict=False)
        self._history = np.concatenate([at + each.history(interface)[:-1] for at, each in pairs])

    def __call__(self, policy: Any, state: AgentState) -> Estimate:
        is_trained = policy.about["step"] >= LEAST_UPDATES
        doubt = self._doubt or f"the critic needs {LEAST_UPDATES:,} updates" * (not is_trained)
        gain, parts, interface = 0.0, [], self._interface
        for first in range(0, len(self._actions), ROWS):
            rows = slice(first, first + ROWS)
            logged, history = self._actions[rows], self._history[rows]
            stacked = self._frames[history].reshape(len(history), -1)
            own = interface.bounds.as_learned(policy.act_in(interface, stacked))
            parts.append(abs(own - logged))
            if not doubt:
                gains = self._value(state, stacked, own) - self._value(state, stacked, logged)
                gain += float(gains.sum())
        distances = np.concatenate(parts, dtype=float)
        estimated = self._logged + gain / self._episodes
        can_move = interface.bounds.box.arrays[3] > 0
        # The actor may have fitted a controller that was too intricate for the fits before the run.
        if not doubt and (np.median(distances, 0) < LEAST_NOISE)[can_move].any():
            doubt = NO_TEST_SIGNAL
        if not doubt and not estimated < self._ceiling:
            doubt = "the critic promises more than the best logged reward at every step"
        stray = float(np.sqrt((distances**2).mean())) / 2
        return Estimate(None if doubt else estimated, self._logged, stray, doubt or None)
