"""Proximal policy optimization (Schulman et al. 2017) with generalized advantage estimation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, Learner, Presets, forward
from trimtab.core.sums import discounted_sums
from trimtab.core.types import Array, Batch, Clock, Metrics, Transition, Weights, clip
from trimtab.nets.distributions import Gaussian
from trimtab.nets.hybrid import Choose, Hybrid
from trimtab.nets.layers import init_layers
from trimtab.nets.moments import Moments
from trimtab.nets.network import Network, Trainable

NORMALIZED_REWARD_LIMIT = 10.0
LEAST_STUDENT_STD = 0.1
"""Exact labels would shrink a student's deviation until no policy gradient could go on from it."""

_PAPER: dict[str, Any] = {
    "steps": 1_000_000,
    "hidden": (64, 64),
    "activation": "tanh",
    "initializer": "orthogonal",
    "actor.output_scale": 0.01,
    "critic.output_scale": 1.0,
    "rate_schedule": "linear",
    "adam_epsilon": 1e-5,
    "max_grad_norm": 0.5,
    "normalize_observations": True,
    "block": lambda job: max(2048 // job.envs, 16),
}
_FAST: dict[str, Any] = {
    **_PAPER,
    "steps": 500_000,
    # More would shorten each one's part of a rollout, which then shows one phase of an episode.
    "envs": lambda job: 16 if job.device_loop else 8,
    "batch_size": lambda job: max(256, 2 * job.envs),
    # Where steps are cheap, a steady climb is worth more than a steep one.
    "learning_rate": lambda job: 3e-4 if job.device_loop else 1e-3,
    "final_rate": 0.1,
}
_LARGE: dict[str, Any] = {
    **_FAST,
    "steps": 60_000_000,
    "envs": 2_048,
    "hidden": (256, 256),
    "activation": "silu",
    "block": 32,
    "epochs": 8,
    "batch_size": lambda job: max(256, 4 * job.envs),
    "entropy_bonus": 1e-3,
}


class PPOState(NamedTuple):
    actor: Trainable
    critic: Trainable
    discounted_return: Array
    """[E] the return of each episode so far. Rewards are divided by its deviation."""
    return_moments: Moments


class Extras(NamedTuple):
    log_density: Array
    advantage: Array
    value_target: Array


@dataclass(frozen=True)
class PPO(Learner):
    actor: Network = Network()
    critic: Network = Network()
    gae_lambda: float = setting(0.95, "How far advantages look ahead.", least=0, most=1)
    clip_range: float = setting(0.2, "How far the probability ratio may leave 1.", above=0)
    entropy_bonus: float = setting(0.0, "The weight of the policy's entropy.", least=0)
    initial_std: float = setting(1.0, "The policy's first deviation, in [-1, 1] units.", above=0)
    normalize_rewards: bool = setting(True, "Divide rewards by the deviation of the return.")
    imitates: bool = False
    """Whether the actions of its rows are a teacher's, whose likelihood is then the actor's aim."""

    on_policy = takes_choices = True
    metrics = ("critic_loss", "actor_loss", "entropy", "kl", "clip_fraction")
    presets: ClassVar[Presets] = {"paper": _PAPER, "fast": _FAST, "large": _LARGE}

    @cached_property
    def policy(self) -> tuple[Layer, ...]:
        if not self.spec.choices:
            return (*self.actor.layers, self.actor.head("action", self.spec.actions))
        choose = Choose(self.spec.numbers, self.spec.choices, squashes=False)
        return (*self.actor.layers, self.actor.head("action", choose.inputs), choose)

    def value(self, weights: Weights, observation: Array) -> Array:
        """[..., D] -> [...]"""
        return forward(self._value_layers, weights, observation)[..., 0]

    @cached_property
    def _value_layers(self) -> tuple[Layer, ...]:
        return (*self.critic.layers, self.critic.head("value", 1))

    def init(self, rng: np.random.Generator) -> PPOState:
        actor = init_layers(self.policy, rng, self.spec.observations)
        actor["log_std"] = np.full(self.spec.numbers, np.log(self.initial_std), np.float32)
        critic = init_layers(self._value_layers, rng, self.spec.observations)
        return PPOState(
            self.actor.trainable(actor),
            self.critic.trainable(critic),
            np.zeros(self.spec.envs, np.float32),
            Moments.empty(()),
        )

    def weights(self, state: PPOState) -> Weights:
        return state.actor.weights

    def propose(self, weights: Weights, observation: Array, noise: Array) -> Array:
        return self.distribution(weights, observation).sample(noise)

    def annotate(self, state: PPOState, block: Transition) -> tuple[PPOState, Extras]:
        # No weight has changed since the rollout began, so these are the densities it acted with.
        policy = self.distribution(state.actor.weights, block.observation)
        log_density = policy.log_density(block.action)
        reward = block.reward
        if self.normalize_rewards:
            state, reward = self._normalize(state, block)
        value = self.value(state.critic.weights, block.observation)
        next_value = self.value(state.critic.weights, block.next_observation)
        delta = reward + self.discount * jnp.where(block.terminated, 0, next_value) - value
        # A trace passes through gaps, in which an agent waits for its turn, and stops at a start.
        real, continues = block.position >= 0, jnp.roll(block.position, -1, axis=0) != 0
        delta, decay = real * delta, jnp.where(real, self.discount * self.gae_lambda, 1) * continues
        advantage = discounted_sums(jnp.zeros_like(delta[0]), delta, decay, reverse=True)
        return state, Extras(log_density, advantage, advantage + value)

    def update(
        self, state: PPOState, batch: Batch, key: Array, clock: Clock
    ) -> tuple[PPOState, Array, Metrics]:
        actor = state.actor.weights
        actor_gradient, metrics = jax.grad(self.actor_loss, has_aux=True)(actor, batch)
        differentiated = jax.value_and_grad(self.critic_loss, has_aux=True)
        (loss, errors), critic_gradient = differentiated(state.critic.weights, batch)
        state = state._replace(
            actor=self.actor.descend(state.actor, actor_gradient, clock.progress),
            critic=self.critic.descend(state.critic, critic_gradient, clock.progress),
        )
        return state, abs(errors), {"critic_loss": loss, **metrics}

    def actor_loss(self, weights: Weights, batch: Batch) -> tuple[Array, Metrics]:
        old_log_density, advantage, _ = batch.extras
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        if self.imitates:
            weights = weights | {
                "log_std": jnp.maximum(weights["log_std"], np.log(LEAST_STUDENT_STD))
            }
        distribution = self.distribution(weights, batch.observation)
        log_density = distribution.log_density(batch.action)
        log_ratio = 0 * log_density if self.imitates else log_density - old_log_density
        ratio = jnp.exp(log_ratio)
        clipped = 1 + clip(ratio - 1, self.clip_range)
        loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
        loss = -log_density.mean() if self.imitates else loss
        entropy = distribution.entropy()
        return loss - self.entropy_bonus * entropy, {
            "actor_loss": loss,
            "entropy": entropy,
            "kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": (abs(ratio - 1) > self.clip_range).mean(),
        }

    def critic_loss(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        """Return the loss and the errors [B]."""
        errors = self.value(weights, batch.observation) - batch.extras[2]
        return (errors**2).mean(), errors

    def predict(self, state: PPOState, observation: Array, action: Array) -> Array:
        unit = jnp.sqrt(state.return_moments.variance) if self.normalize_rewards else 1
        return unit * self.value(state.critic.weights, observation)

    def distribution(self, weights: Weights, observation: Array) -> Gaussian | Hybrid:
        *body, last = self.policy
        if isinstance(last, Choose):
            outputs, mask = forward(body, weights, observation), self.spec.mask_in(observation)
            return Hybrid(last, outputs, weights["log_std"], mask)
        return Gaussian(forward(self.policy, weights, observation), weights["log_std"])

    def _normalize(self, state: PPOState, block: Transition) -> tuple[PPOState, Array]:
        decay = jnp.where(block.position < 0, 1, self.discount * (block.position > 0))
        returns = discounted_sums(state.discounted_return, block.reward, decay)
        moments = state.return_moments.merge(returns, block.position >= 0)
        reward = clip(block.reward / jnp.sqrt(moments.variance + 1e-16), NORMALIZED_REWARD_LIMIT)
        return state._replace(discounted_return=returns[-1], return_moments=moments), reward
