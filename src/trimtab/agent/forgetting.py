"""Keeps a policy that learns from logs from leaning on its memory.

A logged action is much like the one before it. A policy that learns to repeat itself fits the log,
and drifts on the plant (de Haan et al. 2019). A feature taken from another row teaches nothing.
"""

from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array, Batch
from trimtab.spaces.stage import FROM_ACTIONS

EVERY = 3
"""One row in this many also loses the trends of its readings, which reveal past actions."""


@dataclass(frozen=True)
class Forgetting:
    sources: tuple[int, ...]
    """The column that each number of a frame is made of; see `Interface.sources`."""

    def __call__(self, batch: Batch) -> Batch:
        """Return the raw rows with some features taken from the row before."""
        rows, width = batch.observation.shape
        sources, stack = np.array(self.sources), width // len(self.sources)
        is_feature, forgets_all = sources != np.arange(len(sources)), np.arange(rows) % EVERY == 0
        hidden = np.tile((sources == FROM_ACTIONS) | (is_feature & forgets_all[:, None]), stack)

        def mixed(observation: Array) -> Array:
            return jnp.where(hidden, jnp.roll(observation, 1, 0), observation)

        return batch._replace(
            observation=mixed(batch.observation), next_observation=mixed(batch.next_observation)
        )
