"""Action-value networks, and how they are fitted to a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.fields import setting
from trimtab.core.protocols import Layer, forward
from trimtab.core.types import Array, Batch, Spec, Tree, Weights, namespace
from trimtab.nets.atoms import Atoms
from trimtab.nets.kernels.calls import take
from trimtab.nets.kernels.fusing import forward_each
from trimtab.nets.layers import Activation, Columns, Dense, Softmax, forward_heads, init_layers
from trimtab.nets.losses import td_loss, td_target
from trimtab.nets.network import Network, Trainable
from trimtab.spaces.groups import Groups

LOGGED_ROWS = 16


def checked_range(bounds: tuple[float, ...]) -> tuple[float, float]:
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise UsageError(f"value_range should be a lower and a higher number, got {bounds}.")
    return bounds[0], bounds[1]


class Wiring(NamedTuple):
    """The layers of one critic."""

    observation: tuple[Layer, ...]
    action: tuple[Layer, ...]
    joint: tuple[Layer, ...]

    def then(self, *layers: Layer) -> "Wiring":
        return self._replace(joint=(*self.joint, *layers))

    def apply(self, weights: Weights, observation: Array, action: Array) -> Array:
        """Rate observations [..., D] and actions [..., A] as [..., outputs], in NumPy or JAX."""
        seen = forward(self.observation, weights, observation)
        sides = [seen, forward(self.action, weights, action)]
        return forward(self.joint, weights, namespace(action).concatenate(sides, axis=-1))

    def apply_each(self, critics: Sequence[Weights], observation: Array, action: Array) -> Array:
        """Do what `apply` does for M critics, giving [M, ..., outputs]."""
        if self.action or not all(isinstance(layer, Columns) for layer in self.observation):
            return jnp.stack([self.apply(own, observation, action) for own in critics])
        joined = self._replace(joint=()).apply({}, observation, action)
        return forward_each(self.joint, critics, joined)

    def apply_split(self, weights: Weights, observation: Array, action: Array) -> Array:
        """Do what `apply` does without joining the inputs, so that their leading axes broadcast.

        This is faster where many actions meet one observation, or only the action needs a gradient.
        """
        first, *rest = self.joint
        seen = forward(self.observation, weights, observation)
        if not isinstance(first, Dense):
            shape = action.shape[:-1] + observation.shape[-1:]
            return self.apply(weights, namespace(action).broadcast_to(observation, shape), action)
        weight, width = weights[f"{first.name}.weight"], seen.shape[-1]
        x = seen @ weight[:width] + weights[f"{first.name}.bias"]
        return forward(rest, weights, x + forward(self.action, weights, action) @ weight[width:])


class Fit(NamedTuple):
    critics: Trainable
    errors: Array
    """[B] the largest TD error of each row."""
    loss: Array
    mean_value: Array


@dataclass(frozen=True)
class Critic(Network):
    """Independent networks Q(observation, action) of one shape."""

    critics: int = setting(2, "How many; see pessimism.", least=1, most=100, shapes_weights=True)
    pessimism: Literal["always", "terminations", "never"] = setting(
        "always",
        "When the critics' smallest value counts, and not their mean. Terminations means once the "
        "run has had one, which it is assumed to without standardize_rewards.",
        idle_if={"critics": [1]},
    )
    action_layer: int = setting(
        0, "The layer, from 0, that the action enters.", least=0, shapes_weights=True
    )
    action_embedding: int | None = setting(
        None,
        "Pass the action through a layer of this width first.",
        least=1,
        most=2**14,
        shapes_weights=True,
    )
    value_range: tuple[float, ...] | None = setting(
        None, "Clip targets to these two bounds, in the rewards' units."
    )
    atoms: int | None = setting(
        None,
        "Learn a distribution over this many values, which span any value_range.",
        least=2,
        most=1_001,
        shapes_weights=True,
    )
    prediction: float = setting(
        0.0,
        "The weight of a second loss, for predicting how the observation changes.",
        least=0,
        idle_if={"discount": [0]},
    )
    reach: float = Atoms.reach
    """How far from 0 the atoms go where there is no value_range."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_range is not None:
            checked_range(self.value_range)

    def init(self, rng: np.random.Generator, spec: Spec) -> dict[str, Weights]:
        def one() -> Weights:
            weights, widths = {}, [spec.observations, spec.actions]
            for side, layers in enumerate(self.wiring[:2]):
                for layer in layers:
                    own, widths[side] = layer.init(rng, widths[side])
                    weights.update(own)
            *body, value = self.wiring.joint
            heads = [value, self.head("change", spec.observations)] if self.prediction else [value]
            weights |= init_layers(body, rng, sum(widths), heads)
            if self.atoms:
                weights["value.bias"] += self._atoms.first_logits
            return weights

        return {f"q{index}": one() for index in range(self.critics)}

    def values(self, weights: Tree, observation: Array, action: Array) -> Array:
        """Return each critic's values [critics, B] of observations [B, D] and actions [B, A]."""
        wiring, fixed = self._valuing
        critics = [own | fixed for own in weights.values()]
        return wiring.apply_each(critics, observation, action)[..., 0]

    def combined(self, values: Array, batch: Batch) -> Array:
        """Reduce values [critics, B] to their minimum or mean [B], as `pessimism` says."""
        return self._by_pessimism(batch, values.min(0), values.mean(0))

    def option_values(
        self, weights: Tree, batch: Batch, groups: Groups, chosen: Array, numbers: Array
    ) -> Array:
        """Return `combined` values [N, B], with each option forced into the choices [B, N] in turn.

        Gradients reach only the continuous `numbers` [N, B, C] that go with each.
        """
        weights, observation, fixed = jax.lax.stop_gradient((weights, batch.observation, numbers))
        first = (*self.wiring.action, *self.wiring.joint)[0]

        def rated(own: Array, option: Array) -> tuple[Array, Array]:
            if len(groups.counts) == 1 and isinstance(first, Dense):
                with_option = partial(_with_option, first, option, groups.size)
                critics = {name: with_option(each) for name, each in weights.items()}
            else:
                is_rival = groups.group == jnp.asarray(groups.group)[option]
                choices = jnp.where(is_rival, np.arange(groups.size) == option, chosen)
                critics, own = weights, jnp.concatenate([own, choices], -1)
            values = self.combined(self.values(critics, observation, own), batch)
            return values.sum(), values

        def with_slope(given: tuple[Array, Array]) -> Tree:
            if not fixed.size:
                return given[0], rated(*given)[1]
            return jax.grad(rated, has_aux=True)(*given)

        # On a CPU, one option at a time keeps the layers' outputs in the cache.
        each = partial(jax.lax.map, with_slope) if take(fixed) else jax.vmap(with_slope)
        slopes, values = each((fixed, np.arange(groups.size)))
        return values + (slopes * (numbers - fixed)).sum(-1)

    def first_value(self, weights: Tree, observation: Array, action: Array) -> Array:
        """Return the first critic's values [B] of observations [B, D] and actions [B, A]."""
        wiring, fixed = self._valuing
        is_wide = observation.shape[-1] > 64  # Else joining is cheaper than a second product.
        apply = wiring.apply_split if is_wide else wiring.apply
        return apply(weights["q0"] | fixed, observation, action)[..., 0]

    def fit(
        self,
        critics: Trainable,
        targets: Tree,
        batch: Batch,
        next_action: Array,
        progress: Array,
        bonus: Array = 0.0,
    ) -> Fit:
        """Take one step toward r + γ(1 - d)·(Q′(s′, a′) + bonus), with the critics `combined`."""
        wiring = self.wiring.then(Softmax()) if self.atoms else self.wiring
        ahead = wiring.apply_each([*targets.values()], batch.next_observation, next_action)
        next_values = self._mean(ahead)
        target = td_target(batch, self.combined(next_values, batch) + bonus)
        if self.value_range and not self.atoms:
            offset, scale = batch.units
            target = jnp.clip(target, *((bound - offset) / scale for bound in self.value_range))
        wanted = None
        if self.atoms:
            target = self._atoms.clip(target)
            lowest = jax.nn.one_hot(next_values.argmin(0), self.critics, axis=0)
            shares = self._by_pessimism(batch, lowest, jnp.full_like(lowest, 1 / self.critics))
            mixture = sum(share[:, None] * each for share, each in zip(shares, ahead, strict=True))
            first = td_target(batch, bonus)[:, None]
            moved = first + batch.discount[:, None] * self._atoms.values
            wanted = self._atoms.project(mixture, moved)

        differentiated = jax.grad(self.loss, has_aux=True)
        gradient, figures = differentiated(critics.weights, batch, target, wanted)
        return Fit(self.descend(critics, gradient, progress), *figures)

    def loss(
        self, weights: Tree, batch: Batch, target: Array, wanted: Array | None
    ) -> tuple[Array, tuple[Array, Array, Array]]:
        """Return the loss against target values [B], or with atoms a distribution [B, atoms].

        With it come the errors [B], the loss to log, and the mean value.
        """
        ending, misprediction = (Softmax(log=True),) if self.atoms else (), 0.0
        if self.prediction:
            pairs = [self._predicting(own, batch) for own in weights.values()]
            outputs = forward(ending, {}, jnp.stack([pair[0] for pair in pairs]))
            misprediction = sum(pair[1] for pair in pairs)
        else:
            rows = batch.observation, batch.action
            outputs = self.wiring.then(*ending).apply_each([*weights.values()], *rows)
        values = logged = self._mean(jnp.exp(outputs) if self.atoms else outputs)
        if self.atoms:  # Without priorities only the log needs values, and a few rows do for that.
            logged = self._mean(jnp.exp(outputs[:, :: len(target) // LOGGED_ROWS or 1]))
        loss, errors = td_loss(values, target, batch)
        if wanted is not None:
            cross_entropy = -(wanted * sum(outputs)).sum(-1)
            loss = (batch.weight * cross_entropy).mean()
        return loss + self.prediction * misprediction, (errors, loss, logged.mean())

    @cached_property
    def wiring(self) -> Wiring:
        layers = (*self.layers, self.head("value", self.atoms or 1))
        dense = [index for index, layer in enumerate(layers) if isinstance(layer, Dense)]
        if self.action_layer >= len(dense):
            raise UsageError(f"action_layer must be below the critic's {len(dense)} dense layers.")
        split = dense[self.action_layer] if self.action_layer else int(bool(self.columns))
        embedding: tuple[Layer, ...] = ()
        if width := self.action_embedding:
            embedding = Dense("embedding", width, self.initializer), Activation(self.activation)
        return Wiring(layers[:split], embedding, layers[split:])

    @cached_property
    def _atoms(self) -> Atoms:
        return Atoms(self.atoms or 1, self.value_range, self.reach)

    @cached_property
    def _valuing(self) -> tuple[Wiring, Weights]:
        """Give layers that end in one value, and the weights of those that are not learned."""
        layers, fixed = self._atoms.averaging if self.atoms else ((), {})
        return self.wiring.then(*layers), fixed

    def _by_pessimism(self, batch: Batch, of_lowest: Array, of_all: Array) -> Array:
        if self.pessimism == "terminations":
            return jnp.where(batch.has_terminated, of_lowest, of_all)
        return of_lowest if self.pessimism == "always" else of_all

    def _predicting(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        """Return a critic's value [B, 1] or logits [B, atoms], and its error in s′ - s.

        A reward is one number a step. The change has many, so hidden layers learn sooner from it.
        """
        change = jax.lax.stop_gradient(batch.next_observation - batch.observation)
        heads = Dense("value", self.atoms or 1), Dense("change", change.shape[-1])
        joined = self.wiring._replace(joint=()).apply(weights, batch.observation, batch.action)
        outputs, predicted = forward_heads(self.wiring.joint[:-1], heads, weights, joined)
        weight = batch.weight * (batch.discount > 0)  # After a termination, s′ may be anything.
        error = (weight * ((predicted - change) ** 2).mean(-1)).mean()
        return outputs, error

    def _mean(self, outputs: Array) -> Array:
        """Return the values [...] that probabilities [..., atoms] or outputs [..., 1] stand for."""
        return self._atoms.mean(outputs) if self.atoms else outputs[..., 0]


def _with_option(layer: Dense, option: Array, options: int, weights: Weights) -> Weights:
    """Fix the one-hot input that a layer ends on, which only adds a row of weights to its bias."""
    weight, bias = weights[f"{layer.name}.weight"], weights[f"{layer.name}.bias"]
    bias = bias + jnp.asarray(weight)[len(weight) - options + option]
    return weights | {f"{layer.name}.weight": weight[:-options], f"{layer.name}.bias": bias}
