"""Writes a trace as the body of a C function, with the constants that it reads."""

import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from trimtab.core.types import Weights
from trimtab.export.c_routines import ROUTINES
from trimtab.export.operations import ELEMENTWISE, REDUCTIONS
from trimtab.export.tracing import Node, Trace
from trimtab.nets.search import GridSearch

FRAME_BYTES = 768
"""For registers, loop counters and the calls below policy_act, those to libm among them."""
ARRAY_BYTES = 64
"""For an array's alignment, and the counters of the loops around it."""
MOST_RECOMPUTED = 5
"""The state may be large, so this many operations on it are done again in place of being stored."""
MOST_COPIED = 64
"""A dense layer with more inputs from the state reads them where they are, to spare the stack."""
TYPES = {"float32": "float", "float64": "double", "int64": "long", "bool": "int"}


@dataclass
class Buffer:
    """A local array. Another value may take it over once the step `until` is done."""

    name: str
    dtype: np.dtype
    size: int
    until: float


class Constants:
    """The tables and routines that the functions of one file share."""

    def __init__(self, names: Weights) -> None:
        self.definitions: list[str] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._hints = {array.tobytes(): name for name, array in names.items()}
        self._names: dict[tuple[str, bytes], str] = {}

    @property
    def size(self) -> int:
        """The bytes that the tables take."""
        return sum(array.size * max(array.itemsize, 4) for array in self.arrays.values())

    def table(self, array: np.ndarray) -> str:
        """Return the name of a table with these numbers, which is defined once."""
        kind, content = TYPES[array.dtype.name], array.tobytes()
        if (kind, content) not in self._names:
            name = _identifier(self._hints.get(content, "table"), f"t{len(self._names)}")
            rows = wrapped(", ".join(map(literal, array.ravel())), "    ")
            self.definitions.append(f"static const {kind} {name}[{array.size}] = {{\n{rows}\n}};")
            self._names[kind, content], self.arrays[name] = name, array
        return self._names[kind, content]

    def text(self, functions: str) -> str:
        """Return the tables, and the routines that the functions call."""
        routines = ""
        for name, text in reversed(ROUTINES.items()):  # A routine calls only those before it.
            if f"{name}(" in functions + routines:
                routines = f"{text.strip()}\n\n{routines}"
        return "\n\n".join([*self.definitions, routines.strip()])


