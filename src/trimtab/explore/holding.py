"""Repeats an exploration draw for several steps, since a slow system averages out fresh noise."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.types import Array, Spec, Tree

LENGTHS = 4


@dataclass(frozen=True)
class Holding:
    spec: Spec
    block: int
    hold: int = setting(
        1,
        "The most steps of a block that one draw of exploration lasts.",
        least=1,
        most=2**20,
        idle_if={"block": [1]},
    )

    def __call__(self, draws: Tree, tick: Array) -> Tree:
        """Repeat draws [T, E, ...] in time. Each environment cycles its hold length per block."""
        if self.hold == 1:
            return draws
        lengths = jnp.array(np.geomspace(1, self.hold, LENGTHS).round(), jnp.int32)
        envs = np.arange(self.spec.envs)
        own = lengths[(tick // self.block + envs) % LENGTHS]
        drawn_at = np.arange(self.block)[:, None] // own * own
        return jax.tree.map(lambda array: array[drawn_at, envs], draws)
