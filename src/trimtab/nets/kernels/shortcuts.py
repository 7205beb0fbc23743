"""Kernels that replace functions which are defined in JAX.

Each finder here takes that function's arguments, and returns a kernel or, if none fits, None.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, Tree
from trimtab.nets.kernels.calls import call, like, take

Definition = TypeVar("Definition", bound=Callable[..., Any])
Kernel = Callable[..., Tree]
WORDS = (np.float32, np.int32, np.uint32)
LEAST_APART = 128
"""With fewer numbers, a call costs more than it saves."""
CHILDREN = 32
"""This must match sum_tree.h."""


def shortcut(
    find: Callable[..., Kernel | None], fixed: int = 0
) -> Callable[[Definition], Definition]:
    """Make a function run the kernel that `find` returns, if any, but keep its own derivatives.

    The first `fixed` arguments are not arrays, and the kernel does not get them.
    """

    def decorate(definition: Any) -> Any:
        @wraps(definition)
        def either(*given: Any, **named: Any) -> Tree:
            arguments = inspect.signature(definition).bind(*given, **named).args
            if (kernel := find(*arguments)) is None:
                return definition(*arguments)
            plain, fast = partial(definition, *arguments[:fixed]), jax.custom_jvp(kernel)
            fast.defjvp(lambda at, along: (fast(*at), jax.jvp(plain, at, along)[1]))
            return fast(*arguments[fixed:])

        return either

    return decorate


def adam(network: Any, trainable: Tree, gradient: Tree, rate: Array) -> Kernel | None:
    weights, state = trainable
    if network.optimizer or not _alike(weights, state.mu, state.nu, gradient):
        return None
    decays = (0, network.weight_decay) if network.decoupled_decay else (network.weight_decay, 0)
    table = np.array([network.adam_epsilon, network.max_grad_norm or math.inf, *decays], np.float32)

    def kernel(trainable: Tree, gradient: Tree, rate: Array) -> Tree:
        weights, state = trainable
        kept, structure = jax.tree.flatten((weights, state.mu, state.nu))
        first = jnp.int32(state.count), jnp.float32(rate)
        operands = [*first, *kept, *jax.tree.leaves(gradient)]
        in_place = {2 + index: 1 + index for index in range(len(kept))}
        count, *kept = call("adam", operands, [first[0], *kept], table, in_place)
        weights, mu, nu = jax.tree.unflatten(structure, kept)
        return type(trainable)(weights, type(state)(count, mu, nu))

    return None if np.ndim(rate) else kernel


def soft_update(targets: Tree, online: Tree, tau: Array) -> Kernel | None:
    def kernel(targets: Tree, online: Tree, tau: Array) -> Tree:
        old, structure = jax.tree.flatten(targets)
        operands = [jnp.float32(tau), *old, *jax.tree.leaves(online)]
        in_place = {1 + index: index for index in range(len(old))}
        return jax.tree.unflatten(structure, call("soft_update", operands, old, None, in_place))

    return kernel if _alike(targets, online) and not np.ndim(tau) else None


def project(atoms: Any, probabilities: Array, points: Array) -> Kernel | None:
    if not _alike(probabilities, points) or points.shape[1:] != (atoms.count,):
        return None
    table = np.array([*atoms.values[[0, -1]], 0 if atoms.bounds else atoms.reach], np.float32)
    return lambda *both: call("project", both, both[:1], table)[0]


def find_leaves(tree: Sequence[Array], shares: Array) -> Kernel | None:
    def kernel(tree: Sequence[Array], shares: Array) -> tuple[Array, ...]:
        return tuple(call("find_leaves", [shares, *tree], [like(shares.shape, np.int32), shares]))

    return kernel if take((tree, shares)) and shares.ndim == 1 and _is_whole(tree) else None


def assign_leaves(tree: Sequence[Array], leaves: Array, values: Array) -> Kernel | None:
    def kernel(tree: Sequence[Array], leaves: Array, values: Array) -> tuple[Array, ...]:
        in_place = {2 + depth: depth for depth in range(len(tree))}
        return tuple(
            call("assign_leaves", [jnp.int32(leaves), values, *tree], tree, None, in_place)
        )

    fits = take((tree, values)) and leaves.ndim == 1 and leaves.shape == values.shape
    return kernel if fits and _is_whole(tree) else None


def split(parts: Sequence[Any], words: Array) -> Kernel | None:
    """Split words in one call. XLA would compile a function for each part, as it would to join."""
    fits = take((parts, words), WORDS) and words.shape == (sum(part.size for part in parts),)
    return (lambda words: call("split", [words], parts)) if fits else None


def join(parts: Sequence[Array]) -> Kernel | None:
    def kernel(parts: Sequence[Array]) -> Array:
        return call("join", [np.int32(0), *parts], [like([sum(part.size for part in parts)])])[0]

    return kernel if take(parts, WORDS) else None


def apart(x: Array) -> Kernel | None:
    kernel = join([x]) if x.size >= LEAST_APART else None
    return kernel and (lambda x: kernel([x]))


def _alike(first: Tree, *others: Tree) -> bool:
    """Return whether the kernels take these trees, and all have the same structure and shapes."""
    if not take((first, others)):
        return False
    flat = map(jax.tree.flatten, (first, *others))
    forms = [([leaf.shape for leaf in leaves], structure) for leaves, structure in flat]
    return all(each == forms[0] for each in forms)


def _is_whole(tree: Sequence[Array]) -> bool:
    """Return whether each level of a sum tree has a slot for every node of the next."""
    rooms = [1, *(level.size for level in tree)]
    pairs = zip(tree, rooms, strict=False)
    return all(level.shape[1:] == (CHILDREN,) and 0 < len(level) <= room for level, room in pairs)
