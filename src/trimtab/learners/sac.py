"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp, optax
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, Presets, Tuned, forward
from trimtab.core.types import Array, Batch, Clock, Metrics, Tree, Weights, namespace
from trimtab.learners.imitation import Imitating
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
    actor_metrics: Tree = ()
    """Its loss and entropy, kept for the log where it does not learn on every update."""


@dataclass(frozen=True)
class SAC(Imitating):
    actor: Network = Network()
    critic: Critic = Critic()
    policy_delay: int = setting(1, "Critic updates for each of the actor and targets.", least=1)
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
                "hidden": lambda job: (
                    (128, 128) if job.observations > 8 or job.actions > 4 else (64, 64)
                ),
                "layer_norm": True,
                "critic.atoms": 63,
                "critic.pessimism": "terminations",
                "learning_rate": 1.6e-3,
                "rate_schedule": "cosine",
                "final_rate": 0.3,
                "policy_delay": 2,
                "tau": 0.06,
                "temperature": 0.05,
                "temperature_rate": 2e-3,
                "target_entropy": -0.5,
                "replay.recency": 1.5,
                "noise.hold": 8,
            },
        ),
        "large": {**OFF_POLICY_LARGE, "noise.kind": "none", "temperature": 0.01},
    }

    @staticmethod
    def implied(settings: Mapping[str, Any]) -> Mapping[str, Any]:
        needs_plain_critic = (
            settings["priority.kind"] == "lap"
            or settings["critic.value_range"]
            or not settings["standardize_rewards"]
        )
        is_fast = settings["preset"].lower() == "fast"
        return {"critic.atoms": None} if is_fast and needs_plain_critic else {}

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
        kept = np.zeros(2, np.float32) if self.policy_delay > 1 else ()
        return SACState(*trainables, critics, temperature, kept)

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
        state = state._replace(critics=critics)
        learn = partial(self._update_actor_and_targets, state, batch, noise, clock)
        if self.policy_delay == 1:
            state, of_actor = learn()
        else:
            is_due = (clock.update + 1) % self.policy_delay == 0
            state, of_actor = jax.lax.cond(is_due, learn, lambda: (state, state.actor_metrics))
            state = state._replace(actor_metrics=of_actor)
        values = (loss, of_actor[0], q, of_actor[1], temperature)
        return state, errors, dict(zip(self.metrics, values, strict=True))

    def predict(self, state: SACState, observation: Array, action: Array) -> Array:
        return self.critic.values(state.critics.weights, observation, action).min(0)

    def distribution(self, weights: Weights, observation: Array) -> Squashed:
        features = forward(self.actor.layers, weights, observation)
        mean, log_std = (head(weights, features) for head in self.heads)
        return Squashed(Gaussian(mean, namespace(mean).clip(log_std, *LOG_STD_RANGE)))

    def _update_actor_and_targets(
        self, state: SACState, batch: Batch, noise: Array, clock: Clock
    ) -> tuple[SACState, Array]:
        """The new state, and the actor's loss and entropy [2]."""
        temperature, critics = jnp.exp(state.log_temperature.weights), state.critics.weights

        def actor_loss(weights: Weights) -> tuple[Array, Array]:
            policy = self.distribution(weights, batch.observation)
            action, log_pi = policy.sample_and_log_density(noise)
            if self.imitation:
                action = self.anchored(policy.inner.sample(noise), batch.action, clock.progress)
            values = self.critic.values(critics, batch.observation, action)
            losses = temperature * log_pi - self.critic.combined(values, batch)
            return (batch.actor_weight * losses).mean(), -log_pi.mean()

        differentiated = jax.value_and_grad(actor_loss, has_aux=True)
        (loss, entropy), gradient = differentiated(state.actor.weights)
        # The gradient of -log α·(log π + target entropy) with respect to log α.
        surplus = entropy - self.target_entropy * self.spec.actions
        cooling = self.temperature_optimizer
        state = state._replace(
            actor=self.actor.descend(state.actor, gradient, clock.progress),
            target_critics=optax.incremental_update(critics, state.target_critics, self.tau),
            log_temperature=cooling.descend(state.log_temperature, surplus, clock.progress),
        )
        return state, jnp.stack([loss, entropy])
