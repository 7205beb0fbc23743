"""A policy as an ONNX model, from raw observations to actions in the environment's units."""

import json
import math
from collections.abc import Sequence

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.protocols import Layer
from trimtab.core.types import Weights
from trimtab.export.graph import Graph, precision
from trimtab.export.onnx_control import ControlNodes
from trimtab.nets.chooser import Chooser, critic_weights
from trimtab.nets.hybrid import Choose
from trimtab.nets.layers import Activation, Dense, LayerNorm, Residual, Standardize
from trimtab.nets.search import ExactSearch, GridSearch, pairs_of_ranks
from trimtab.nets.vision import Vision
from trimtab.policy.loaded import Policy
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.camera import LUMA, Camera
from trimtab.spaces.groups import Groups
from trimtab.spaces.interface import Actions
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import Field

END = 2**62


def input_names(policy: Policy) -> dict[str, Field]:
    fields = (field for field in policy.interface.fields if field.constant is None)
    return {".".join(map(str, ("observation", *field.path))): field for field in fields}


def input_dtype(field: Field) -> type:
    is_bytes = field.camera and field.camera.levels == (0, 255)
    real = np.float64 if field.origin else np.float32
    return np.uint8 if is_bytes else np.int64 if field.choices else real


def build_onnx(policy: Policy) -> bytes:
    graph, interface, actions = Graph(), policy.interface, policy.interface.bounds
    history = (interface.stack,) * (interface.stack > 1)
    encoded = {
        field: _encoded(graph, graph.input(name, input_dtype(field), history + field.shape), field)
        for name, field in input_names(policy).items()
    }
    rows = graph.cut(graph.Shape(next(iter(encoded.values()))), 0, 0, 1)
    parts = [
        encoded.get(field)
        or graph.Expand(field.encode(None, (), ""), graph.Concat(rows, [1], axis=0))
        for field in interface.fields
    ]
    stacked = graph.reshape(
        graph.Concat(*parts, axis=1), -1, interface.observation_size - interface.added
    )
    control = interface.control and ControlNodes(graph, interface.control, actions.box)
    stacked = control.observe(stacked) if control else stacked
    seen = _through(graph, policy.preprocessor, policy.weights, stacked)
    sent = _through(graph, policy.actor, policy.weights, seen)
    sent = control.act(sent) if control else sent
    if policy.chooser:
        sent = _chosen(graph, policy.chooser, critic_weights(policy.weights), seen, sent)
    for name, action, dtype, shape in reversed(_decoded(graph, actions, sent)):
        if np.dtype(dtype).kind != "f" and not isinstance(actions, Choices):
            action = graph.Round(action)
        graph.output(name, graph.reshape(graph.cast(action, dtype), -1, *shape), dtype, shape)
    about = policy.about | {"action_repeat": policy.action_repeat, "stack": interface.stack}
    described = {key: v if isinstance(v, str) else json.dumps(v) for key, v in about.items()}
    return graph.model(described)


def _decoded(
    graph: Graph, actions: Actions, sent: str
) -> list[tuple[str, str, str, tuple[int, ...]]]:
    """Each output's name, value, dtype and shape."""
    if isinstance(actions, Choices):
        number = graph.cast(sent, np.int64)
        is_listed = actions.first is None
        table = actions.table.astype(actions.dtype)
        action = graph.Gather(table, number) if is_listed else graph.Add(number, [actions.first])
        return [("action", action, actions.dtype, actions.shape)]
    low, high, offset, factor = actions.box.arrays
    if isinstance(actions, Mixed):
        (offset, factor), both = actions.scaling, [graph.cut(sent, 1, 0, actions.numbers)]
        if actions.groups.size:
            picks = _picks(graph, actions.groups, graph.cut(sent, 1, actions.numbers, END))
            both.append(graph.cast(picks, np.float32))
        sent = graph.Gather(graph.Concat(*both, axis=1), actions.order, axis=1)
    real = precision(actions)
    scaled = graph.Add(graph.Mul(graph.cast(sent, real), factor.astype(real)), offset.astype(real))
    flat = graph.Min(graph.Max(scaled, low.astype(real)), high.astype(real))
    if isinstance(actions, Bounds):
        return [("action", flat, actions.dtype, actions.shape)]
    return [
        (part.name, graph.cut(flat, 1, span.start, span.stop), part.bounds.dtype, part.bounds.shape)
        for part, span in actions.spans
    ]


def _picks(graph: Graph, groups: Groups, scores: str) -> str:
    return graph.ArgMax(graph.Gather(scores, groups.places, axis=1), axis=2, keepdims=0)


def _with_choices(graph: Graph, layer: Choose, x: str) -> str:
    groups = layer.groups
    picks = graph.Gather(_picks(graph, groups, x), groups.group, axis=1)
    chosen = graph.cast(graph.Equal(picks, groups.rank), np.float32)
    if not layer.numbers:
        return chosen
    shares = graph.reshape(graph.cut(x, 1, groups.size, END), -1, groups.size, layer.numbers)
    total = graph.Flatten(graph.MatMul(graph.Unsqueeze(chosen, [1]), shares))
    means = graph.Div(total, len(groups.counts))
    return graph.Concat(graph.Tanh(means) if layer.squashes else means, chosen, axis=1)


