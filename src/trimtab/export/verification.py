"""Runs an exported model beside its policy before it is written."""

from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, require_extra
from trimtab.core.files import write_atomically
from trimtab.export.onnx_model import (
    build_onnx,
    flag_names,
    history,
    input_dtype,
    input_names,
    split_state,
)
from trimtab.policy.loaded import Policy
from trimtab.spaces.actions import Choices

TOLERANCE = 1e-4
"""The error allowed, as a share of an action's range. Rounding alone is usually a tenth of it."""
TIES = 0.02
"""The share of trials in which a choice or a rounding may fall another way."""
STEPS = 4
"""The length of a trial episode."""


def write_checked_onnx(policy: Policy, path: Path) -> str:
    runtime = require_extra("onnxruntime", "export", "ONNX")
    runtime.disable_telemetry_events()
    model, interface = build_onnx(policy), policy.interface
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    listed = getattr(interface.bounds, "count", 0)
    errors = _errors(policy, session, 4 if interface.layout.pictures or listed > 10_000 else 250)
    agreeing = errors <= TOLERANCE
    is_rounded = np.any(getattr(interface.bounds, "is_rounded", interface.bounds.box.is_whole))
    if agreeing.mean() < 1 - TIES * bool(policy.chooser or interface.choices or is_rounded):
        raise RunError(
            f"The ONNX model differs from the policy by {errors.max():.2g} of an action's range, "
            "so it was not written."
        )
    write_atomically(path, model)
    return (
        f"ONNX Runtime agrees with the policy on {agreeing.sum():,} of {len(errors):,} trial "
        f"observations, to within {errors[agreeing].max():.1g} of each action's range."
    )


def _errors(policy: Policy, session: Any, trials: int) -> np.ndarray:
    """Play short episodes, and return each step's error. A wrong flag or state counts as 1."""
    chain, bounds, past = policy.chain, policy.interface.bounds, history(policy)
    raw, lead = _trial_observations(policy, trials), (trials, STEPS)
    encoded = {f: f.encode_array(raw[name], lead) for name, f in input_names(policy).items()}
    parts = [
        encoded[field] if field in encoded else np.tile(field.encode(None, (), ""), (*lead, 1))
        for field in policy.interface.fields
    ]
    parts += [bounds.encode(raw["baseline"].reshape(*lead, -1))] if policy.is_residual else []
    readings, state, errors = np.concatenate(parts, -1), chain.start(trials), []
    spans = 1 if isinstance(bounds, Choices) else np.ptp(bounds.box.arrays[:2], axis=0)
    names = [output.name for output in session.get_outputs()]
    for step in range(min((STEPS, *past))):
        at = np.maximum(step - np.arange(*past)[::-1], 0) if past else step
        inputs = {name: each[:, at] for name, each in raw.items()}
        if "next_state" in names:
            inputs["state"] = np.hstack([state[name] for name in chain.sizes], dtype=np.float32)
        found = dict(zip(names, session.run(None, inputs), strict=True))
        sent, state = policy.step(state, readings[:, step])
        wrong = [found.pop(flag) != state[flag][:, 0] for flag in flag_names(policy)]
        if "next_state" in found:
            # Both go on from the model's state, or feedback would amplify any rounding.
            ours, state = state, split_state(chain.sizes, found.pop("next_state"))
            wrong += [~np.all(np.isclose(x, ours[k], 1e-3, 1e-3), 1) for k, x in state.items()]
        actual = [part.reshape(trials, -1) for part in found.values()]
        error = abs(np.hstack(actual).astype(float) - bounds.flat(bounds.decode(sent), (trials,)))
        # An action with few digits, such as a float16, may round either way.
        error[error <= np.hstack([np.spacing(abs(x)) * (x.dtype.kind == "f") for x in actual])] = 0
        errors.append(np.max([(error / np.maximum(spans, 1e-30)).max(1), *wrong], axis=0))
    return np.concatenate(errors)


def _trial_observations(policy: Policy, trials: int) -> dict[str, np.ndarray]:
    """Draw inputs [trials, STEPS, *shape] around what training saw, and some far beyond it."""
    rng, interface, start = np.random.default_rng(0), policy.interface, 0
    size = interface.layout.numbers
    mean = policy.weights.get("observation.mean", np.zeros(size))[:size]
    scale = policy.weights.get("observation.scale", np.ones(size))[:size]
    raw: dict[str, np.ndarray] = {}
    values: np.ndarray
    for name, field in input_names(policy).items():
        shape = (trials, STEPS, *field.shape)
        if field.camera:
            values = rng.uniform(*field.camera.levels, shape)
        elif field.mask:  # About half of the options, and at least one of each choice.
            draws = rng.random((*shape[:2], field.size))
            values = np.maximum(draws > 0.5, interface.groups.hardened(draws))
        elif field.choices:
            picks = rng.integers(field.choices, size=(*shape[:2], len(field.choices)))
            values = field.starts + picks
        else:
            span = slice(start, start + field.size)
            spread = rng.choice([1, 3, 15], (trials, 1, 1)) / np.where(scale[span], scale[span], 1)
            values = field.raw(mean[span] + spread * rng.standard_normal((*shape[:2], field.size)))
        raw[name] = values.reshape(shape).astype(input_dtype(field))
        start += field.size
    if policy.is_residual:
        box = interface.bounds.box
        raw["baseline"] = box.decode(rng.uniform(-1, 1, (trials, STEPS, box.size)))
    return raw
