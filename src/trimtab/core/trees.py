"""Arrays nested in dicts, lists and tuples, handled without JAX."""

from collections.abc import Callable
from typing import Any

from trimtab.core.types import Tree


def mapped(change: Callable[[Any], Any], tree: Tree) -> Tree:
    """Return the tree with `change` applied to each array. Anything else stays as it is."""
    if isinstance(tree, dict):
        return {key: mapped(change, part) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        parts = [mapped(change, part) for part in tree]
        return getattr(tree, "_make", type(tree))(parts)
    return change(tree) if hasattr(tree, "dtype") and hasattr(tree, "ndim") else tree


def assign(arrays: Tree, tree: Tree) -> None:
    """Write the tree's values into arrays of the same structure."""
    if arrays is tree:
        return
    if isinstance(arrays, dict):
        for key, part in arrays.items():
            assign(part, tree[key])
    elif isinstance(arrays, tuple | list):
        for part, value in zip(arrays, tree, strict=True):
            assign(part, value)
    else:
        arrays[...] = tree
