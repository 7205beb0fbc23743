"""Wolpertinger (Dulac-Arnold et al. 2015): TD3 or DDPG over a large, finite set of actions.

The actor gives a point among the actions' embeddings, and is trained on Q at that point. What is
executed, and what the target values, is the best of the point's k nearest actions.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from trimtab.core.fields import Reference, setting
from trimtab.core.protocols import Presets
from trimtab.core.types import Array, Batch, Weights
from trimtab.learners.presets import OFF_POLICY_FAST
from trimtab.learners.td3 import TD3, TD3State
from trimtab.nets.chooser import PREFIX, Chooser
from trimtab.nets.search import Query, Search


@dataclass(frozen=True)
class Wolpertinger(TD3):
    search: Search | None = None
    base: Literal["td3", "ddpg"] = setting("td3", "ddpg drops the twin, delay and smoothing.")

    presets: ClassVar[Presets] = {
        "paper": {**TD3.presets["paper"], "base": "ddpg", "block": 1},
        "fast": OFF_POLICY_FAST,
    }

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


@dataclass(frozen=True)
class ActionSet:
    """Which actions there are, and how the near ones are found."""

    grid: int | None = setting(None, "Cut a Box into about this many actions.", least=2, most=1e15)
    allowed_actions: str | None = setting(None, "For a Box: a CSV or .npy file, an action a row.")
    embeddings: str | None = setting(None, "For Discrete actions: such a file of their vectors.")
    k: float | Literal["all"] = setting(
        10.0,
        "How many near actions the critic compares; below 1, a share of all.",
        above=0,
        tunable=True,
    )
    search: Literal["auto", "exact", "index"] = setting(
        "auto", "How to search a file's actions; auto takes the index above 20,000."
    )
    recall: float = setting(
        0.95, "The share of true neighbors for the index to find.", above=0, most=1
    )
    candidates: Reference | None = setting(
        None, "Your own search: a function (observation, point, k) that lists actions."
    )
