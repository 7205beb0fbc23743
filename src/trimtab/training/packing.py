"""A tree of arrays in one buffer, since each array sent to or from a device has a fixed cost."""

import math

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, Tree


class Packing:
    """For leaves of 32 bits. A boolean takes a word too, and is an int32 on the host."""

    def __init__(self, template: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(template)
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves]).tolist()
        self._slots = [
            (slice(start, end), leaf.shape, np.dtype(leaf.dtype))
            for start, end, leaf in zip([0, *ends], ends, leaves, strict=False)
        ]
        self.words = np.zeros(ends[-1], np.int32)
        self.views = self._structure.unflatten(
            self.words[span].view(_carrier(dtype)).reshape(shape)
            for span, shape, dtype in self._slots
        )
        """The tree on the host. It shares its memory with `words`."""

    def assign(self, tree: Tree) -> None:
        for view, leaf in zip(jax.tree.leaves(self.views), jax.tree.leaves(tree), strict=True):
            view[...] = leaf

    def pack(self, tree: Tree) -> Array:
        leaves = (leaf.astype(_carrier(leaf.dtype)).ravel() for leaf in jax.tree.leaves(tree))
        return jnp.concatenate([jax.lax.bitcast_convert_type(leaf, np.int32) for leaf in leaves])

    def unpack(self, words: Array) -> Tree:
        return self._structure.unflatten(
            jax.lax.bitcast_convert_type(words[span], _carrier(dtype)).reshape(shape).astype(dtype)
            for span, shape, dtype in self._slots
        )


def _carrier(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int32) if dtype.kind == "b" else dtype
