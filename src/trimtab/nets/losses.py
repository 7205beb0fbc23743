"""Equations that several learners share."""

from trimtab.core.backend import jnp
from trimtab.core.types import Array, Batch


def td_target(batch: Batch, next_value: Array) -> Array:
    """Return the target y = r + γ(1 - d)·V(s′), of shape [..., B]."""
    return batch.reward + batch.discount * next_value


def td_loss(values: Array, target: Array, batch: Batch) -> tuple[Array, Array]:
    """Return the critics' summed mean loss for values [critics, B], and each row's worst error."""
    errors = values - target
    losses = errors**2
    if batch.huber:
        losses = jnp.where(abs(errors) > 1, 2 * abs(errors) - 1, losses)
    return (batch.weight * losses).mean(-1).sum(), abs(errors).max(0)
