"""Runs an exported model beside its policy before it is written."""

from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, require_extra
from trimtab.core.files import write_atomically
from trimtab.export.onnx_model import build_onnx, input_dtype, input_names
from trimtab.policy.loaded import Policy
from trimtab.spaces.actions import Choices
from trimtab.spaces.stage import Stage as Control
from trimtab.spaces.observations import Field

TOLERANCE = 1e-4
"""Of an action's range. Rounding alone stays ten times below it for inputs of a usual size."""
TIES = 0.02
"""The share of trials in which a choice among candidates may fall another way."""


def write_checked_onnx(policy: Policy, path: Path) -> str:
    runtime = require_extra("onnxruntime", "export", "ONNX")
    runtime.disable_telemetry_events()
    model, interface = build_onnx(policy), policy.interface
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    listed = getattr(interface.bounds, "count", 0)
    trials = 16 if interface.layout.pictures or listed > 10_000 else 1_000
    raw = _trial_observations(policy, trials)
    frames = [
        field.encode_array(raw[field], (trials, interface.stack))
        if field in raw
        else np.tile(field.encode(None, (), ""), (trials, interface.stack, 1))
        for field in interface.fields
    ]
    stacked = np.concatenate(frames, -1).reshape(trials, -1)
    inputs = {
        name: raw[field] if interface.stack > 1 else raw[field][:, 0]
        for name, field in input_names(policy).items()
    }
    if interface.control:
        sent, actual = _after_a_step(policy, interface.control, session, inputs, stacked)
    else:
        sent, actual = policy.unit_actions(stacked), session.run(None, inputs)
    bounds = interface.bounds
    expected = bounds.flat(bounds.decode(sent), (trials,))
    spans = 1 if isinstance(bounds, Choices) else np.ptp(bounds.box.arrays[:2], axis=0)
    actual = [part.reshape(trials, -1) for part in actual]
    errors = abs(np.hstack(actual).astype(float) - expected)
    # An action with few digits, such as a float16, may round either way.
    steps = [np.spacing(abs(part)) * (part.dtype.kind == "f") for part in actual]
    errors = np.where(errors <= np.hstack(steps), 0, errors)
    # So may a number that is half way between two whole ones.
    is_rounded = getattr(bounds, "is_rounded", bounds.box.is_whole)
    errors = np.where(is_rounded & (errors <= 1) & ((errors > 0).mean() <= TIES), 0, errors)
    errors = (errors / np.maximum(spans, 1e-30)).max(1)
    agreeing = errors <= TOLERANCE
    if agreeing.mean() < 1 - TIES * bool(policy.chooser or interface.choices):
        raise RunError(
            f"The ONNX model differs from the policy by {errors.max():.2g} of an action's range, "
            "so it was not written."
        )
    write_atomically(path, model)
    return (
        f"ONNX Runtime agrees with the policy on {agreeing.sum():,} of {trials:,} trial "
        f"observations, to within {errors[agreeing].max():.1g} of each action's range."
    )


def _after_a_step(
    policy: Policy, control: Control, session: Any, inputs: dict[str, Any], numbers: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Both sides' second actions: the policy's in [-1, 1] units, and the model's."""
    bounds, states = policy.interface.bounds.box, control.start(len(numbers))
    baselines = bounds.decode(np.random.default_rng(0).uniform(-1, 1, (len(numbers), bounds.size)))
    inputs, state = inputs | ({"baseline": baselines} if control.residual else {}), states.copy()
    units = bounds.encode(baselines.reshape(len(numbers), -1))
    for order in np.roll(np.arange(len(numbers)), 1), np.arange(len(numbers)):
        given = {name: each[order] for name, each in inputs.items()}
        *actual, state = session.run(None, given | {"state": state})
        sent = [
            policy.step(own, numbers[row], units[row] if control.residual else None)
            for own, row in zip(states, order, strict=True)
        ]
    return np.array(sent), actual


def _trial_observations(policy: Policy, trials: int) -> dict[Field, np.ndarray]:
    """[trials, stack, *shape] around what training saw, and some far beyond it."""
    rng, interface, start = np.random.default_rng(0), policy.interface, 0
    size = interface.layout.numbers
    mean = policy.weights.get("observation.mean", np.zeros(size))[:size]
    scale = policy.weights.get("observation.scale", np.ones(size))[:size]
    raw: dict[Field, np.ndarray] = {}
    values: np.ndarray
    for field in input_names(policy).values():
        shape = (trials, interface.stack, *field.shape)
        if field.camera:
            values = rng.uniform(*field.camera.levels, shape)
        elif field.choices:
            picks = rng.integers(field.choices, size=(*shape[:2], len(field.choices)))
            values = field.starts + picks
        else:
            span = slice(start, start + field.size)
            spread = rng.choice([1, 3, 15], (trials, 1, 1)) / np.where(scale[span], scale[span], 1)
            values = field.raw(mean[span] + spread * rng.standard_normal((*shape[:2], field.size)))
        raw[field] = values.reshape(shape).astype(input_dtype(field))
        start += field.size
    return raw
