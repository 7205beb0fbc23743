"""A policy as an ONNX model, from raw observations to actions in the environment's units."""

import json
import math
from itertools import accumulate
from typing import Any

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array
from trimtab.export.graph import Graph
from trimtab.export.onnx_layers import filmed
from trimtab.export.step import decode, encode, trace
from trimtab.policy.loaded import Policy
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import Field
from trimtab.spaces.stage import State


def input_names(policy: Policy) -> dict[str, Field]:
    fields = (field for field in policy.interface.fields if field.constant is None)
    return {".".join(map(str, ("observation",) * (f.mask != "beside") + f.path)): f for f in fields}


def input_dtype(field: Field) -> type:
    is_bytes = field.camera and field.camera.levels == (0, 255)
    real = np.float64 if field.origin else np.float32
    return np.uint8 if is_bytes else np.int64 if field.choices else real


def history(policy: Policy) -> tuple[int, ...]:
    """Return the inputs' axis of past observations, which only a policy with just a stack has."""
    interface = policy.interface
    return (interface.stack,) * (interface.stack > 1 and not any(s.sizes for s in interface.stages))


def flag_names(policy: Policy) -> list[str]:
    """Return the flags among the outputs. Where a NaN action can tell all, there are none."""
    bounds = policy.interface.bounds
    is_real = isinstance(bounds, Bounds) and not bounds.is_whole
    return [] if is_real and not policy.interface.has_state else policy.chain.flags


def build_onnx(policy: Policy) -> bytes:
    graph, actions, past = Graph(), policy.interface.bounds, history(policy)
    fields = input_names(policy).items()
    given = {name: graph.input(name, input_dtype(f), past + f.shape) for name, f in fields}
    if policy.is_residual:
        given["baseline"] = graph.input("baseline", actions.box.dtype, actions.shape)
    size = 0 if past else sum(policy.chain.sizes.values())
    if size:
        given["state"] = graph.input("state", np.float32, (size,))
    if past:
        found = _along_history(graph, policy, given)
    else:
        found = _run(graph, _step, policy, given, size)
    parts: list[Any] = [("action", actions, slice(0, math.prod(actions.shape)))]
    if isinstance(actions, Mixed):
        parts = [(part.name, part.bounds, span) for part, span in actions.spans]
    for name, bounds, span in parts:
        action = graph.cast(graph.cut(found["action"], 1, span.start, span.stop), bounds.dtype)
        graph.output(name, graph.reshape(action, -1, *bounds.shape), bounds.dtype, bounds.shape)
    if size:
        graph.output("next_state", found["next_state"], np.float32, (size,))
    for flag in flag_names(policy):
        graph.output(flag, graph.reshape(graph.cast(found[flag], np.int64), -1), np.int64, ())
    about = policy.about | {"action_repeat": policy.action_repeat, "stack": policy.interface.stack}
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
    return graph.run(trace(function, policy, forms, _needs_doubles(policy)), given)


def _needs_doubles(policy: Policy) -> bool:
    """Tell whether float32 is too coarse. It is used otherwise, as some runtimes lack float64."""
    actions = policy.interface.bounds
    each = [part.bounds for part in actions.parts] if isinstance(actions, Mixed) else [actions]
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
    reading, is_valid = encode(interface, [x for name, x in given.items() if name != "state"])
    extra = len(ranges.inputs) + 1 + np.arange(interface.action_size * policy.is_residual + 1)
    owners = np.r_[ranges.owners, np.full(interface.layout.pixels, extra[-1]), extra[:-1]]
    first = jnp.where(is_valid, np.inf, owners.astype(np.float32)).min(keepdims=True)
    typical = np.pad(ranges.typical, (0, len(reading) - len(ranges.typical)))
    return jnp.where(is_valid, reading, typical), jnp.where(first < np.inf, first, 0)


def split_state(sizes: dict[str, int], flat: Array) -> State:
    ends = zip(sizes.items(), accumulate(sizes.values()), strict=True)
    return {name: flat[..., end - size : end] for (name, size), end in ends}


def _step(policy: Policy, given: dict[str, Array]) -> dict[str, Array]:
    chain, (reading, invalid) = policy.chain, _screened(policy, given)
    before = split_state(chain.sizes, given.get("state"))
    sent, after = policy.step(before, reading)
    found = {flag: jnp.where(invalid > 0, invalid, after[flag]) for flag in chain.flags}
    if not flag_names(policy):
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
