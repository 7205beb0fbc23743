"""A gated recurrent unit (Cho et al. 2014), with the reset gate after the product as in cuDNN."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.protocols import forward
from trimtab.core.types import Array, Link, Weights, namespace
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
        return self._advanced(weights, self._driven(weights, x), state)

    def unrolled(self, weights: Weights, x: Array, stored: Array, links: Array) -> Array:
        """Return the states [L, B, H] after each input [L, B, I] of B sequences.

        `links` [L, B] says how a row follows the one before. One that does not keeps its `stored`.
        """

        def step(state: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            driven, own, link = row
            state = self._advanced(weights, driven, jnp.where(link == Link.NEXT, state, 0))
            return (jnp.where(link == Link.NONE, own, state),) * 2

        rows = self._driven(weights, x), stored, links[..., None]
        return jax.lax.scan(step, jnp.zeros_like(stored[0]), rows)[1]

    def _driven(self, weights: Weights, x: Array) -> Array:
        if "observation.mean" in weights:  # Its statistics come first among the network's.
            names = "observation.mean", "observation.scale"
            x = Standardize("observation", LIMIT)({k: weights[k][: x.shape[-1]] for k in names}, x)
        return forward(self.layers[:1], weights, x)

    def _advanced(self, weights: Weights, driven: Array, state: Array) -> Array:
        xp, width = namespace(driven), self.width
        own = forward(self.layers[1:], weights, state)
        # The sigmoid as a tanh, which cannot overflow.
        gates = 0.5 + 0.5 * xp.tanh(0.5 * (driven[..., : 2 * width] + own[..., : 2 * width]))
        news = xp.tanh(driven[..., 2 * width :] + gates[..., :width] * own[..., 2 * width :])
        return news + gates[..., width:] * (state - news)
