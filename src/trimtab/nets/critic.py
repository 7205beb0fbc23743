"""Action-value networks."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.errors import UsageError
from trimtab.core.protocols import Layer, forward
from trimtab.core.types import Array, Spec, Weights
from trimtab.nets.layers import Dense, init_layers
from trimtab.nets.network import Network


@dataclass(frozen=True)
class Critics:
    """Independent networks Q(observation, action) of one shape."""

    before_action: tuple[Layer, ...]
    after_action: tuple[Layer, ...]
    count: int

    @classmethod
    def build(cls, network: Network, count: int, action_layer: int = 0) -> "Critics":
        layers = (*network.layers, network.head("value", 1))
        dense = [index for index, layer in enumerate(layers) if isinstance(layer, Dense)]
        if action_layer >= len(dense):
            raise UsageError(f"action_layer must be below the critic's {len(dense)} dense layers.")
        split = dense[action_layer] if action_layer else 0
        return cls(layers[:split], layers[split:], count)

    def init(self, rng: np.random.Generator, spec: Spec) -> dict[str, Weights]:
        def one() -> Weights:
            weights, width = {}, spec.observations
            for layer in self.before_action:
                own, width = layer.init(rng, width)
                weights.update(own)
            return weights | init_layers(self.after_action, rng, width + spec.actions)

        return {f"q{index}": one() for index in range(self.count)}

    def __call__(self, weights: dict[str, Weights], observation: Array, action: Array) -> Array:
        """[B, D], [B, A] -> [count, B]"""
        return jnp.stack([self._value(own, observation, action) for own in weights.values()])

    def first(self, weights: dict[str, Weights], observation: Array, action: Array) -> Array:
        """[B, D], [B, A] -> [B]"""
        return self._value(weights["q0"], observation, action)

    def _value(self, weights: Weights, observation: Array, action: Array) -> Array:
        features = forward(self.before_action, weights, observation)
        return forward(self.after_action, weights, jnp.concatenate([features, action], -1))[..., 0]
