"""Equations that several learners share."""

import math

from trimtab.core.types import Array, Batch


def td_target(batch: Batch, next_value: Array) -> Array:
    """y = r + γ(1 - d)·V(s′), [B]"""
    return batch.reward + batch.discount * next_value


def td_loss(values: Array, target: Array, batch: Batch) -> tuple[Array, Array]:
    """The sum of the mean squared errors of values [critics, B], and each row's largest error."""
    errors = values - target
    return (errors**2).mean(-1).sum(), abs(errors).max(0)


def gaussian_log_density(standardized: Array, log_std: Array) -> Array:
    """Of a diagonal Gaussian, at the point (x - μ) / σ. [B, A] -> [B]"""
    return (-0.5 * standardized**2 - log_std - 0.5 * math.log(2 * math.pi)).sum(-1)
