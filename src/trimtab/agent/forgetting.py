"""Keeps a policy that learns from logs from leaning on its memory.

A logged action is much like the one before it. A policy that learns to repeat itself fits the log,
and drifts on the plant (de Haan et al. 2019). A feature taken from another row teaches nothing.
"""

from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array, Batch
from trimtab.spaces.control import Control

EVERY = 3
"""One row in this many loses the trends of its observation too, which betray past actions."""


@dataclass(frozen=True)
class Forgetting:
    control: Control

    def __call__(self, batch: Batch) -> Batch:
        """Raw rows, whose observations end on the control's features."""
        rows, width = batch.observation.shape
        signal = np.arange(width) - (width - self.control.size - self.control.numbers)
        is_feature = signal >= self.control.numbers
        of_actions = signal % self.control.signals >= self.control.numbers
        hidden = is_feature & (of_actions | (np.arange(rows)[:, None] % EVERY == 0))

        def mixed(observation: Array) -> Array:
            return jnp.where(hidden, jnp.roll(observation, 1, 0), observation)

        return batch._replace(
            observation=mixed(batch.observation), next_observation=mixed(batch.next_observation)
        )
