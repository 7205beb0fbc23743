"""Holds a policy file to its format, before anything of the size that it claims is made."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trimtab.core.protocols import Layer
from trimtab.core.stored import typed
from trimtab.core.types import Weights
from trimtab.nets.chooser import Chooser, critic_weights
from trimtab.nets.focus import FINEST
from trimtab.nets.gru import GRU
from trimtab.nets.hybrid import Choose
from trimtab.nets.layers import Dense, LayerNorm, Residual, Standardize
from trimtab.nets.search import MOST_ON_AN_AXIS, MOST_RATED, GridSearch
from trimtab.nets.vision import Vision
from trimtab.policy.layers import BODY_LAYERS, flattened
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import COPIES, EXTREMES, MIXES, NEAR, TRAINED
from trimtab.policy.stages.recurrent import Recurrent
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.camera import LONGEST_SIDE, Camera
from trimtab.spaces.interface import MOST_ACTIONS, MOST_AGENTS, MOST_OBSERVED, Actions, Interface
from trimtab.spaces.mixed import MOST_OPTIONS, Mixed
from trimtab.spaces.observations import LARGEST, Field

MOST_LAYERS = 1_000
MOST_AT_ONCE = 2**27
"""Numbers in one array while acting."""
_WHOLE = [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def check_interface(interface: Interface) -> None:
    names = [str(member.name) for member in interface.team]
    are_distinct = len(set(names)) == len(names)
    require(are_distinct and len(names) <= MOST_AGENTS, "the agents are too many, or share a name")
    for agent in interface.each:
        is_filled = agent.fields and agent.stack > 0 < agent.action_repeat
        require(is_filled and not agent.team, "an interface is empty")
        for field in agent.fields:
            _check_field(field)
        paths = [".".join(map(str, f.path)) for f in agent.fields if f.constant is None]
        require(0 < len(paths) == len(set(paths)), "fields share a path")
        _check_actions(agent.bounds)
        masks = [field.size for field in agent.fields if field.mask]
        require(masks in ([], [sum(agent.choices)]), "the action mask does not fit")
        require(not (interface.team and agent.stages), "a team has stages")
    size = sum(agent.observation_size for agent in interface.each)
    require(size <= MOST_OBSERVED, f"it claims observations of over {MOST_OBSERVED:,} numbers")


def check_screening(interface: Interface, weights: Weights, about: dict[str, Any]) -> None:
    """Check what a policy screens its readings by, and what it follows."""
    size, count = interface.layout.numbers - interface.added, weights.get(MIXES[1], np.ones(0)).size
    shapes = dict(
        zip((*MIXES, NEAR), [(size, count // 2), (2, count // 2), (2, size)], strict=True)
    )
    shapes[COPIES] = size, size
    require((MIXES[0] in weights) == bool(count), f"{MIXES[0]} does not fit")
    for name in sorted(shapes.keys() & weights.keys()):
        fits = (weights[name].shape, weights[name].dtype) == (shapes[name], np.float32)
        require(fits and np.isfinite(weights[name]).all(), f"{name} does not fit")
    limits = typed(tuple[tuple[str, str, float], ...], about.get("limits", []))
    follow = typed(tuple[tuple[str, str | float], ...], about.get("follow", []))
    numbers = [x for *_, x in (*limits, *follow) if not isinstance(x, str)]
    require(all(abs(x) < LARGEST for x in numbers), "a limit or a target is impossible")
    require(all(sign in ("<", ">") for _, sign, _ in limits), "a limit has no sign")
    require(1 <= typed(float, about.get("integral_time", 1)) < 1e9, "integral_time is impossible")


def check_policy(policy: Policy) -> None:
    """Check that the sizes fit from each layer to the next."""
    interface, weights = policy.interface, policy.weights
    perceives = all(isinstance(layer, Vision | Standardize) for layer in policy.preprocessor)
    body = policy.actor[:-1] if interface.choices or policy.focus else policy.actor
    if focus := policy.focus:
        fits = len(focus.centers) == interface.action_size and FINEST <= (focus.scale or 0) <= 1
        require(fits and all(abs(x) <= 1 for x in focus.centers), "its focus does not fit")
    require(perceives and _is_body(body), "its layers are out of order")
    pictures = tuple(layer for layer in policy.layers if isinstance(layer, Vision))
    layout = interface.layout
    expected = [(layout.stack, layout.numbers, layout.pictures)] * bool(layout.pictures)
    found = [(each.stack, each.numbers, each.pictures) for each in pictures]
    come_first = pictures == policy.layers[: len(pictures)]
    require(found == expected and come_first, "its pictures do not fit")
    seen = _output(policy.preprocessor, weights, interface.observation_size, may_be_empty=True)
    wanted = interface.action_size
    if interface.choices:
        numbers = wanted - sum(interface.choices)
        endings = [Choose(numbers, interface.choices, squashes) for squashes in (False, True)]
        require(policy.actor and policy.actor[-1] in endings, "its choices do not fit")
        wanted = endings[0].inputs
    require(_output(body, weights, seen) == wanted, "its actions do not fit")
    require(policy.chooser or not isinstance(interface.bounds, Choices), "it has no chooser")
    require(not (policy.chooser and isinstance(interface.bounds, Mixed)), "it has a chooser")
    for name in sorted({*TRAINED, *EXTREMES} & weights.keys()):
        fits = weights[name].shape == (layout.stack * layout.numbers,)
        require(fits and np.isfinite(weights[name]).all(), f"{name} does not fit")
    for stage in (each for each in interface.stages if isinstance(each, Recurrent)):
        require(interface.stack == 1 and not layout.pictures, "its GRU does not fit")
        sizes = stage.signals, stage.recurrent_width
        for layer, size in zip(GRU(stage.recurrent_width).layers, sizes, strict=True):
            _output([layer], weights, size)
    require(not (policy.chooser and interface.stages), "it has a chooser and stages")
    if policy.chooser:
        _check_chooser(policy.chooser, critic_weights(weights), seen, interface.bounds)


def _is_body(layers: Sequence[Layer]) -> bool:
    return all(type(layer) in BODY_LAYERS for layer in flattened(layers))


def _check_shape(shape: tuple[int, ...], most: int) -> int:
    require(len(shape) <= 16 and min(shape, default=1) > 0, "a shape is impossible")
    require(math.prod(shape) <= most, f"it claims an array of over {most:,} numbers")
    return math.prod(shape)


def _check_field(field: Field) -> None:
    count = _check_shape(field.shape, MOST_AT_ONCE * 2 if field.camera else MOST_OBSERVED)
    kinds = field.choices, field.camera, field.origin, field.mask
    require(sum(map(bool, kinds)) <= 1 and not field.privileged, f"{field.name} is of two kinds")
    require(len(field.origin) in (0, count), f"the origin of {field.name} does not fit")
    fits = len(field.starts) == len(field.choices) in (0, count)
    require(fits and min(field.choices, default=1) > 0, f"the choices of {field.name} do not fit")
    require(max(map(abs, field.starts), default=0) < 2**62, f"{field.name} starts too far out")
    if field.constant is not None:
        is_badge = (field.path, field.shape, field.starts) == ((), (), (0,))
        require(is_badge and 0 <= field.constant < field.size, "an identity does not fit")
    if field.camera:
        _check_camera(field.camera, field.shape)


def _check_camera(camera: Camera, shape: tuple[int, ...]) -> None:
    axis, (black, white) = camera.height_axis, camera.levels
    require(camera.shape == shape and 0 <= axis <= len(shape) - 2, "a picture's shape does not fit")
    has_contrast = white - black > 1e-30
    require(max(-black, white) <= 1e10 and has_contrast, "a picture's levels are impossible")
    sides = zip(shape[axis:], camera.crop[:2], camera.crop[2:], camera.size, strict=False)
    for side, start, kept, size in sides:
        is_inside = start >= 0 and 0 < size <= kept <= side - start
        require(is_inside and side <= LONGEST_SIDE, "a crop does not fit")
    require(not (camera.grey and camera.raw_channels % 3), "a picture cannot be grey")


def _check_parts(actions: Mixed) -> None:
    paths = [part.path for part in actions.parts]
    pairs = ((a, b) for n, a in enumerate(paths) for m, b in enumerate(paths) if n != m)
    are_apart = 0 < len(paths) <= MOST_LAYERS and all(a != b[: len(a)] for a, b in pairs)
    require(are_apart, "parts share a path")
    for part in actions.parts:
        bounds = part.bounds
        _check_actions(replace(bounds, dtype="float64") if part.is_discrete else bounds)
        if part.is_discrete:
            ends = np.array([bounds.low, bounds.high])
            fits = bounds.dtype in _WHOLE and (ends.astype(bounds.dtype) == ends).all()
            require(fits, f"the choices of {part.name} do not fit")
    _check_shape(actions.shape, MOST_ACTIONS)
    require(actions.groups.size <= MOST_OPTIONS, f"it has over {MOST_OPTIONS} options")


def _check_actions(actions: Actions) -> None:
    if isinstance(actions, Mixed):
        _check_parts(actions)
        return
    count = _check_shape(actions.shape, MOST_ACTIONS)
    dtypes = [f"float{n}" for n in (16, 32, 64)] + _WHOLE
    require(actions.dtype in dtypes, "its actions have an unknown dtype")
    if isinstance(actions, Bounds):
        require(len(actions.low) == len(actions.high) == count, "its bounds do not fit")
        kind: Any = (np.iinfo if actions.is_whole else np.finfo)(actions.dtype)
        least, most = max(-1e10, float(kind.min)), min(1e10, float(kind.max))
        pairs = zip(actions.low, actions.high, strict=True)
        are_ordered = all(least <= low <= high <= most for low, high in pairs)
        require(are_ordered, "its bounds are impossible")
        return
    table = actions.table
    is_matrix = isinstance(table, np.ndarray) and table.dtype == float and table.ndim == 2
    require(is_matrix, "it has no actions")
    is_whole = table.size and len(table) == actions.count
    require(is_whole and np.isfinite(table).all(), "its actions do not fit")
    if actions.first is None:
        require(table.shape[1] == count, "its actions do not fit their shape")
    else:
        fits = actions.dtype[0] != "f" and np.iinfo(actions.dtype).min <= actions.first
        fits = fits and abs(actions.first) + actions.count < 2**31
        require(fits and not actions.shape, "its first action does not fit")


def _check_chooser(chooser: Chooser, critic: Weights, seen: int, actions: Actions) -> None:
    search, wiring = chooser.search, chooser.critic
    total = actions.count if isinstance(actions, Choices) else MOST_RATED
    if isinstance(search, GridSearch):
        fits = all(0 < count <= MOST_ON_AN_AXIS for count in search.counts)
        require(fits and len(search.counts) == actions.size, "its grid does not fit")
        total = math.prod(search.counts)
    require(0 < search.k <= min(total, MOST_RATED), "k is impossible")
    require(all(map(_is_body, wiring)), "its critic has a layer of a policy")
    joint = _output(wiring.observation, critic, seen, may_be_empty=True)
    joint += _output(wiring.action, critic, actions.size, may_be_empty=True)
    require(_output(wiring.joint, critic, joint) == 1, "its critic does not fit")


def _output(
    layers: Sequence[Layer], weights: Weights, size: int, may_be_empty: bool = False
) -> int:
    nested = list(flattened(layers))
    require(len(nested) <= MOST_LAYERS, f"it has over {MOST_LAYERS:,} layers")
    require(may_be_empty or any(isinstance(layer, Dense) for layer in nested), "it has no layers")

    def has(name: str, **shapes: tuple[int, ...]) -> None:
        for part, shape in shapes.items():
            array = weights.get(key := f"{name}.{part}")
            fits = array is not None and (array.shape, array.dtype) == (shape, np.float32)
            is_finite = fits and weights[key].size and np.isfinite(weights[key]).all()
            require(is_finite, f"{key} should be finite float32 {shape}")

    for layer in layers:
        match layer:
            case Dense(name, width):
                has(name, weight=(size, width), bias=(width,))
                size = width
            case LayerNorm(name, epsilon):
                has(name, gain=(size,), shift=(size,))
                require(0 <= epsilon < 1e30, "an epsilon is impossible")
            case Standardize(name, limit):
                known = (min(np.size(weights.get(f"{name}.mean", ())), size),)
                has(name, mean=known, scale=known)
                require(limit > 0, "a limit is impossible")
            case Residual(inner):
                outputs = _output(inner, weights, size, may_be_empty=True)
                require(outputs == size, f"a Residual turns a width of {size} into {outputs}")
            case Vision():
                strides = layer.strides
                require(0 < len(strides) <= 20 and set(strides) <= {1, 2}, "a stride is impossible")
                for height, width, depth in layer.pictures:
                    patches = height * width * max(depth * layer.stack, layer.channels)
                    fits = patches <= MOST_AT_ONCE and layer.side(min(height, width)) > 0
                    require(fits, "a picture does not fit")
                for name, shape in layer.kernels():
                    has(name, weight=shape, bias=(layer.channels,))
                flat = sum(layer.flat_sizes)
                size = layer.stack * layer.numbers + _output(layer.trunk, weights, flat)
    return size
