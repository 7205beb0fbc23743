"""A tree of sums for drawing leaves in proportion to their values.

It is wide and shallow: each level costs a gather, and a million leaves need only four.
"""

import math

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array
from trimtab.nets.kernels import shortcuts

WIDTH = 32

SumTree = tuple[Array, ...]
"""Levels [nodes, WIDTH] from the root, which is one node, to the leaves."""


def empty(leaves: int) -> SumTree:
    nodes = math.ceil(leaves / WIDTH)
    return (*(empty(nodes) if nodes > 1 else ()), np.zeros((nodes, WIDTH), np.float32))


def filled(leaves: int, ones: int) -> SumTree:
    """Return a tree whose first `ones` leaves are 1, and the rest 0."""
    tree, values = empty(leaves), np.ones(ones)
    for level in reversed(tree):
        level.ravel()[: len(values)] = values
        values = level.sum(1)
    return tree


@shortcuts.shortcut(shortcuts.assign_leaves)
def assign(tree: SumTree, leaves: Array, values: Array) -> SumTree:
    """Set leaves to values, which must not be negative. A repeated leaf gets its largest value."""

    def written(level: Array, nodes: Array, slots: Array, values: Array) -> Array:
        # A GPU runs a deterministic `set` serially, whereas `min` and `max` need no order.
        return level.at[nodes, slots].min(0).at[nodes, slots].max(values)

    *inner, last = tree
    nodes, slots = jnp.divmod(leaves, WIDTH)
    levels = [written(last, nodes, slots, values)]
    for level in reversed(inner):
        # Sum the children again, since adding differences would drift in float32.
        sums = levels[0][nodes].sum(1)
        nodes, slots = jnp.divmod(nodes, WIDTH)
        levels.insert(0, written(level, nodes, slots, sums))
    return tuple(levels)


@shortcuts.shortcut(shortcuts.find_leaves)
def find(tree: SumTree, shares: Array) -> tuple[Array, Array]:
    """Return the leaves [B] at these shares of the total, and their values, which are never 0."""
    earlier = np.triu(np.ones((WIDTH, WIDTH), np.float32), 1)
    mass, nodes = shares * tree[0].sum(), jnp.zeros(shares.shape, np.int32)
    for level in tree:
        children = level[nodes]
        before = jnp.dot(children, earlier, precision=jax.lax.Precision.HIGHEST)
        # Take the last nonempty child that starts within the mass, so rounding cannot overshoot.
        reached = (children > 0) & (before <= mass[:, None])
        slots = jnp.where(reached, np.arange(WIDTH), 0).max(1)
        mass -= jnp.take_along_axis(before, slots[:, None], 1)[:, 0]
        nodes = nodes * WIDTH + slots
    values = jnp.where(np.arange(WIDTH) == slots[:, None], children, 0).max(1)
    # Leaves are made to depend on their values, so that XLA reads those before `assign` writes.
    # Otherwise it copies the whole tree at every update.
    return jnp.where(values > 0, nodes, 0), values
