"""Runs a policy's layers on a few NumPy rows as one call to C, where NumPy would make dozens."""

import ctypes
import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.protocols import Layer, Step
from trimtab.core.types import Array, Weights
from trimtab.nets.kernels import loading
from trimtab.nets.layers import Activation, Dense, LayerNorm, Standardize

# These must match acting.h.
_WORDS = ("kind", "rows", "inputs", "width", "x", "first", "second", "y")
STAGE = np.dtype([(name, "i8") for name in _WORDS] + [("number", "f8")])
KINDS = {Dense: 0, Standardize: 1, LayerNorm: 2, "relu": 3, "tanh": 4}

ARRAYS = {Dense: ("weight", "bias"), Standardize: ("mean", "scale"), LayerNorm: ("gain", "shift")}
MOST_WORK = 1_000_000
"""Beyond this many multiplications, NumPy's faster products make up for its call overhead."""
MOST_KEPT = 256
"""The size of each cache here. A user's learner may make new layers or arrays at every step."""


class Acting:
    """A `rewriting` that runs layers in C. Its steps own their buffers, so use it in one thread."""

    def __init__(self) -> None:
        self._row = lru_cache(MOST_KEPT)(Row)
        self._known: dict[tuple[int, ...], tuple[list[Step], object]] = {}

    def __call__(self, layers: Iterable[Layer]) -> list[Step]:
        layers = tuple(layers)
        key = tuple(map(id, layers))  # Hashing ids is far quicker than hashing layers.
        if key not in self._known:
            if len(self._known) == MOST_KEPT:
                self._known.clear()
            steps: list[Step] = []
            for is_native, row in itertools.groupby(layers, lambda each: _kind(each) is not None):
                own: tuple[Any, ...] = tuple(row)
                steps += [self._row(own)] if is_native else own
            self._known[key] = steps, layers  # Keep the layers alive, so no id is reused.
        return self._known[key][0]


class Binding(NamedTuple):
    """The arrays that a C call is bound to. C reads them in place, so it sees later writes."""

    arrays: list[Array]
    buffers: list[np.ndarray]
    """The input of each layer, and the last output. Empty if the kernel cannot take the arrays."""
    stages: ctypes.c_void_p | None = None


class Row:
    def __init__(self, layers: tuple[Any, ...]) -> None:
        self._layers, self._run = layers, loading.library().trimtab_act
        self._names = [name for layer in layers for name in _names(layer)]
        self._bindings: dict[tuple[Any, ...], Binding] = {}

    def __call__(self, weights: Weights, x: Array) -> Array:
        if type(x) is np.ndarray and x.dtype == np.float32:
            key = x.shape, *map(id, map(weights.__getitem__, self._names))
            if (binding := self._bindings.get(key)) is None:
                if len(self._bindings) == MOST_KEPT:
                    self._bindings.clear()
                arrays = [weights[name] for name in self._names]
                binding = self._bindings[key] = self._bound(arrays, x.shape)
            _, buffers, stages = binding
            if buffers:
                buffers[0][...] = x
                self._run(stages)
                return buffers[-1].copy()
        for layer in self._layers:
            x = layer(weights, x)
        return x

    def _bound(self, arrays: list[Array], shape: tuple[int, ...]) -> Binding:
        rows, remaining = math.prod(shape[:-1]), iter(arrays)
        are_plain = shape and all(map(_is_plain, arrays))
        if not are_plain or rows * sum(array.size for array in arrays) > MOST_WORK:
            return Binding(arrays, [])
        buffers, stages = [np.zeros(shape, np.float32)], []
        for layer in self._layers:
            own, inputs = [next(remaining) for _ in _names(layer)], buffers[-1].shape[-1]
            width = layer.width if type(layer) is Dense else inputs
            shapes = [(inputs, width) if type(layer) is Dense else (width,), (width,)]
            if own and [array.shape for array in own] != shapes:
                return Binding(arrays, [])
            buffers.append(np.zeros((*shape[:-1], width), np.float32))
            x, y, first, second, *_ = [each.ctypes.data for each in (*buffers[-2:], *own)] + [0, 0]
            number = getattr(layer, "limit", getattr(layer, "epsilon", 0))
            stages.append((_kind(layer), rows, inputs, width, x, first, second, y, number))
        table = np.array([*stages, (0,) * len(stages[0])], STAGE)
        # A pointer from `data_as` keeps its array alive.
        return Binding(arrays, buffers, table.ctypes.data_as(ctypes.c_void_p))


def _kind(layer: Layer) -> int | None:
    return KINDS.get(layer.kind if type(layer) is Activation else type(layer))


def _names(layer: Any) -> list[str]:
    return [f"{layer.name}.{part}" for part in ARRAYS.get(type(layer), ())]


def _is_plain(array: Array) -> bool:
    return type(array) is np.ndarray and array.dtype == np.float32 and array.flags.c_contiguous