class Program:
    """The C for a trace whose inputs and outputs have their C names. `scalars` take no index.

    Elementwise operations are written into the loops that read them. Outputs are written last.
    """

    def __init__(self, trace: Trace, constants: Constants, scalars: list[str]) -> None:
        self.stack_bytes, self._constants, self._table = FRAME_BYTES, constants, constants.table
        self._trace, self._scalars, self._lines, self._indent = trace, scalars, [""], "    "
        self._buffers: list[Buffer] = []
        self._stored: dict[Node, tuple[str, Buffer]] = {}
        self._inlined: dict[Node, int] = {}
        self._choose_inlined()
        steps = [node for node in trace.needed if node.inputs and node not in self._inlined]
        readers = [*enumerate(node.inputs for node in steps), (math.inf, trace.outputs.values())]
        self._last_read = {
            leaf: step for step, arrays in readers for x in arrays for leaf, *_ in self._leaves(x)
        }
        for self._now, node in enumerate(steps):
            self._write(node)
        self._now += 1
        self._write_outputs()
        arrays = [f"    {TYPES[b.dtype.name]} {b.name}[{b.size}];" for b in self._buffers]
        self.stack_bytes += sum(
            max(b.dtype.itemsize, 4) * b.size + ARRAY_BYTES for b in self._buffers
        )
        self.body = "\n".join(arrays + self._lines)

    def _choose_inlined(self) -> None:
        trace = self._trace
        reads = {node: np.zeros(node.size, int) for node in trace.needed}
        for places in *(x for node in trace.needed for x in node.inputs), *trace.outputs.values():
            for node, indices in trace.runs(places):
                np.add.at(reads[node], indices, 1)
        for node in trace.needed:
            if node.operation in ELEMENTWISE and node.operation != "copy":
                operands = [trace.sources([places]) for places in node.inputs]
                cost = 1 + sum(max(self._inlined.get(n, 0) for n in each) for each in operands)
                is_cheap = cost <= MOST_RECOMPUTED and any(map(self._reads_state, node.inputs))
                if is_cheap or reads[node].max() == 1:
                    self._inlined[node] = cost

    def _reads_state(self, places: np.ndarray) -> bool:
        return any(n.operation == "input" and "->" in n.detail for n, *_ in self._leaves(places))

    def _leaves(self, places: np.ndarray, first: int = 0) -> Iterator[tuple[Node, np.ndarray, int]]:
        """Yield each array that a loop over the places reads, the indices, and the first `i`."""
        for node, indices in self._trace.runs(places):
            if node not in self._inlined:
                yield node, indices, first
            for operand in node.inputs if node in self._inlined else ():
                yield from self._leaves(operand[indices], first)
            first += len(indices)

    def _write(self, node: Node) -> None:
        operation, x, until = node.operation, node.inputs[0], self._last_read.get(node, 0)
        if operation == "refuse":
            self._loop(x, "if (@) return 1;")
        elif operation in ELEMENTWISE:
            self._inlined[node] = 0
            self._stored[node] = self._store(self._trace.places(node), until)
            del self._inlined[node]
        elif operation in REDUCTIONS:
            self._reduce(node, self._result(node, operation.removeprefix("reduce_")))
        elif operation == "dense" and x.size > MOST_COPIED and self._reads_state(x):
            (layer, weight, bias), size = node.detail, node.size
            name = self._result(node, layer.name)
            self._line(f"memcpy({name}, {self._table(bias)}, {size} * sizeof(float));")
            self._loop(x, f"add_row({self._table(weight)} + {size}L * #, @, {name}, {size});")
        elif operation in ("dense", "norm"):
            layer, *arrays = node.detail
            arguments = ", ".join([*map(self._table, arrays), self._array(x), str(x.size)])
            last = node.size if operation == "dense" else literal(np.float32(layer.epsilon))
            name = self._result(node, layer.name, in_place=operation == "norm")
            self._line(f"{operation}({arguments}, {name}, {last});")
        elif operation == "candidates":
            self._search(node)
        else:
            self._loop(x, "if (@ > highest) highest = @, best = n;")
            self._indent = "    "
            self._line("}")
            name, row = self._result(node, "best"), f"rows[best][WIDTH - {node.size} + i]"
            self._line(f"for (int i = 0; i < {node.size}; i++) {name}[i] = {row};")

    def _reduce(self, node: Node, name: str) -> None:
        (x,), length = node.inputs, node.detail
        dtype, combine = next(self._trace.runs(x))[0].dtype, REDUCTIONS[node.operation][1]
        rows = [(x, f"i / {length}", f"i % {length}")]
        if node.size <= 8 and node.operation != "cumsum":  # A loop for each needs no division.
            rows = [(own, str(row), "i") for row, own in enumerate(x.reshape(-1, length))]
        best = "" if combine else self._allocate("highest", dtype, 1, self._now)[0] + "[0]"
        for places, row, column in rows:
            if combine:
                new, old = ("i", "i - 1") if node.operation == "cumsum" else (row, row)
                total = _filled(combine, dtype, "x", f"{name}[{old}]")
                step = f"{name}[{new}] = {column} ? {total} : x;"
            else:  # A pick would hide a NaN.
                step = "if (isnan(x)) return 1;\n    " * (dtype.kind == "f")
                step += f"if ({column} == 0 || x > {best}) {best} = x, {name}[{row}] = {column};"
            self._loop(places, f"{{\n    const {TYPES[dtype.name]} x = @;\n    {step}\n}}")

    def _search(self, node: Node) -> None:
        """Find the nearest actions, and open the loop in which the critic rates each."""
        search, (observed, point) = node.detail, node.inputs
        width = point.size + (not isinstance(search, GridSearch))
        self._constants.definitions.append(f"enum {{ K = {search.k:d}, WIDTH = {width} }};")
        self.stack_bytes += 8 * search.k * (width + 1)
        if isinstance(search, GridSearch):
            call = f"nearest_on_grid({self._table(np.array(search.counts, np.float32))}"
        else:
            call = f"nearest_listed({self._table(search.choices.units)}, {search.choices.count}"
        self._line("float rows[K][WIDTH] = {{0}}, highest = -INFINITY;")
        self._line(f"{call}, {self._array(point, may_overwrite=False)}, rows);")
        self._line("int best = 0;")
        self._line("for (int n = 0; n < K; n++) {")
        self._indent = "        "
        name = self._result(node, "candidate")
        self._loop(observed, f"{name}[#] = @;")
        self._line(
            f"for (int i = 0; i < {point.size}; i++) {name}[{observed.size} + i] = rows[n][i];"
        )

    def _write_outputs(self) -> None:
        """Write the outputs in order. One that would read an overwritten number is stored first."""
        outputs, early = self._trace.outputs, {}
        for number, (target, places) in enumerate(outputs.items()):
            for node, indices, first in self._leaves(places):
                is_behind = (indices < first + np.arange(len(indices))).any()
                overwritten = list(outputs)[: number + bool(is_behind)]
                if node.operation == "input" and node.detail in overwritten and target not in early:
                    early[target] = self._store(places, math.inf, may_overwrite=False)[0]
        self._lines += ["", "    /* The step has succeeded. */"]
        for target, places in outputs.items():
            value = f"{early[target]}[#]" if target in early else "@"
            form = "{} = (int)({});" if target in self._scalars else "{}[#] = {};"
            self._loop(places, form.format(target, value))

    def _array(self, places: np.ndarray, may_overwrite: bool = True) -> str:
        """Return a pointer to the numbers, which are stored unless they lie in a row already."""
        (node, indices), *others = self._trace.runs(places)
        if others or node not in self._stored or (np.diff(indices) != 1).any():
            return self._store(places, self._now, may_overwrite)[0]
        return self._stored[node][0] + f" + {indices[0]}" * bool(indices[0])

    def _store(
        self, places: np.ndarray, until: float, may_overwrite: bool = True
    ) -> tuple[str, Buffer]:
        """Compute the numbers into an array, in place of an operand that nothing else will read."""
        dtype, leaves = next(self._trace.runs(places))[0].dtype, list(self._leaves(places))
        moved = {n for n, at, first in leaves if (at != first + np.arange(len(at))).any()}
        own = (self._stored[n] for n, *_ in leaves if n in self._stored and n not in moved)
        spent = ((k, b) for k, b in own if b.until == self._now and b.dtype == dtype)
        if may_overwrite and (fitting := [(k, b) for k, b in spent if b.size >= places.size]):
            name, buffer = fitting[0]
            buffer.until = until
        else:
            outputs = self._trace.outputs.items()
            targets = (f"next {k.split('>')[-1]}" for k, x in outputs if np.array_equal(x, places))
            name, buffer = self._allocate(next(targets, "x"), dtype, places.size, until)
        self._loop(places, f"{name}[#] = @;")
        return name, buffer

    def _result(self, node: Node, hint: str, in_place: bool = False) -> str:
        self._now += in_place  # Which frees the arrays that this step is the last to read.
        self._stored[node] = self._allocate(hint, node.dtype, node.size, self._last_read[node])
        self._now -= in_place
        return self._stored[node][0]

    def _allocate(self, hint: str, dtype: np.dtype, size: int, until: float) -> tuple[str, Buffer]:
        name = _identifier(hint, len(self._lines) + len(self._buffers))
        free = [b for b in self._buffers if b.until < self._now and b.dtype == dtype]
        fitting = [b for b in free if b.size <= 4 * size]  # Large ones are kept for large values.
        if buffer := min(fitting, key=lambda b: (b.size < size, abs(b.size - size)), default=None):
            self._line(f"{TYPES[dtype.name]} *const {name} = {buffer.name};")
            buffer.size, buffer.until = max(buffer.size, size), until
            self.stack_bytes += 8
        else:
            self._buffers.append(buffer := Buffer(name, dtype, size, until))
        return name, buffer

    def _loop(self, places: np.ndarray, statement: str) -> None:
        """Write a statement for each number, where @ stands for the number and # for its index."""
        edges = {first for *_, first in self._leaves(places)} if "@" in statement else {0}
        for start, stop in pairwise([*sorted(edges), len(places)]):
            text = statement.replace("#", "i" if stop > start + 1 else str(start))
            if "@" in text:
                text = text.replace("@", self._expression(places[start:stop], start))
            is_loop = stop > start + 1 or re.search(r"\bi\b", text)
            self._line(f"for (int i = {start}; i < {stop}; i++) " * bool(is_loop) + text)

    def _expression(self, places: np.ndarray, first: int, is_operand: bool = False) -> str:
        node, indices = next(self._trace.runs(places))
        if node.operation == "constant" and len(np.unique(node.detail[indices])) == 1:
            return literal(node.detail[indices[0]])
        if node.operation == "input" and node.detail in self._scalars:
            return f"(float){node.detail}"
        if node not in self._inlined:
            name: Any = self._stored[node][0] if node.inputs else node.detail
            name = self._table(name) if node.operation == "constant" else name
            return f"{name}[{self._index(indices, first)}]"
        is_call = ELEMENTWISE[node.operation][1].endswith(")")
        operands = [self._expression(x[indices], first, not is_call) for x in node.inputs]
        table = self._table(node.detail.astype(node.dtype)) if node.operation == "lookup" else ""
        text = _filled(node.operation, node.dtype, *operands, table=table)
        is_extreme = node.operation in ("max", "min") and node.dtype.kind == "f"
        if is_extreme and self._trace.known(node.inputs[1]) is None:
            return f"(isnan({operands[1]}) ? NAN : {text})"
        return f"({text})" if is_operand and not is_call else text

    def _index(self, indices: np.ndarray, first: int) -> str:
        """Return the indices as a formula of `i`, which counts from `first`, or else as a table."""
        steps, count = np.diff(indices), np.arange(len(indices))
        start, step = indices[0], steps[0] if len(steps) else 0
        i = f"(i - {first})" if first else "i"
        terms = [(step, "i"), (start - step * first, "")]
        if (steps != step).any():
            period = np.argmax(steps != step) + 1
            jump = indices[period] - start
            if (indices != start + step * (count % period) + jump * (count // period)).any():
                return f"{self._table(indices)}[{i}]"
            terms = [(step, f"{i} % {period}"), (jump, f"{i} / {period}"), (start, "")]
        parts = (f"{x} * {n}" if x and n != 1 else x or str(n) for n, x in terms if n)
        return " + ".join(parts).replace("+ -", "- ") or "0"

    def _line(self, text: str) -> None:
        text = re.sub(r"\(\(float\)(state->started) > 0.0f\)", r"\1", text)
        self._lines += [wrapped(line, self._indent, 8 * " ") for line in text.split("\n")]


def literal(value: Any) -> str:
    """Write a NumPy number with the fewest digits that bring it back exactly."""
    if value.dtype.kind != "f":
        return str(int(value))
    if not math.isfinite(value):
        return str(value).upper().replace("INF", "INFINITY")
    return str(value) + "f" * (value.dtype == np.float32)


def _filled(operation: str, dtype: np.dtype, *operands: str, table: str = "") -> str:
    text = "{0} != 0" if (operation, dtype.kind) == ("cast", "b") else ELEMENTWISE[operation][1]
    return text.format(*operands, type=TYPES[dtype.name], f="f" * (dtype == "f4"), table=table)


def _identifier(text: str, number: object) -> str:
    """Make a C name of any text. The number keeps it apart from keywords and other names."""
    return "_".join([*(re.findall("[a-z][a-z0-9]*", text.lower()) or ["x"]), str(number)])


def wrapped(text: str, indent: str, hanging: str = "") -> str:
    lines = textwrap.wrap(text, 88, break_on_hyphens=False, break_long_words=False)
    return indent + f"\n{indent}{hanging}".join(lines)
