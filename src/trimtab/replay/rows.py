"""Reads rows from a ring buffer [ticks, E, ...], the layout that every store uses.

Row number n is slot n // E of column n % E. A column holds one episode after another.
"""

from typing import NamedTuple

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array, Link, Transition, Tree


def take(rows: Tree, numbers: Array) -> Tree:
    """Gather the rows with these numbers from a ring, or from one of its fields."""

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
        """Return the numbers of the rows that are `ticks` later in the same columns."""
        return (numbers + ticks * self.rows.position.shape[1]) % self.rows.position.size

    def same_episode(self, numbers: Array, ticks: Array) -> Array:
        """Return whether the row `ticks` later has been written, and is of the same episode."""
        later = take(self.rows.position, self.shifted(numbers, ticks))
        return (ticks <= self._age(numbers)) & (later == take(self.rows.position, numbers) + ticks)

    def links(self, numbers: Array) -> Array:
        """Return the `Link` of each row in sequences [L, B]. A first row has none."""
        before, rest = numbers[:-1], numbers[1:]
        is_next = (rest == self.shifted(before, 1)) & self.same_episode(before, 1)
        links = jnp.where(take(self.rows.position, rest) == 0, Link.START, is_next * Link.NEXT)
        return jnp.concatenate([jnp.zeros_like(numbers[:1], links.dtype), links])

    def rows_before(self, numbers: Array) -> Array:
        """Count, for each row, the earlier rows of its episode that are still in the store."""
        held = jnp.minimum(self.written, len(self.rows.position))
        return jnp.minimum(take(self.rows.position, numbers), held - 1 - self._age(numbers))

    def rows_after(self, numbers: Array) -> Array:
        """Count the later rows of each row's episode, by bisection so that rows need no updates."""
        bits = (len(self.rows.position) - 1).bit_length()

        def refine(index: Array, count: Array) -> Array:
            trial = count + (2**bits >> (index + 1))
            return jnp.where(self.same_episode(numbers, trial), trial, count)

        return jax.lax.fori_loop(0, bits, refine, jnp.zeros_like(numbers))

    def _age(self, numbers: Array) -> Array:
        ticks, columns = self.rows.position.shape
        return (self.written - 1 - numbers // columns) % ticks


def without_gaps(rows: Transition, numbers: Array) -> Array:
    """Replace each draw that hit a gap (a row with no transition) by the last one that did not.

    The draws are in random order, so the transitions all stay equally likely. If every draw hit a
    gap, the result holds only gaps.
    """
    flat = numbers.ravel()
    places = jnp.where(take(rows.position, flat) >= 0, jnp.arange(flat.size), -1)
    latest = jax.lax.cummax(places)
    return flat[jnp.where(latest < 0, latest[-1], latest)].reshape(numbers.shape)


def below(uniform: Array, count: Array) -> Array:
    """Turn uniform numbers in [0, 1) into integers in [0, count)."""
    return jnp.minimum((uniform * count).astype(jnp.int32), count - 1)
