"""The camera and the fused operations of a trace as ONNX nodes. Each gives [batch, size]."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from trimtab.nets.search import GridSearch, pairs_of_ranks
from trimtab.spaces.camera import LUMA, Camera

if TYPE_CHECKING:
    from trimtab.export.graph import Graph


def dense(graph: "Graph", detail: Any, x: str) -> str:
    _, weight, bias = detail
    return graph.Add(graph.MatMul(x, weight), bias)


def norm(graph: "Graph", detail: Any, x: str) -> str:
    layer, gain, shift = detail
    return graph.LayerNormalization(x, gain, shift, epsilon=layer.epsilon)


def convolutions(graph: "Graph", detail: Any, x: str) -> str:
    vision, weights, index = detail
    height, width, depth = vision.pictures[index]
    x = graph.Transpose(graph.reshape(x, 0, -1, height, width, depth), perm=[0, 1, 4, 2, 3])
    x = graph.Sub(graph.Mul(graph.reshape(x, 0, -1, height, width), 1 / 255), 0.5)
    for name, stride in zip(vision.convolutions(index), vision.strides, strict=True):
        kernel = weights[f"{name}.weight"].transpose(3, 2, 0, 1)
        x = graph.Relu(graph.Conv(x, kernel, weights[f"{name}.bias"], strides=[stride] * 2))
    return graph.Flatten(graph.Transpose(x, perm=[0, 2, 3, 1]))


def candidates(graph: "Graph", search: Any, observed: str, point: str) -> str:
    """Return a row for each of the k nearest actions, and note for `best` what each would send."""
    if isinstance(search, GridSearch):
        units = graph.offered = _on_grid(graph, search, point)
    else:
        offsets = graph.Sub(graph.Unsqueeze(point, [1]), search.choices.units)
        distances = graph.ReduceSumSquare(offsets, axes=[2], keepdims=0)
        numbers = graph.TopK(distances, [search.k], largest=0, results=2)[1]
        units = graph.Gather(search.choices.units, numbers)
        graph.offered = graph.cast(graph.Unsqueeze(numbers, [2]), np.float32)
    repeated = graph.Tile(graph.Unsqueeze(observed, [1]), [1, search.k, 1])
    return graph.Flatten(graph.Concat(repeated, units, axis=2), axis=2)


def best(graph: "Graph", search: Any, values: str, _: str) -> str:
    winner = graph.ArgMax(graph.reshape(values, -1, search.k), axis=1)
    return graph.GatherND(graph.offered, winner, batch_dims=1)


def filmed(graph: "Graph", raw: str, camera: Camera) -> str:
    """Map raw pictures to [batch, size] as `Camera` does. What is not finite becomes NaN."""

    def rounded(total: str, divisor: int) -> str:
        return graph.Floor(graph.Div(graph.Add(total, divisor // 2 + 0.25), divisor))

    (top, left, height, width), (black, white) = camera.crop, camera.levels
    before = math.prod(camera.shape[: camera.height_axis])
    sides = camera.shape[camera.height_axis :]
    x = graph.reshape(raw, -1, before, *sides[:2], camera.raw_channels // before)
    x = graph.cast(graph.Slice(x, [top, left], [top + height, left + width], [2, 3]), np.float32)
    x = graph.Floor(graph.Add(graph.Mul(graph.Sub(x, black), 255 / (white - black)), 0.5))
    x = graph.Transpose(graph.Add(graph.Clip(x, 0, 255), graph.Sub(x, x)), perm=[0, 1, 4, 2, 3])
    x = graph.reshape(x, -1, camera.raw_channels, height, width)
    x = rounded(graph.MatMul(camera.overlaps[0], x), height)
    x = rounded(graph.MatMul(x, camera.overlaps[1].T), width)
    x = graph.Transpose(x, perm=[0, 2, 3, 1])
    if camera.grey:
        x = rounded(graph.MatMul(graph.reshape(x, -1, 3), np.array(LUMA, np.float32)[:, None]), 256)
    return graph.reshape(x, -1, math.prod(camera.output))


def _on_grid(graph: "Graph", search: GridSearch, point: str) -> str:
    """Find the nearest points [batch, k, A] by the steps of `GridSearch`."""
    units, costs, length = "", "", 0
    for axis, count in enumerate(search.counts):
        coordinate = graph.cut(point, 1, axis, axis + 1)
        sizes = np.arange(1, min(search.k, count) + 1, dtype=np.float32)
        place = graph.Mul(graph.Add(coordinate, 1), (count - 1) / 2)
        starts = graph.Min(graph.Max(graph.Ceil(graph.Sub(place, sizes / 2)), 0), count - sizes)
        earlier = graph.Gather(starts, np.maximum(np.arange(len(sizes)) - 1, 0), axis=1)
        index = graph.Where(graph.Less(starts, earlier), starts, graph.Add(starts, sizes - 1))
        values = graph.Div(graph.Sub(graph.Mul(index, 2), count - 1), max(count - 1, 1))
        offsets, values = graph.Sub(values, coordinate), graph.Unsqueeze(values, [2])
        squares = graph.Mul(offsets, offsets)
        if not axis:
            units, costs, length = values, squares, len(sizes)
            continue
        old, new = pairs_of_ranks(length, len(sizes), search.k)
        sums = graph.Add(graph.Gather(costs, old, axis=1), graph.Gather(squares, new, axis=1))
        length = min(search.k, len(old))
        costs, order = graph.TopK(sums, [length], largest=0, results=2)
        both = graph.Gather(units, old, axis=1), graph.Gather(values, new, axis=1)
        joined = graph.Concat(*both, axis=2)
        units = graph.GatherND(joined, graph.Unsqueeze(order, [2]), batch_dims=1)
    return units
