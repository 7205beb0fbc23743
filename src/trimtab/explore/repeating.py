"""Holds each action of training for several steps, so that its effect stands out."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.protocols import Explorer
from trimtab.core.types import Array, Spec, Tree, namespace


@dataclass(frozen=True)
class Repeating(Explorer):
    spec: Spec
    decide_every: int

    def start(self) -> Tree:
        return np.zeros((self.spec.envs, self.spec.actions), np.float32)

    def act(
        self, action: Array, carry: Tree, draws: Tree, t: Array, position: Array
    ) -> tuple[Array, Tree]:
        held = namespace(action).where(position[:, None] % self.decide_every > 0, carry, action)
        return held, held
