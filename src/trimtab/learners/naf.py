"""Normalized advantage functions (Gu et al. 2016): a Q that is quadratic in the action."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, Learner, Presets, forward
from trimtab.core.types import Array, Batch, Clock, Metrics, Weights
from trimtab.learners.presets import OFF_POLICY_FAST, OFF_POLICY_PAPER
from trimtab.nets.layers import Activation, Dense, init_layers
from trimtab.nets.losses import td_loss, td_target
from trimtab.nets.network import Network, Trainable, soft_update

LOG_DIAGONAL_LIMIT = 5.0


class NAFState(NamedTuple):
    network: Trainable
    target: Weights


class Heads(NamedTuple):
    action: Dense
    value: Dense
    triangle: Dense


@dataclass(frozen=True)
class NAF(Learner):
    network: Network = Network()
    tau: float = setting(0.001, "How far a target moves toward its network.", above=0, most=1)

    metrics = ("critic_loss", "q")
    presets: ClassVar[Presets] = {
        "paper": {
            **OFF_POLICY_PAPER,
            "hidden": (128, 128),
            "learning_rate": 1e-3,
            "max_grad_norm": 1.0,
            "batch_size": 128,
            "updates_per_step": 5,
            "noise.kind": "ou",
            "noise.scale": 0.2,
        },
        "fast": {
            **OFF_POLICY_FAST,
            "max_grad_norm": 1.0,
            "updates_per_step": 2,
            "tau": 0.005,
            "noise.scale": 0.3,
        },
    }

    @staticmethod
    def workspace(actions: int) -> int:
        return actions**3  # The one-hot products in `q`.

    @cached_property
    def heads(self) -> Heads:
        head, actions = self.network.head, self.spec.actions
        triangle = head("triangle", actions * (actions + 1) // 2)
        return Heads(head("action", actions), head("value", 1), triangle)

    @cached_property
    def policy(self) -> tuple[Layer, ...]:
        return (*self.network.layers, self.heads.action, Activation("tanh"))

    def init(self, rng: np.random.Generator) -> NAFState:
        weights = init_layers(self.network.layers, rng, self.spec.observations, self.heads)
        return NAFState(self.network.trainable(weights), target=weights)

    def weights(self, state: NAFState) -> Weights:
        weights = state.network.weights
        return {k: w for k, w in weights.items() if not k.startswith(("value.", "triangle."))}

    def update(
        self, state: NAFState, batch: Batch, key: Array, clock: Clock
    ) -> tuple[NAFState, Array, Metrics]:
        # The best action's advantage is 0, so the best Q of the next state is its V.
        next_features = forward(self.network.layers, state.target, batch.next_observation)
        target = td_target(batch, self.heads.value(state.target, next_features)[:, 0])

        def critic_loss(weights: Weights) -> tuple[Array, tuple[Array, Array]]:
            values = self.q(weights, batch.observation, batch.action)
            loss, errors = td_loss(values[None], target, batch)
            return loss, (errors, values.mean())

        weights = state.network.weights
        (loss, (errors, q)), gradient = jax.value_and_grad(critic_loss, has_aux=True)(weights)
        network = self.network.descend(state.network, gradient, clock.progress)
        state = NAFState(network, soft_update(state.target, network.weights, self.tau))
        return state, errors, {"critic_loss": loss, "q": q}

    def predict(self, state: NAFState, observation: Array, action: Array) -> Array:
        return self.q(state.network.weights, observation, action)

    def q(self, weights: Weights, observation: Array, action: Array) -> Array:
        """Return Q [B] = V(s) - ½‖L(s)ᵀ(a - μ(s))‖² for [B, D], [B, A]. L is lower-triangular."""
        features = forward(self.network.layers, weights, observation)
        best, value, entries = (head(weights, features) for head in self.heads)
        rows, columns = np.tril_indices(self.spec.actions)
        # A positive diagonal makes μ the only maximum, and a bounded one cannot overflow.
        diagonal = jnp.exp(LOG_DIAGONAL_LIMIT * jnp.tanh(entries / LOG_DIAGONAL_LIMIT))
        entries = jnp.where(rows == columns, diagonal, entries)
        # Picking by one-hot products is faster on a CPU than scattering entries into a matrix.
        one_hot = np.eye(self.spec.actions, dtype=np.float32)
        projected = (entries * ((action - jnp.tanh(best)) @ one_hot[:, rows])) @ one_hot[columns]
        return value[:, 0] - 0.5 * (projected**2).sum(-1)
