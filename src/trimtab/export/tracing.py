"""Turns a JAX function of one row into a list of operations on flat vectors.

Every number that is computed has a *place*, and an array is a NumPy array of places. So slicing,
joining and gathering are done here, on the places, and the writers never see them.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from importlib import import_module
from typing import Any

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.types import Array
from trimtab.export.operations import ELEMENTWISE, REDUCTIONS

MOVES = {"broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice", "split"}
MOVES |= {"squeeze", "stack", "stop_gradient", "tile", "transpose", "unstack"}
"""The primitives that only move numbers."""
INDEXED = {"gather": slice(1, 2), "scatter": slice(1, 2), "dynamic_slice": slice(1, None)}
"""The primitives that move numbers by index, and the operands that must then be constant."""
REWRITTEN: dict[str, Callable[..., Array]] = {
    "square": lambda x, **_: x * x,
    "integer_pow": lambda x, y: (
        1 / x**-y if y < 0 else reduce(jnp.multiply, [x] * y or [x * 0 + 1])
    ),
    "logistic": lambda x, **_: 0.5 + 0.5 * jnp.tanh(0.5 * x),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "is_finite": lambda x: abs(x) < np.inf,
    "reduce_or": lambda x, axes, **_: x.astype(np.float32).max(axes) > 0,
    "reduce_and": lambda x, axes, **_: x.astype(np.float32).min(axes) > 0,
    "argmin": lambda x, axes, **_: (-1.0 * x).argmax(*axes),
}
"""Primitives in terms of others."""


@dataclass(frozen=True, eq=False)
class Node:
    """An operation that gives `size` numbers."""

    operation: str
    size: int
    dtype: Any = np.float32
    detail: Any = None
    """An input's name, a constant's numbers, or what a writer needs to know of a fused layer."""
    inputs: tuple[np.ndarray, ...] = ()


def fused(node: Node, *inputs: Array) -> Array:
    """Record one operation that the writers know by name, and return its result [size]."""
    return _primitive().bind(*inputs, node=node)


@cache
def _primitive() -> Any:
    primitive = import_module("jax.extend.core").Primitive("fused")
    primitive.def_abstract_eval(lambda *_, node: jax.core.ShapedArray((node.size,), node.dtype))
    return primitive


class Trace:
    """The nodes of a function between dicts of vectors, whose inputs have these sizes and dtypes.

    All integers become int64. All floats become float32, but float64 stays if `doubles` is set.
    """

    def __init__(
        self, function: Callable[..., Any], inputs: dict[str, tuple[int, Any]], doubles: bool
    ) -> None:
        self.nodes: list[Node] = []
        self._starts, self._doubles = [0], doubles
        self._copies: list[dict[int, int]] = []
        given = [self._add(Node("input", *form, name)) for name, form in inputs.items()]
        forms = OrderedDict((k, jax.ShapeDtypeStruct((n,), t)) for k, (n, t) in inputs.items())
        with jax.enable_x64():
            traced = jax.make_jaxpr(lambda x: OrderedDict(function(x)), return_shape=True)
            program, names = traced(forms)
            results = map(np.ravel, self._run(program, given))
            self.outputs = dict(zip(names, results, strict=True))
        needed = self.sources(self.outputs.values())
        for node in reversed(self.nodes):
            if node in needed or node.operation == "refuse":
                needed |= {node, *self.sources(node.inputs)}
        self.needed = [node for node in self.nodes if node in needed]

    def runs(self, places: np.ndarray) -> Iterator[tuple[Node, np.ndarray]]:
        """Yield each stretch of places that lies in one node, as that node and indices into it."""
        owners = np.searchsorted(self._starts, places.ravel(), "right") - 1
        edges = np.flatnonzero(np.diff(owners, prepend=-1))
        for owner, run in zip(owners[edges], np.split(places.ravel(), edges)[1:], strict=True):
            yield self.nodes[owner], run - self._starts[owner]

    def places(self, node: Node) -> np.ndarray:
        return self._starts[self.nodes.index(node)] + np.arange(node.size)

    def sources(self, arrays: Iterable[np.ndarray]) -> set[Node]:
        return {node for places in arrays for node, _ in self.runs(places)}

    def known(self, places: np.ndarray) -> np.ndarray | None:
        """Return the numbers at these places if all are constants."""
        if any(node.operation != "constant" for node in self.sources([places])):
            return None
        parts = [node.detail[indices] for node, indices in self.runs(places)]
        return np.concatenate(parts or [places]).reshape(places.shape)

    def _run(self, program: Any, given: list[np.ndarray]) -> list[np.ndarray]:
        jaxpr = program.jaxpr
        values = [*map(self._constant, program.consts), *given]
        found = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(variable: Any) -> np.ndarray:
            if hasattr(variable, "val"):
                return self._constant(np.asarray(variable.val, variable.aval.dtype))
            return found[variable].reshape(variable.aval.shape)

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            results = results if isinstance(results, list) else [results]
            found |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: list[np.ndarray]) -> Any:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        forms = [variable.aval for variable in equation.invars]
        if name == "fused":
            return self._add(params["node"], *inputs)
        if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            return self._run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        known = [self.known(places) for places in inputs]
        indices = INDEXED.get(name, slice(0))
        if name in MOVES or (name in INDEXED and all(x is not None for x in known[indices])):
            operands: list[Any] = list(inputs)
            operands[indices] = known[indices]
            return jax.tree.map(np.asarray, equation.primitive.bind(*operands, **params))
        name = "cast" if name == "convert_element_type" else name
        if name == "cast" and self._held(forms[0].dtype) == self._held(result.dtype):
            return inputs[0]
        if all(x is not None for x in known):
            operands = [np.asarray(x, form.dtype) for x, form in zip(known, forms, strict=True)]
            return jax.tree.map(self._constant, equation.primitive.bind(*operands, **params))
        if name in REWRITTEN:
            return self._run(jax.make_jaxpr(lambda x: REWRITTEN[name](x, **params))(*forms), inputs)
        if name == "dot_general":
            return self._product(inputs, result.dtype, *params["dimension_numbers"])
        if name in REDUCTIONS and not params.get("reverse"):
            axes = params["axes"] if "axes" in params else (params["axis"],)
            last = range(-len(axes), 0)
            rows = np.moveaxis(inputs[0], axes, last)
            if name != "cumsum":
                length = rows.size // result.size
                return self._add(Node(name, result.size, result.dtype, length), rows)
            sums = self._add(Node(name, rows.size, result.dtype, rows.shape[-1]), rows)
            return np.moveaxis(sums.reshape(rows.shape), last, axes)
        is_bitwise = name in ("and", "or", "xor", "not") and result.dtype != bool
        if name not in ELEMENTWISE or is_bitwise or params.get("rounding_method") == 0:
            raise UsageError(
                f"This policy uses the operation {name!r} in a way that exports cannot hold. "
                "docs/deploying.md lists the operations that they can."
            )
        if name in ("max", "min") and known[0] is not None:
            inputs.reverse()  # C is quicker with the constant second.
        return self._add(Node(name, result.size, result.dtype), *np.broadcast_arrays(*inputs))

    def _product(self, sides: list[np.ndarray], dtype: Any, summed: Any, shared: Any) -> np.ndarray:
        """Write a matrix product as elementwise products and their sums."""
        arranged = []
        for side, inner, outer in zip(sides, summed, shared, strict=True):
            rows, length = (math.prod(side.shape[n] for n in axes) for axes in (outer, inner))
            order = [*range(len(outer)), *range(-len(inner), 0)]
            arranged.append(np.moveaxis(side, [*outer, *inner], order).reshape(rows, -1, length))
        left, right = np.broadcast_arrays(arranged[0][:, :, None], arranged[1][:, None])
        terms = self._add(Node("mul", left.size, dtype), left, right)
        return self._add(Node("reduce_sum", left.size // length, dtype, length), terms)

    def _constant(self, value: Array) -> np.ndarray:
        array = np.asarray(value)
        numbers = array.astype(self._held(array.dtype)).ravel()
        return self._add(Node("constant", array.size, array.dtype, numbers)).reshape(array.shape)

    def _add(self, node: Node, *inputs: np.ndarray) -> np.ndarray:
        """Append a node, and return the places of its result."""
        operands = tuple(self._gathered(places.ravel()) for places in inputs)
        self.nodes.append(replace(node, dtype=self._held(node.dtype), inputs=operands))
        self._starts.append(self._starts[-1] + node.size)
        return np.arange(*self._starts[-2:])

    def _gathered(self, places: np.ndarray) -> np.ndarray:
        """Join parts that repeat many times into one node, from which later nodes read them too."""
        listed = places.tolist()
        distinct, runs = dict.fromkeys(listed), list(self.runs(places))
        moved = next((each for each in self._copies if each.keys() <= distinct.keys()), {})
        if not moved and len(runs) > 4 and len(distinct) <= len(places) / 2:
            copy = self._add(Node("copy", len(distinct), runs[0][0].dtype), np.array([*distinct]))
            self._copies.append(moved := dict(zip(distinct, copy, strict=True)))
        return self._gathered(np.array([moved.get(n, n) for n in listed])) if moved else places

    def _held(self, dtype: Any) -> np.dtype:
        is_double = self._doubles and dtype == np.float64
        kinds = {"b": bool, "i": np.int64, "u": np.int64}
        return np.dtype(kinds.get(np.dtype(dtype).kind, np.float64 if is_double else np.float32))
