"""What both formats trace: from a plant's own numbers, through `Policy.step`, to its action."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.protocols import Layer, forward, rewriting
from trimtab.core.types import Array, Weights, clip
from trimtab.export.tracing import Node, Trace, fused
from trimtab.nets.chooser import Chooser, critic_weights
from trimtab.nets.layers import Dense, LayerNorm
from trimtab.nets.vision import Vision
from trimtab.policy.loaded import Policy
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Actions, Interface
from trimtab.spaces.layout import Layout
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import LARGEST


def trace(
    function: Callable[..., Any], policy: Policy, inputs: dict[str, Any], doubles: bool
) -> Trace:
    """Trace `function(policy, inputs)`, keeping large layers and any search as fused operations."""
    traced: Any = copy.copy(policy)
    traced.chooser = policy.chooser and partial(_chosen, policy.chooser, policy.interface.bounds)
    token = rewriting.set(lambda layers: [partial(_through, layer) for layer in layers])
    try:
        return Trace(partial(function, traced), inputs, doubles)
    finally:
        rewriting.reset(token)


def encode(interface: Interface, given: Sequence[Array]) -> tuple[Array, Array]:
    """Return the reading, and which of its numbers come from a valid input.

    `given` has a vector for each field of the observation, and then any baseline's action.
    """
    values, parts = iter(given), list[tuple[Array, Array]]()
    for field in interface.fields:
        if field.constant is not None:
            parts.append((field.encode(None, (), ""), np.ones(field.size, bool)))
        elif field.mask:
            x = next(values)
            parts.append((x, jnp.tile(~interface.groups.is_unusable(x), field.size)))
        elif field.choices:
            x, first = next(values), np.array(field.starts)
            is_valid = (x >= first) & (x < first + field.choices) & (x == jnp.floor(x))
            parts.append((field.one_hot(x), is_valid[field.one_hot_plan[0]]))
        else:
            x = next(values)
            parts.append((clip(field.from_origin(x), LARGEST), jnp.isfinite(x)))
    parts += [encode_action(interface.bounds, x) for x in values]
    numbers, valid = zip(*parts, strict=True)
    return jnp.concatenate([x.astype(np.float32) for x in numbers]), jnp.concatenate(valid)


def encode_action(actions: Actions, x: Array) -> tuple[Array, Array]:
    """Return another controller's flat action in [-1, 1] units, and which numbers are valid."""
    if isinstance(actions, Choices):  # No stage remembers one of these.
        return jnp.zeros(actions.size, np.float32), jnp.isfinite(x)
    # Center in two steps, as rounding the center would shift a narrow range far from 0.
    box = actions.box
    near = box.arrays[2].astype(np.float32)
    low, high = (tuple(end - near) for end in box.arrays[:2])
    unit = replace(box, low=low, high=high).encode(x - near)
    if not isinstance(actions, Mixed) or not actions.is_discrete.any():
        return unit, jnp.isfinite(x)
    is_option = (x >= box.arrays[0]) & (x <= box.arrays[1]) & (x == jnp.floor(x))
    picks = actions.groups.one_hot((x - box.arrays[0])[actions.is_discrete])
    is_valid = jnp.isfinite(x) & (is_option | ~actions.is_discrete)
    return jnp.concatenate([unit[~actions.is_discrete], picks]), is_valid


def decode(actions: Actions, sent: Array) -> Array:
    """Return the flat action in the environment's units."""
    if isinstance(actions, Mixed):
        return actions.values(sent)
    if not isinstance(actions, Choices):
        action = replace(actions, dtype="float64").decode(sent).ravel()
        return jnp.rint(action) if actions.is_whole else action
    if actions.first is not None:
        return actions.first + sent.astype(int)
    places = sent.astype(int) * actions.size + np.arange(actions.size)
    return fused(Node("lookup", actions.size, np.float64, actions.table.ravel()), places)


def _through(layer: Layer, weights: Weights, x: Array) -> Array:
    if isinstance(layer, Vision):
        numbers, pixels = Layout(layer.stack, 0, layer.numbers).split(x)
        start, parts = 0, []
        for index, shape in enumerate(layer.pictures):
            own = pixels[:, start : (start := start + math.prod(shape))]
            size = layer.flat_sizes[index]
            parts.append(fused(Node("convolutions", size, detail=(layer, weights, index)), own))
        return jnp.concatenate([numbers, forward(layer.trunk, weights, jnp.concatenate(parts))])
    if not isinstance(layer, Dense | LayerNorm) or x.ndim > 1:
        return layer(weights, x)
    name, own = ("dense", "weight bias") if isinstance(layer, Dense) else ("norm", "gain shift")
    arrays = [weights[f"{layer.name}.{part}"] for part in own.split()]
    return fused(Node(name, len(arrays[1]), detail=(layer, *arrays)), x)


def _chosen(
    chooser: Chooser, actions: Actions, weights: Weights, seen: Array, _: Array, point: Array
) -> tuple[None, Array]:
    """Stand in for a `Chooser`. What lies between "candidates" and "best" runs for each of them."""
    critic, weights = chooser.critic, critic_weights(weights)
    observed = forward(critic.observation, weights, seen[0])
    node = Node("candidates", observed.size + point.size, detail=chooser.search)
    shared, units = jnp.split(fused(node, observed, point), [observed.size])
    joint = jnp.concatenate([shared, forward(critic.action, weights, units)])
    node = Node("best", actions.sent_size, detail=chooser.search)
    return None, fused(node, forward(critic.joint, weights, joint), observed)
