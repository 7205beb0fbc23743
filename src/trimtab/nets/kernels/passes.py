"""Consecutive dense blocks as one differentiable JAX function that calls the kernels."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.errors import UsageError
from trimtab.core.types import Array, Tree
from trimtab.nets.kernels import calls
from trimtab.nets.layers import Activation, Dense, LayerNorm, Softmax

# These must match the C files.
STRIP = 64
MOST_BLOCKS = 16
ACTIVATIONS = (None, Activation("relu"), Activation("tanh"), Softmax(), Softmax(True))
_WHOLE = ("inputs", "width", "activation", "parameter", "input", "linear", "output", "rounds")
BLOCK = np.dtype([(name, "i4") for name in _WHOLE] + [("epsilon", "f4")])

MOST_SPARE_TAPES = 16
"""The tapes of a pass that no gradient follows, each of which is one thread's task."""
MOST_EXACT_INPUTS, LEAST_ROUNDED_WIDTH = 64, 32
"""Smaller layers stay in float32: they gain little, and a controller's inputs need precision."""


class Block(NamedTuple):
    dense: Dense
    norm: LayerNorm | None = None
    activation: Activation | Softmax | None = None


def parameter_shapes(blocks: Sequence[Block], inputs: int) -> list[tuple[str, tuple[int, ...]]]:
    """Return the names and shapes of the weights, in the order that the kernels take them."""
    shapes: list[tuple[str, tuple[int, ...]]] = []
    for dense, norm, _ in blocks:
        shapes += [(f"{dense.name}.weight", (inputs, dense.width))]
        vectors = [f"{norm.name}.gain", f"{norm.name}.shift"] if norm else []
        shapes += [(name, (dense.width,)) for name in (f"{dense.name}.bias", *vectors)]
        inputs = dense.width
    return shapes


@cache
def network(
    blocks: tuple[Block, ...], inputs: int, bfloat16: bool
) -> Callable[[Array, list[Array]], Array]:
    """Return a function (x [B, inputs], M networks' parameters) -> y [M, B, outputs].

    It checks no shapes.
    """
    table, length = _table(blocks, inputs, bfloat16)
    arrays = len(parameter_shapes(blocks, inputs))

    def call(name: str, shapes: list[tuple[int, ...]], *arrays: Array) -> list[Array]:
        return calls.call(name, arrays, list(map(calls.like, shapes)), table)

    def run(x: Array, parameters: list[Array], most_tapes: int) -> list[Array]:
        networks, tapes = len(parameters) // arrays, min(math.ceil(len(x) / STRIP), most_tapes)
        shapes = [(networks, tapes, length, STRIP), (networks, len(x), blocks[-1].dense.width)]
        return call("forward", shapes, x, *parameters)

    taped = jax.custom_vjp(lambda x, parameters: run(x, parameters, len(x)))
    plain = jax.custom_vjp(lambda x, parameters: run(x, parameters, MOST_SPARE_TAPES)[1])

    def forward(x: Tree, parameters: list[Tree]) -> tuple[list[Array], Tree]:
        values = [parameter.value for parameter in parameters]
        # Call `taped` again, so that a loss can also be differentiated from outside its own
        # `jax.grad`, which is how an encoder learns.
        tapes, y = taped(x.value, values)
        return [tapes, y], (tapes, values, x.value if x.perturbed else None)

    def backward(kept: Tree, slopes: list[Array]) -> Tree:
        (tapes, parameters, x), dy = jax.lax.stop_gradient((kept, slopes[1]))
        shapes = [tapes.shape] if x is None else [tapes.shape, (len(tapes), *x.shape)]
        gradient_tapes, *dx = call("backward", shapes, dy, tapes, *parameters)
        # A separate call, so that XLA can drop it where only the input needs a gradient.
        shapes = [parameter.shape for parameter in parameters]
        found = (
            sum(dx[0][1:], dx[0][0]) if dx else None,
            call("gradients", shapes, tapes, gradient_tapes),
        )
        return final()(found, (kept, slopes[1]))

    taped.defvjp(forward, backward, symbolic_zeros=True)
    plain.defvjp(
        lambda *given: ((both := forward(*given))[0][1], both[1]),
        lambda kept, slope: backward(kept, [None, slope]),
        symbolic_zeros=True,
    )
    return plain


@cache
def final() -> Callable[[Tree, Tree], Tree]:
    """Return a function that passes a gradient through, and raises if that is differentiated."""

    def forward(*arguments: Tree) -> tuple[Tree, None]:
        return passing(*jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)), None

    def backward(_: None, slopes: Tree) -> tuple[None, None]:
        if any(type(s) is not jax.custom_derivatives.SymbolicZero for s in jax.tree.leaves(slopes)):
            raise UsageError("The C kernels have no second derivatives. Pass --no-c-kernels.")
        return None, None

    passing = jax.custom_vjp(lambda gradient, sources: gradient)
    passing.defvjp(forward, backward, symbolic_zeros=True)
    return passing


def is_wide(inputs: int, outputs: int) -> bool:
    return inputs > MOST_EXACT_INPUTS and outputs >= LEAST_ROUNDED_WIDTH


def _table(blocks: Sequence[Block], inputs: int, bfloat16: bool) -> tuple[np.ndarray, int]:
    """Return the blocks as the table that network.h reads, and the length of their tape."""
    rows, parameter, start = [], 0, 0
    for dense, norm, activation in blocks:
        linear = start + inputs
        output = linear + dense.width + 1 if norm else linear
        kind, epsilon = ACTIVATIONS.index(activation), norm.epsilon if norm else 0
        rounds = bfloat16 and is_wide(inputs, dense.width)
        rows.append((inputs, dense.width, kind, parameter, start, linear, output, rounds, epsilon))
        inputs, parameter, start = dense.width, parameter + (4 if norm else 2), output
    return np.array(rows, BLOCK).view(np.int32), start + inputs
