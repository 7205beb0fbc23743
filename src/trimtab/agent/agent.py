"""One seed's agent. Every loop drives it the same way: plan, act for a block, learn."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.protocols import Explorer, Layer, Learner, Replay, forward
from trimtab.core.randomness import Stream, generator, key_for, key_table
from trimtab.core.types import Array, Clock, Metrics, Spec, Transition, Tree, Weights, clip
from trimtab.nets.layers import Standardize
from trimtab.nets.moments import Moments


class AgentState(NamedTuple):
    keys: Array
    learner: Tree
    moments: Moments
    explorers: tuple[Tree, ...]
    rows: Tree
    """Replay's ring [ticks, E, ...]."""


class Plan(NamedTuple):
    """All that acting needs for one block, so that it can run in NumPy with no call to JAX."""

    weights: Weights
    noise: Array
    """[T, E, A] standard normal, for the learner's own sampling."""
    actuator_noise: Tree
    draws: tuple[Tree, ...]
    """One tree for each explorer."""


@dataclass(frozen=True)
class Agent:
    spec: Spec
    learner: Learner
    replay: Replay
    explorers: tuple[Explorer, ...]
    normalize_observations: bool = setting(False, "Standardize observations by running statistics.")
    observation_clip: float = setting(10.0, "The bound of standardized observations.", above=0)
    reward_scale: float = setting(1.0, "Multiplies rewards for learning, not in reports.", above=0)
    actuator_noise: float = setting(
        0.0, "σ of a noise on training actions that the learner is not told of.", least=0
    )

    def init(self, seed: int) -> AgentState:
        """The first state, as NumPy arrays. Replay's pages take no memory until they are used."""
        rng = generator(seed, Stream.INIT)
        learner = self.learner.init(rng)
        weights = self.learner.weights(learner)
        block = self.empty_block()
        extras = jax.eval_shape(self.learner.annotate, learner, block)[1]
        rows = jax.tree.map(
            lambda column: np.zeros((self.replay.ticks, *column.shape[1:]), column.dtype),
            block._replace(extras=extras),
        )
        explorers = tuple(explorer.init(weights, rng) for explorer in self.explorers)
        moments = Moments.empty((self.spec.observations,))
        return AgentState(key_table(seed), learner, moments, explorers, rows)

    def empty_block(self) -> Transition:
        def zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
            return np.zeros((self.replay.block, self.spec.envs, *shape), dtype)

        return Transition(
            observation=zeros(self.spec.observations),
            action=zeros(self.spec.actions),
            reward=zeros(),
            next_observation=zeros(self.spec.observations),
            terminated=zeros(dtype=bool),
            truncated=zeros(dtype=bool),
            position=zeros(dtype=np.int32),
        )

    def empty_tally(self) -> np.ndarray:
        """The sum of each of the learner's metrics, then the number of updates in those sums."""
        return np.zeros(len(self.learner.metrics) + 1, np.float32)

    def start(self) -> tuple[Tree, ...]:
        """What `act` carries from step to step, before the first."""
        return tuple(explorer.start() for explorer in self.explorers)

    def plan(self, state: AgentState, clock: Clock) -> Plan:
        key = key_for(state.keys, Stream.ACT, clock.tick)
        own_key, *keys = jax.random.split(key, len(self.explorers) + 1)
        weights, draws = self.learner.weights(state.learner), []
        for explorer, own, key in zip(self.explorers, state.explorers, keys, strict=True):
            weights, drawn = explorer.plan(own, weights, key, clock)
            draws.append(drawn)
        shape = (2, self.replay.block, self.spec.envs, self.spec.actions)
        noise, shake = jax.random.normal(own_key, shape)
        shake = self.actuator_noise * shake if self.actuator_noise else ()
        return Plan(weights | self._statistics(state), noise, shake, tuple(draws))

    def act(
        self, plan: Plan, t: Array, carry: tuple[Tree, ...], observation: Array, position: Array
    ) -> tuple[Array, Array, tuple[Tree, ...]]:
        """Step t of a block: the action to record [E, A], the action to send, and the carry."""
        observation = forward(self._preprocessing, plan.weights, observation)
        action = self.learner.propose(plan.weights, observation, plan.noise[t])
        carried = []
        for explorer, own, draws in zip(self.explorers, carry, plan.draws, strict=True):
            action, own = explorer.act(action, own, draws, t, position)
            carried.append(own)
        # A critic must see the action that was applied; a policy gradient, the one that was drawn.
        if not self.learner.on_policy:
            action = clip(action, 1)
        sent = clip(action, 1) + plan.actuator_noise[t] if self.actuator_noise else action
        return action, sent, tuple(carried)

    def learn(
        self, state: AgentState, block: Transition, clock: Clock, updates: Array, tally: Array
    ) -> tuple[AgentState, Array]:
        """Records a block [T, E, ...], makes that many updates, and adds them to the tally."""
        state = self._record(state, block, clock)
        drawn = self.replay.draw(state.rows, key_for(state.keys, Stream.SAMPLE, clock.tick), clock)

        def update(index: Array, carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
            learner, tally = carry
            now = clock._replace(update=clock.update + index)
            batch = self._normalized(state, self.replay.read(state.rows, drawn[index]))
            key = key_for(state.keys, Stream.UPDATE, now.update)
            learner, _, metrics = self.learner.update(learner, batch, key, now)
            added = tally + jnp.stack([*(metrics[name] for name in self.learner.metrics), 1.0])
            # A tally freezes at its first non-finite entry, which is then known as the cause.
            return learner, jnp.where(jnp.isfinite(tally).all(), added, tally)

        learner, tally = jax.lax.fori_loop(0, updates, update, (state.learner, tally))
        state = self._adapt(state._replace(learner=learner), block, drawn[0], clock)
        # Statistics move last, so that a block is learned from as it was seen when acting.
        if self.normalize_observations:
            moments = state.moments.merge(block.observation, block.position >= 0)
            state = state._replace(moments=moments)
        return state, tally

    @property
    def policy(self) -> tuple[Layer, ...]:
        """The layers from a raw, flat observation to the noise-free action."""
        return (*self._preprocessing, *self.learner.policy)

    def policy_weights(self, state: AgentState) -> dict[str, np.ndarray]:
        """A copy on the host. A view would keep the next block from reusing the buffers."""
        on_host = state._replace(moments=jax.tree.map(np.array, state.moments))
        weights = self.learner.weights(state.learner) | self._statistics(on_host)
        return {name: np.array(array) for name, array in weights.items()}

    def gauges(self, state: AgentState) -> Metrics:
        pairs = zip(self.explorers, state.explorers, strict=True)
        return {k: float(v) for explorer, own in pairs for k, v in explorer.gauges(own).items()}

    @cached_property
    def _preprocessing(self) -> tuple[Standardize, ...]:
        layer = Standardize("observation", self.observation_clip)
        return (layer,) if self.normalize_observations else ()

    def _statistics(self, state: AgentState) -> Weights:
        if not self.normalize_observations:
            return {}
        return self._preprocessing[0].weights(state.moments.mean, state.moments.scale)

    def _normalized(self, state: AgentState, rows: Tree) -> Tree:
        statistics = self._statistics(state)
        return rows._replace(
            observation=forward(self._preprocessing, statistics, rows.observation),
            next_observation=forward(self._preprocessing, statistics, rows.next_observation),
        )

    def _record(self, state: AgentState, block: Transition, clock: Clock) -> AgentState:
        block = block._replace(reward=self.reward_scale * block.reward)
        learner, extras = self.learner.annotate(state.learner, self._normalized(state, block))
        cursor = clock.tick % self.replay.ticks
        rows = jax.tree.map(
            lambda ring, new: jax.lax.dynamic_update_slice_in_dim(ring, new, cursor, axis=0),
            state.rows,
            block._replace(extras=extras),
        )
        return state._replace(learner=learner, rows=rows)

    def _adapt(
        self, state: AgentState, block: Transition, drawn: Array, clock: Clock
    ) -> AgentState:
        def actions(weights: Weights) -> Array:
            batch = self._normalized(state, self.replay.read(state.rows, drawn))
            return forward(self.learner.policy, weights, batch.observation)

        weights = self.learner.weights(state.learner)
        keys = jax.random.split(key_for(state.keys, Stream.ADAPT, clock.tick), len(self.explorers))
        explorers = tuple(
            explorer.adapt(own, weights, actions, block, key, clock)
            for explorer, own, key in zip(self.explorers, state.explorers, keys, strict=True)
        )
        return state._replace(explorers=explorers)
