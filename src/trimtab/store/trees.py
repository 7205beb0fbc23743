"""Walks nested data, and converts trees of arrays to and from dicts keyed by path."""

from collections.abc import Callable, Mapping

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.types import Array, Tree


def flatten(tree: Tree, prefix: str = "") -> dict[str, np.ndarray]:
    """Copy a tree's leaves to the host, as NumPy arrays named by their paths."""
    return {
        _name(prefix, path): np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def fill(template: Tree, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Tree:
    """Return a tree like `template`, with the named arrays in place of its leaves."""

    def find(path: Tree, leaf: Tree) -> Tree:
        name = _name(prefix, path)
        if name not in arrays:
            raise UsageError(f"it has no {name}")
        found: Array = arrays[name]
        if _is_key(leaf):
            found = jax.random.wrap_key_data(found, impl=jax.random.key_impl(leaf))
        if found.shape != leaf.shape:
            raise UsageError(f"its {name} has the shape {found.shape}, not {leaf.shape}")
        return found

    return jax.tree.map_with_path(find, template)


def map_strings(tree: Tree, change: Callable[[str], object]) -> Tree:
    """Apply `change` to every string among nested settings. Dicts keep their keys and order."""
    if isinstance(tree, dict):
        return {key: map_strings(item, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map_strings(item, change) for item in tree)
    return change(tree) if isinstance(tree, str) else tree


def _name(prefix: str, path: Tree) -> str:
    return prefix + jax.tree_util.keystr(path, simple=True, separator="/")


def _is_key(leaf: Tree) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