def _encoded(graph: Graph, raw: str, field: Field) -> str:
    """[batch·stack, size]"""
    if field.camera:
        return graph.reshape(_filmed(graph, raw, field.camera), -1, field.size)
    flat = graph.reshape(raw, -1, math.prod(field.shape))
    if not (field.choices or field.origin):
        return flat
    if not field.choices:
        return graph.cast(graph.Sub(flat, np.array(field.origin)), np.float32)
    elements, meanings = field.one_hot_plan
    return graph.cast(graph.Equal(graph.Gather(flat, elements, axis=1), meanings), np.float32)


def _filmed(graph: Graph, raw: str, camera: Camera) -> str:
    def rounded(total: str, divisor: int) -> str:
        return graph.Floor(graph.Div(graph.Add(total, divisor // 2 + 0.25), divisor))

    (top, left, height, width), (black, white) = camera.crop, camera.levels
    before = math.prod(camera.shape[: camera.height_axis])
    sides = camera.shape[camera.height_axis :]
    x = graph.reshape(raw, -1, before, *sides[:2], camera.raw_channels // before)
    x = graph.cast(graph.Slice(x, [top, left], [top + height, left + width], [2, 3]), np.float32)
    x = graph.Floor(graph.Add(graph.Mul(graph.Sub(x, black), 255 / (white - black)), 0.5))
    x = graph.Transpose(graph.Clip(x, 0, 255), perm=[0, 1, 4, 2, 3])
    x = graph.reshape(x, -1, camera.raw_channels, height, width)
    x = rounded(graph.MatMul(camera.overlaps[0], x), height)
    x = rounded(graph.MatMul(x, camera.overlaps[1].T), width)
    x = graph.Transpose(x, perm=[0, 2, 3, 1])
    if camera.grey:
        x = rounded(graph.MatMul(graph.reshape(x, -1, 3), np.array(LUMA, np.float32)[:, None]), 256)
    return x


def _through(graph: Graph, layers: Sequence[Layer], weights: Weights, x: str) -> str:
    for layer in layers:
        match layer:
            case Dense(name):
                x = graph.Add(graph.MatMul(x, weights[f"{name}.weight"]), weights[f"{name}.bias"])
            case LayerNorm(name, epsilon):
                gain, shift = weights[f"{name}.gain"], weights[f"{name}.shift"]
                x = graph.LayerNormalization(x, gain, shift, epsilon=epsilon)
            case Activation("silu"):
                x = graph.Mul(x, graph.Sigmoid(x))
            case Activation(kind):
                x = getattr(graph, kind.capitalize())(x)
            case Standardize(name, limit):
                mean, scale = weights[f"{name}.mean"], weights[f"{name}.scale"]
                scaled = graph.Mul(graph.Sub(graph.cut(x, 1, 0, len(mean)), mean), scale)
                rest = graph.cut(x, 1, len(mean), END)
                x = graph.Concat(graph.Clip(scaled, -limit, limit), rest, axis=1)
            case Choose():
                x = _with_choices(graph, layer, x)
            case Vision():
                x = _seen(graph, layer, weights, x)
            case Residual(inner):
                x = graph.Add(x, _through(graph, inner, weights, x))
            case _:
                raise UsageError(f"A {type(layer).__name__} layer cannot be written as ONNX.")
    return x


def _seen(graph: Graph, vision: Vision, weights: Weights, stacked: str) -> str:
    start, parts = vision.numbers, []
    frames = graph.reshape(stacked, 0, vision.stack, -1)
    for index, (height, width, depth) in enumerate(vision.pictures):
        x = graph.cut(frames, 2, start, start := start + height * width * depth)
        x = graph.Transpose(graph.reshape(x, 0, 0, height, width, depth), perm=[0, 1, 4, 2, 3])
        x = graph.Sub(graph.Mul(graph.reshape(x, 0, -1, height, width), 1 / 255), 0.5)
        for name, stride in zip(vision.convolutions(index), vision.strides, strict=True):
            kernel = weights[f"{name}.weight"].transpose(3, 2, 0, 1)
            x = graph.Relu(graph.Conv(x, kernel, weights[f"{name}.bias"], strides=[stride] * 2))
        parts.append(graph.Flatten(graph.Transpose(x, perm=[0, 2, 3, 1])))
    features = _through(graph, vision.trunk, weights, graph.Concat(*parts, axis=1))
    if not vision.numbers:
        return features
    return graph.Concat(graph.Flatten(graph.cut(frames, 2, 0, vision.numbers)), features, axis=1)


def _chosen(graph: Graph, chooser: Chooser, critic: Weights, seen: str, point: str) -> str:
    search = chooser.search
    if isinstance(search, GridSearch):
        units = sent = _on_grid(graph, search, point)
    else:
        assert isinstance(search, ExactSearch)
        offsets = graph.Sub(graph.Unsqueeze(point, [1]), search.choices.units)
        distances = graph.ReduceSumSquare(offsets, axes=[2], keepdims=0)
        numbers = graph.TopK(distances, [search.k], largest=0, results=2)[1]
        units, sent = graph.Gather(search.choices.units, numbers), graph.Unsqueeze(numbers, [2])
    observed = _through(graph, chooser.critic.observation, critic, seen)
    repeated = graph.Tile(graph.Unsqueeze(observed, [1]), [1, search.k, 1])
    joint = graph.Concat(repeated, _through(graph, chooser.critic.action, critic, units), axis=2)
    winner = graph.ArgMax(_through(graph, chooser.critic.joint, critic, joint), axis=1, keepdims=0)
    return graph.GatherND(sent, winner, batch_dims=1)


def _on_grid(graph: Graph, search: GridSearch, point: str) -> str:
    """[batch, k, A] by the steps of `GridSearch`."""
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
