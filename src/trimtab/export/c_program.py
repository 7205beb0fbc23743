"""The body of a C function under construction, with the constants that it reads."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.protocols import Layer
from trimtab.core.types import Array, Weights
from trimtab.export.c_routines import ACTIVATIONS, ROUTINES
from trimtab.nets.hybrid import Choose
from trimtab.nets.layers import Activation, Dense, LayerNorm, Residual, Standardize
from trimtab.spaces.groups import Groups

FRAME_BYTES = 768
"""For registers, loop counters and the calls below policy_act, those to libm among them."""
ARRAY_BYTES = 64
"""For an array's alignment, and the counters of the loops around it."""


class Vector(NamedTuple):
    name: str
    size: int


class Program:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.lines: list[str] = []
        self.constant_bytes, self.stack_bytes = 0, FRAME_BYTES
        self._routines: set[str] = set()

    def constant(self, array: Array, kind: str = "float") -> str:
        name = f"table{len(self.definitions)}"
        values = np.ravel(array).tolist()
        text = ", ".join(literal(v) if kind == "float" else repr(float(v)) for v in values)
        rows = textwrap.fill(
            text, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
        )
        self.definitions.append(f"static const {kind} {name}[{len(values)}] = {{\n{rows}\n}};")
        self.constant_bytes += len(values) * (4 if kind == "float" else 8)
        return name

    def vector(self, size: int) -> Vector:
        vector = Vector(f"x{len(self.lines)}", size)
        self.lines.append(f"float {vector.name}[{size}];")
        self.stack_bytes += 4 * size + ARRAY_BYTES
        return vector

    def each(self, size: int, statement: str) -> None:
        if size:
            self.lines.append(f"for (int i = 0; i < {size}; i++) {statement};")

    def call(self, routine: str, *arguments: object, also: Sequence[str] = ()) -> None:
        self._routines |= {routine, *also}
        self.lines.append(f"{routine}({', '.join(map(str, arguments))});")

    def through(self, layers: Sequence[Layer], weights: Weights, x: Vector) -> Vector:
        """Leaves the given vector as it is."""
        given = x

        def tables(name: str, *parts: str) -> list[str]:
            return [self.constant(weights[f"{name}.{part}"]) for part in parts]

        for layer in layers:
            if x is given and not isinstance(layer, Dense):
                x = self.vector(x.size)
                self.each(x.size, f"{x.name}[i] = {given.name}[i]")
            match layer:
                case Dense(name, width):
                    y = self.vector(width)
                    self.call("dense", *tables(name, "weight", "bias"), *x, *y)
                    x = y
                case LayerNorm(name, epsilon):
                    self.call("layer_norm", *tables(name, "gain", "shift"), literal(epsilon), *x)
                case Standardize(name, limit):
                    self.call("standardize", *tables(name, "mean", "scale"), literal(limit), *x)
                case Activation(kind):
                    self.each(x.size, f"X = {ACTIVATIONS[kind]}".replace("X", f"{x.name}[i]"))
                case Residual(inner):
                    y = self.through(inner, weights, x)
                    self.each(x.size, f"{x.name}[i] += {y.name}[i]")
                case Choose():
                    x = self._chosen(layer, x)
                case _:
                    raise UsageError(f"A {type(layer).__name__} layer cannot be written as C.")
        return x

    def picks(self, groups: Groups, scores: str) -> Vector:
        """The number of the best option in each group."""
        picks = self.vector(len(groups.counts))
        self.call("pick", self.constant(groups.counts), picks.size, scores, picks.name)
        return picks

    def _chosen(self, layer: Choose, x: Vector) -> Vector:
        groups, numbers = layer.groups, layer.numbers
        self.each(x.size, f"if (isnan({x.name}[i])) return 1")  # A pick would hide it.
        picks, y = self.picks(groups, x.name), self.vector(numbers + groups.size)
        self.each(y.size, f"{y.name}[i] = 0.0f")
        for group, start in enumerate(groups.starts):
            option = f"({start} + (int){picks.name}[{group}])"
            self.lines.append(f"{y.name}[{numbers} + {option}] = 1.0f;")
            share = f"{x.name}[{groups.size} + {option} * {numbers} + i] / {literal(picks.size)}"
            self.each(numbers, f"{y.name}[i] += {share}")
        self.each(numbers * layer.squashes, f"{y.name}[i] = tanhf({y.name}[i])")
        return y

    @property
    def routines(self) -> list[str]:
        return [text.strip() for name, text in ROUTINES.items() if name in self._routines]


def literal(value: float) -> str:
    """Nine digits bring a float32 back exactly."""
    return f"{value:.8e}f"
