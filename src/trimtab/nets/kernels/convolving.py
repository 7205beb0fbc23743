"""A convolution with its bias and ReLU as a differentiable JAX function that calls the kernels."""

from collections.abc import Callable
from functools import cache

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.types import Array, Tree
from trimtab.nets.kernels.calls import call, like, take
from trimtab.nets.kernels.passes import final

CHANNELS = 16
"""This must match convolution.h."""
GROUPS = 8
"""A batch is split into this many groups, so that sums do not depend on the number of threads."""


def suits(x: Array, weight: Array, bias: Array) -> bool:
    """Return whether the kernel takes x [B, H, W, C]. Bytes need no gradient, so any C will do."""
    if not (take(x, (np.uint8, np.float32)) and take((weight, bias))):
        return False
    depth, channels = x.shape[-1], bias.size
    is_round = channels % CHANNELS == 0 and (x.dtype == np.uint8 or depth % CHANNELS == 0)
    return is_round and weight.shape == (3, 3, depth, channels) and min(x.shape[1:3]) >= 3


@cache
def convolution(stride: int) -> Callable[[Array, Array, Array], Array]:
    table = np.array([stride], np.int32)

    def room(array: Array) -> Tree:
        return like((GROUPS, *array.shape[1:]))

    @jax.custom_vjp
    def layer(x: Array, weight: Array, bias: Array) -> Array:
        sides = [(side - 3) // stride + 1 for side in x.shape[1:3]]
        results = [like((len(x), *sides, bias.size)), room(x)]
        return call("convolve", [x, weight, bias], results, table)[0]

    def forward(x: Tree, weight: Tree, bias: Tree) -> tuple[Array, Tree]:
        y = layer(x.value, weight.value, bias.value)
        wants_dx = x.perturbed and x.value.dtype == np.float32
        return y, (x.value, weight.value, y, [x.value] * wants_dx)

    def backward(kept: Tree, slope: Array) -> Tree:
        (x, weight, y, wanted), dy = jax.lax.stop_gradient((kept, slope))
        sums = [like((GROUPS, *shape)) for shape in (weight.shape, y.shape[-1:])]
        operands = [x, y, dy, weight.transpose(0, 3, 1, 2)]
        results = call("convolve_back", operands, [*sums, room(x), room(y), *wanted], table)
        found = results[4] if wanted else None, results[0].sum(0), results[1].sum(0)
        return final()(found, (kept, slope))

    layer.defvjp(forward, backward, symbolic_zeros=True)
    return layer
