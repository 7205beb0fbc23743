"""Fits small networks to what a linear model leaves unexplained."""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from trimtab.core.backend import jax, jnp, optax
from trimtab.core.types import Array, Tree, Weights
from trimtab.envs.plants.model import layers

WIDTH, BATCH, ROUNDS = 64, 128, 20
MOST_ROWS, WORTH_TRYING = 20_000, 0.02


def promise(features: np.ndarray, errors: np.ndarray, fold: np.ndarray) -> float:
    """Return the largest share of errors [K, S] that a quick fit of random features explains."""
    every = slice(None, None, len(features) // MOST_ROWS + 1)
    x, errors, fold = features[every], errors[every], fold[every]
    x = np.hstack([x, bends(x)])
    left = np.inf * np.ones(errors.shape[1])
    for ridge in 1e-4, 1e-2:
        total = 0 * errors[0]
        for n in np.unique(fold):
            ours, penalty = x[fold != n], ridge * len(x) * np.eye(x.shape[1])
            weights = np.linalg.solve(ours.T @ ours + penalty, ours.T @ errors[fold != n])
            total += ((errors[fold == n] - x[fold == n] @ weights) ** 2).sum(0)
        left = np.minimum(left, total)
    is_real = errors.std(0) > 1e-4  # Less may be rounding.
    return float((1 - left[is_real] / (errors**2).sum(0)[is_real]).max(initial=0))


def usual_size(errors: np.ndarray) -> np.ndarray:
    """Return a standard deviation [S] of errors [K, S] that a few wild ones do not change."""
    return np.maximum(np.quantile(abs(errors), 0.8, 0) / 1.28, 1e-4)


def bends(features: np.ndarray) -> np.ndarray:
    """Return random nonlinear features of features [K, F] in standard units."""
    rng, size = np.random.default_rng(0), features.shape[1]
    count = min(len(features) // 8, 200)
    mixed = features @ rng.normal(0, max(size, 1) ** -0.5, (size, count))
    return np.logaddexp(0, 2 * mixed + rng.normal(size=count)) / 2


def fitted(
    name: str,
    projection: np.ndarray,
    features: np.ndarray,
    targets: np.ndarray,
    stretch: np.ndarray,
    members: int,
) -> Weights:
    """Fit members to targets [K, S], and return the arrays that `model.network` reads.

    `projection` leads from a model's inputs to the features [K, F]. Each member leaves out some
    stretches [K], and keeps the weights that did best on those.
    """
    rng, scale = np.random.default_rng(0), usual_size(targets)
    x, y = features.astype(np.float32), (targets / scale).astype(np.float32)
    group = np.unique(stretch, return_inverse=True)[1] % max(members, 8)
    updates = int(np.clip(3 * len(x), 2_000, 6_000)) // ROUNDS
    sizes = x.shape[1], WIDTH, WIDTH, y.shape[1]
    weights = [
        rng.normal(0, inputs**-0.5 * (n < 2), (members, inputs + 1, outputs)).astype(np.float32)
        for n, (inputs, outputs) in enumerate(pairwise(sizes))
    ]

    def drawn(is_left_out: bool, *shape: int) -> tuple[Array, Array]:
        own = (np.flatnonzero((group == n) == is_left_out) for n in range(members))
        rows = np.stack([rng.choice(at if len(at) else len(x), shape) for at in own], -2)
        return x[rows], y[rows]

    left_out, state = drawn(True, 2_048), _optimizer().init(weights)
    best, least = weights, np.full(members, np.inf)
    for done in range(ROUNDS):
        rate = np.float32(1e-2 * (1 - done / ROUNDS) ** 2)
        weights, state, loss = _round()(
            weights, state, drawn(False, updates, BATCH), left_out, rate
        )
        is_better, least = np.array(loss < least)[:, None, None], np.minimum(loss, least)
        best = [np.where(is_better, new, old) for new, old in zip(weights, best, strict=True)]
    best[-1] = best[-1] * scale * targets.any(0)
    low, high = features.min(0), features.max(0)
    margin = (high - low) / 4
    arrays = {"inputs": projection, "range": np.array([low - margin, high + margin])}
    arrays |= {f"layer{n}": matrix for n, matrix in enumerate(best)}
    return {f"{name}.{key}": array for key, array in arrays.items()}


def _optimizer() -> Any:
    return optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(0.03))


@cache
def _round() -> Any:
    def losses(weights: Tree, x: Array, y: Array) -> Array:
        return optax.huber_loss(layers(weights, x), y, delta=0.2).mean((1, 2))

    def run(weights: Tree, state: Tree, batches: Tree, left_out: Tree, rate: Array) -> Tree:
        def update(carry: Tree, batch: Tree) -> Tree:
            gradient = jax.grad(lambda each: jnp.sum(losses(each, *batch)))(carry[0])
            step, state = _optimizer().update(gradient, carry[1], carry[0])
            return (optax.tree.add_scale(carry[0], -rate, step), state), None

        (weights, state), _ = jax.lax.scan(update, (weights, state), batches)
        return weights, state, losses(weights, *left_out)

    return jax.jit(run)
