"""The settings of one network: its layers and its optimizer."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from trimtab.core import references
from trimtab.core.backend import jax, jnp, optax
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference, Settings, setting
from trimtab.core.protocols import Layer, Learner
from trimtab.core.types import Array, Tree
from trimtab.nets.kernels import shortcuts
from trimtab.nets.layers import Activation, Columns, Dense, Initializer, LayerNorm, Nonlinearity

MOST_DEPTH = 100


class Trainable(NamedTuple):
    weights: Tree
    optimizer: Tree


class AdamState(NamedTuple):
    """Optax's `ScaleByAdamState`, without the time that importing Optax takes."""

    count: Array
    mu: Tree
    nu: Tree


@dataclass(frozen=True)
class Network:
    hidden: tuple[int, ...] = setting(
        (256, 256),
        "Widths of the hidden layers.",
        least=1,
        most=2**14,
        common=True,
        shapes_weights=True,
    )
    activation: Nonlinearity = setting(
        "relu", "The function after each hidden layer.", shapes_weights=True
    )
    layer_norm: bool = setting(
        False, "Put a LayerNorm before each activation.", shapes_weights=True
    )
    body: Reference | None = setting(
        None,
        "Your own hidden layers: a function from `hidden` to a list of layers.",
        shapes_weights=True,
    )
    initializer: Initializer = setting("uniform", "How weights are first drawn.")
    output_scale: float | None = setting(
        None, "The bound (uniform) or gain (orthogonal) of the last layer's first weights.", least=0
    )
    learning_rate: float = setting(3e-4, "The size of a step.", least=0, tunable=True, common=True)
    rate_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate falls over the horizon."
    )
    final_rate: float = setting(
        0.0,
        "The share of the learning rate that a schedule ends on.",
        least=0,
        most=1,
        idle_if={"rate_schedule": ["constant"]},
    )
    rate_delay: float = setting(
        0.0,
        "The share of the horizon before it learns. The rate then rises for as long again.",
        least=0,
        most=0.5,
    )
    weight_decay: float = setting(
        0.0, "Adds this times each weight matrix to its gradient (L2).", least=0
    )
    decoupled_decay: bool = setting(
        False, "Apply weight decay after Adam's scaling, as AdamW does."
    )
    max_grad_norm: float | None = setting(
        None, "Clip the gradient to this length.", above=0, tunable=True
    )
    optimizer: Reference | None = setting(
        None, "In place of Adam: a function of the learning rate, such as optax:lion."
    )
    adam_epsilon: float = setting(1e-8, "Added to Adam's denominator.", above=0)
    columns: Columns | None = None
    """The part of the observation that this network sees, when some of it is privileged."""

    @staticmethod
    def implied(settings: Settings) -> dict[str, Any]:
        """Let a schedule that the user names end at 0, if the learner is off-policy."""
        typed = () if settings.on_policy else settings.typed
        named = [k for k in typed if k.endswith(".rate_schedule") and settings[k] != "constant"]
        return {name.replace("rate_schedule", "final_rate"): 0.0 for name in named}

    def __post_init__(self) -> None:
        if len(self.hidden) > MOST_DEPTH:
            raise UsageError(f"hidden is limited to {MOST_DEPTH} layers, got {len(self.hidden):,}.")

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The hidden layers."""
        layers: list[Layer] = [self.columns] if self.columns else []
        if self.body is not None:
            return (*layers, *references.load(self.body)(self.hidden))
        for depth, width in enumerate(self.hidden):
            layers.append(Dense(f"hidden{depth}", width, self.initializer))
            if self.layer_norm:
                layers.append(LayerNorm(f"norm{depth}"))
            layers.append(Activation(self.activation))
        return tuple(layers)

    def head(self, name: str, width: int) -> Dense:
        return Dense(name, width, self.initializer, self.output_scale)

    @property
    def stops_learning(self) -> bool:
        """Whether the learning rate is 0 beyond the horizon."""
        return self.rate_schedule != "constant" and self.final_rate == 0

    def rate(self, progress: Array) -> Array:
        full: Array = self.learning_rate
        if self.rate_delay:
            full *= jnp.clip(progress / self.rate_delay - 1, 0, 1)
        if self.rate_schedule == "constant":
            return full
        linear = self.rate_schedule == "linear"
        left = 1 - progress if linear else (1 + jnp.cos(math.pi * progress)) / 2
        return full * (self.final_rate + (1 - self.final_rate) * left)

    def trainable(self, weights: Tree) -> Trainable:
        """Pair the weights with a fresh optimizer state."""
        if self.optimizer:
            return Trainable(weights, jax.tree.map(np.asarray, self._own_optimizer.init(weights)))
        zeros = jax.tree.map(np.zeros_like, weights)
        return Trainable(weights, AdamState(np.zeros((), np.int32), zeros, zeros))

    def descend(self, trainable: Trainable, gradient: Tree, progress: Array) -> Trainable:
        """Take one step of the optimizer, at the learning rate for this `progress`."""
        if self.columns:  # The actor's loss trains the encoder, but not through this step.
            gradient = jax.lax.stop_gradient(gradient)
        return self._step(trainable, gradient, self.rate(progress))

    @shortcuts.shortcut(shortcuts.adam, fixed=1)
    def _step(self, trainable: Trainable, gradient: Tree, rate: Array) -> Trainable:
        weights, optimizer = trainable
        if self.max_grad_norm is not None:
            shrink = jnp.minimum(1, self.max_grad_norm / optax.tree.norm(gradient))
            gradient = optax.tree.scale(shrink, gradient)
        if not self.decoupled_decay:
            gradient = self._with_decay(gradient, weights)
        chosen = (
            self._own_optimizer if self.optimizer else optax.scale_by_adam(eps=self.adam_epsilon)
        )
        step, optimizer = chosen.update(gradient, optimizer, weights)
        optimizer = optimizer if self.optimizer else AdamState(*optimizer)
        if self.decoupled_decay:
            step = self._with_decay(step, weights)
        return Trainable(optax.tree.add_scale(weights, -rate, step), optimizer)

    @cached_property
    def _own_optimizer(self) -> optax.GradientTransformation:
        """The user's optimizer, scaled like Adam to an uphill step at rate 1, for the schedule."""
        rate = self.learning_rate or 1.0  # Pass the real rate, as not every step scales with it.
        return optax.chain(references.load(self.optimizer)(rate), optax.scale(-1 / rate))

    def _with_decay(self, direction: Tree, weights: Tree) -> Tree:
        if not self.weight_decay:
            return direction
        decay = self.weight_decay
        return jax.tree.map(lambda d, w: d + decay * w if w.ndim > 1 else d, direction, weights)


@shortcuts.shortcut(shortcuts.soft_update)
def soft_update(targets: Tree, online: Tree, tau: Array) -> Tree:
    """Move the targets the share `tau` of the way toward their online networks."""
    return optax.incremental_update(online, targets, tau)


def networks_of(learner: Learner) -> list[Network]:
    parts = (getattr(learner, field.name) for field in fields(learner))
    return [part for part in parts if isinstance(part, Network)]


def value_network(learner: Learner) -> Network:
    """Return the network whose loss trains the encoder, and whose optimizer settings it shares."""
    critic = getattr(learner, "critic", None)
    return critic if isinstance(critic, Network) else networks_of(learner)[-1]
