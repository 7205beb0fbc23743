"""One seed's agent. Every loop drives it the same way: plan, act for a block, learn."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from trimtab.agent.forgetting import Forgetting
from trimtab.agent.penalties import Penalties
from trimtab.agent.preprocessor import Preprocessor, PreprocessorState
from trimtab.agent.reward_statistics import SIGHTINGS
from trimtab.agent.rewards import RewardScaler
from trimtab.agent.teaching import Teaching
from trimtab.core.backend import jax, jnp
from trimtab.core.fields import Needs, setting
from trimtab.core.protocols import Explorer, Layer, Learner, Replay, Scaling, forward, unscaled
from trimtab.core.randomness import Stream, generator, key_for, key_table
from trimtab.core.types import (
    Array,
    Clock,
    Metrics,
    ReplayState,
    Spec,
    Transition,
    Tree,
    Weights,
    clip,
)
from trimtab.explore.holding import Holding
from trimtab.nets import compiler
from trimtab.nets.chooser import RandomPicks
from trimtab.nets.convolution import BFLOAT16
from trimtab.nets.critic import Critic
from trimtab.nets.hybrid import with_gumbel
from trimtab.nets.kernels.calls import allowing, can_run
from trimtab.nets.kernels.fusing import fusing
from trimtab.nets.layers import Columns
from trimtab.nets.network import networks_of
from trimtab.spaces.groups import Groups

MOST_COUNTED, USUAL_BLOCK = 500_000, 32
"""The most rows of given episodes that statistics are taken from, and a usual block's rows."""


class AgentState(NamedTuple):
    keys: Array
    learner: Tree
    moments: Tree
    rewards: Tree
    explorers: tuple[Tree, ...]
    stores: ReplayState
    encoder: Tree
    multipliers: Tree = ()
    teacher: Tree = ()
    """The state of a teacher's stages."""

    @property
    def preprocessing(self) -> PreprocessorState:
        return PreprocessorState(self.moments, self.encoder)

    def without_rows(self) -> "AgentState":
        """Return the state without the stores that are too large to copy at every save."""
        return self._replace(stores=ReplayState((), (), self.stores.own))


class Plan(NamedTuple):
    """All that acting needs for one block, so that it can run in NumPy with no call to JAX."""

    weights: Weights
    noise: Array
    """[T, E, A] for the learner's own sampling: standard normal, and for options Gumbel."""
    actuator_noise: Tree
    draws: tuple[Tree, ...]
    """One tree for each explorer."""


