"""Packs many arrays into one buffer, since a compiled call pays for each argument and result."""

import math
from typing import Any

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.trees import assign
from trimtab.core.types import Array, Tree
from trimtab.nets.kernels import shortcuts

SMALL = 2**14
"""Up to this many elements, copying an array into a buffer is cheaper than passing it alone."""


class Packing:
    """Packs a tree of 32-bit leaves into one buffer. A boolean takes a word, as an int32 would."""

    def __init__(self, template: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(template)
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves]).tolist()
        self._slots = [
            (slice(start, end), leaf.shape, np.dtype(leaf.dtype))
            for start, end, leaf in zip([0, *ends], ends, leaves, strict=False)
        ]
        self.words = np.zeros(ends[-1], np.float32)
        self.views = self.read(self.words)
        """The tree as NumPy views that share their memory with `words`."""

    def read(self, words: np.ndarray) -> Tree:
        leaves = [
            words[at].view(_carrier(dtype)).reshape(shape) for at, shape, dtype in self._slots
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def pack(self, tree: Tree) -> Array:
        return _joined([leaf.astype(_carrier(leaf.dtype)) for leaf in jax.tree.leaves(tree)])

    def unpack(self, words: Array) -> Tree:
        parts = [jax.ShapeDtypeStruct(shape, _carrier(dtype)) for _, shape, dtype in self._slots]
        pairs = zip(_split(parts, words), self._slots, strict=True)
        return jax.tree.unflatten(self._structure, [part.astype(slot[2]) for part, slot in pairs])


class Bundling:
    """Packs the small leaves of a tree that stays on the device, and keeps large ones separate."""

    def __init__(self, template: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(template)
        self._is_small = [leaf.size <= SMALL and leaf.dtype.itemsize == 4 for leaf in leaves]
        self._packing = Packing(self._split(template)[0])

    def from_host(self, tree: Tree) -> Tree:
        small, large = self._split(tree)
        assign(self._packing.views, small)
        return jax.device_put(self._packing.words.copy()), large

    def to_host(self, bundle: Tree) -> Tree:
        """Unpack a bundle, copying its small leaves to the host. Large ones stay on the device."""
        return self._join(self._packing.read(np.array(bundle[0])), bundle[1])

    def pack(self, tree: Tree) -> Tree:
        small, large = self._split(tree)
        return self._packing.pack(small), large

    def unpack(self, bundle: Tree) -> Tree:
        return self._join(self._packing.unpack(bundle[0]), bundle[1])

    def _split(self, tree: Tree) -> tuple[list[Array], list[Array]]:
        pairs = list(zip(jax.tree.leaves(tree), self._is_small, strict=True))
        large = [leaf for leaf, small in pairs if not small]
        return [leaf for leaf, small in pairs if small], large

    def _join(self, small: list[Array], large: list[Array]) -> Tree:
        sources = iter(large), iter(small)
        return jax.tree.unflatten(self._structure, [next(sources[s]) for s in self._is_small])


@shortcuts.shortcut(shortcuts.join)
def _joined(parts: list[Array]) -> Array:
    words = [jax.lax.bitcast_convert_type(part.ravel(), np.float32) for part in parts]
    return jax.lax.concatenate(words, 0)


@shortcuts.shortcut(shortcuts.split, fixed=1)
def _split(parts: list[Any], words: Array) -> list[Array]:
    """Split the words into arrays with the shapes and dtypes of `parts`."""
    pairs = zip(jax.lax.split(words, [part.size for part in parts]), parts, strict=True)
    return [jax.lax.bitcast_convert_type(own, to.dtype).reshape(to.shape) for own, to in pairs]


def _carrier(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int32) if dtype.kind == "b" else dtype
