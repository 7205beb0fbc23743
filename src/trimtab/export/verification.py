"""Runs an ONNX model beside its policy before it is written, and keeps some of those trials."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, require_extra
from trimtab.export import onnx_check
from trimtab.export.onnx_model import (
    OnnxOptions,
    action_parts,
    applied_dtype,
    build_onnx,
    flag_names,
    history,
    takes_state,
)
from trimtab.export.trials import (
    STATE_TOLERANCE,
    STEPS,
    TOLERANCE,
    Trials,
    allowed_errors,
    makes_choices,
    play,
)
from trimtab.policy.loaded import Policy

TIES = 0.02
"""The share of trials in which a choice or a rounding may fall another way."""
KEPT = 16 * STEPS
"""The most trials that become test vectors."""
NO_FLAGS = (
    " So that programs can unpack its one output, it lacks `outside`. Pass --flags to add that."
)


def onnx_files(
    policy: Policy, path: Path, check: Path, data: Path, options: OnnxOptions
) -> tuple[dict[Path, bytes], str]:
    """Return the contents of the model, its checker and its vectors, and a message."""
    runtime = require_extra("onnxruntime", "export", "ONNX")
    runtime.disable_telemetry_events()
    tracks = takes_state(policy) and options.applied != "none"
    policy, interface = policy if tracks else policy.without_handover(), policy.interface
    model, flags = build_onnx(policy, options), flag_names(policy, options)
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    is_large = interface.layout.pictures or getattr(interface.bounds, "count", 0) > 10_000
    vectors = _vectors(policy, play(policy, 4 if is_large else 250, tracks), flags, tracks)
    errors = onnx_check.errors(session, vectors)
    agrees = np.max([*errors.values()], axis=0) <= 1
    actions = TOLERANCE * np.max([errors[name] for name, *_ in action_parts(interface.bounds)], 0)
    if agrees.mean() < 1 - TIES * makes_choices(policy):
        wrong = ", ".join(name for name, shares in errors.items() if shares.max() > 1)
        raise RunError(
            f"The ONNX model differs from the policy in {wrong}, and by {actions.max():.2g} of an "
            "action's range, so it was not written."
        )
    rows = np.flatnonzero(agrees)[: STEPS if interface.layout.pictures else KEPT]
    kept: dict[str, Any] = {name: x[rows] for name, x in vectors.items()}
    np.savez_compressed(packed := io.BytesIO(), model=path.name, **kept)
    note = (
        f"ONNX Runtime agrees with the policy on {agrees.sum():,} of {len(agrees):,} trial "
        f"observations, to within {actions[agrees].max():.1g} of each action's range."
    )
    note += NO_FLAGS * bool(policy.ranges.are_known and policy.chain.flags and not flags)
    checker = Path(onnx_check.__file__).read_bytes()
    return {path: model, check: checker, data: packed.getvalue()}, note


def _vectors(
    policy: Policy, trials: Trials, flags: list[str], tracks: bool
) -> dict[str, np.ndarray]:
    """Return the trials as rows of the model's inputs and outputs, under the checker's names."""
    bounds, lead, past = policy.interface.bounds, trials.is_clear.shape, history(policy)
    inputs, is_kept, allowed = dict(trials.inputs), trials.is_clear, allowed_errors(policy)
    if past:
        steps = np.arange(STEPS)
        windows = np.maximum(steps[:, None] - np.arange(*past)[::-1], 0)
        inputs = {name: x[:, windows] for name, x in inputs.items()}
        is_kept = is_kept & (steps < past[0])  # A later window lacks what the screen remembers.
    outputs: dict[str, tuple[np.ndarray, np.ndarray | float]] = {}
    for name, own, span in action_parts(bounds):
        action = trials.action[..., span].reshape(*lead, *own.shape).astype(own.dtype)
        outputs[name] = action, allowed[span].reshape(own.shape)
    if takes_state(policy):
        inputs["state"], after = (
            np.concatenate([state[name] for name in policy.chain.sizes], -1, dtype=np.float32)
            for state in (trials.before, trials.after)
        )
        outputs["next_state"] = after, STATE_TOLERANCE * (1 + abs(after))
    if tracks:
        applied = trials.applied.reshape(*lead, *bounds.shape)
        inputs["applied"] = applied.astype(applied_dtype(policy))
    outputs |= {flag: (trials.after[flag][..., 0].astype(np.int64), 0.5) for flag in flags}
    vectors = {f"in/{name}": x for name, x in inputs.items()}
    for name, (x, error) in outputs.items():
        vectors |= {f"out/{name}": x, f"allowed/{name}": np.broadcast_to(error, x.shape)}
    return {name: x[is_kept] for name, x in vectors.items()}
