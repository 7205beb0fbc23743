"""A gated recurrent unit (Cho et al. 2014), with the reset gate after the product as in cuDNN."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.protocols import forward
from trimtab.core.types import Array, Link, Tree, Weights, namespace
from trimtab.nets.layers import Dense, Standardize

LIMIT = 10.0
"""The bound of standardized inputs."""
OPEN, RADIUS, DRIVE = 4.0, 1.0, 0.08
"""At first: the gates' bias, the state's gain on itself, and the size of what an input adds."""


@dataclass(frozen=True)
class GRU:
    width: int

    @property
    def layers(self) -> tuple[Dense, Dense]:
        """The layers from the input and from the state to the reset gate, update gate and news."""
        return Dense("gru.input", 3 * self.width), Dense("gru.state", 3 * self.width)

    def init(self, rng: np.random.Generator, inputs: int, readings: int) -> Weights:
        """Start as a memory of the first `readings` inputs, which turns its state and fades slowly.

        The usual start forgets within a few steps, so no gradient shows what was worth keeping.
        """
        width, (of_input, of_state) = self.width, self.layers
        weights = of_input.init(rng, inputs)[0] | of_state.init(rng, width)[0]
        news = np.s_[..., 2 * width :]
        weights["gru.state.weight"][news] = (
            RADIUS * np.linalg.qr(rng.normal(size=(width, width)))[0]
        )
        weights["gru.input.weight"][news] = rng.normal(0, DRIVE / readings**0.5, (inputs, width))
        weights["gru.input.weight"][readings:] = 0
        weights["gru.input.bias"][...] = np.repeat([OPEN, -OPEN, 0], width)
        weights["gru.state.bias"][...] = 0
        return weights

    def __call__(self, weights: Weights, x: Array, state: Array) -> Array:
        """Map raw inputs [..., I] and a state [..., H] to the next state."""
        return _gated(self._driven(weights, x), forward(self.layers[1:], weights, state), state)

    def unrolled(self, weights: Weights, x: Array, stored: Array, links: Array) -> Array:
        """Return the states [L, B, H] after each input [L, B, I] of B sequences.

        `links` [L, B] says how a row follows the one before. One that does not keeps its `stored`.
        """
        scan = jax.custom_vjp(lambda *arguments: _through_time(*arguments)[0])
        scan.defvjp(_through_time, _back_through_time)
        own = weights["gru.state.weight"], weights["gru.state.bias"]
        return scan(*own, self._driven(weights, x), stored, links[..., None])

    def _driven(self, weights: Weights, x: Array) -> Array:
        if "observation.mean" in weights:  # Its statistics come first among the network's.
            names = "observation.mean", "observation.scale"
            x = Standardize("observation", LIMIT)({k: weights[k][: x.shape[-1]] for k in names}, x)
        return forward(self.layers[:1], weights, x)


def _gated(driven: Array, own: Array, state: Array) -> Array:
    """Return the next state [..., H], from what the input and the state each give [..., 3 H]."""
    xp, width = namespace(driven), state.shape[-1]
    # The sigmoid as a tanh, which cannot overflow.
    gates = 0.5 + 0.5 * xp.tanh(0.5 * (driven[..., : 2 * width] + own[..., : 2 * width]))
    news = xp.tanh(driven[..., 2 * width :] + gates[..., :width] * own[..., 2 * width :])
    return news + gates[..., width:] * (state - news)


def _through_time(
    weight: Array, bias: Array, driven: Array, stored: Array, links: Array
) -> tuple[Array, Tree]:
    def step(state: Array, row: Tree) -> tuple[Array, Tree]:
        driven, kept, link = row
        before = jnp.where(link == Link.NEXT, state, 0)
        own = before @ weight + bias
        state = jnp.where(link == Link.NONE, kept, _gated(driven, own, before))
        return state, (state, own, before)

    states, own, before = jax.lax.scan(step, jnp.zeros_like(stored[0]), (driven, stored, links))[1]
    return states, (weight, links, driven, own, before)


def _back_through_time(saved: Tree, slopes: Array) -> Tree:
    """JAX's own gradient adds to the weight's at every step, which takes up to 3 times as long."""
    weight, links, driven, own, before = saved
    transposed = jax.lax.optimization_barrier(weight.T)  # Or XLA transposes it at every step.

    def step(later: Array, row: Tree) -> tuple[Array, Tree]:
        slope, link, *inputs = row
        slope = jnp.where(link == Link.NONE, 0, slope + later)
        of_driven, of_own, of_before = jax.vjp(_gated, *inputs)[1](slope)
        return jnp.where(link == Link.NEXT, of_before + of_own @ transposed, 0), (of_driven, of_own)

    rows = slopes, links, driven, own, before
    of_driven, of_own = jax.lax.scan(step, jnp.zeros_like(slopes[0]), rows, reverse=True)[1]
    return jnp.einsum("lbi,lbo->io", before, of_own), of_own.sum((0, 1)), of_driven, None, None
