"""Turns an actor's point into the best of the valid actions near it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Array, Weights, namespace
from trimtab.nets.critic import Wiring
from trimtab.nets.search import Query, Search

PREFIX = "critic/"
"""Of the critic's weights among a policy's."""


class RandomPicks(NamedTuple):
    """Rows [B] that get a random candidate. Left to the critic, a random point need not explore."""

    chosen: Array
    uniform: Array


@dataclass(frozen=True)
class Chooser:
    critic: Wiring
    search: Search

    def best(
        self, critic: Weights, seen: Array, query: Query, picks: RandomPicks | None = None
    ) -> tuple[Array, Array]:
        """The embedding [B, A] of the candidate that is rated highest, and what to send for it."""
        units, sent = self.search(query)
        rows, k, _ = units.shape
        if k == 1:
            return units[:, 0], sent[:, 0]
        values = self.critic.apply_split(critic, seen[:, None], units)[..., 0]
        places = values.argmax(1)
        if picks is not None:
            drawn = (k * picks.uniform).astype(places.dtype) % k
            places = namespace(values).where(picks.chosen, drawn, places)
        return units[np.arange(rows), places], sent[np.arange(rows), places]

    def __call__(
        self,
        weights: Weights,
        seen: Array,
        raw: Array,
        point: Array,
        picks: RandomPicks | None = None,
    ) -> tuple[Array, Array]:
        """`best`, with a policy's weights."""
        query = Query(point, raw, np.ones(len(point), bool))
        return self.best(critic_weights(weights), seen, query, picks)


def critic_weights(weights: Weights) -> Weights:
    return {name.removeprefix(PREFIX): w for name, w in weights.items() if name.startswith(PREFIX)}
