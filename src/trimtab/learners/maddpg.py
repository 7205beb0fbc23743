"""MADDPG (Lowe et al. 2017), and MATD3 (Ackermann et al. 2019), which adds TD3's three changes.

Actor i sees its own observation, and critic i all observations and actions. The N agents are an
axis of every array. A batch's reward and discount are [B, N], and `extras` marks who was present.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.protocols import Layer, Presets, forward
from trimtab.core.types import (
    Array,
    Batch,
    Clock,
    Metrics,
    Transition,
    Tree,
    Units,
    Weights,
    namespace,
)
from trimtab.learners.td3 import AS_DDPG, TD3, TD3State
from trimtab.nets.layers import Activation, init_layers
from trimtab.nets.network import Trainable, soft_update
from trimtab.spaces.roster import Group

_PAPER: dict[str, Any] = {
    "steps": 1_500_000,
    "hidden": (64, 64),
    "learning_rate": 1e-2,
    "discount": 0.95,
    "tau": 0.01,
    "batch_size": 1_024,
    "max_grad_norm": 0.5,
    "updates_per_step": 0.01,
    "block": lambda job: max(100 // job.envs, 1),
    "warmup": 25_600,
    "saturation_penalty": 1e-3,
}
_FAST: dict[str, Any] = {
    **_PAPER,
    "steps": 300_000,
    "envs": 8,
    "learning_rate": 2e-3,
    "rate_schedule": "cosine",
    "final_rate": 0.1,
    "tau": 0.02,
    "batch_size": 256,
    "updates_per_step": 0.2,
    "block": lambda job: max(50 // job.envs, 1),
    "replay.recency": 1.5,
    "warmup": lambda job: min(5_000, job.steps // 20),
    "normalize_observations": True,
    "noise.scale": 0.3,
    "n_step": 3,
}


@dataclass(frozen=True)
class Actors:
    """All actors as one layer, from the joint observation to the joint action."""

    groups: tuple[Group, ...]
    layers: tuple[tuple[Layer, ...], ...]

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        raise TypeError("Each agent's weights are drawn by the learner.")

    def __call__(self, weights: Weights, x: Array) -> Array:
        pairs = enumerate(zip(self.layers, self.observations(x), strict=True))
        actions = [
            forward(layers, self.of_group(weights, index), seen).reshape((len(x), -1))
            for index, (layers, seen) in pairs
        ]
        return namespace(x).concatenate(actions, axis=-1)

    def observations(self, joint: Array) -> Iterator[Array]:
        """Split the joint observation into one array [B, n, D] for each group of n agents."""
        start = 0
        for agents, size, _ in self.groups:
            yield joint[:, start : (start := start + agents * size)].reshape((-1, agents, size))

    @staticmethod
    def of_group(weights: Weights, index: int) -> Weights:
        prefix = f"group{index}."
        return {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}

    @staticmethod
    def joined(groups: Tree) -> Weights:
        return {f"group{i}.{name}": w for i, own in enumerate(groups) for name, w in own.items()}


@dataclass(frozen=True)
class MATD3(TD3):
    groups: tuple[Group, ...] = ()

    centralized = True
    presets: ClassVar[Presets] = {"paper": _PAPER, "fast": _FAST}

    @cached_property
    def actors(self) -> Actors:
        heads = (self.actor.head("action", group.actions) for group in self.groups)
        policies = tuple((*self.actor.layers, head, Activation("tanh")) for head in heads)
        return Actors(self.groups, policies)

    @cached_property
    def policy(self) -> tuple[Layer, ...]:
        return (self.actors,)

    def init(self, rng: np.random.Generator) -> TD3State:
        actors: Tree = tuple(
            _stacked([self.actor.trainable(init_layers(layers, rng, size)) for _ in range(agents)])
            for (agents, size, _), layers in zip(self.groups, self.actors.layers, strict=True)
        )
        team = range(sum(group.agents for group in self.groups))
        critics = _stacked([self.critic.trainable(self.critic.init(rng, self.spec)) for _ in team])
        targets = Actors.joined(actor.weights for actor in actors)
        return TD3State(actors, critics, targets, critics.weights, np.float32(0))

    def weights(self, state: TD3State) -> Weights:
        return Actors.joined(actor.weights for actor in state.actor)

    def exported(self, weights: Weights) -> list[tuple[Sequence[Layer], Weights]]:
        return [
            (layers, jax.tree.map(itemgetter(seat), Actors.of_group(weights, index)))
            for index, layers in enumerate(self.actors.layers)
            for seat in range(self.groups[index].agents)
        ]

    def annotate(self, state: TD3State, block: Transition) -> tuple[TD3State, Array]:
        return state, block.info

    def update(
        self, state: TD3State, batch: Batch, key: Array, clock: Clock
    ) -> tuple[TD3State, Array, Metrics]:
        next_action, present = self.target_action(state, batch, key), batch.extras.T

        def fit(critics: Trainable, targets: Tree, own: dict[str, Tree]) -> Tree:
            seen = batch._replace(**own)
            return self.critic.fit(critics, targets, seen, next_action, clock.progress)

        by_agent = {
            "reward": batch.reward.T,
            "discount": batch.discount.T,
            "weight": batch.weight * present,
            "units": Units(*(jnp.broadcast_to(each, len(present)) for each in batch.units)),
        }
        critics, errors, loss, q = jax.vmap(fit)(state.critics, state.target_critics, by_agent)
        state = self._update_actor_if_due(state._replace(critics=critics), batch, clock)
        metrics = {"critic_loss": loss.mean(), "actor_loss": state.actor_loss, "q": q.mean()}
        return state, (present * errors).max(0), metrics

    def _update_actor_and_targets(self, state: TD3State, batch: Batch, clock: Clock) -> TD3State:
        results, first, column = [], 0, 0
        for index, observations in enumerate(self.actors.observations(batch.observation)):
            agents, _, size = self.groups[index]
            own = slice(first, first + agents)
            of_everyone = state.critics.weights, batch.extras.T
            critics, present = jax.tree.map(itemgetter(own), of_everyone)
            # `slots` [n, A, all A] puts each agent's action into its place in the joint action.
            rows = np.eye(agents * size, self.spec.actions, column, np.float32)
            slots = rows.reshape(agents, size, -1)
            by_agent = state.actor[index], critics, observations, present, slots
            improve = partial(self._improve, self.actors.layers[index], batch, clock)
            results.append(jax.vmap(improve, [(0, 0, 1, 0, 0)])(by_agent))
            first, column = first + agents, column + agents * size
        actors: Tree = tuple(actor for actor, _ in results)
        loss = jnp.concatenate([losses for _, losses in results]).mean()
        online = Actors.joined(actor.weights for actor in actors), state.critics.weights
        targets = state.target_actor, state.target_critics
        target_actor, target_critics = soft_update(targets, online, self.tau)
        return TD3State(actors, state.critics, target_actor, target_critics, loss)

    def _improve(
        self, layers: tuple[Layer, ...], batch: Batch, clock: Clock, own: Tree
    ) -> tuple[Trainable, Array]:
        """Take a gradient step for one actor. The other agents keep their actions from replay."""
        actor, critics, observation, present, slot = own

        def actor_loss(weights: Weights) -> Array:
            unsquashed = forward(layers[:-1], weights, observation)
            joint = batch.action * (1 - slot.sum(0)) + jnp.tanh(unsquashed) @ slot
            value = self.critic.first_value(critics, batch.observation, joint)
            return (batch.actor_weight * present * (self.penalty(unsquashed) - value)).mean()

        loss, gradient = jax.value_and_grad(actor_loss)(actor.weights)
        return self.actor.descend(actor, gradient, clock.progress), loss


class MADDPG(MATD3):
    """MATD3 without twin critics, delayed policy updates or target smoothing."""

    presets: ClassVar[Presets] = {name: {**own, **AS_DDPG} for name, own in MATD3.presets.items()}


def _stacked(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
