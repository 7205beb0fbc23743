"""An algorithm and a network of your own, in one file.

trimtab train examples/own_algorithm.py:Cautious Pendulum-v1 --steps 20000 --caution 0.2
trimtab train td3 Pendulum-v1 --critic.body examples/own_algorithm.py:residual
"""

from dataclasses import dataclass
from typing import ClassVar

import jax

import trimtab
from trimtab.parts import (
    Activation,
    Critic,
    Dense,
    Network,
    forward,
    init_layers,
    setting,
    soft_update,
)


@dataclass(frozen=True)
class Cautious(trimtab.Learner):
    """An actor that climbs the mean of several critics, less a share of their disagreement."""

    actor: Network = Network(hidden=(64, 64), learning_rate=1e-3)
    critic: Critic = Critic(hidden=(64, 64), learning_rate=1e-3, critics=3)
    caution: float = setting(0.5, "The cost of the critics' deviation.", least=0)
    tau: float = setting(0.005, "How far a target moves toward its network.", above=0, most=1)

    metrics = ("critic_loss", "actor_loss", "q")
    presets: ClassVar = {"fast": {"block": 20, "batch_size": 128, "normalize_observations": True}}

    @property
    def policy(self):
        head = self.actor.head("action", self.spec.actions)
        return (*self.actor.layers, head, Activation("tanh"))

    def init(self, rng):
        actor = init_layers(self.policy, rng, self.spec.observations)
        critics = self.critic.init(rng, self.spec)
        return {
            "actor": self.actor.trainable(actor),
            "critics": self.critic.trainable(critics),
            "targets": critics,
        }

    def weights(self, state):
        return state["actor"].weights

    def update(self, state, batch, key, clock):
        next_action = forward(self.policy, state["actor"].weights, batch.next_observation)
        critics, errors, critic_loss, q = self.critic.fit(
            state["critics"], state["targets"], batch, next_action, clock.progress
        )

        def actor_loss(weights):
            action = forward(self.policy, weights, batch.observation)
            values = self.critic.values(critics.weights, batch.observation, action)  # [critics, B]
            deviation = (values.var(0) + 1e-8) ** 0.5  # The root of 0 has no gradient.
            return (self.caution * deviation - values.mean(0)).mean()

        loss, gradient = jax.value_and_grad(actor_loss)(state["actor"].weights)
        state = {
            "actor": self.actor.descend(state["actor"], gradient, clock.progress),
            "critics": critics,
            "targets": soft_update(state["targets"], critics.weights, self.tau),
        }
        return state, errors, {"critic_loss": critic_loss, "actor_loss": loss, "q": q}


@dataclass(frozen=True)
class SkipBlock:
    """x + Dense(relu(x)). A layer of your own may be any JAX function, but only in a critic."""

    dense: Dense

    def init(self, rng, inputs):
        return self.dense.init(rng, inputs)

    def __call__(self, weights, x):
        return x + self.dense(weights, jax.nn.relu(x))


def residual(hidden):
    width = hidden[0]
    blocks = [SkipBlock(Dense(f"block{depth}", width)) for depth in range(len(hidden) - 1)]
    return [Dense("embedding", width), *blocks, Activation("relu")]
