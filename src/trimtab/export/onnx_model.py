"""A policy as an ONNX model, from raw observations to actions in the environment's units."""

import json
import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array
from trimtab.export.graph import Graph
from trimtab.export.onnx_layers import filmed
from trimtab.export.step import decode, encode, encode_action, trace
from trimtab.policy.loaded import Policy
from trimtab.policy.stages.screen import Screen
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.interface import Actions
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import Field
from trimtab.spaces.stage import State


@dataclass(frozen=True)
class OnnxOptions:
    """The inputs and outputs that not every program or runtime can take."""

    flags: bool = False
    """Whether a model has the flags even if it would have only one output without them."""
    applied: Literal["optional", "required", "none"] = "optional"
    """How a model with a state takes another controller's action."""


def input_names(policy: Policy) -> dict[str, Field]:
    fields = (field for field in policy.interface.fields if field.constant is None)
    return {".".join(map(str, ("observation",) * (f.mask != "beside") + f.path)): f for f in fields}


def input_dtype(field: Field) -> type:
    is_bytes = field.camera and field.camera.levels == (0, 255)
    real = np.float64 if field.origin else np.float32
    return np.uint8 if is_bytes else np.int64 if field.choices else real


def history(policy: Policy) -> tuple[int, ...]:
    """Return the inputs' axis of past observations, which only a policy with just a stack has."""
    stages, depth = policy.without_handover().chain.stages, policy.interface.stack
    return (depth,) * (depth > 1 and not any(s.sizes for s in stages if not isinstance(s, Screen)))


def takes_state(policy: Policy) -> bool:
    return policy.has_state and not history(policy)


def flag_names(policy: Policy, options: OnnxOptions) -> list[str]:
    """Return the flags among the outputs. Programs unpack the one output of the plainest models."""
    bounds = policy.interface.bounds
    is_real = isinstance(bounds, Bounds) and not bounds.is_whole
    return [] if is_real and not (policy.has_state or options.flags) else policy.chain.flags


def action_parts(actions: Actions) -> list[tuple[str, Any, slice]]:
    """Return the name and the bounds of each output of actions, and its place in a flat action."""
    if isinstance(actions, Mixed):
        return [(part.name, part.bounds, span) for part, span in actions.spans]
    return [("action", actions, slice(0, math.prod(actions.shape)))]


def applied_dtype(policy: Policy) -> type:
    return np.float64 if _needs_doubles(policy) else np.float32


def build_onnx(policy: Policy, options: OnnxOptions) -> bytes:
    """Return the model. A policy that does not take a state must come without its hand-over."""
    graph, actions, past = Graph(), policy.interface.bounds, history(policy)
    fields, flags = input_names(policy).items(), flag_names(policy, options)
    given = {name: graph.input(name, input_dtype(f), past + f.shape) for name, f in fields}
    if policy.is_residual:
        given["baseline"] = graph.input("baseline", actions.box.dtype, actions.shape)
    size = 0 if past else sum(policy.chain.sizes.values())
    if size:
        given["state"] = graph.input("state", np.float32, (size,))
        absent: np.ndarray = np.full(actions.shape, np.nan, applied_dtype(policy))
        if options.applied == "optional":
            given["applied"] = graph.optional_input("applied", absent)
        elif options.applied == "required":
            given["applied"] = graph.input("applied", absent.dtype, absent.shape)
    if past:
        found = _along_history(graph, policy, given)
    else:
        found = _run(graph, partial(_step, has_flags=bool(flags)), policy, given, size)
    for name, bounds, span in action_parts(actions):
        action = graph.cast(graph.cut(found["action"], 1, span.start, span.stop), bounds.dtype)
        graph.output(name, graph.reshape(action, -1, *bounds.shape), bounds.dtype, bounds.shape)
    if size:
        graph.output("next_state", found["next_state"], np.float32, (size,))
    for flag in flags:
        graph.output(flag, graph.reshape(graph.cast(found[flag], np.int64), -1), np.int64, ())
    about = {"period": "unknown", "limits": []} | policy.about
    about |= {"action_repeat": policy.action_repeat, "stack": policy.interface.stack}
    return graph.model({k: v if isinstance(v, str) else json.dumps(v) for k, v in about.items()})


def _run(graph: Graph, function: Any, policy: Policy, given: dict[str, str], size: int) -> Any:
    """Add a function of one observation, any baseline's action, and a state of this size."""
    forms, given = {}, dict(given)
    for name, field in input_names(policy).items():
        forms[name] = math.prod(field.shape), input_dtype(field)
        if field.camera:
            forms[name] = field.size, np.float32
            given[name] = filmed(graph, given[name], field.camera)
    forms |= {"baseline": (policy.interface.action_size, np.float64)} if policy.is_residual else {}
    forms |= {"state": (size, np.float32)} if size else {}
    if "applied" in given:
        forms["applied"] = math.prod(policy.interface.bounds.shape), np.float64
    return graph.run(trace(function, policy, forms, _needs_doubles(policy)), given)


