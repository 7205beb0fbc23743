"""Reading a ring of rows [ticks, E, ...], which is the form of every store.

Row number n is slot n // E of column n % E. A column holds one episode after another.
"""

from typing import NamedTuple

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, Transition, Tree


def take(rows: Tree, numbers: Array) -> Tree:
    """The rows with these numbers, of a ring or of one of its fields."""

    def gather(field: Array) -> Array:
        flat = field.reshape((field.shape[0] * field.shape[1], *field.shape[2:]))
        return flat.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(gather, rows)


class Store(NamedTuple):
    rows: Transition
    written: Array
    """The ticks written so far. Past the ring's length, the oldest have been overwritten."""

    @classmethod
    def full(cls, rows: Transition) -> "Store":
        return cls(rows, len(rows.position))

    def shifted(self, numbers: Array, ticks: Array) -> Array:
        """The rows that many ticks later in the same columns."""
        return (numbers + ticks * self.rows.position.shape[1]) % self.rows.position.size

    def same_episode(self, numbers: Array, ticks: Array) -> Array:
        """Whether the row that many ticks later has been written, and is of the same episode."""
        later = take(self.rows.position, self.shifted(numbers, ticks))
        return (ticks <= self._age(numbers)) & (later == take(self.rows.position, numbers) + ticks)

    def rows_before(self, numbers: Array) -> Array:
        """How many earlier rows of its episode each row still has in the store."""
        held = jnp.minimum(self.written, len(self.rows.position))
        return jnp.minimum(take(self.rows.position, numbers), held - 1 - self._age(numbers))

    def rows_after(self, numbers: Array) -> Array:
        """How many later rows its episode has so far. A search, so that rows never change."""
        bits = (len(self.rows.position) - 1).bit_length()

        def refine(index: Array, count: Array) -> Array:
            trial = count + (2**bits >> (index + 1))
            return jnp.where(self.same_episode(numbers, trial), trial, count)

        return jax.lax.fori_loop(0, bits, refine, jnp.zeros_like(numbers))

    def _age(self, numbers: Array) -> Array:
        ticks, columns = self.rows.position.shape
        return (self.written - 1 - numbers // columns) % ticks


def without_gaps(rows: Transition, numbers: Array) -> Array:
    """Replaces each draw that hit a gap by the last one before it that did not.

    The draws are in random order, so the transitions all stay equally likely. If all hit
    gaps, so does the result.
    """
    flat = numbers.ravel()
    places = jnp.where(take(rows.position, flat) >= 0, jnp.arange(flat.size), -1)
    latest = jax.lax.cummax(places)
    return flat[jnp.where(latest < 0, latest[-1], latest)].reshape(numbers.shape)


def below(uniform: Array, count: Array) -> Array:
    """Numbers uniform in [0, 1) as whole numbers in [0, count)."""
    return jnp.minimum((uniform * count).astype(jnp.int32), count - 1)
