"""Records what NumPy code does to small arrays, as operations that routine.h can run again.

A traced array is an array of addresses. So slicing, joining and broadcasting are done here, once.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partialmethod
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

OPERATION = np.dtype([(name, "i8") for name in ("kind", "count", "length", "rounds", *"yabc")])
"""This must match routine.h."""
MOST_NUMBERS, MOST_PRODUCTS = 2**17, 2**20
"""Beyond these, NumPy's faster arithmetic makes up for the overhead of its calls."""
STEP = object()
"""Stands for the step's number, which may only be the first index into a given array."""
DOUBLE = np.dtype(float)


@dataclass
class Tape:
    kinds: dict[str, int]
    operations: list[tuple[int, ...]] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)
    """Every array whose address an operation may hold."""
    steps: float = math.inf
    """The length of the shortest array that `STEP` has indexed."""
    numbers: int = 0
    products: int = 0

    def given(self, value: Any) -> "Traced":
        """Trace an array where it lies, so that the operations see later writes to it."""
        if isinstance(value, Traced):
            return value
        self.kept.append(array := np.asarray(value))
        return Traced(self, array, array.dtype, array.dtype, is_given=True)

    def add(self, name: str, shape: tuple[int, ...], dtype: Any, *at: int, length: int = 0) -> Any:
        """Record an operation on the doubles at these addresses, and return its result."""
        self.numbers += math.prod(shape)
        if self.numbers > MOST_NUMBERS or self.products > MOST_PRODUCTS:
            raise NotImplementedError("too large")
        result = replace(self.given(np.zeros(shape)), dtype=np.dtype(dtype))
        rounds = result.dtype == np.float32 and not name.startswith(("load", "store", "matmul"))
        operands = _address(self.kept[-1]), *(at * 3)[:3]
        self.operations.append((self.kinds[name], result.size, length, rounds, *operands))
        return result

    def apply(self, name: str, dtype: Any, *operands: "Traced") -> "Traced":
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        result: Traced = self.add(name, shape, dtype, *(each.run(shape) for each in operands))
        return result

    def table(self, places: np.ndarray) -> int:
        self.kept.append(np.array(places, order="C"))
        return _address(self.kept[-1])


