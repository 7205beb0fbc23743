"""Elite episodes: a second store, with one of the K best episodes in each column."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Needs, setting
from trimtab.core.sums import discounted_sums
from trimtab.core.types import Array, Transition
from trimtab.replay.rows import Store, below, take


class EliteState(NamedTuple):
    rows: Transition
    """[longest, K, ...] with position -1 past each episode's end."""
    lengths: Array
    """[K] the length of each episode, or 0 for a free column."""
    returns: Array
    running: Array
    """[E] the return so far of each training episode."""


@dataclass(frozen=True)
class Elite:
    longest: int
    loaded: Sequence[Transition]
    """The episodes, each [T, ...], that the store begins with."""
    episodes: int = setting(
        0,
        "Turns it on: how many of the best episodes to keep.",
        least=0,
        most=10_000,
        is_switch=True,
        needs=Needs.ONE_AGENT,
    )
    share: float = setting(0.25, "The share of each batch that comes from them.", least=0, most=1)
    load: tuple[str, ...] = setting(
        (), "Run folders or archives whose episodes to begin with.", is_path=True
    )

    def init(self, block: Transition) -> EliteState:
        shape = (self.longest, self.episodes)
        rows = jax.tree.map(lambda field: np.zeros(shape + field.shape[2:], field.dtype), block)
        rows.position[...] = -1
        best = sorted(self.loaded, key=lambda episode: -episode.reward.sum())[: self.episodes]
        for column, episode in enumerate(best):
            for field, values in zip(*map(jax.tree.leaves, (rows, episode)), strict=True):
                field[: len(values), column] = values
        lengths = (rows.position >= 0).sum(0, np.int32)
        running = np.zeros(block.reward.shape[1], np.float32)
        return EliteState(rows, lengths, rows.reward.sum(0), running)

    def admit(
        self, state: EliteState, ring: Store, block: Transition, numbers: Array
    ) -> EliteState:
        """Keep the block's finished episodes that beat kept ones. `numbers` are its ring rows."""
        returns = discounted_sums(state.running, block.reward, block.position > 0)
        offers = jnp.where(block.terminated | block.truncated, returns, -np.inf).ravel()

        def bids(state: EliteState) -> Array:
            return jnp.where(state.lengths > 0, state.returns, -np.inf)

        def replace_worst(carry: tuple[EliteState, Array]) -> tuple[EliteState, Array]:
            state, offers = carry
            best, worst = offers.argmax(), bids(state).argmin()
            length, steps = block.position.ravel()[best] + 1, np.arange(self.longest)
            episode = take(ring.rows, ring.shifted(numbers[best], steps - length + 1))
            episode = episode._replace(position=jnp.where(steps < length, steps, -1))
            state = state._replace(
                rows=jax.tree.map(lambda old, new: old.at[:, worst].set(new), state.rows, episode),
                lengths=state.lengths.at[worst].set(length),
                returns=state.returns.at[worst].set(offers[best]),
            )
            return state, offers.at[best].set(-np.inf)

        return jax.lax.while_loop(
            lambda carry: carry[1].max() > bids(carry[0]).min(),
            replace_worst,
            (state._replace(running=returns[-1]), offers),
        )[0]

    def pick(self, state: EliteState, uniform: Array) -> Array:
        """Turn uniform draws into row numbers, with every kept row equally likely."""
        ends = jnp.cumsum(state.lengths)
        place = below(uniform, jnp.maximum(ends[-1], 1))
        column = (ends[:-1] <= place[:, None]).sum(1)
        return (place - (ends - state.lengths)[column]) * self.episodes + column


def kept_episodes(state: EliteState) -> list[Transition]:
    """Copy the kept episodes to the host, best first."""
    rows, lengths, returns, _ = jax.tree.map(np.array, state)
    return [
        jax.tree.map(itemgetter((slice(lengths[column]), column)), rows)
        for column in np.argsort(-returns, kind="stable")
        if lengths[column]
    ]
