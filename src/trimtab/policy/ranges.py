"""The range of each input in training, and the test for a reading far outside it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Weights
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import LARGEST, Field

MARGIN = 0.25
"""A reading is far outside its range once it is beyond it by this share of its width."""


class Input(NamedTuple):
    """One number of the observation."""

    name: str
    field: Field
    element: int
    """Its place in the flattened field."""
    trained: tuple[float, float] | None
    """Its lowest and highest value, in its own units. None if the file does not say."""

    def shown(self, value: float) -> str:
        return f"{value:.{13 if self.field.origin else 7}g}"

    @property
    def constant(self) -> str | None:
        """Its one value, if it never varied."""
        is_fixed = self.trained and self.trained[0] == self.trained[1]
        return self.shown(self.trained[0]) if self.trained and is_fixed else None


class TrainedRanges:
    """Pictures and an agent's identity are not among the inputs."""

    def __init__(self, interface: Interface, weights: Weights, names: Sequence[str] = ()) -> None:
        self.are_known = "observation.low" in weights and "observation.high" in weights
        size, given = interface.layout.numbers - interface.added, iter(names)
        ends = np.full((2, size), [[-LARGEST], [LARGEST]])
        if self.are_known:
            stacked = np.array([weights["observation.low"], weights["observation.high"]], float)
            ends = stacked[:, -interface.layout.numbers :][:, :size]
        self.inputs: list[Input] = []
        self.owners = np.zeros(size, int)
        """For each column of a frame, 1 + the index of its input."""
        for field, span in interface.spans:
            if field.constant is not None:
                ends[:, span] = [[0], [1]]
            elif not field.camera:
                widths = field.choices or [1] * math.prod(field.shape)
                self.owners[span] = len(self.inputs) + 1 + np.repeat(range(len(widths)), widths)
                pairs = _own_ranges(field, ends[:, span])
                for element, index in enumerate(np.ndindex(field.shape)):
                    name = next(given, None) or field.name + "".join(f"[{n}]" for n in index)
                    trained = pairs[element] if self.are_known else None
                    self.inputs.append(Input(name, field, element, trained))
        low, high = ends
        margin = MARGIN * (high - low) + 4 * np.finfo(np.float32).eps * abs(high)
        self.least, self.most = np.array([low - margin, high + margin], np.float32)
        """For each column of a frame."""
        is_fixed = [False, *(each.constant is not None for each in self.inputs)]
        self._fixed = np.flatnonzero(np.array(is_fixed)[self.owners])

    def first_outside(self, frame: np.ndarray) -> int:
        """0, or 1 + the index of the first input of a frame that is far outside its range."""
        found = self._outside(frame, np.arange(len(self.owners)))
        return int(found[0]) if len(found) else 0

    def first_moved(self, frames: np.ndarray) -> Input | None:
        """The first input that never varied in training, and differs in these frames [..., F]."""
        found = self._outside(frames, self._fixed) if len(self._fixed) else self._fixed
        return self.inputs[found[0] - 1] if len(found) else None

    def _outside(self, frames: np.ndarray, columns: np.ndarray) -> np.ndarray:
        numbers = frames[..., columns]
        is_far = (numbers < self.least[columns]) | (numbers > self.most[columns])
        return self.owners[columns[is_far.nonzero()[-1]]]


def _own_ranges(field: Field, ends: np.ndarray) -> list[tuple[float, float]]:
    """From its columns' [2, size]. Those of a choice that was seen, however seldom, are widened."""
    if not field.choices:
        return list(zip(*field.raw(ends).tolist(), strict=True))
    ends[:, ends[0] < ends[1]] = [[0], [1]]
    elements, meanings = field.one_hot_plan
    seen = (meanings[(elements == n) & (ends[1] > 0)].tolist() for n in range(len(field.choices)))
    return [(min(each, default=0), max(each, default=0)) for each in seen]
