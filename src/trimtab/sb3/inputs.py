"""Maps a policy's standardized inputs to those that a model's first layer was trained on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.errors import UsageError
from trimtab.core.protocols import Layer
from trimtab.core.types import Weights
from trimtab.envs.spaces import UNBOUNDED
from trimtab.nets.layers import Standardize
from trimtab.policy.validate import require
from trimtab.sb3.normalization import Normalization, parts
from trimtab.spaces.observations import Field

FAR = 64
"""Beyond this many deviations from 0, rounding a reading to float32 would show in the action."""


@dataclass(frozen=True)
class Inputs:
    """The model's input `order[i]` is the policy's input i, times `factor`, plus `offset`."""

    fields: tuple[Field, ...]
    layers: tuple[Layer, ...]
    weights: Weights
    order: np.ndarray
    factor: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(
        cls, fields: tuple[Field, ...], observed: spaces.Space[Any], found: Normalization
    ) -> "Inputs":
        theirs = parts(observed)
        sizes = {field.path: field.size for field in fields}
        starts = dict(zip(theirs, np.cumsum([0, *map(sizes.get, theirs)]), strict=False))
        placed, columns = [], []
        for field in fields:
            space, ones = theirs[path := field.path], np.ones(field.size)
            if len(field.shape) == 3 and space.dtype == np.uint8:
                raise UsageError(f"{field.name} is a picture, and only numbers can be imported.")
            if path in found.means:
                mean, scale, factor = found.means[path], found.scales[path], ones
                if space.dtype == np.float64 and (abs(mean) * scale > FAR).any():
                    field, mean = replace(field, origin=tuple(mean.tolist())), 0 * mean
            else:  # One limit clips all inputs, so a raw part is shrunk to stay within it.
                is_box = isinstance(space, spaces.Box)
                reach = abs(np.array([space.low, space.high], float)).max(0) if is_box else ones
                factor = np.maximum(np.minimum(reach.ravel(), UNBOUNDED) / found.limit, 1)
                mean, scale = 0 * ones, 1 / factor
            placed.append(field)
            columns.append([starts[path] + np.arange(field.size), mean, scale, factor])
        order, mean, scale, factor = map(np.concatenate, zip(*columns, strict=True))
        layer = Standardize("observation", found.limit)
        layers, weights = ((layer,), layer.weights(mean, scale)) if found.means else ((), {})
        # A reading that hardly varied has a scale that magnifies the rounding of its mean.
        offset = (mean.astype(np.float32) - mean) * scale
        return cls(tuple(placed), layers, weights, order, factor, offset)

    def absorbed(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's first layer as it acts on the policy's inputs."""
        require(len(weight) == len(self.order), "its first layer does not fit its observations")
        weight = weight[self.order]
        return weight * self.factor[:, None], bias + self.offset @ weight
