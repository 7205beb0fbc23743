"""Turns an actor's point into the best of the valid actions near it."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.types import Array, Weights
from trimtab.nets.critic import Wiring
from trimtab.nets.search import Query, Search

PREFIX = "critic/"
"""Of the critic's weights among a policy's."""


@dataclass(frozen=True)
class Chooser:
    critic: Wiring
    search: Search

    def best(self, critic: Weights, seen: Array, query: Query) -> tuple[Array, Array]:
        """The embedding [B, A] of the candidate that is rated highest, and what to send for it."""
        units, sent = self.search(query)
        rows, k, _ = units.shape
        if k == 1:
            return units[:, 0], sent[:, 0]
        values = self.critic.apply_apart(critic, seen[:, None], units)[..., 0]
        winners = np.arange(rows), values.argmax(1)
        return units[winners], sent[winners]

    def __call__(
        self, weights: Weights, seen: Array, raw: Array, point: Array
    ) -> tuple[Array, Array]:
        """`best`, with a policy's weights."""
        return self.best(
            critic_weights(weights), seen, Query(point, raw, np.ones(len(point), bool))
        )


def critic_weights(weights: Weights) -> Weights:
    return {name.removeprefix(PREFIX): w for name, w in weights.items() if name.startswith(PREFIX)}
