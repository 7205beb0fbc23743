"""Prioritized replay (Schaul et al. 2015) and its loss-adjusted form, LAP (Fujimoto 2020)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.fields import Settings, setting
from trimtab.core.types import Array, Batch
from trimtab.replay import sum_tree


class PriorityState(NamedTuple):
    tree: sum_tree.SumTree
    largest: Array
    """The largest priority so far, which new rows get."""


@dataclass(frozen=True)
class Priorities:
    kind: Literal["none", "per", "lap"] = setting(
        "none", "Draw rows with large TD errors more often.", is_switch=True
    )
    alpha: float = setting(0.6, "The power of the error in a priority; 0.4 for lap.", least=0)
    epsilon: float = setting(1e-6, "per: added to each error.", above=0, idle_if={"kind": ["lap"]})
    beta: float = setting(
        0.4, "per: the power of the importance weights.", least=0, most=1, idle_if={"kind": ["lap"]}
    )
    final_beta: float = setting(
        1.0, "per: what it rises to by the horizon.", least=0, most=1, idle_if={"kind": ["lap"]}
    )
    weigh_actor: bool = setting(
        False, "per: weight the actor's loss as well as the critic's.", idle_if={"kind": ["lap"]}
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        if settings["priority.kind"] != "lap":
            return {}
        if settings.requested.get("critic.atoms"):  # LAP needs the loss that atoms replace.
            return {"priority.kind": "none"}
        return {"priority.alpha": 0.4}

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        if settings["priority.kind"] == "lap" and settings["critic.atoms"]:
            yield "lap needs the Huber loss, which atoms replace. Use priority.kind = per."

    def init(self, rows: int, present: int) -> PriorityState:
        """Make the state for `rows` rows, of which the first `present` are already stored."""
        return PriorityState(sum_tree.filled(rows, present), np.float32(1))

    def add(self, state: PriorityState, numbers: Array, real: Array) -> PriorityState:
        """Give new rows the largest priority so far, or 0 if they are not `real`."""
        return state._replace(tree=sum_tree.assign(state.tree, numbers, real * state.largest))

    def pick(self, state: PriorityState, uniform: Array, progress: Array) -> tuple[Array, Array]:
        """Draw a row from each of B equal parts of the total priority, and give its weight."""
        shares = (np.arange(len(uniform), dtype=np.float32) + uniform) / len(uniform)
        numbers, priorities = sum_tree.find(state.tree, shares)
        beta = self.beta + (self.final_beta - self.beta) * progress
        # (N·P)^-β over the batch's largest, in which N and the total cancel.
        return numbers, (priorities.min() / priorities) ** beta

    def weighted(self, batch: Batch, weight: Array) -> Batch:
        if self.kind == "lap":  # The Huber loss takes the place of the weights.
            return batch._replace(huber=True)
        return batch._replace(weight=weight, actor_weight=weight if self.weigh_actor else 1.0)

    def update_priorities(
        self, state: PriorityState, numbers: Array, errors: Array
    ) -> PriorityState:
        size = jnp.maximum(errors, 1) if self.kind == "lap" else errors + self.epsilon
        priorities = jnp.maximum(size**self.alpha, np.finfo(np.float32).tiny)
        largest = jnp.maximum(state.largest, priorities.max())
        return PriorityState(sum_tree.assign(state.tree, numbers, priorities), largest)
