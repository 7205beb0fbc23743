"""Wolpertinger (Dulac-Arnold et al. 2015): TD3 or DDPG over a large, finite set of actions.

The actor gives a point among the actions' embeddings, and is trained on Q at that point. What is
executed, and what the target values, is the best of the point's k nearest actions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from trimtab.core.fields import setting
from trimtab.core.protocols import Presets
from trimtab.core.types import Array, Batch, Weights
from trimtab.learners.presets import OFF_POLICY_FAST
from trimtab.learners.td3 import AS_DDPG, TD3, TD3State
from trimtab.nets.chooser import PREFIX, ActionSet, Chooser
from trimtab.nets.search import Query, Search


@dataclass(frozen=True)
class Wolpertinger(TD3):
    search: Search | None = None
    base: Literal["td3", "ddpg"] = setting("td3", "ddpg drops the twin, delay and smoothing.")

    parts = (ActionSet,)
    presets: ClassVar[Presets] = {
        "paper": {**TD3.presets["paper"], "base": "ddpg", "block": 1},
        "fast": OFF_POLICY_FAST,
    }

    @staticmethod
    def implied(settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return AS_DDPG if settings["base"] == "ddpg" else {}

    @cached_property
    def chooser(self) -> Chooser:
        assert self.search is not None
        return Chooser(self.critic.wiring, self.search)

    def weights(self, state: TD3State) -> Weights:
        critic = state.critics.weights["q0"]
        return state.actor.weights | {PREFIX + name: array for name, array in critic.items()}

    def target_action(self, state: TD3State, batch: Batch, key: Array) -> Array:
        point = super().target_action(state, batch, key)
        query = Query(point, batch.raw_next_observation, batch.discount > 0)
        return self.chooser.best(state.target_critics["q0"], batch.next_observation, query)[0]
