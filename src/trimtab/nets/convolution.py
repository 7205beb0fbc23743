"""A 3×3 convolution without padding, in the form that is fastest on each device.

On a CPU, XLA's own gradient of a convolution is about thirty times slower inside a loop.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, namespace

KERNEL = 3
BFLOAT16 = "BF16_BF16_F32"


def convolve(x: Array, weight: Array, stride: int) -> Array:
    """Convolve x [B, H, W, C] with a weight [3, 3, C, C′], giving [B, H′, W′, C′]."""
    if namespace(x) is np:
        return _by_patches(x, weight, stride)
    return jax.lax.platform_dependent(
        x,
        weight,
        cpu=_unstrided() if stride == 1 else lambda x, weight: _by_patches(x, weight, stride),
        default=lambda x, weight: _on_accelerator(x, weight, stride),
    )


def side_after(side: int, stride: int) -> int:
    return (side - KERNEL) // stride + 1


def _by_patches(x: Array, weight: Array, stride: int) -> Array:
    height, width = (stride * (side_after(side, stride) - 1) + 1 for side in x.shape[1:3])

    def corner(row: int, column: int) -> Array:
        if namespace(x) is np:
            return x[:, row : row + height : stride, column : column + width : stride]
        stop = (len(x), row + height, column + width, x.shape[3])
        return jax.lax.slice(x, (0, row, column, 0), stop, (1, stride, stride, 1))

    patches = namespace(x).concatenate([corner(*at) for at in np.ndindex(KERNEL, KERNEL)], axis=-1)
    product = patches.reshape((-1, patches.shape[-1])) @ weight.reshape((-1, weight.shape[-1]))
    return product.reshape((*patches.shape[:3], -1))


def _on_accelerator(x: Array, weight: Array, stride: int) -> Array:
    # JAX applies the bfloat16 precision only to matrix products, so cast by hand here.
    if jax.config.values["jax_default_matmul_precision"] != BFLOAT16:
        return _native(x, weight, stride)
    return _native(x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16), stride).astype(x.dtype)


def _native(x: Array, weight: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, weight, (stride, stride), "VALID", None, None, layout)


@cache
def _unstrided() -> Callable[[Array, Array], Array]:
    def backward(inputs: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
        x, weight = inputs
        rim, rows = (KERNEL - 1,) * 2, slope.shape[1]
        # The barrier keeps XLA from folding these back into its slow form.
        padded = jnp.pad(slope, ((0, 0), rim, rim, (0, 0)))
        padded, mirrored = jax.lax.optimization_barrier((padded, weight[::-1, ::-1].swapaxes(2, 3)))
        # Shift x by rows and the gradient by columns, to get all nine taps from six copies.
        down = jnp.concatenate([x[:, at : at + rows] for at in range(KERNEL)], -1)
        rims = [((0, 0), (0, 0), (at, KERNEL - 1 - at), (0, 0)) for at in range(KERNEL)]
        across = jnp.concatenate([jnp.pad(slope, each) for each in rims], -1)
        taps = down.reshape((-1, down.shape[-1])).T @ across.reshape((-1, across.shape[-1]))
        taps = taps.reshape((KERNEL, x.shape[-1], KERNEL, -1)).swapaxes(1, 2)
        return _native(padded, mirrored, 1), taps

    function = jax.custom_vjp(lambda x, weight: _native(x, weight, 1))
    function.defvjp(lambda x, weight: (_native(x, weight, 1), (x, weight)), backward)
    return function
