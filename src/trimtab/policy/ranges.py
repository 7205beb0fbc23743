"""The range of each input in training, and the bounds that readings are screened by."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.types import Weights
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import LARGEST, Field
from trimtab.spaces.signals import without_unit

MARGIN = 0.25
"""A reading is far outside its range once it is beyond it by this share of its width."""
IMPOSSIBLE = 5
"""A reading is impossible once it is this many widths beyond anything that training saw."""
TRAINED = "observation.low", "observation.high"
"""The weights that hold the range, as far as the network can tell readings apart."""
EXTREMES = "observation.min", "observation.max"
"""The weights that hold the lowest and highest readings of training, outliers included."""
MIXES = "observation.mixes", "observation.mix_ends"
"""The weights [F, K] of sums of readings less their typical values, and their bounds [2, K]."""
NEAR = "observation.near"
"""The weight [2, F] that holds the readings from which a limit counts as near."""
COPIES = "observation.copies"
"""The weight [F, F] that says how far each input moves with each signal that `follow` names."""


class Input(NamedTuple):
    """One number of the observation."""

    name: str
    field: Field
    element: int
    """Its place in the flattened field."""
    trained: tuple[float, float] | None
    """Its lowest and highest value, in its own units. None if the file does not say."""
    column: int
    """Its first place in a frame."""

    @property
    def origin(self) -> float:
        return self.field.origin[self.element] if self.field.origin else 0.0

    @property
    def width(self) -> float:
        """The width of its range, or 0 if that is unknown or it is no real number."""
        is_real = not (self.field.choices or self.field.mask)
        return self.trained[1] - self.trained[0] if self.trained and is_real else 0.0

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

    def __init__(
        self, interface: Interface, weights: Weights, about: Mapping[str, Any] = {}
    ) -> None:
        """Read the ranges in a policy's weights, and the names and limits in its `about`."""
        self.are_known = weights.keys() >= set(TRAINED)
        size, given = (
            interface.layout.numbers - interface.added,
            iter(about.get("observation_names", ())),
        )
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
                    column = span.start + (sum(widths[:element]) if field.choices else element)
                    self.inputs.append(Input(name, field, element, trained, column))
        widths = np.array([[-1], [1]]) * (ends[1] - ends[0])
        rounding = np.array([[-4], [4]]) * np.finfo(np.float32).eps * abs(ends[1])
        self.usual = (ends + MARGIN * widths + rounding).astype(np.float32)
        # An input that never varied has no width to judge by, and the network ignores it.
        possible = np.where(widths, of_newest_frame(EXTREMES) + IMPOSSIBLE * widths, unbounded)
        self.possible = (possible + rounding).astype(np.float32)
        self.typical = ends.mean(0).astype(np.float32)
        self.trained, self.copies = ends, weights.get(COPIES)
        self.mixes = [weights[name] for name in MIXES if name in weights]
        self.limits = unbounded.astype(np.float32)
        for name, sign, bound in about.get("limits", ()):
            if (found := self.find(name)) and not found.field.choices:
                at, tighter = (int(sign == "<"), found.column), min if sign == "<" else max
                self.limits[at] = tighter(self.limits[at], bound - found.origin)
        self.is_limited = abs(self.limits) < np.float32(LARGEST)
        near = weights.get(NEAR, self.limits)
        self.ordinary = np.array(
            [np.maximum(self.usual[0], near[0]), np.minimum(self.usual[1], near[1])]
        )
        """The readings that are usual, and not near a limit."""

    def find(self, name: str) -> Input | None:
        """Find an input by its name, to which a log may have added a unit."""
        exact = (each for each in self.inputs if each.name == name)
        return next(exact, None) or next(
            (each for each in self.inputs if without_unit(each.name) == name), None
        )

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
