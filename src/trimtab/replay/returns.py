"""n-step returns: a window of rows is read, then folded into one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Needs, Settings, setting
from trimtab.core.types import Array, Batch, Transition
from trimtab.replay.rows import Store, take

LONGEST = 100
"""The most rows in a window."""


class Window(NamedTuple):
    rows: Transition
    """[B, n, ...] the n rows that start at each drawn row."""
    within: Array
    """[B, n] false past the episode's end or the newest row."""


@dataclass(frozen=True)
class Returns:
    discount: float
    n_step: int = setting(1, "Rewards summed before a value is looked up.", least=1, most=LONGEST)
    decide_every: int = setting(
        1,
        "Hold each action of training this long, and learn from it as one step. "
        "The policy still acts at every step.",
        least=1,
        most=LONGEST,
        needs=Needs.SIMULATOR | Needs.ONE_AGENT,
    )

    @staticmethod
    def implied(settings: Settings) -> dict[str, int]:
        return {"n_step": 1} if settings["decide_every"] > 1 else {}

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        if (n := settings["n_step"]) * (held := settings["decide_every"]) > LONGEST:
            yield f"n_step ({n}) times decide_every ({held}) is limited to {LONGEST}."
        has_episodes = settings["demonstrations.load"] or settings["hindsight.kind"] != "none"
        if settings["decide_every"] > 1 and (has_episodes or settings.job.picture_side):
            yield "decide_every does not apply with pictures, hindsight or demonstrations."

    def window(self, store: Store, numbers: Array) -> Window:
        first, ahead = numbers[:, None], np.arange(self.n_step * self.decide_every)
        if self.decide_every > 1:  # Go back to the decision, unless the ring has lost it.
            since = take(store.rows.position, first) % self.decide_every
            first = store.shifted(first, -jnp.minimum(since, store.rows_before(first)))
        rows = store.rows._replace(pictures=())  # Pictures are read later, at the two ends only.
        if len(ahead) == 1:
            return Window(take(rows, first), jnp.ones(first.shape, bool))
        return Window(take(rows, store.shifted(first, ahead)), store.same_episode(first, ahead))

    def fold(self, window: Window) -> tuple[Batch, Array]:
        """Fold windows into a batch. Also return how many rows [B] each used after its first."""
        rows, within = window
        first = jax.tree.map(lambda field: field[:, 0], rows)
        reward, successor, ended = first.reward, first.next_observation, first.terminated
        # A relabeled goal, or one agent of a team, can end before the episode does.
        closed = (rows.terminated | rows.truncated).reshape((*within.shape, -1)).any(-1)
        taken, last = within[:, 0], jnp.zeros(len(within), np.int32)
        discount: Array = self.discount
        for step in range(1, within.shape[1]):
            taken &= within[:, step] & ~closed[:, step - 1]
            each = taken.reshape((-1,) + (1,) * (reward.ndim - 1))
            reward += jnp.where(each, discount * rows.reward[:, step], 0)
            successor = jnp.where(taken[:, None], rows.next_observation[:, step], successor)
            discount = jnp.where(each, discount * self.discount, discount)
            ended |= each & rows.terminated[:, step]
            last += taken
        discount = jnp.where(ended, 0.0, discount)
        batch = Batch(first.observation, first.action, reward, successor, discount, first.extras)
        return batch, last
