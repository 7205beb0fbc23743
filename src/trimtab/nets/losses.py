"""Equations that several learners share."""

import math

from trimtab.core.backend import jnp
from trimtab.core.types import Array, Batch


def td_target(batch: Batch, next_value: Array) -> Array:
    """y = r + γ(1 - d)·V(s′), [..., B]"""
    return batch.reward + batch.discount * next_value


def td_loss(values: Array, target: Array, batch: Batch) -> tuple[Array, Array]:
    """The sum of the mean losses of values [critics, B], and each row's largest error."""
    errors = values - target
    losses = (
        jnp.where(abs(errors) > 1, 2 * abs(errors) - 1, errors**2) if batch.huber else errors**2
    )
    return (batch.weight * losses).mean(-1).sum(), abs(errors).max(0)


def project(probabilities: Array, points: Array, support: Array) -> Array:
    """Moves mass at points [B, N] to its two neighbors in an even support [N], keeping the mean."""
    distance = abs(jnp.clip(points, support[0], support[-1])[..., None] - support)
    shares = jnp.maximum(1 - distance / (support[1] - support[0]), 0)
    return (probabilities[..., None] * shares).sum(-2)


def gaussian_log_density(standardized: Array, log_std: Array) -> Array:
    """Of a diagonal Gaussian, at the point (x - μ) / σ. [B, A] -> [B]"""
    return (-0.5 * standardized**2 - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)
