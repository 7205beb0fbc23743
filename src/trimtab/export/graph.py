"""An ONNX graph under construction."""

from typing import Any

import numpy as np

from trimtab.core.errors import require_extra
from trimtab.spaces.actions import Bounds
from trimtab.spaces.mixed import Mixed

OPSET, IR_VERSION = 17, 8
"""What ONNX Runtime loads from 1.12 on."""


def precision(actions: Bounds | Mixed) -> type:
    """The type to scale actions in: float32 if that holds them, as some runtimes lack float64."""
    each = [part.bounds for part in actions.parts] if isinstance(actions, Mixed) else [actions]
    for bounds in each:
        is_large = np.dtype(bounds.dtype).kind != "f" and np.abs(bounds.arrays[:2]).max() > 2**22
        if bounds.dtype == "float64" or is_large:
            return np.float64
    return np.float32


class Graph:
    """`graph.MatMul(x, array)` adds a node, and gives the name of its result."""

    def __init__(self) -> None:
        self.onnx = require_extra("onnx", "export", "ONNX")
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def __getattr__(self, operator: str) -> Any:
        def add(*inputs: Any, results: int = 1, **attributes: Any) -> Any:
            names = [f"/{operator}{len(self._nodes)}.{n}" for n in range(results)]
            given = [each if isinstance(each, str) else self._constant(each) for each in inputs]
            # ONNX Runtime 1.19 gives fused nodes one name if theirs have none.
            node = self.onnx.helper.make_node(operator, given, names, names[0], **attributes)
            self._nodes.append(node)
            return names[0] if results == 1 else names

        return add

    def input(self, name: str, dtype: Any, shape: tuple[int, ...]) -> str:
        self._inputs.append(self._declared(name, dtype, shape))
        return name

    def output(self, name: str, x: str, dtype: Any, shape: tuple[int, ...]) -> None:
        """It comes before those that are there already."""
        self._nodes.append(self.onnx.helper.make_node("Identity", [x], [name], f"/{name}"))
        self._outputs.insert(0, self._declared(name, dtype, shape))

    def cast(self, x: str, dtype: Any) -> str:
        return self.Cast(x, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.Reshape(x, list(shape))

    def cut(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.Slice(x, [start], [stop], [axis])

    def model(self, about: dict[str, str]) -> bytes:
        helper = self.onnx.helper
        model = helper.make_model(
            helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._constants),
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
        """Python's numbers are float32 and its lists int64. Arrays keep their type."""
        dtype = {float: np.float32, int: np.float32, list: np.int64}.get(type(value))
        name = f"/constant{len(self._constants)}"
        self._constants.append(self.onnx.numpy_helper.from_array(np.array(value, dtype), name))
        return name
