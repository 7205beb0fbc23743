"""Running sums along time."""

from trimtab.core.backend import jax
from trimtab.core.types import Array


def discounted_sums(start: Array, terms: Array, decay: Array, reverse: bool = False) -> Array:
    """Return sums[t] = terms[t] + decay[t]·sums[t - 1] over [T, E]; `reverse` uses sums[t + 1]."""

    def add(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * total
        return total, total

    return jax.lax.scan(add, start, (terms, decay), reverse=reverse)[1]
