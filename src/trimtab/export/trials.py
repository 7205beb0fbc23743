"""Short episodes of the policy in Python, which every export is held to."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jax
from trimtab.export.description import outputs
from trimtab.export.onnx_model import action_parts, input_dtype, input_names
from trimtab.policy.loaded import Policy
from trimtab.spaces.stage import State

TOLERANCE = 1e-4
"""The error allowed, as a share of an action's range. Rounding alone is usually a tenth of it."""
STATE_TOLERANCE = 1e-3
"""The error allowed in a number of the state, as a share of 1 + its size."""
STEPS, TRACKED = 4, 2
"""The length of an episode, and the step at which another controller has every other one."""
SPREADS = 1, 1, 1, 15, 1, 1, 3, 1
"""For each episode in turn, how many times as widely its readings spread as those of training."""
NUDGE = 1e-5
"""A share of each weight that moves the network's output by more than rounding does."""


class Trials(NamedTuple):
    """Steps [episodes, STEPS, ...]. Each has its own state, so no error can grow over them."""

    inputs: dict[str, np.ndarray]
    """The parts of the observation and any baseline's action, under their names in ONNX."""
    applied: np.ndarray
    """Another controller's flat action, or NaN where the policy is in charge."""
    before: State
    after: State
    """With the flags."""
    action: np.ndarray
    """The policy's flat action, whether or not it is in charge."""
    is_clear: np.ndarray
    """Whether the step is far from a tie, where rounding could turn a choice another way."""


def play(policy: Policy, episodes: int, tracks: bool) -> Trials:
    """Play trial episodes. If it `tracks`, another controller takes some of the steps."""
    chain, bounds, lead = policy.chain, policy.interface.bounds, (episodes, STEPS)
    raw, rng = _trial_observations(policy, episodes), np.random.default_rng(1)
    encoded = {f: f.encode_array(raw[name], lead) for name, f in input_names(policy).items()}
    parts = [
        encoded[field] if field in encoded else np.tile(field.encode(None, (), ""), (*lead, 1))
        for field in policy.interface.fields
    ]
    parts += [bounds.encode(raw["baseline"].reshape(*lead, -1))] if policy.is_residual else []
    readings, state, steps = np.concatenate(parts, -1), chain.start(episodes), []

    def flat(sent: np.ndarray) -> np.ndarray:
        return bounds.flat(bounds.decode(sent), (episodes,))

    theirs = flat(rng.uniform(-1, 1, (episodes, bounds.sent_size)))
    allowed, nudged = allowed_errors(policy), list(_nudged(policy, rng))
    for step, reading in enumerate(readings.swapaxes(0, 1)):
        sent, after = policy.step(state, reading)
        is_theirs = (np.arange(episodes)[:, None] % 2 == 0) & (tracks and step == TRACKED)
        if is_theirs.any():
            tracked = policy.chain.overridden(state, reading, np.float32(bounds.encode(theirs)))
            after = {name: np.where(is_theirs, tracked[name], x) for name, x in after.items()}
        action, is_clear = flat(sent), np.ones(episodes, bool)
        for each in nudged:
            is_clear &= (abs(flat(each.step(state, reading)[0]) - action) <= allowed).all(1)
        steps.append((np.where(is_theirs, theirs, np.nan), state, after, action, is_clear))
        state = {name: after[name] for name in state}
    trials = Trials(raw, *jax.tree.map(lambda *each: np.stack(each, 1), *steps))
    return trials._replace(is_clear=trials.is_clear | ~trials.is_clear.any())


def allowed_errors(policy: Policy) -> np.ndarray:
    """Return the error [M] allowed in each action. One with few digits may round either way."""
    allowed = np.array([TOLERANCE * (each.high - each.low) for each in outputs(policy)])
    for _, bounds, span in action_parts(policy.interface.bounds):
        if np.dtype(bounds.dtype).kind == "f":
            largest = np.abs(bounds.box.arrays[:2]).max(0).astype(bounds.dtype)
            allowed[span] = np.maximum(allowed[span], np.spacing(largest))
    return np.maximum(allowed, 1e-30)


def makes_choices(policy: Policy) -> bool:
    return bool(policy.chooser) or any(each.is_whole for each in outputs(policy))


def _nudged(policy: Policy, rng: np.random.Generator) -> Iterator[Policy]:
    """Yield pairs of copies whose weights are off in opposite ways, if the policy makes choices."""
    layers = {name: x for name, x in policy.weights.items() if name.endswith(".weight")}
    for _ in range(2 * makes_choices(policy)):
        moves = {k: NUDGE * x * rng.standard_normal(x.shape, np.float32) for k, x in layers.items()}
        for sign in 1, -1:
            other = copy.copy(policy)
            other.weights = policy.weights | {k: layers[k] + sign * x for k, x in moves.items()}
            yield other


def _trial_observations(policy: Policy, trials: int) -> dict[str, np.ndarray]:
    """Draw inputs [trials, STEPS, *shape], most within what training saw and some far beyond."""
    rng, interface, start = np.random.default_rng(0), policy.interface, 0
    size = interface.layout.numbers
    mean = policy.weights.get("observation.mean", np.zeros(size))[:size]
    scale = policy.weights.get("observation.scale", np.ones(size))[:size]
    spreads = np.resize(SPREADS, (trials, 1, 1))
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
            noise = spreads * rng.standard_normal((*shape[:2], field.size))
            values = field.raw(mean[span] + noise / np.where(scale[span], scale[span], 1))
            if ends := [x.trained for x in policy.ranges.inputs if x.field is field and x.trained]:
                values = np.where(spreads > 1, values, values.clip(*np.transpose(ends)))
        raw[name] = values.reshape(shape).astype(input_dtype(field))
        start += field.size
    if policy.is_residual:
        box = interface.bounds.box
        raw["baseline"] = box.decode(rng.uniform(-1, 1, (trials, STEPS, box.size)))
    return raw
