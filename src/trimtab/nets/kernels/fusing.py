"""Finds runs of consecutive layers that the kernels can compute in one call."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.protocols import Layer, Step, rewriting
from trimtab.core.types import Array, Weights, namespace
from trimtab.nets.kernels import loading, passes
from trimtab.nets.kernels.calls import allowing, note_use
from trimtab.nets.kernels.passes import ACTIVATIONS, MOST_BLOCKS, Block, is_wide
from trimtab.nets.layers import Activation, Dense, LayerNorm, Softmax

LEAST_ROWS = 32
"""The smallest batch to fuse. In a smaller one, most of a strip (see strips.h) is padding."""
MOST_WEIGHTS = 2**17
"""The largest layer to fuse. XLA spreads a larger product over more cores than the kernels can."""


@contextmanager
def fusing(bfloat16: bool = False) -> Iterator[None]:
    """Make `forward` trace to the kernels where it can. They have no second derivatives."""
    with allowing() as usable:
        rounds = usable and bfloat16 and loading.gains_from_bfloat16()
        token = rewriting.set(partial(fuse, bfloat16=rounds) if usable else tuple)
        try:
            yield
        finally:
            rewriting.reset(token)


@dataclass(frozen=True)
class Fused:
    blocks: tuple[Block, ...]
    bfloat16: bool

    def __call__(self, weights: Weights, x: Array) -> Array:
        return self.each([weights], x)[0]

    def each(self, networks: Sequence[Weights], x: Array) -> Array:
        *lead, inputs = x.shape
        shapes = passes.parameter_shapes(self.blocks, inputs)
        parameters = [weights[name] for weights in networks for name, _ in shapes]
        if (
            isinstance(x, jax.Array)
            and math.prod(lead) >= LEAST_ROWS
            and all(array.dtype == np.float32 for array in (x, *parameters))
            and all(0 < array.size <= MOST_WEIGHTS for array in parameters)
            and all(weights[name].shape == shape for weights in networks for name, shape in shapes)
        ):
            if self.bfloat16 and any(len(shape) == 2 and is_wide(*shape) for _, shape in shapes):
                note_use(matmul_precision="bfloat16")
            network = passes.network(self.blocks, inputs, self.bfloat16)
            return network(x.reshape(-1, inputs), parameters).reshape(len(networks), *lead, -1)
        return _in_turn([layer for block in self.blocks for layer in block if layer], networks, x)


def forward_each(layers: Sequence[Layer], networks: Sequence[Weights], x: Array) -> Array:
    """Run M networks of the same layers on one input, giving [M, ..., outputs]."""
    steps = rewriting.get()(layers)
    if len(steps) == 1 and isinstance(steps[0], Fused):
        return steps[0].each(networks, x)
    return _in_turn(steps, networks, x)


def _in_turn(steps: Sequence[Step], networks: Sequence[Weights], x: Array) -> Array:
    outputs = [reduce(lambda y, step: step(own, y), steps, x) for own in networks]
    return namespace(outputs[0]).stack(outputs)


def fuse(layers: Sequence[Layer], bfloat16: bool) -> list[Step]:
    """Join consecutive Dense layers, each with its LayerNorm and activation, into single steps."""
    steps: list[Step] = []
    row: list[Block] = []
    for layer in layers:
        is_open = bool(row) and not row[-1].activation
        if type(layer) is Dense and len(row) < MOST_BLOCKS:
            row.append(Block(layer))
        elif type(layer) is LayerNorm and is_open and not row[-1].norm and layer.epsilon > 0:
            row[-1] = row[-1]._replace(norm=layer)
        elif isinstance(layer, Activation | Softmax) and is_open and layer in ACTIVATIONS:
            row[-1] = row[-1]._replace(activation=layer)
        else:
            steps, row = [*steps, *_as_steps(row, bfloat16), layer], []
    return [*steps, *_as_steps(row, bfloat16)]


def _as_steps(row: list[Block], bfloat16: bool) -> list[Step]:
    if len(row) == 1 and not row[0].norm:  # A lone product would not repay transposing its input.
        return [layer for layer in row[0] if layer]
    return [Fused(tuple(row), bfloat16)] if row else []
