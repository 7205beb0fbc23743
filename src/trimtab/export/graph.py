"""An ONNX graph under construction, and the nodes that a trace adds to it."""

from typing import Any

import numpy as np

from trimtab.core.errors import require_extra
from trimtab.export import onnx_layers
from trimtab.export.operations import ELEMENTWISE, REDUCTIONS
from trimtab.export.tracing import Node, Trace

OPSET, IR_VERSION = 17, 8
"""What ONNX Runtime loads from 1.12 on."""


class Graph:
    """`graph.MatMul(x, array)` adds a node, and returns the name of its result."""

    def __init__(self, prefix: str = "/") -> None:
        self._prefix, self.onnx = prefix, require_extra("onnx", "export", "ONNX")
        self.offered = ""
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def __getattr__(self, operator: str) -> Any:
        def add(*inputs: Any, results: int = 1, **attributes: Any) -> Any:
            names = [f"{self._prefix}{operator}{len(self._nodes)}.{n}" for n in range(results)]
            given = [each if isinstance(each, str) else self._constant(each) for each in inputs]
            # ONNX Runtime 1.19 gives fused nodes one name if theirs have none.
            node = self.onnx.helper.make_node(operator, given, names, names[0], **attributes)
            self._nodes.append(node)
            return names[0] if results == 1 else names

        return add

    def input(self, name: str, dtype: Any, shape: tuple[int, ...]) -> str:
        self._inputs.append(self._declared(name, dtype, shape))
        return name

    def optional_input(self, name: str, default: np.ndarray) -> str:
        """Add an input that may be left out, in which case each row is the default.

        An initializer could be the default too, but ONNX Runtime warns of each such input.
        """
        helper, branches = self.onnx.helper, {}
        kind = self._declared(name, default.dtype, default.shape).type
        self._inputs.append(helper.make_value_info(name, helper.make_optional_type_proto(kind)))
        absent = self.reshape(self.repeated(default.ravel()), -1, *default.shape)
        for key, operator, x in ("then", "OptionalGetElement", name), ("else", "Identity", absent):
            branch = Graph(f"/{name}/{key}/")
            result = getattr(branch, operator)(x)
            branch.output(f"/{name}/{key}", result, default.dtype, default.shape)
            branches[f"{key}_branch"] = branch.finished()
        return self.If(self.OptionalHasElement(name), **branches)

    def output(self, name: str, x: str, dtype: Any, shape: tuple[int, ...]) -> None:
        self._nodes.append(self.onnx.helper.make_node("Identity", [x], [name], f"/{name}"))
        self._outputs.append(self._declared(name, dtype, shape))

    def cast(self, x: str, dtype: Any) -> str:
        return self.Cast(x, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.Reshape(x, list(shape))

    def cut(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.Slice(x, [start], [stop], [axis])

    def repeated(self, row: np.ndarray) -> str:
        """Return a constant row [n] as [batch, n]."""
        rows = self.Shape(self._inputs[0].name, end=1)
        return self.Expand(row, self.Concat(rows, [1], axis=0))

    def run(self, trace: Trace, inputs: dict[str, str]) -> dict[str, str]:
        """Add the nodes of a trace, in which each vector [n] becomes [batch, n]."""
        found: dict[Node, str] = {}

        def part(node: Node, indices: np.ndarray) -> str:
            if node.operation == "constant":
                return self.repeated(node.detail[indices])
            if (np.diff(indices) != 1).sum() > 8:
                return self.Gather(found[node], indices, axis=1)
            if np.array_equal(indices, np.arange(node.size)):
                return found[node]
            spans = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
            return joined([self.cut(found[node], 1, at[0], at[-1] + 1) for at in spans])

        def joined(parts: list[str]) -> str:
            return self.Concat(*parts, axis=1) if parts[1:] else parts[0]

        def view(places: np.ndarray) -> str:
            count = np.count_nonzero(places == places[0])
            period = places[: len(places) // count]
            if count > 1 and np.array_equal(np.tile(period, count), places):
                return self.Tile(view(period), [1, count])
            return joined([part(*run) for run in trace.runs(places)])

        def operand(places: np.ndarray) -> Any:
            if (known := trace.known(places)) is None:
                return view(places)
            return known[:1] if (known == known[0]).all() else known

        for node in trace.needed:
            if node.operation == "input":
                found[node] = self.cast(self.Flatten(inputs[node.detail]), node.dtype)
            elif node.inputs:
                found[node] = self._apply(node, *map(operand, node.inputs))
        return {name: view(places) for name, places in trace.outputs.items()}

    def _apply(self, node: Node, x: Any, *others: Any) -> str:
        match node.operation:
            case "cast":
                return self.cast(x, node.dtype)
            case "ne":
                return self.Not(self.Equal(x, *others))
            case "expm1":
                return self.Sub(self.Exp(x), np.ones(1, node.dtype))
            case "lookup":
                return self.Gather(node.detail.astype(node.dtype), x)
            case "select_n" if node.dtype == bool:  # ONNX Runtime has no Where for these.
                return self.Or(self.And(x, others[1]), self.And(self.Not(x), others[0]))
            case "select_n":
                return self.Where(x, others[1], others[0])
            case name if name in ELEMENTWISE:
                return getattr(self, ELEMENTWISE[name][0])(x, *others)
            case name if name not in REDUCTIONS:
                return getattr(onnx_layers, name)(self, node.detail, x, *others)
        add, rows = getattr(self, REDUCTIONS[name][0]), self.reshape(x, 0, -1, node.detail)
        if name in ("cumsum", "reduce_sum"):
            return self.Flatten(add(rows, np.array(2) if name == "cumsum" else [2]))
        if name == "argmax":
            return add(self.cast(rows, np.float32), axis=2, keepdims=0)
        return add(rows, axes=[2], keepdims=0)

    def finished(self) -> Any:
        parts = self._inputs, self._outputs, self._constants
        return self.onnx.helper.make_graph(self._nodes, "policy", *parts)

    def model(self, about: dict[str, str]) -> bytes:
        helper = self.onnx.helper
        model = helper.make_model(
            self.finished(),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="trimtab",
        )
        helper.set_model_props(model, about)
        self.onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()

    def _declared(self, name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        kind = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.onnx.helper.make_tensor_value_info(name, kind, ["batch", *map(int, shape)])

    def _constant(self, value: Any) -> str:
        """Add a constant. Python's numbers become float32 and its lists int64."""
        dtype = {float: np.float32, int: np.float32, list: np.int64}.get(type(value))
        name = f"{self._prefix}constant{len(self._constants)}"
        self._constants.append(self.onnx.numpy_helper.from_array(np.array(value, dtype), name))
        return name
