"""Runs a policy's layers on a few NumPy rows as one call to C, where NumPy would make dozens."""

import ctypes
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from trimtab.core.protocols import Layer, Step
from trimtab.core.types import Array, Weights
from trimtab.nets.kernels import loading
from trimtab.nets.layers import Activation, Dense, LayerNorm, Standardize

# These are as in acting.h.
_WORDS = ("kind", "rows", "inputs", "width", "x", "first", "second", "y")
STAGE = np.dtype([(name, "i8") for name in _WORDS] + [("number", "f8")])
KINDS = {Dense: 0, Standardize: 1, LayerNorm: 2, "relu": 3, "tanh": 4}

ARRAYS = {Dense: ("weight", "bias"), Standardize: ("mean", "scale"), LayerNorm: ("gain", "shift")}
MOST_WORK = 1_000_000
"""Multiplications, beyond which NumPy's products win back the time of its calls."""
MOST_KEPT = 256
"""Rows of layers. A learner of the user's may make new ones at every step."""


class Acting:
    """A value for `rewriting`. Its steps have buffers of their own, so it serves one thread."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], list[Step]] = {}

    def __call__(self, layers: Sequence[Layer]) -> list[Step]:
        key = tuple(map(id, layers))  # The steps keep the layers alive.
        if (steps := self._known.get(key)) is None:
            if len(self._known) == MOST_KEPT:
                self._known.clear()
            steps = self._known[key] = []
            for is_native, row in itertools.groupby(layers, lambda each: _kind(each) is not None):
                own = tuple(row)
                steps += [Row(own)] if is_native else own
        return steps


class Row:
    def __init__(self, layers: tuple[Any, ...]) -> None:
        self._layers, self._run = layers, loading.library().trimtab_act
        self._names = [name for layer in layers for name in _names(layer)]
        self._shape: tuple[int, ...] | None = None
        self._arrays: list[Array] = []
        self._buffers: list[np.ndarray] = []

    def __call__(self, weights: Weights, x: Array) -> Array:
        if type(x) is np.ndarray and x.dtype == np.float32:
            # C reads the weights where they lie, so it sees what is written into them later.
            are_same = map(operator.is_, map(weights.__getitem__, self._names), self._arrays)
            if x.shape != self._shape or not all(are_same):
                self._bind(weights, x.shape)
            if self._buffers:
                self._buffers[0][...] = x
                self._run(self._address)
                return self._buffers[-1].copy()
        for layer in self._layers:
            x = layer(weights, x)
        return x

    def _bind(self, weights: Weights, shape: tuple[int, ...]) -> None:
        """Leaves no buffers if the kernel cannot take these."""
        self._shape, self._arrays, self._buffers = shape, [weights[n] for n in self._names], []
        rows = math.prod(shape[:-1])
        if not (shape and all(map(_is_plain, self._arrays))):
            return
        if rows * sum(array.size for array in self._arrays) > MOST_WORK:
            return
        buffers, stages = [np.zeros(shape, np.float32)], []
        for layer in self._layers:
            own, inputs = [weights[name] for name in _names(layer)], buffers[-1].shape[-1]
            width = layer.width if type(layer) is Dense else inputs
            shapes = [(inputs, width) if type(layer) is Dense else (width,), (width,)]
            if own and [array.shape for array in own] != shapes:
                return
            buffers.append(np.zeros((*shape[:-1], width), np.float32))
            x, y, first, second, *_ = [each.ctypes.data for each in (*buffers[-2:], *own)] + [0, 0]
            number = getattr(layer, "limit", getattr(layer, "epsilon", 0))
            stages.append((_kind(layer), rows, inputs, width, x, first, second, y, number))
        self._stages = np.array([*stages, (0,) * len(stages[0])], STAGE)
        self._address, self._buffers = ctypes.c_void_p(self._stages.ctypes.data), buffers


def _kind(layer: Layer) -> int | None:
    return KINDS.get(layer.kind if type(layer) is Activation else type(layer))


def _names(layer: Any) -> list[str]:
    return [f"{layer.name}.{part}" for part in ARRAYS.get(type(layer), ())]


def _is_plain(array: Array) -> bool:
    return type(array) is np.ndarray and array.dtype == np.float32 and array.flags.c_contiguous
