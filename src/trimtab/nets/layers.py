"""The layers that a policy is made of. One forward pass serves JAX and NumPy."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.protocols import Layer, forward
from trimtab.core.types import Array, Weights, clip, namespace

Initializer = Literal["uniform", "orthogonal"]
Nonlinearity = Literal["relu", "tanh", "elu", "silu"]


@dataclass(frozen=True)
class Dense:
    """A layer that computes x @ weight + bias.

    `scale` bounds uniform weights and biases (by default 1/√inputs), or is the gain of orthogonal
    weights (by default √2), whose biases start at 0.
    """

    name: str
    width: int
    initializer: Initializer = "uniform"
    scale: float | None = None

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        shape = (inputs, self.width)
        if self.initializer == "orthogonal":
            left, _, right = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
            weight = (2**0.5 if self.scale is None else self.scale) * left @ right
            bias = np.zeros(self.width)
        else:
            bound = inputs**-0.5 if self.scale is None else self.scale
            weight, bias = rng.uniform(-bound, bound, shape), rng.uniform(-bound, bound, self.width)
        weights = {f"{self.name}.weight": weight, f"{self.name}.bias": bias}
        return {name: array.astype(np.float32) for name, array in weights.items()}, self.width

    def __call__(self, weights: Weights, x: Array) -> Array:
        weight, bias = weights[f"{self.name}.weight"], weights[f"{self.name}.bias"]
        if weight.ndim > 2:  # Each agent, or under parameter noise each environment, has its own.
            return (x[..., None, :] @ weight)[..., 0, :] + bias
        return x @ weight + bias


@dataclass(frozen=True)
class LayerNorm:
    name: str
    epsilon: float = 1e-5

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        gain, shift = np.ones(inputs, np.float32), np.zeros(inputs, np.float32)
        return {f"{self.name}.gain": gain, f"{self.name}.shift": shift}, inputs

    def __call__(self, weights: Weights, x: Array) -> Array:
        centered = x - x.sum(-1, keepdims=True) / x.shape[-1]
        variance = (centered * centered).sum(-1, keepdims=True) / x.shape[-1]
        normalized = centered * (1 / namespace(x).sqrt(variance + self.epsilon))
        return normalized * weights[f"{self.name}.gain"] + weights[f"{self.name}.shift"]


@dataclass(frozen=True)
class Activation:
    kind: Nonlinearity

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        return {}, inputs

    def __call__(self, weights: Weights, x: Array) -> Array:
        xp = namespace(x)
        match self.kind:
            case "relu":  # JAX's own has a cheaper gradient than `maximum`.
                return np.maximum(x, 0) if xp is np else jax.nn.relu(x)
            case "tanh":
                return xp.tanh(x)
            case "elu":
                return xp.where(x > 0, x, xp.expm1(xp.where(x > 0, 0, x)))
            case "silu":  # The sigmoid as a tanh, which cannot overflow.
                return x * (0.5 + 0.5 * xp.tanh(0.5 * x))
        raise ValueError(f"Unknown activation {self.kind!r}.")


@dataclass(frozen=True)
class Softmax:
    """A softmax over the last axis, for critics. A policy file cannot hold it."""

    log: bool = False

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        return {}, inputs

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.nn.log_softmax(x) if self.log else jax.nn.softmax(x)


@dataclass(frozen=True)
class Standardize:
    """A layer that clips (x - mean) * scale. Later inputs, with no statistics, pass unchanged."""

    name: str
    limit: float

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        return self.weights(np.zeros(inputs, np.float32), np.ones(inputs, np.float32)), inputs

    def weights(self, mean: Array, scale: Array) -> Weights:
        return {f"{self.name}.mean": mean, f"{self.name}.scale": scale}

    def __call__(self, weights: Weights, x: Array) -> Array:
        mean, scale = weights[f"{self.name}.mean"], weights[f"{self.name}.scale"]
        if len(mean) == x.shape[-1]:
            return clip((x - mean) * scale, self.limit)
        parts = [self(weights, x[..., : len(mean)]), x[..., len(mean) :]]
        return namespace(x).concatenate(parts, axis=-1)


@dataclass(frozen=True)
class Columns:
    """A layer that keeps a range of its inputs."""

    start: int
    stop: int

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        return {}, self.stop - self.start

    def __call__(self, weights: Weights, x: Array) -> Array:
        return x[..., self.start : self.stop]


@dataclass(frozen=True)
class Residual:
    """A layer that computes x + layers(x). The layers keep the width, and may be Residuals too."""

    layers: Sequence[Layer]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))  # A list cannot be hashed.

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        weights, outputs = _init_row(self.layers, rng, inputs)
        if outputs != inputs:
            raise ValueError(f"A Residual must keep its width, but turns {inputs} into {outputs}.")
        return weights, inputs

    def __call__(self, weights: Weights, x: Array) -> Array:
        return x + forward(self.layers, weights, x)


def forward_heads(
    layers: Sequence[Layer], heads: Sequence[Dense], weights: Weights, x: Array
) -> list[Array]:
    """Run the layers, and return what each head makes of their output."""
    if namespace(x) is np:
        features = forward(layers, weights, x)
        return [head(weights, features) for head in heads]
    # As one wide layer, the heads are a single product within the kernels' call.
    joined = {
        f"<heads>.{part}": jnp.concatenate([weights[f"{head.name}.{part}"] for head in heads], -1)
        for part in ("weight", "bias")
    }
    *starts, width = itertools.accumulate(head.width for head in heads)
    return jnp.split(forward((*layers, Dense("<heads>", width)), weights | joined, x), starts, -1)


def init_layers(
    layers: Sequence[Layer], rng: np.random.Generator, inputs: int, heads: Sequence[Layer] = ()
) -> Weights:
    """Draw weights for layers in a row, and for heads that each read the last one's output."""
    return _init_row(layers, rng, inputs, heads)[0]


def _init_row(
    layers: Sequence[Layer], rng: np.random.Generator, inputs: int, heads: Sequence[Layer] = ()
) -> tuple[Weights, int]:
    parts = []
    for layer in layers:
        weights, inputs = layer.init(rng, inputs)
        parts.append(weights)
    parts += [head.init(rng, inputs)[0] for head in heads]
    names = [name for weights in parts for name in weights]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"Layers need names of their own, but {repeated[0]!r} is used twice.")
    return {name: array for weights in parts for name, array in weights.items()}, inputs
