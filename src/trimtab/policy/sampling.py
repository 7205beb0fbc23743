"""Draws from the distribution that SAC or PPO acted by in training, in NumPy alone."""

from collections.abc import Sequence

import numpy as np

from trimtab.core.protocols import Layer, forward
from trimtab.core.types import Array, Weights
from trimtab.nets.distributions import LOG_STD_RANGE, Gaussian, Squashed
from trimtab.nets.hybrid import Choose, Hybrid
from trimtab.nets.layers import Dense


def drawn_action(
    layers: Sequence[Layer],
    weights: Weights,
    seen: np.ndarray,
    rng: np.random.Generator,
    mask: Array,
) -> np.ndarray:
    """Draw an action [A]. The last Dense layer gives the mean, before any tanh or `Choose`."""
    head = max(place for place, layer in enumerate(layers) if isinstance(layer, Dense))
    features, last = forward(layers[:head], weights, seen), layers[-1]
    outputs, log_std = layers[head](weights, features), weights.get("log_std")
    if log_std is None:
        log_std = features @ weights["log_std.weight"] + weights["log_std.bias"]
        log_std = log_std.clip(*LOG_STD_RANGE)
    if isinstance(last, Choose):
        noise = np.append(rng.normal(size=last.numbers), rng.gumbel(size=last.groups.size))
        return Hybrid(last, outputs, log_std, mask).sample(noise)
    gaussian, noise = Gaussian(outputs, log_std), rng.normal(size=outputs.shape)
    return (gaussian if last is layers[head] else Squashed(gaussian)).sample(noise)
