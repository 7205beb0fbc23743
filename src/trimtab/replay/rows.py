"""Reading the ring of rows [ticks, E, ...] that every replay shares.

Row number n is tick n // E of environment n % E.
"""

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, Batch, Transition


def take(rows: Transition, numbers: Array) -> Transition:
    """The rows with these numbers."""

    def gather(column: Array) -> Array:
        flat = column.reshape((-1, *column.shape[2:]))
        return flat.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)

    taken: Transition = jax.tree.map(gather, rows)
    return taken


def one_step_batch(taken: Transition, discount: float) -> Batch:
    return Batch(
        taken.observation,
        taken.action,
        taken.reward,
        taken.next_observation,
        jnp.where(taken.terminated, 0.0, discount),
        taken.extras,
    )


def without_gaps(rows: Transition, numbers: Array) -> Array:
    """Replaces each draw that hit a gap by the last one before it that did not.

    The draws are in random order, so the transitions all stay equally likely.
    """
    flat = numbers.ravel()
    places = jnp.where(take(rows, flat).position >= 0, jnp.arange(flat.size), -1)
    latest = jax.lax.cummax(places)
    # With no hit at all, fall back on the row after a gap or before it: gaps never adjoin.
    envs = rows.position.shape[1]
    neighbor = jnp.where(flat >= envs, flat - envs, flat + envs)
    replaced = flat[jnp.where(latest < 0, latest[-1], latest)]
    return jnp.where(latest[-1] < 0, neighbor, replaced).reshape(numbers.shape)