def _needs_doubles(policy: Policy) -> bool:
    """Tell whether float32 is too coarse. It is used otherwise, as some runtimes lack float64."""
    actions = policy.interface.bounds
    each = [bounds for _, bounds, _ in action_parts(actions)]
    if policy.interface.origins.any():
        return True
    if isinstance(actions, Choices) and actions.first is not None:
        return False
    whole = (b for b in each if np.dtype(b.dtype).kind != "f")
    is_large = any(np.abs(b.box.arrays[:2]).max() > 2**22 for b in whole)
    return is_large or any(b.dtype == "float64" for b in each)


def _screened(policy: Policy, given: dict[str, Array]) -> tuple[Array, Array]:
    """Return the reading with typical values for invalid inputs, and 1 + the first one's index.

    The baseline's numbers are counted after the observation's, and all pictures as one after those.
    """
    interface, ranges = policy.interface, policy.ranges
    values = [x for name, x in given.items() if name not in ("state", "applied")]
    reading, is_valid = encode(interface, values)
    extra = len(ranges.inputs) + 1 + np.arange(interface.action_size * policy.is_residual + 1)
    owners = np.r_[ranges.owners, np.full(interface.layout.pixels, extra[-1]), extra[:-1]]
    first = jnp.where(is_valid, np.inf, owners.astype(np.float32)).min(keepdims=True)
    typical = np.pad(ranges.typical, (0, len(reading) - len(ranges.typical)))
    return jnp.where(is_valid, reading, typical), jnp.where(first < np.inf, first, 0)


def split_state(sizes: dict[str, int], flat: Array) -> State:
    ends = zip(sizes.items(), accumulate(sizes.values()), strict=True)
    return {name: flat[..., end - size : end] for (name, size), end in ends}


def _step(policy: Policy, given: dict[str, Array], has_flags: bool) -> dict[str, Array]:
    chain, (reading, invalid) = policy.chain, _screened(policy, given)
    before = split_state(chain.sizes, given.get("state"))
    sent, after = policy.step(before, reading)
    if "applied" in given:
        applied, is_valid = encode_action(policy.interface.bounds, given["applied"])
        is_given = ~jnp.isnan(given["applied"]).all()
        tracked = policy.chain.overridden(before, reading, applied)
        after = {name: jnp.where(is_given, tracked[name], x) for name, x in after.items()}
        last = len(policy.ranges.inputs) + len(given.get("baseline", ())) + 1
        last += bool(policy.interface.layout.pictures)
        invalid = jnp.where((invalid == 0) & is_given & ~is_valid.all(), last, invalid)
    found = {flag: jnp.where(invalid > 0, invalid, after[flag]) for flag in chain.flags}
    if not has_flags:
        sent = jnp.where(invalid > 0, np.nan, sent)
    if "last" in before:
        held = policy.interface.obeying(before["last"], reading)
        sent = jnp.where((invalid > 0) & (before["started"] > 0), held, sent)
    if before:
        state = jnp.concatenate([after[name] for name in before], dtype=np.float32)
        found["next_state"] = jnp.where(invalid > 0, given["state"], state)
    return found | {"action": decode(policy.interface.bounds, sent)}


def _along_history(graph: Graph, policy: Policy, given: dict[str, str]) -> dict[str, str]:
    """Add a Scan that observes each past observation in turn, and then the network."""
    chain, interface, body = policy.chain, policy.interface, Graph("/past/")
    # The Scan collects the frames itself, so it need not carry the stack.
    sizes = {name: size for name, size in chain.sizes.items() if name != "frames"}
    sizes |= dict.fromkeys([*chain.flags, "invalid"], 1)
    size = sum(sizes.values())

    def observe(policy: Policy, given: dict[str, Array]) -> dict[str, Array]:
        reading, invalid = _screened(policy, given)
        stacked, state = chain.observe(chain.start() | split_state(sizes, given["state"]), reading)
        state = chain.track(state, None)
        state["invalid"] = jnp.where(invalid > 0, invalid, state["invalid"])
        carried = jnp.concatenate([state[name] for name in sizes], dtype=np.float32)
        return {"state": carried, "frame": stacked[-interface.frame_size :]}

    def act(policy: Policy, given: dict[str, Array]) -> dict[str, Array]:
        state = split_state(sizes, given["state"])
        sent, invalid = chain.act(state, policy.unit_actions(given["frames"])), state["invalid"]
        flags = {flag: jnp.where(invalid > 0, invalid, state[flag]) for flag in chain.flags}
        return flags | {"action": decode(interface.bounds, sent)}

    inner = {"state": body.input("/past/state", np.float32, (size,))}
    for name, field in input_names(policy).items():
        inner[name] = body.input(f"/past/{name}", input_dtype(field), field.shape)
    found = _run(body, observe, policy, inner, size)
    body.output("/past/next_state", found["state"], np.float32, (size,))
    body.output("/past/frame", found["frame"], np.float32, (interface.frame_size,))
    axes = {"scan_input_axes": [1] * len(given), "scan_output_axes": [1]}
    start, count = graph.repeated(np.zeros(size, np.float32)), len(given)
    state, frames = graph.Scan(
        start, *given.values(), body=body.finished(), num_scan_inputs=count, results=2, **axes
    )
    forms = {"state": (size, np.float32), "frames": (interface.observation_size, np.float32)}
    acting = trace(act, policy, forms, _needs_doubles(policy))
    return graph.run(acting, {"state": state, "frames": frames})
