"""A distribution of returns as the probabilities of fixed values (Bellemare et al. 2017)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.protocols import Layer
from trimtab.core.types import Array, Weights
from trimtab.nets.kernels import shortcuts
from trimtab.nets.layers import Dense, Softmax


def reach_for(discount: float) -> float:
    """Ten times the value of standardized rewards that last for 100 to 1,000 steps."""
    return float(round(10 / np.clip(1 - discount, 1e-3, 1e-2)))


@dataclass(frozen=True)
class Atoms:
    """N values. Without bounds they span ±reach, and lie closer together toward 0.

    One set then serves a task whose values are near 1, and one whose values are in the hundreds.
    """

    count: int
    bounds: tuple[float, ...] | None = None
    """Those of evenly spaced atoms."""
    reach: float = reach_for(0.99)

    @cached_property
    def values(self) -> np.ndarray:
        return self._value_at(np.arange(self.count)).astype(np.float32)

    @cached_property
    def first_logits(self) -> np.ndarray:
        """[N]. Mass on the far atoms would be noise in the mean."""
        far = abs(np.linspace(-1, 1, self.count, dtype=np.float32))
        return far * (0 if self.bounds else -8)

    @cached_property
    def averaging(self) -> tuple[tuple[Layer, ...], Weights]:
        """From logits [..., N] to their mean [..., 1] as layers, which the kernels can run."""
        fixed = {"<mean>.weight": self.values[:, None], "<mean>.bias": np.zeros(1, np.float32)}
        return (Softmax(), Dense("<mean>", 1)), fixed

    def mean(self, probabilities: Array) -> Array:
        """[..., N] -> [...]"""
        return jnp.matmul(probabilities, self.values, precision="highest")

    def clip(self, points: Array) -> Array:
        return jnp.clip(points, self.values[0], self.values[-1])

    @shortcuts.shortcut(shortcuts.project, fixed=1)
    def project(self, probabilities: Array, points: Array) -> Array:
        """Shares the mass at each point [B, N] between the atoms around it, keeping the mean."""
        points = self.clip(points)
        below = jnp.clip(jnp.floor(self._place_of(points)), 0, self.count - 2)
        lower, upper = self._value_at(below), self._value_at(below + 1)
        above = probabilities * jnp.clip((points - lower) / (upper - lower), 0, 1)
        # A dense sum over [B, N, N]. To repeat exactly, a GPU would run a scatter serially.
        gap = np.arange(self.count, dtype=np.float32) - below[..., None]
        shares = jnp.where(gap == 1, above[..., None], 0)
        return jnp.where(gap == 0, (probabilities - above)[..., None], shares).sum(-2)

    def _value_at(self, place: Array) -> Array:
        share = place / (self.count - 1)
        if self.bounds:
            return self.bounds[0] + (self.bounds[1] - self.bounds[0]) * share
        return self.reach * (2 * share - 1) * abs(2 * share - 1)

    def _place_of(self, value: Array) -> Array:
        if self.bounds:
            share = (value - self.bounds[0]) / (self.bounds[1] - self.bounds[0])
        else:
            share = (1 + jnp.sign(value) * jnp.sqrt(abs(value) / self.reach)) / 2
        return share * (self.count - 1)
