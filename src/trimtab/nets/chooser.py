"""Turns an actor's point into the best of the valid actions near it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from trimtab.core.fields import Needs, Reference, setting
from trimtab.core.types import Array, Weights, namespace
from trimtab.nets.critic import Wiring
from trimtab.nets.search import ExactSearch, GridSearch, Query, Search, taken

PREFIX = "critic/"
"""The prefix of the critic's weights among a policy's."""


@dataclass(frozen=True)
class ActionSet:
    """Which actions there are, and how the near ones are found.

    A learner that has this among its `parts` is given a `search`.
    """

    grid: int | None = setting(None, "Cut a Box into about this many actions.", least=2, most=1e15)
    allowed_actions: str | None = setting(
        None, "For a Box: a table or .npy file, an action a row.", is_path=True
    )
    embeddings: str | None = setting(
        None, "For Discrete actions: such a file of their vectors.", is_path=True
    )
    decimal: Literal["point", "comma"] | None = setting(
        None, "That file's decimal mark, where its numbers do not show it."
    )
    header: bool | None = setting(None, "Whether its first row, such as 0,1,2, is a header.")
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
        None,
        "Your own search: a function (observation, point, k) that lists actions.",
        needs=Needs.ONE_AGENT,
    )


class RandomPicks(NamedTuple):
    """Rows [B] that get a random candidate. Left to the critic, a random point need not explore."""

    chosen: Array
    uniform: Array


@dataclass(frozen=True)
class Chooser:
    critic: Wiring
    search: Search

    @property
    def is_pure(self) -> bool:
        """Whether the search is arithmetic alone, with no index or code of the user's."""
        return isinstance(self.search, GridSearch | ExactSearch)

    def best(
        self, critic: Weights, seen: Array, query: Query, picks: RandomPicks | None = None
    ) -> tuple[Array, Array]:
        """Return the embedding [B, A] of the best-rated candidate, and what to send for it."""
        units, sent = self.search(query)
        k = units.shape[1]
        if k == 1:
            return units[:, 0], sent[:, 0]
        values = self.critic.apply_split(critic, seen[:, None], units)[..., 0]
        places = values.argmax(1)
        if picks is not None:
            drawn = (k * picks.uniform).astype(places.dtype) % k
            places = namespace(values).where(picks.chosen, drawn, places)
        return taken(units, places[:, None, None])[:, 0], taken(sent, places[:, None, None])[:, 0]

    def __call__(
        self,
        weights: Weights,
        seen: Array,
        raw: Array,
        point: Array,
        picks: RandomPicks | None = None,
    ) -> tuple[Array, Array]:
        """Call `best` with a policy's weights."""
        query = Query(point, raw, np.ones(len(point), bool))
        return self.best(critic_weights(weights), seen, query, picks)


def critic_weights(weights: Weights) -> Weights:
    return {name.removeprefix(PREFIX): w for name, w in weights.items() if name.startswith(PREFIX)}
