"""Pictures in replay. A row keeps the newest frame of each of its two observations, and a stack is
put together from the rows before it when it is read."""

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array, Transition
from trimtab.replay.rows import Store


def newest(rows: Transition) -> Transition:
    """Rows whose pictures [..., 2, stack, P] have become [..., 2, 1, P]."""
    return rows._replace(pictures=rows.pictures[..., -1:, :])


def stacks(store: Store, numbers: Array, last: Array, stack: int) -> Array:
    """[B, 2, stack, P] at the start of each row, and at the end of the one `last` ticks later."""
    # Counted in frames from the row's own. An episode's first frame stands in for earlier ones.
    ends = jnp.stack([jnp.zeros_like(last), last + 1], 1)
    earliest = -store.rows_before(numbers)[:, None, None]
    times = jnp.maximum(ends[..., None] + np.arange(1 - stack, 1), earliest)
    # A frame after the row's own is the successor in the row before it, which is sure to exist.
    is_successor = times > 0
    places = 2 * store.shifted(numbers[:, None, None], times - is_successor) + is_successor
    frames = store.rows.pictures.reshape((-1, store.rows.pictures.shape[-1]))
    return frames.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
