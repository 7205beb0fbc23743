"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, Presets, Tuned
from trimtab.core.types import Array, Batch, Clock, Metrics, Tree, Weights, namespace
from trimtab.learners.imitation import Imitating
from trimtab.learners.presets import (
    OFF_POLICY_FAST,
    OFF_POLICY_LARGE,
    OFF_POLICY_PAPER,
    OFF_POLICY_TUNED,
    without_atoms,
)
from trimtab.nets.critic import Critic
from trimtab.nets.distributions import LOG_STD_RANGE, Gaussian, Squashed, normal
from trimtab.nets.hybrid import Choose, Hybrid, even_chances, with_gumbel
from trimtab.nets.layers import Activation, Dense, forward_heads, init_layers
from trimtab.nets.network import Network, Trainable, soft_update

CHOICE_ENTROPY = 0.3
"""The target entropy of discrete choices, as a share of the most that they can have."""


class SACState(NamedTuple):
    actor: Trainable
    critics: Trainable
    target_critics: Tree
    log_temperature: Trainable
    actor_metrics: Tree = ()
    """The actor's loss and entropy, kept for the log if it does not learn on every update."""

    @property
    def exploring(self) -> tuple[str, ...]:
        """The fields that start afresh in a run that goes on from an offline one."""
        return ("log_temperature",)


