"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp, optax
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, Learner, Presets, Tuned, forward
from trimtab.core.types import Array, Batch, Clock, Metrics, Tree, Weights, namespace
from trimtab.learners.presets import (
    OFF_POLICY_FAST,
    OFF_POLICY_LARGE,
    OFF_POLICY_PAPER,
    OFF_POLICY_TUNED,
)
from trimtab.nets.critic import Critic
from trimtab.nets.distributions import Gaussian, Squashed
from trimtab.nets.layers import Activation, Dense, init_layers
from trimtab.nets.network import Network, Trainable

LOG_STD_RANGE = (-20.0, 2.0)


class SACState(NamedTuple):
    actor: Trainable
    critics: Trainable
    target_critics: Tree
    log_temperature: Trainable


@dataclass(frozen=True)
class SAC(Learner):
    actor: Network = Network()
    critic: Critic = Critic()
    tau: float = setting(0.005, "How far a target moves toward its network.", above=0, most=1)
    temperature: float = setting(1.0, "The first weight of the entropy bonus.", above=0)
    temperature_rate: float = setting(3e-4, "Its learning rate; 0 holds it fixed.", least=0)
    target_entropy: float = setting(-1.0, "The entropy to keep, for each action dimension.")

    metrics = ("critic_loss", "actor_loss", "q", "entropy", "temperature")
    presets: ClassVar[Presets] = {
        "paper": {**OFF_POLICY_PAPER, "warmup": 10_000, "noise.kind": "none"},
        "fast": Tuned(
            {**OFF_POLICY_FAST, "noise.kind": "none", "temperature_rate": 1e-3},
            {
                **OFF_POLICY_TUNED,
                "actor.layer_norm": True,
                "actor.learning_rate": 1e-3,
                "tau": 0.012,
                "temperature": 0.2,
            },
        ),
        "large": {**OFF_POLICY_LARGE, "noise.kind": "none", "temperature": 0.01},
    }

    @cached_property
    def heads(self) -> tuple[Dense, Dense]:
        actions = self.spec.actions
        return self.actor.head("action", actions), self.actor.head("log_std", actions)

    @cached_property
    def policy(self) -> tuple[Layer, ...]:
        return (*self.actor.layers, self.heads[0], Activation("tanh"))

    @cached_property
    def temperature_optimizer(self) -> Network:
        return Network(learning_rate=self.temperature_rate)

    def init(self, rng: np.random.Generator) -> SACState:
        actor = init_layers(self.actor.layers, rng, self.spec.observations, self.heads)
        critics = self.critic.init(rng, self.spec)
        temperature = self.temperature_optimizer.trainable(np.float32(math.log(self.temperature)))
        trainables = self.actor.trainable(actor), self.critic.trainable(critics)
        return SACState(*trainables, target_critics=critics, log_temperature=temperature)

    def weights(self, state: SACState) -> Weights:
        return state.actor.weights

    def propose(self, weights: Weights, observation: Array, noise: Array) -> Array:
        return self.distribution(weights, observation).sample(noise)

    def update(
        self, state: SACState, batch: Batch, key: Array, clock: Clock
    ) -> tuple[SACState, Array, Metrics]:
        next_noise, noise = jax.random.normal(key, (2, *batch.action.shape))
        temperature = jnp.exp(state.log_temperature.weights)
        ahead = self.distribution(state.actor.weights, batch.next_observation)
        next_action, next_log_pi = ahead.sample_and_log_density(next_noise)
        bonus = -temperature * next_log_pi
        critics, errors, loss, q = self.critic.fit(
            state.critics, state.target_critics, batch, next_action, clock.progress, bonus
        )

        def actor_loss(weights: Weights) -> tuple[Array, Array]:
            policy = self.distribution(weights, batch.observation)
            action, log_pi = policy.sample_and_log_density(noise)
            value = self.critic.values(critics.weights, batch.observation, action).min(0)
            return (batch.actor_weight * (temperature * log_pi - value)).mean(), -log_pi.mean()

        differentiated = jax.value_and_grad(actor_loss, has_aux=True)
        (policy_loss, entropy), gradient = differentiated(state.actor.weights)
        # The gradient of -log α·(log π + target entropy) with respect to log α.
        surplus = entropy - self.target_entropy * self.spec.actions
        state = SACState(
            self.actor.descend(state.actor, gradient, clock.progress),
            critics,
            optax.incremental_update(critics.weights, state.target_critics, self.tau),
            self.temperature_optimizer.descend(state.log_temperature, surplus, clock.progress),
        )
        values = (loss, policy_loss, q, entropy, temperature)
        return state, errors, dict(zip(self.metrics, values, strict=True))

    def predict(self, state: SACState, observation: Array, action: Array) -> Array:
        return self.critic.values(state.critics.weights, observation, action).min(0)

    def distribution(self, weights: Weights, observation: Array) -> Squashed:
        features = forward(self.actor.layers, weights, observation)
        mean, log_std = (head(weights, features) for head in self.heads)
        return Squashed(Gaussian(mean, namespace(mean).clip(log_std, *LOG_STD_RANGE)))
