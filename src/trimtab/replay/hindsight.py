"""Hindsight (Andrychowicz et al. 2017): learn as if what was achieved had been the goal."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Needs, Settings, setting
from trimtab.core.types import Array, Goals, Transition
from trimtab.replay.returns import Window
from trimtab.replay.rows import Store, below, take

CANDIDATES, LOOKAHEAD = 16, 4


@dataclass(frozen=True)
class Hindsight:
    goals: Goals
    kind: Literal["none", "future", "final", "episode"] = setting(
        "none",
        "Relabel with a goal achieved later in the episode, at its end, or at any time.",
        is_switch=True,
        needs=Needs.ONE_AGENT,
    )
    share: float = setting(0.8, "The chance that a row is relabeled.", above=0, most=1)
    moving: float = setting(
        0.0,
        "The share of a batch that is drawn from where the achieved goal is about to move.",
        least=0,
        most=1,
    )

    @staticmethod
    def refusals(settings: Settings) -> Iterator[str]:
        if settings["hindsight.kind"] != "none" and settings["action_repeat"] > 1:
            yield "Hindsight cannot recompute a reward that action_repeat has summed."

    def favoring_moves(self, store: Store, numbers: Array, key: Array) -> Array:
        """Pick rows [U, B] among candidates [U, B, K], a share of them by how far the goal moves.

        While an arm seldom touches its block, most rows would only teach that a block stays put.
        """
        ahead = jnp.where(store.same_episode(numbers, LOOKAHEAD), LOOKAHEAD, 0)
        later = take(store.rows.next_observation, store.shifted(numbers, ahead))
        moves = abs(self._achieved(later - take(store.rows.observation, numbers))).sum(-1)
        is_favored = np.arange(numbers.shape[1]) < self.moving * numbers.shape[1]
        picks = is_favored * jax.random.categorical(key, jnp.log(moves))
        return jnp.take_along_axis(numbers, picks[..., None], -1)[..., 0]

    def choose(self, store: Store, numbers: Array, uniform: Array) -> Array:
        """Pick a goal [B, G] from each row's own episode, as far as the store holds it."""
        ticks = after = store.rows_after(numbers)
        if self.kind != "final":
            before = store.rows_before(numbers) if self.kind == "episode" else 0
            ticks = below(uniform, before + after + 1) - before
        return self._achieved(take(store.rows.next_observation, store.shifted(numbers, ticks)))

    def relabel(self, window: Window, goal: Array, uniform: Array) -> Window:
        rows, within = window
        chosen = (uniform[:, None] < self.share) & within
        achieved = self._achieved(rows.next_observation)
        goal = jnp.broadcast_to(goal[:, None], achieved.shape)
        real_goal = rows.next_observation[..., self.goals.desired[-1]]
        # The real goal is judged too, as an end that it does not explain had another cause.
        (reward, _), (reached, explained) = self.goals.evaluator(
            jnp.stack([achieved, achieved]),
            jnp.stack([goal, real_goal]),
            jnp.stack([rows.info, rows.info]),
            jnp.stack([chosen, chosen & rows.terminated]),
        )
        relabeled = rows._replace(
            observation=self._aimed_at(rows.observation, goal, chosen),
            next_observation=self._aimed_at(rows.next_observation, goal, chosen),
            reward=jnp.where(chosen, reward, rows.reward),
            terminated=jnp.where(chosen, reached | (rows.terminated & ~explained), rows.terminated),
        )
        return Window(relabeled, within)

    def as_achieved(self, rows: Transition) -> Transition:
        """Return the rows [T, E, ...] with what each achieved as its goal."""
        goal, real = self._achieved(rows.next_observation), rows.position >= 0
        reward, terminated = self.goals.evaluator(goal, goal, rows.info, real)
        observation = self._aimed_at(rows.observation, goal, real)
        return rows._replace(observation=observation, reward=reward, terminated=terminated)

    def _achieved(self, observation: Array) -> Array:
        return observation[..., self.goals.achieved]

    def _aimed_at(self, observation: Array, goal: Array, chosen: Array) -> Array:
        observation = jnp.asarray(observation)
        for span in self.goals.desired:
            new = jnp.where(chosen[..., None], goal, observation[..., span])
            observation = observation.at[..., span].set(new)
        if self.goals.trends:  # The new goal has stood still.
            is_trend = np.isin(range(observation.shape[-1]), self.goals.trends)
            observation = jnp.where(chosen[..., None] & is_trend, 0, observation)
        return observation