@dataclass(frozen=True)
class SAC(Imitating):
    actor: Network = Network()
    critic: Critic = Critic()
    policy_delay: int = setting(1, "Critic updates for each of the actor and targets.", least=1)
    tau: float = setting(0.005, "How far a target moves toward its network.", above=0, most=1)
    temperature: float = setting(1.0, "The first weight of the entropy bonus.", above=0)
    temperature_rate: float = setting(3e-4, "Its learning rate; 0 holds it fixed.", least=0)
    target_entropy: float = setting(-1.0, "The entropy to keep, for each action dimension.")
    final_entropy: float | None = setting(
        None, "What that target falls to in the second half of the run, for precise actions."
    )

    metrics = ("critic_loss", "actor_loss", "q", "entropy", "temperature")
    takes_choices = True
    presets: ClassVar[Presets] = {
        "paper": {**OFF_POLICY_PAPER, "warmup": 10_000, "noise.kind": "none"},
        "fast": Tuned(
            {**OFF_POLICY_FAST, "noise.kind": "none", "temperature_rate": 1e-3},
            {
                **OFF_POLICY_TUNED,
                "learning_rate": 1.6e-3,
                "rate_schedule": "cosine",
                "final_rate": 0.1,
                "policy_delay": 2,
                "temperature": 0.05,
                "temperature_rate": 2e-3,
                "target_entropy": -0.5,
                "final_entropy": -2.0,
            },
        ),
        "large": {**OFF_POLICY_LARGE, "noise.kind": "none", "temperature": 0.01},
    }

    implied = staticmethod(without_atoms)

    @cached_property
    def heads(self) -> tuple[Dense, Dense]:
        outputs = self.choose.inputs if self.choose else self.spec.actions
        deviations = max(self.spec.numbers, 1)
        return self.actor.head("action", outputs), self.actor.head("log_std", deviations)

    @cached_property
    def choose(self) -> Choose | None:
        return Choose(self.spec.numbers, self.spec.choices, True) if self.spec.choices else None

    @cached_property
    def policy(self) -> tuple[Layer, ...]:
        return (*self.actor.layers, self.heads[0], self.choose or Activation("tanh"))

    @cached_property
    def temperature_optimizer(self) -> Network:
        return Network(learning_rate=self.temperature_rate)

    def init(self, rng: np.random.Generator) -> SACState:
        actor = init_layers(self.actor.layers, rng, self.spec.observations, self.heads)
        critics = self.critic.init(rng, self.spec)
        first = np.full(2 if self.choose else (), math.log(self.temperature), np.float32)
        temperature = self.temperature_optimizer.trainable(first)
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
        next_noise, noise = with_gumbel(normal(key, (2, *batch.action.shape)), self.spec)
        temperature = jnp.exp(state.log_temperature.weights)
        ahead = self.distribution(state.actor.weights, batch.next_observation)
        next_action, next_log_pi = ahead.sample_and_log_density(next_noise)
        bonus = -temperature * next_log_pi
        bonus = bonus.sum(-1) if self.choose else bonus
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
        values = (loss, of_actor[0], q, of_actor[1], temperature.ravel()[-1])
        return state, errors, dict(zip(self.metrics, values, strict=True))

    def predict(self, state: SACState, observation: Array, action: Array) -> Array:
        return self.critic.values(state.critics.weights, observation, action).min(0)

    def distribution(self, weights: Weights, observation: Array) -> Squashed | Hybrid:
        mean, log_std = forward_heads(self.actor.layers, self.heads, weights, observation)
        log_std = namespace(mean).clip(log_std, *LOG_STD_RANGE)
        if self.choose:
            return Hybrid(self.choose, mean, log_std, self.spec.mask_in(observation))
        return Squashed(Gaussian(mean, log_std))

    def actor_loss(
        self, weights: Weights, state: SACState, batch: Batch, noise: Array, clock: Clock
    ) -> tuple[Array, Array]:
        """Return the loss and the entropy."""
        policy = self.distribution(weights, batch.observation)
        if isinstance(policy, Hybrid):
            return self._loss_over_options(policy, state, batch, noise)
        action, log_pi = policy.sample_and_log_density(noise)
        if self.imitation:
            action = self.anchored(policy.inner.sample(noise), batch.action, clock.progress)
        values = self.critic.values(state.critics.weights, batch.observation, action)
        temperature = jnp.exp(state.log_temperature.weights)
        losses = temperature * log_pi - self.critic.combined(values, batch)
        return (batch.actor_weight * losses).mean(), -log_pi.mean()

    def _update_actor_and_targets(
        self, state: SACState, batch: Batch, noise: Array, clock: Clock
    ) -> tuple[SACState, Array]:
        """Return the new state, and the actor's loss and entropy [2]."""
        differentiated = jax.value_and_grad(self.actor_loss, has_aux=True)
        (loss, entropy), gradient = differentiated(state.actor.weights, state, batch, noise, clock)
        # The gradient of -log α·(log π + target entropy) with respect to log α.
        surplus = entropy - self._entropy_target(batch, clock)
        cooling, critics = self.temperature_optimizer, state.critics.weights
        state = state._replace(
            actor=self.actor.descend(state.actor, gradient, clock.progress),
            target_critics=soft_update(state.target_critics, critics, self.tau),
            log_temperature=cooling.descend(state.log_temperature, surplus, clock.progress),
        )
        return state, jnp.stack([loss, entropy.sum()])

    def _entropy_target(self, batch: Batch, clock: Clock) -> Array:
        """Return the entropy to keep. Choices add a second one, as their own entropy is bounded."""
        each: Array = self.target_entropy
        if self.final_entropy is not None:
            each += (self.final_entropy - each) * jnp.maximum(2 * clock.progress - 1, 0)
        if not self.choose:
            return each * self.spec.numbers
        most = np.log(self.spec.choices).sum()
        # Forbidden options do not count, or the temperature would chase an entropy out of reach.
        if (mask := self.spec.mask_in(batch.observation)) is not None:
            most = jax.scipy.special.entr(even_chances(self.choose.groups, mask)).sum(-1).mean()
        return jnp.array([each * self.spec.numbers, CHOICE_ENTROPY * most], np.float32)

    def _loss_over_options(
        self, policy: Hybrid, state: SACState, batch: Batch, noise: Array
    ) -> tuple[Array, Array]:
        """Have the critics rate every option, as no gradient passes through a drawn choice."""
        chosen, numbers, log_pi = policy.each_option(noise)
        critics = state.critics.weights
        values = self.critic.option_values(critics, batch, policy.layer.groups, chosen, numbers)
        losses = (log_pi * jnp.exp(state.log_temperature.weights)).sum(-1) - values
        entropy = -policy.expected(log_pi[..., 0]).mean(), policy.entropy_of_choices()
        return (batch.actor_weight * policy.expected(losses)).mean(), jnp.stack(entropy)
