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
    """Return the atoms' reach: 10 times the horizon, which is clipped to 100 to 1,000 steps."""
    return float(round(10 / np.clip(1 - discount, 1e-3, 1e-2)))


@dataclass(frozen=True)
class Atoms:
    """The N values of a distribution. Without bounds they span ±reach, and are denser near 0.

    One set then serves a task whose values are near 1, and one whose values are in the hundreds.
    """

    count: int
    bounds: tuple[float, ...] | None = None
    """The lowest and highest value. If they are given, the atoms are evenly spaced."""
    reach: float = reach_for(0.99)

    @cached_property
    def values(self) -> np.ndarray:
        return self._value_at(np.arange(self.count)).astype(np.float32)

    @cached_property
    def first_logits(self) -> np.ndarray:
        """Initial logits [N]. Without bounds, far atoms start unlikely, to keep the mean quiet."""
        far = abs(np.linspace(-1, 1, self.count, dtype=np.float32))
        return far * (0 if self.bounds else -8)

    @cached_property
    def averaging(self) -> tuple[tuple[Layer, ...], Weights]:
        """Layers and weights that turn logits [..., N] into their mean [..., 1], for kernels."""
        fixed = {"<mean>.weight": self.values[:, None], "<mean>.bias": np.zeros(1, np.float32)}
        return (Softmax(), Dense("<mean>", 1)), fixed

    def mean(self, probabilities: Array) -> Array:
        """Return the mean [...] of distributions [..., N]."""
        return jnp.matmul(probabilities, self.values, precision="highest")

    def clip(self, points: Array) -> Array:
        return jnp.clip(points, self.values[0], self.values[-1])

    @shortcuts.shortcut(shortcuts.project, fixed=1)
    def project(self, probabilities: Array, points: Array) -> Array:
        """Split the mass at each point [B, N] between the two atoms around it, keeping the mean."""
        points = self.clip(points)
        below = jnp.clip(jnp.floor(self._place_of(points)), 0, self.count - 2)
        lower, upper = self._value_at(below), self._value_at(below + 1)
        above = probabilities * jnp.clip((points - lower) / (upper - lower), 0, 1)
        # Sum densely over [B, N, N], since a GPU runs a deterministic scatter serially.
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
