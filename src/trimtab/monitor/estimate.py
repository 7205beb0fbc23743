"""How far to trust a policy that was learned from logs, by episodes that it has not seen.

A policy's return exceeds the logged controller's by the sum, over the logged steps, of what its own
action gains on the logged one (Kakade and Langford 2002). The critic says what each gains.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.agent.valuer import ROWS, Valuer
from trimtab.monitor.evaluation import Actor
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure
from trimtab.store.datasets.recordings import Recording


class Estimate(NamedTuple):
    estimated_return: float
    logged_return: float
    stray: float
    """The root mean square of the distance to the logged actions, as a share of their range."""

    def __str__(self) -> str:
        return (
            f"on held-out logs, an estimated return of {figure(self.estimated_return)} against "
            f"the logged {figure(self.logged_return)}; actions stray from the logged ones by "
            f"{self.stray:.1%} of their range"
        )


class Estimator:
    def __init__(
        self, agent: ActorLearner, interface: Interface, held_out: Sequence[Recording]
    ) -> None:
        self._value = Valuer(agent.learner, agent.preprocessor, agent.scaler)
        self._interface, self._episodes = interface, len(held_out)
        self._frames = np.concatenate([each.frames for each in held_out])
        self._actions = np.concatenate([each.actions for each in held_out])
        self._logged = float(np.mean([each.rewards.sum(dtype=float) for each in held_out]))
        best = max(float(each.rewards.max()) for each in held_out)
        self._ceiling = best * len(self._actions) / len(held_out)
        starts = np.cumsum([0, *(len(each.frames) for each in held_out)])
        pairs = zip(starts, held_out, strict=False)
        self._history = np.concatenate([at + each.history(interface)[:-1] for at, each in pairs])

    def __call__(self, policy: Actor, state: AgentState) -> Estimate:
        gain, squares, interface = 0.0, 0.0, self._interface
        for first in range(0, len(self._actions), ROWS):
            rows = slice(first, first + ROWS)
            logged, history = self._actions[rows], self._history[rows]
            stacked = self._frames[history].reshape(len(history), -1)
            own = interface.bounds.as_learned(policy.act_in(interface, stacked))
            gain += (self._value(state, stacked, own) - self._value(state, stacked, logged)).sum()
            squares += (((own - logged) / 2) ** 2).sum(dtype=float)
        stray = float(np.sqrt(squares / self._actions.size))
        # Nothing in the data speaks for more than its best reward at every step.
        estimated = min(self._logged + float(gain) / self._episodes, self._ceiling)
        return Estimate(estimated, self._logged, stray)