@dataclass(eq=False)
class Traced(NDArrayOperatorsMixin):
    """Stands for a NumPy array. Whatever it cannot record raises an error."""

    tape: Tape
    source: np.ndarray
    """The addresses, or if it `is_given` the array itself."""
    dtype: np.dtype
    held: np.dtype
    """The dtype in memory."""
    stride: int = 0
    """How far the places move with each step."""
    is_given: bool = False

    shape = property(lambda self: self.source.shape)
    ndim = property(lambda self: self.source.ndim)
    size = property(lambda self: self.source.size)

    @cached_property
    def places(self) -> np.ndarray:
        if not self.is_given:
            return self.source
        if self.size > MOST_PRODUCTS:
            raise NotImplementedError("too large")
        places = np.array(_address(self.source))
        for length, stride in zip(self.shape, self.source.strides, strict=True):
            places = places[..., None] + np.arange(length) * stride
        return places

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the code depends on a value")

    __array__ = __iter__ = __bool__

    def __pow__(self, power: int) -> Any:
        return self * self if power == 2 else NotImplemented

    def __array_namespace__(self) -> Any:
        return np

    def __getitem__(self, key: Any) -> "Traced":
        part = self._at(key)
        keys = key if isinstance(key, tuple) else (key,)
        return part.copy() if any(isinstance(each, np.ndarray | list) for each in keys) else part

    def __setitem__(self, key: Any, value: Any) -> None:
        part = self._at(key)
        value = self.tape.given(value).astype(self.dtype)
        at = value.run(part.shape), self.tape.table(part.places)
        self.tape.add(f"store_{self.held}", part.shape, self.dtype, *at, length=part.stride)

    def reshape(self, *shape: Any) -> "Traced":
        return self._moved(self.places.reshape(*shape))

    def ravel(self) -> "Traced":
        return self.reshape(-1)

    def copy(self) -> "Traced":
        name, table = f"load_{self.held}", self.tape.table(self.places)
        result: Traced = self.tape.add(name, self.shape, self.dtype, table, length=self.stride)
        return result

    def astype(self, dtype: Any) -> "Traced":
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self.copy()
        if dtype.kind == "b":
            return self.tape.apply("not_equal", dtype, self, self.tape.given(0.0))
        return self.tape.apply("positive" if dtype.kind == "f" else "trunc", dtype, self)

    def run(self, shape: tuple[int, ...]) -> int:
        """Return the address of consecutive doubles with these values, broadcast to the shape."""
        whole = self if self.shape == shape else self._moved(np.broadcast_to(self.places, shape))
        if whole.held != DOUBLE or not whole._is_consecutive():
            whole = whole.copy()
        return int(whole.places.flat[0]) if whole.size else 0

    def _reduced(self, name: str, axis: int | None = None, keepdims: bool = False) -> "Traced":
        like = getattr(np.zeros(self.shape, self.dtype), name)(axis, keepdims=keepdims)
        rows = self.ravel() if axis is None else self._moved(np.moveaxis(self.places, axis, -1))
        name, at = {"any": "max", "all": "min"}.get(name, name), rows.run(rows.shape)
        if not rows.shape[-1] or (like.dtype == bool and self.dtype != bool):
            raise NotImplementedError(name)
        result: Traced = self.tape.add(name, like.shape, like.dtype, at, length=rows.shape[-1])
        return result

    sum, max, min = (
        partialmethod(_reduced, "sum"),
        partialmethod(_reduced, "max"),
        partialmethod(_reduced, "min"),
    )
    argmax, any = partialmethod(_reduced, "argmax"), partialmethod(_reduced, "any")

    def argsort(self, stable: bool) -> "Traced":
        at, length = self.run(self.shape), self.shape[-1]
        result: Traced = self.tape.add("argsort", self.shape, np.int64, at, length=length)
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options.keys() - {"out"}:
            return NotImplemented
        if ufunc is np.matmul:
            result = _product(*map(self.tape.given, inputs))
        else:
            *common, dtype = ufunc.resolve_dtypes((*map(_kind, inputs), None))
            is_logical = ufunc in (np.invert, np.bitwise_and, np.bitwise_or)
            if is_logical != (common[0].kind == "b") or (ufunc is np.tanh and dtype != np.float32):
                return NotImplemented
            result = self.tape.apply(ufunc.__name__, dtype, *map(self._operand, inputs, common))
        for out in options.get("out", ()):
            out[...], result = result, out
        return result

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        if function is np.where:
            dtype = np.result_type(*(getattr(each, "dtype", each) for each in inputs[1:]))
            sides = (self._operand(each, dtype) for each in inputs[1:])
            return self.tape.apply("where", dtype, self.tape.given(inputs[0]), *sides)
        if function is np.take_along_axis:
            return _taken(self.tape.given(inputs[0]), self.tape.given(inputs[1]), **options)
        if function is np.clip:
            return np.minimum(np.maximum(*inputs[:2], **options), inputs[2])
        if function is not np.concatenate:
            return NotImplemented
        parts = [self.tape.given(each).copy() for each in inputs[0]]
        places = np.concatenate([part.places for part in parts], *inputs[1:], **options)
        return Traced(self.tape, places, np.result_type(*(part.dtype for part in parts)), DOUBLE)

    def _operand(self, value: Any, dtype: np.dtype) -> "Traced":
        """Trace an operand. A number of Python's takes the operation's dtype, as in NumPy."""
        return self.tape.given(value if hasattr(value, "dtype") else np.array(value, dtype))

    def _at(self, key: Any) -> "Traced":
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is not STEP:
            return self._moved(np.asarray(self.places[key]))
        if not self.is_given or self.stride:
            raise NotImplementedError("the step indexes a result")
        self.tape.steps = min(self.tape.steps, len(self))
        row = replace(self, source=self.source[0, ...], stride=self.source.strides[0])
        return row._at(tuple(rest))

    def _moved(self, places: np.ndarray) -> "Traced":
        return Traced(self.tape, places, self.dtype, self.held, self.stride)

    def _is_consecutive(self) -> bool:
        flat = self.places.ravel()
        return not (self.stride or np.count_nonzero(flat[1:] - flat[:-1] - self.held.itemsize))


def _product(x: Traced, weight: Traced) -> Traced:
    """Record x [..., K] @ weight [..., K, N], row by row. The weight is read where it lies."""
    tape, (*stack, inputs, width) = x.tape, weight.shape
    is_plain = x.dtype == weight.held == np.float32 and weight._is_consecutive()
    if not (is_plain and x.shape[-1] == inputs > 0):
        raise NotImplementedError("matmul")
    lead = np.broadcast_shapes(x.shape[:-1], (*stack, 1) if stack else ())
    corners = np.broadcast_to(weight.places[..., :1, 0] if stack else weight.places[0, 0], lead)
    start, tape.products = x.run((*lead, inputs)), tape.products + corners.size * inputs * width
    rows = [
        tape.add("matmul", (width,), x.dtype, start + 8 * inputs * n, corner, length=inputs).places
        for n, corner in enumerate(corners.flat)
    ]
    return Traced(tape, np.reshape(rows, (*lead, width)), x.dtype, DOUBLE)


def _taken(source: Traced, indices: Traced, axis: int) -> Traced:
    """Record `take_along_axis` for indices that are not negative."""
    numbers = np.arange(source.size).reshape(source.shape)
    first = np.take_along_axis(numbers, np.zeros(indices.shape, int), axis)
    flat = first + indices * math.prod(source.shape[axis + 1 :])
    at = source.run(source.shape), flat.run(first.shape)
    result: Traced = source.tape.add("take", first.shape, source.dtype, *at, length=source.size)
    return result


def _kind(value: Any) -> Any:
    return getattr(value, "dtype", np.dtype(bool) if type(value) is bool else type(value))


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
