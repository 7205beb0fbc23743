"""Pictures in replay. A row stores only the newest frame of its observation and of its next
observation. A stack of frames is rebuilt from the earlier rows when it is read."""

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array, Transition
from trimtab.replay.rows import Store


def newest(rows: Transition) -> Transition:
    """Keep only the newest frames: pictures [..., 2, stack, P] become [..., 2, 1, P]."""
    return rows._replace(pictures=rows.pictures[..., -1:, :])


def stacks(store: Store, numbers: Array, last: Array, stack: int) -> Array:
    """Return stacks [B, 2, stack, P]: before each row, and after the row `last` ticks later."""
    # Times count frames from the row's own. An episode's first frame replaces any earlier ones.
    ends = jnp.stack([jnp.zeros_like(last), last + 1], 1)
    earliest = -store.rows_before(numbers)[:, None, None]
    times = jnp.maximum(ends[..., None] + np.arange(1 - stack, 1), earliest)
    # Read a later frame as the next observation of the row before it, which is sure to exist.
    is_successor = times > 0
    places = 2 * store.shifted(numbers[:, None, None], times - is_successor) + is_successor
    frames = store.rows.pictures.reshape((-1, store.rows.pictures.shape[-1]))
    return frames.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
