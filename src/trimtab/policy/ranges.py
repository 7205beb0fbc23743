"""The range of each input in training, and the bounds that readings are screened by."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Weights
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import LARGEST, Field

MARGIN = 0.25
"""A reading is far outside its range once it is beyond it by this share of its width."""
IMPOSSIBLE = 5
"""A reading is impossible once it is this many widths beyond anything that training saw."""
TRAINED = "observation.low", "observation.high"
"""The weights that hold the range, as far as the network can tell readings apart."""
EXTREMES = "observation.min", "observation.max"
"""The weights that hold the lowest and highest readings of training, outliers included."""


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
    """The bounds [2, F] of the F public numbers that a plant gives, and their inputs.

    Pictures and an agent's identity are not among the inputs.
    """

    def __init__(self, interface: Interface, weights: Weights, names: Sequence[str] = ()) -> None:
        self.are_known = weights.keys() >= set(TRAINED)
        size, given = interface.layout.numbers - interface.added, iter(names)
        unbounded = np.full((2, size), [[-LARGEST], [LARGEST]])

        def of_newest_frame(pair: tuple[str, str]) -> np.ndarray:
            if not weights.keys() >= set(pair):
                return unbounded.copy()
            stacked = np.array([weights[name] for name in pair], float)
            return stacked[:, -interface.layout.numbers :][:, :size]

        ends = of_newest_frame(TRAINED)
        self.inputs: list[Input] = []
        self.owners = np.zeros(size, np.float32)
        """For each column of a frame, 1 + the index of its input."""
        for field, span in interface.spans:
            if field.constant is not None or field.mask:
                ends[:, span] = [[0], [1]]
            if field.constant is None and not field.camera:
                widths = field.choices or [1] * math.prod(field.shape)
                self.owners[span] = len(self.inputs) + 1 + np.repeat(range(len(widths)), widths)
                pairs = _own_ranges(field, ends[:, span])
                for element, index in enumerate(np.ndindex(field.shape)):
                    name = next(given, None) or field.name + "".join(f"[{n}]" for n in index)
                    trained = pairs[element] if self.are_known else None
                    self.inputs.append(Input(name, field, element, trained))
        widths = np.array([[-1], [1]]) * (ends[1] - ends[0])
        rounding = np.array([[-4], [4]]) * np.finfo(np.float32).eps * abs(ends[1])
        self.usual = (ends + MARGIN * widths + rounding).astype(np.float32)
        # An input that never varied has no width to judge by, and the network ignores it.
        possible = np.where(widths, of_newest_frame(EXTREMES) + IMPOSSIBLE * widths, unbounded)
        self.possible = (possible + rounding).astype(np.float32)
        self.typical = ends.mean(0).astype(np.float32)

    def first_moved(self, readings: np.ndarray) -> Input | None:
        """Find the first input that never varied in training, and differs in readings [..., F]."""
        numbers = readings[..., : len(self.owners)]
        columns = ((numbers < self.usual[0]) | (numbers > self.usual[1])).nonzero()[-1]
        found = (self.inputs[int(owner) - 1] for owner in np.unique(self.owners[columns]))
        return next((each for each in found if each.constant is not None), None)


def _own_ranges(field: Field, ends: np.ndarray) -> list[tuple[float, float]]:
    """Return each element's range. In `ends` [2, size], widen any option that was seen to 0..1."""
    if not field.choices:
        return list(zip(*field.raw(ends).tolist(), strict=True))
    ends[:, ends[0] < ends[1]] = [[0], [1]]
    elements, meanings = field.one_hot_plan
    seen = (meanings[(elements == n) & (ends[1] > 0)].tolist() for n in range(len(field.choices)))
    return [(min(each, default=0), max(each, default=0)) for each in seen]
