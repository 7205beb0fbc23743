"""TD3 (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2015) as its settings."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, Presets, Tuned, forward
from trimtab.core.types import Array, Batch, Clock, Metrics, Tree, Weights, clip
from trimtab.learners.imitation import Imitating
from trimtab.learners.presets import (
    OFF_POLICY_FAST,
    OFF_POLICY_LARGE,
    OFF_POLICY_PAPER,
    OFF_POLICY_TUNED,
    without_atoms,
)
from trimtab.nets.critic import Critic
from trimtab.nets.distributions import normal
from trimtab.nets.layers import Activation, init_layers
from trimtab.nets.network import Network, Trainable, soft_update


class TD3State(NamedTuple):
    actor: Trainable
    critics: Trainable
    target_actor: Weights
    target_critics: Tree
    actor_loss: Array
    """Kept for the log, as the actor does not learn on every update."""


@dataclass(frozen=True)
class TD3(Imitating):
    actor: Network = Network()
    critic: Critic = Critic()
    policy_delay: int = setting(2, "Critic updates for each of the actor and targets.", least=1)
    target_noise: float = setting(0.2, "Deviation of the noise on the target action.", least=0)
    target_noise_clip: float = setting(0.5, "The bound of that noise.", least=0)
    tau: float = setting(0.005, "How far a target moves toward its network.", above=0, most=1)
    action_penalty: float = setting(0.0, "The actor's cost for the mean squared action.", least=0)
    saturation_penalty: float = setting(
        0.0, "The same before the tanh, which frees an actor that is stuck at a bound.", least=0
    )

    metrics = ("critic_loss", "actor_loss", "q")
    presets: ClassVar[Presets] = {
        # The actor changes on every second update, so a block of 2 acts on the newest weights.
        "paper": {**OFF_POLICY_PAPER, "warmup": 25_000, "block": lambda job: max(2 // job.envs, 1)},
        "fast": Tuned(
            OFF_POLICY_FAST,
            {
                **OFF_POLICY_TUNED,
                "learning_rate": 1.2e-3,
                "saturation_penalty": 0.1,
                "noise.scale": 0.25,
                "noise.spread": 0.5,
            },
        ),
        "large": {
            **OFF_POLICY_LARGE,
            "target_noise": 0.001,
            "noise.scale": 0.4,
            "noise.spread": 0.9975,  # Down to 0.001.
        },
    }

    implied = staticmethod(without_atoms)

    @cached_property
    def policy(self) -> tuple[Layer, ...]:
        head = self.actor.head("action", self.spec.actions)
        return (*self.actor.layers, head, Activation("tanh"))

    def init(self, rng: np.random.Generator) -> TD3State:
        actor = init_layers(self.policy, rng, self.spec.observations)
        critics = self.critic.init(rng, self.spec)
        trainables = self.actor.trainable(actor), self.critic.trainable(critics)
        return TD3State(*trainables, actor, critics, actor_loss=np.float32(0))

    def weights(self, state: TD3State) -> Weights:
        return state.actor.weights

    def update(
        self, state: TD3State, batch: Batch, key: Array, clock: Clock
    ) -> tuple[TD3State, Array, Metrics]:
        next_action = self.target_action(state, batch, key)
        critics, errors, loss, q = self.critic.fit(
            state.critics, state.target_critics, batch, next_action, clock.progress
        )
        state = self._update_actor_if_due(state._replace(critics=critics), batch, clock)
        return state, errors, {"critic_loss": loss, "actor_loss": state.actor_loss, "q": q}

    def target_action(self, state: TD3State, batch: Batch, key: Array) -> Array:
        action = forward(self.policy, state.target_actor, batch.next_observation)
        return self.smoothed(action, key)

    def smoothed(self, action: Array, key: Array) -> Array:
        """Add noise to a target action, so that the actor cannot exploit a narrow, false peak."""
        if not self.target_noise:
            return action
        noise = self.target_noise * normal(key, action.shape)
        return clip(action + clip(noise, self.target_noise_clip), 1)

    def penalty(self, unsquashed: Array) -> Array:
        """Return what the actor pays beside -Q, given the input [..., A] of its last tanh."""
        terms = (self.action_penalty, jnp.tanh(unsquashed)), (self.saturation_penalty, unsquashed)
        return sum(weight * (x**2).mean(-1) for weight, x in terms if weight)

    def predict(self, state: TD3State, observation: Array, action: Array) -> Array:
        return self.critic.values(state.critics.weights, observation, action).min(0)

    def actor_loss(self, weights: Weights, state: TD3State, batch: Batch, clock: Clock) -> Array:
        unsquashed = forward(self.policy[:-1], weights, batch.observation)
        action = self.anchored(unsquashed, batch.action, clock.progress)
        rated = state.critics.weights, batch.observation, action
        if self.critic.pessimism == "always":  # As published.
            value = self.critic.first_value(*rated)
        else:  # An actor finds the errors of a single critic.
            value = self.critic.combined(self.critic.values(*rated), batch)
        return (batch.actor_weight * (self.penalty(unsquashed) - value)).mean()

    def _update_actor_if_due(self, state: TD3State, batch: Batch, clock: Clock) -> TD3State:
        learn = partial(self._update_actor_and_targets, state, batch, clock)
        return jax.lax.cond((clock.update + 1) % self.policy_delay == 0, learn, lambda: state)

    def _update_actor_and_targets(self, state: TD3State, batch: Batch, clock: Clock) -> TD3State:
        differentiated = jax.value_and_grad(self.actor_loss)
        loss, gradient = differentiated(state.actor.weights, state, batch, clock)
        actor = self.actor.descend(state.actor, gradient, clock.progress)
        online = actor.weights, state.critics.weights
        targets = state.target_actor, state.target_critics
        target_actor, target_critics = soft_update(targets, online, self.tau)
        return TD3State(actor, state.critics, target_actor, target_critics, loss)


AS_DDPG = {"critics": 1, "policy_delay": 1, "target_noise": 0.0}


class DDPG(TD3):
    """TD3 without the second critic, the delayed actor and the noise on the target action."""

    presets: ClassVar[Presets] = {
        "paper": {**TD3.presets["paper"], **AS_DDPG, "block": 1},
        "fast": {**OFF_POLICY_FAST, **AS_DDPG},
        "large": {**TD3.presets["large"], **AS_DDPG},
    }
