"""A last layer for bounds that are far wider than the actions that matter."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from trimtab.core.fields import Needs, setting
from trimtab.core.types import Array, Weights, clip, namespace

FINEST = 1e-4
"""Smaller actions are lost to rounding, where the center is not 0."""


@dataclass(frozen=True)
class Focus:
    """Maps [-1, 1] onto itself by a sinh: linear near a center, and exponential far from it."""

    needs = Needs.ONE_AGENT | Needs.CONTINUOUS

    centers: tuple[float, ...]
    """[A] in [-1, 1] units."""
    scale: float | None = setting(
        None,
        "The size of a small action, as a share of the bounds. Learning then resolves each factor "
        "of ten from there to the bounds equally well.",
        least=FINEST,
        most=1,
        is_switch=True,
        shapes_weights=True,
    )
    on: Literal["zero", "middle"] = setting(
        "zero", "What small actions are near: 0, or the middle of the bounds.", shapes_weights=True
    )

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        return {}, inputs

    def __call__(self, weights: Weights, x: Array) -> Array:
        centers, scale, middle, radius = self._constants
        grown = namespace(x).exp(middle + radius * x)
        return clip(centers + scale / 2 * (grown - 1 / grown), 1)

    def inverse(self, action: Array) -> Array:
        centers, scale, middle, radius = self._constants
        return (namespace(action).arcsinh((action - centers) / scale) - middle) / radius

    @cached_property
    def _constants(self) -> tuple[np.ndarray, ...]:
        centers, scale = np.array(self.centers), np.array([self.scale])
        low, high = (np.arcsinh((bound - centers) / scale) for bound in (-1, 1))
        return tuple(
            x.astype(np.float32) for x in (centers, scale, (high + low) / 2, (high - low) / 2)
        )
