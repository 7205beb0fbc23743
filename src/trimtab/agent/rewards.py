"""Scales rewards for a learner, and converts its values back to the user's units."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from trimtab.agent.reward_statistics import RewardStatistics
from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.types import Array, Metrics, Transition, Tree, Units


@dataclass(frozen=True)
class RewardScaler:
    discount: float
    shape: tuple[int, ...]
    """The shape of one row's reward. Each agent of a team has its own units."""
    fixed: Units | None = None
    """Units that replace the running statistics, when the user has given the range of values."""
    is_finite: bool = False
    """Whether a time limit ends the task, as it does for a policy that has a clock."""
    terminal_floor: float | None = setting(
        None,
        "Learn as if a termination paid at least this, so that a fine does not stop all tries.",
        least=-1e30,
        most=1e30,
    )
    standardize_rewards: bool = setting(
        False, "Learn from rewards in units that follow the recent ones.", shapes_weights=True
    )
    reward_scale: float = setting(
        1.0,
        "Multiplies rewards for learning, if they are not standardized.",
        above=0,
        tunable=True,
        idle_if={"standardize_rewards": [True]},
    )

    @property
    def adapts(self) -> bool:
        return self.standardize_rewards and not self.fixed

    def init(self) -> Tree:
        if not self.adapts:
            return ()
        return jax.tree.map(lambda x: np.full(self.shape + x.shape, x), RewardStatistics.empty())

    def observe(self, state: Tree, block: Transition, valid: Array) -> Tree:
        """Update the statistics with a block's rewards where `valid` [T, E, *shape] is true."""
        merge = partial(RewardStatistics.merge, discount=self.discount)
        merge = jax.vmap(merge, (0, 1, 1, 1, 1)) if self.shape else merge
        block = self._restated(block)
        rows = self.reward_scale * block.reward, block.terminated, block.truncated, valid
        return merge(state, *(each.reshape((-1, *self.shape)) for each in rows))

    def scaled(self, state: Tree, rows: Transition) -> Transition:
        """Return single-step rows with their rewards in the learner's units."""
        rows = self._restated(rows)
        reward = self.reward_scale * rows.reward
        if self.adapts:
            reward = state.standardized(reward, rows.terminated, rows.truncated)
        elif self.fixed:
            lost = jnp.where(rows.terminated, 1, 1 - self.discount)
            reward = (reward - self.fixed.offset * lost) / self.fixed.scale
        return rows._replace(reward=reward)

    def units(self, state: Tree) -> Units:
        """Return the offset and scale of a learner's values, as applied after `reward_scale`."""
        return Units(state.offsets[..., 2], state.scale) if self.adapts else self.fixed or Units()

    def has_terminated(self, state: Tree) -> Array:
        """Return whether any episode has terminated. Without statistics, assume that one has."""
        return state.has_terminated if self.adapts else True

    def value(self, state: Tree, learned: Array) -> Array:
        """Convert a learner's value to the user's units."""
        offset, scale = self.units(state)
        return (offset + scale * learned) / self.reward_scale

    def logged(self, state: Tree, metrics: Metrics, is_squared: bool) -> Metrics:
        """Convert an off-policy learner's metrics to the user's units (a team's mean units).

        `is_squared` says that the critic's loss is a squared error.
        """
        offset, scale = (jnp.mean(each) / self.reward_scale for each in self.units(state))
        forms = {"q": (offset, scale), "actor_loss": (-offset, scale), "temperature": (0, scale)}
        forms |= {"critic_loss": (0, scale**2)} if is_squared else {}

        def converted(value: Array, shift: Array, factor: Array) -> Array:
            # Clip, so that an overflow caused by large units is not mistaken for divergence.
            within = jnp.clip(shift + jnp.minimum(factor, 1e35) * value, -1e35, 1e35)
            return jnp.where(jnp.isfinite(value), within, value)

        return metrics | {k: converted(v, *forms[k]) for k, v in metrics.items() if k in forms}

    def _restated(self, rows: Transition) -> Transition:
        if self.terminal_floor is not None:
            floor = jnp.where(rows.terminated, self.terminal_floor, -np.inf)
            rows = rows._replace(reward=jnp.maximum(rows.reward, floor))
        ended = rows.terminated | rows.truncated
        return rows._replace(terminated=ended) if self.is_finite else rows