@dataclass(frozen=True)
class ActorLearner:
    spec: Spec
    learner: Learner
    replay: Replay
    explorers: tuple[Explorer, ...]
    preprocessor: Preprocessor
    scaler: RewardScaler
    holding: Holding | None = None
    penalties: Penalties | None = None
    forgetting: Forgetting | None = None
    teaching: Teaching | None = None
    setpoints: tuple[int, ...] = ()
    """Columns of the observation. Values do not learn from a row in which one of them steps."""
    actuator_noise: float = setting(
        0.0,
        "σ of a noise on training actions that the learner is not told of.",
        least=0,
        needs=Needs.SIMULATOR | Needs.CONTINUOUS,
    )
    mixed_precision: bool = setting(False, "On a GPU, multiply in bfloat16 while learning.")
    c_kernels: bool = setting(
        True, "On a CPU, learn and act with trimtab's own kernels.", adjustable=True
    )
    bfloat16_kernels: bool = setting(
        False,
        "The C kernels multiply wide layers in bfloat16, on processors where that is faster.",
        idle_if={"c_kernels": [False]},
    )

    def init(self, seed: int) -> AgentState:
        """Return the first state, as NumPy arrays."""
        rng = generator(seed, Stream.INIT)
        learner = self.learner.init(rng)
        weights = self.learner.weights(learner)
        preprocessing = self.preprocessor.init(rng, self.learner)
        rewards = self.scaler.init()
        first = learner, preprocessing, self.empty_block()
        block = jax.eval_shape(partial(self._annotated, unscaled), *first)[1]
        stores = self.replay.init(block)
        explorers = tuple(explorer.init(weights, rng) for explorer in self.explorers)
        moments, rewards = self._with_given(preprocessing.moments, rewards)
        parts = learner, moments, rewards, explorers, stores, preprocessing.encoder
        multipliers = self.penalties.init() if self.penalties else ()
        teacher = self.teaching.init(self.spec.envs) if self.teaching else ()
        return AgentState(key_table(seed), *parts, multipliers, teacher)

    @property
    def block(self) -> int:
        return self.replay.block

    def updates_between(self, before: int, after: int) -> int:
        return self.replay.updates_between(before, after)

    def empty_block(self) -> Transition:
        return blank_block(self.block, self.spec)

    def empty_sums(self) -> np.ndarray:
        """Return zeros for the sum of each of the learner's metrics, and the count of updates."""
        return np.zeros(len(self.learner.metrics) + 1, np.float32)

    def start(self) -> tuple[Tree, ...]:
        """Return the first value of what `act` carries from step to step."""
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
        noise = with_gumbel(noise, self.spec)
        if self.holding:
            noise, draws = self.holding((noise, draws), clock.tick)
        shake = self.actuator_noise * shake if self.actuator_noise else ()
        weights = weights | self.preprocessor.weights(state.preprocessing)
        return Plan(weights, noise, shake, tuple(draws))

    def act(
        self, plan: Plan, t: Array, carry: tuple[Tree, ...], observation: Array, position: Array
    ) -> tuple[Array, Array, tuple[Tree, ...]]:
        """Act at step t of a block. Return the actions [E, A] to record and to send, and carry."""
        public = self.preprocessor.layout.public(observation)
        seen = forward(self.preprocessor.layers, plan.weights, public)
        action = self.learner.propose(plan.weights, seen, plan.noise[t])
        carried = []
        for explorer, own, draws in zip(self.explorers, carry, plan.draws, strict=True):
            action, own = explorer.act(action, own, draws, t, position)
            carried.append(own)
        if (self.explorers and self.spec.choices) or self.spec.mask is not None:
            action = self._groups.hardened(action, self.spec.mask_in(seen))
        # A critic must see the action that was applied; a policy gradient, the one that was drawn.
        if not self.learner.on_policy:
            action = clip(action, 1)
        if focus := self.preprocessor.focus:
            action = focus({}, action)
        sent = clip(action, 1) + plan.actuator_noise[t] if self.actuator_noise else action
        if chooser := self.learner.chooser:
            pairs = zip(self.explorers, plan.draws, strict=True)
            chosen = sum(explorer.is_random(draws, t) for explorer, draws in pairs) > 0
            # The later digits of a normal number are uniform.
            picks = RandomPicks(chosen, 16 * plan.noise[t, :, 0] % 1)
            action, sent = chooser(plan.weights, seen, observation, action, picks)
        return action, sent, tuple(carried)

    def learn(
        self, state: AgentState, block: Transition, clock: Clock, updates: Array, sums: Array
    ) -> tuple[AgentState, Array]:
        """Record a block [T, E, ...], make that many updates, and add their metrics to `sums`."""
        if self.teaching:
            teacher, block = self.teaching.labeled(state.teacher, block)
            state = state._replace(teacher=teacher)
        shown = self._as_shown(self.preprocessor.layout.set_apart(block))
        rewards = self._count_rewards(state.rewards, shown)
        state = state._replace(rewards=rewards)
        if self.penalties:
            state = state._replace(multipliers=self.penalties.observe(state.multipliers, shown))
        scaled = partial(self._scaled, state)
        with self._arithmetic():
            learner, block = self._annotated(scaled, state.learner, state.preprocessing, block)
        stores = self.replay.record(state.stores, block, clock)
        drawn = self.replay.draw(stores, key_for(state.keys, Stream.SAMPLE, clock.tick), clock)
        if self.spec.gaps:  # A whole group of agents may not have appeared yet.
            updates *= self.replay.found_rows(stores, drawn)

        def pick(index: Array) -> tuple[Tree, Clock]:
            return _row(drawn, index), clock._replace(update=clock.update + index)

        state = state._replace(learner=learner, stores=stores)
        state, sums = self._updated(state, pick, updates, sums)
        state = self._adapt(state, block, _row(drawn, 0), clock)
        # Statistics move last, so that a block is learned from as it was seen when acting.
        return state._replace(moments=self._count_observations(state.moments, shown)), sums

    def learn_offline(
        self, state: AgentState, first: Array, updates: Array, horizon: int
    ) -> tuple[AgentState, Array]:
        """Make that many updates from number `first` on, with no new rows. Return their sums."""

        def pick(index: Array) -> tuple[Tree, Clock]:
            now = Clock(0, first + index, jnp.minimum((first + index) / float(horizon), 1))
            key = key_for(state.keys, Stream.SAMPLE, now.update)
            return _row(self.replay.draw(state.stores, key, now), 0), now

        return self._updated(state, pick, updates, self.empty_sums())

    def from_raw(self, layers: Sequence[Layer]) -> tuple[Layer, ...]:
        """Make a learner's layers begin at the public part of a raw, flat observation."""
        own = [layer for layer in layers if not isinstance(layer, Columns)]
        return (*self.preprocessor.layers, *own, *filter(None, [self.preprocessor.focus]))

    @property
    def replay_bytes(self) -> int:
        row = jax.tree.map(lambda field: field[:1, :1], self.empty_block())
        kept = self.replay.kept(self.preprocessor.layout.set_apart(row))
        return self.replay.size * sum(field.nbytes for field in jax.tree.leaves(kept))

    @property
    def multiplications(self) -> int:
        """Roughly how many multiplications the policy makes for one action."""
        weights = self.learner.weights(self.learner.init(np.random.default_rng(0)))
        total = sum(array.size for array in weights.values())
        if encoder := self.preprocessor.encoder:
            total += encoder.layout.stack * encoder.layout.pixels * encoder.layer.channels
        return total

    @property
    def compiler_options(self) -> dict[str, str | bool]:
        if self.preprocessor.encoder:
            return compiler.for_convolutions()
        widths = [n for each in networks_of(self.learner) for n in each.hidden]
        outputs = self.replay.batch_size * max([self.spec.observations, *widths])
        is_small = outputs <= compiler.MOST_UNSHARED
        return compiler.beside_kernels() if is_small and self.c_kernels and can_run() else {}

    def policy_weights(self, state: AgentState) -> dict[str, np.ndarray]:
        """Copy the weights to the host. A view would keep the next block from reusing buffers."""
        preprocessing = PreprocessorState(jax.tree.map(np.array, state.moments), state.encoder)
        weights = self.learner.weights(state.learner) | self.preprocessor.weights(preprocessing)
        weights |= self.preprocessor.trained_range(preprocessing.moments) or self._logged_range
        return {name: np.array(array) for name, array in weights.items()}

    def gauges(self, state: AgentState) -> Metrics:
        pairs = zip(self.explorers, state.explorers, strict=True)
        return {k: float(v) for explorer, own in pairs for k, v in explorer.gauges(own).items()}

    def _updated(
        self,
        state: AgentState,
        pick: Callable[[Array], tuple[Tree, Clock]],
        updates: Array,
        sums: Array,
    ) -> tuple[AgentState, Array]:
        """Make that many updates. `pick` gives the random numbers and the clock of each."""
        stores, rewards, scaled = state.stores, state.rewards, partial(self._scaled, state)
        units, has_terminated = self.scaler.units(rewards), self.scaler.has_terminated(rewards)

        def update(index: Array, carry: tuple[Tree, ...]) -> tuple[Tree, ...]:
            learner, encoder, own, sums = carry
            picked, now = pick(index)
            batch, numbers = self.replay.read(stores._replace(own=own), picked, now, scaled)
            batch = batch._replace(units=units, has_terminated=has_terminated)
            for column in self.setpoints:
                holds = batch.observation[:, column] == batch.next_observation[:, column]
                batch = batch._replace(weight=batch.weight * holds)
            batch = self.forgetting(batch) if self.forgetting else batch
            key = key_for(state.keys, Stream.UPDATE, now.update)
            with self._arithmetic():
                preprocessing = PreprocessorState(state.moments, encoder)
                (learner, errors, metrics), encoder = self.preprocessor.update(
                    self.learner, learner, preprocessing, batch, key, now
                )
            metrics = self._logged(rewards, metrics)
            added = sums + jnp.stack([*(metrics[name] for name in self.learner.metrics), 1.0])
            # The sums freeze once one is not finite, which is then known as the cause.
            sums = jnp.where(jnp.isfinite(sums).all(), added, sums)
            return learner, encoder, self.replay.update_priorities(own, numbers, errors), sums

        first = state.learner, state.encoder, stores.own, sums
        with allowing(self.c_kernels):
            learner, encoder, own, sums = jax.lax.fori_loop(0, updates, update, first)
        stores = stores._replace(own=own)
        return state._replace(learner=learner, encoder=encoder, stores=stores), sums

    @cached_property
    def _logged_range(self) -> Weights:
        """Offline, the data give the range of training even if no statistics are kept."""
        layout = self.preprocessor.layout
        if not (self.replay.is_offline and layout.numbers):
            return {}
        seen = [episode.observation for episode in self.replay.given]
        ends = np.array([(each.min(0), each.max(0)) for each in seen])
        extremes = np.array([ends[:, 0].min(0), ends[:, 1].max(0)])
        return self.preprocessor.named_range(extremes, extremes)

    @cached_property
    def _groups(self) -> Groups:
        return Groups(self.spec.choices)

    def _scaled(self, state: AgentState, rows: Transition) -> Transition:
        """Give rows of single steps the scaled and penalized rewards that the learner gets."""
        rows = self.scaler.scaled(state.rewards, rows)
        if not self.penalties:
            return rows
        return self.penalties.charged(state.multipliers, rows, self.scaler.adapts)

    def _annotated(
        self, scaled: Scaling, learner: Tree, preprocessing: PreprocessorState, block: Transition
    ) -> tuple[Tree, Transition]:
        """Show the learner a raw block. Return its state, and the block as replay takes it."""
        block = self.preprocessor.layout.set_apart(block)
        seen = self.preprocessor.prepared(preprocessing, scaled(block))
        learner, extras = self.learner.annotate(learner, seen)
        return learner, block._replace(extras=extras)

    def _as_shown(self, block: Transition) -> Transition:
        """Return the rows [T′, E, ...] that statistics are taken from."""
        variants = self.replay.variants(block._replace(pictures=()))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *variants)

    def _count_observations(self, moments: Tree, rows: Transition) -> Tree:
        with allowing(self.c_kernels):
            return moments and moments.merge(rows.observation, rows.position >= 0)

    def _count_rewards(self, rewards: Tree, rows: Transition) -> Tree:
        if not self.scaler.adapts:
            return rewards
        # A joint row's info says which of its agents were there.
        valid = rows.info > 0 if self.spec.rewards else rows.position >= 0
        return self.scaler.observe(rewards, rows, valid)

    def _with_given(self, moments: Tree, rewards: Tree) -> tuple[Tree, Tree]:
        """Add the episodes that replay begins with to the statistics, as if the run made them."""
        if not self.replay.given:
            return moments, rewards
        total = sum(len(episode.reward) for episode in self.replay.given)
        blocks = math.ceil(total / (self.replay.block * self.spec.envs))
        every = math.ceil(total / MOST_COUNTED)
        rows = jax.tree.map(
            lambda *fields: np.concatenate(fields)[::every, None].copy(),
            *(episode._replace(pictures=()) for episode in self.replay.given),
        )

        def count(moments: Tree, rewards: Tree, rows: Transition) -> tuple[Tree, Tree]:
            shown = self._as_shown(rows)
            for _ in range(SIGHTINGS):  # What the user gave is believed.
                rewards = self._count_rewards(rewards, shown)
            return self._count_observations(moments, shown), rewards

        moments, rewards = jax.device_get(jax.jit(count)(moments, rewards, rows))
        if self.replay.is_offline:  # An online run that starts from this one must not jolt them.
            blocks = math.ceil(total / USUAL_BLOCK)
            rewards = rewards and rewards._replace(blocks=np.uint32(blocks))
        return moments and moments._replace(blocks=np.uint32(blocks)), rewards

    def _logged(self, rewards: Tree, metrics: Metrics) -> Metrics:
        if self.learner.on_policy:  # Its losses are in units of its own.
            return metrics
        networks = networks_of(self.learner)
        has_atoms = any(isinstance(each, Critic) and each.atoms for each in networks)
        return self.scaler.logged(rewards, metrics, is_squared=not has_atoms)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        # Only the operands of products are rounded, so discounts and targets stay float32.
        rounding = jax.default_matmul_precision(BFLOAT16) if self.mixed_precision else nullcontext()
        with rounding, fusing(self.bfloat16_kernels) if self.c_kernels else nullcontext():
            yield

    def _adapt(self, state: AgentState, block: Transition, drawn: Tree, clock: Clock) -> AgentState:
        def actions(weights: Weights) -> Array:
            batch = self.replay.read(state.stores, drawn, clock)[0]
            seen = self.preprocessor.prepared(state.preprocessing, batch).observation
            return forward(self.learner.policy, weights, seen)

        weights = self.learner.weights(state.learner)
        keys = jax.random.split(key_for(state.keys, Stream.ADAPT, clock.tick), len(self.explorers))
        explorers = tuple(
            explorer.adapt(own, weights, actions, block, key, clock)
            for explorer, own, key in zip(self.explorers, state.explorers, keys, strict=True)
        )
        return state._replace(explorers=explorers)


def _row(tree: Tree, index: Array) -> Tree:
    return jax.tree.map(lambda array: array[index], tree)


def blank_block(steps: int, spec: Spec) -> Transition:
    def zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
        return np.zeros((steps, spec.envs, *shape), dtype)

    return Transition(
        observation=zeros(spec.observations),
        action=zeros(spec.actions),
        reward=zeros(*spec.rewards),
        next_observation=zeros(spec.observations),
        terminated=zeros(*spec.rewards, dtype=bool),
        truncated=zeros(*spec.rewards, dtype=bool),
        position=zeros(dtype=np.int32),
        info=zeros(spec.info),
    )
