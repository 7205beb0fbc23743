"""What every format says of a policy's inputs and actions, and of the conditions of its use."""

import math
from typing import NamedTuple

import numpy as np

from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import Input
from trimtab.policy.stages.rate_limit import RateLimit
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.mixed import Mixed


class Output(NamedTuple):
    """One number of the action."""

    name: str
    """Empty if it has none but its index."""
    text: str
    low: float
    high: float
    is_whole: bool


def outputs(policy: Policy) -> list[Output]:
    bounds = policy.interface.bounds
    parts, size = bounds.parts if isinstance(bounds, Mixed) else (), math.prod(bounds.shape)
    usual = [
        p.name + "".join(f"[{n}]" for n in at) for p in parts for at in np.ndindex(p.bounds.shape)
    ]
    names = [*(policy.about.get("action_names") or usual), *[""] * size]
    texts, box = list(map(bounds.describe_range, range(size))), bounds.box
    for stage in policy.interface.stages:
        if isinstance(stage, RateLimit):
            moves = zip(texts, stage.most_change * box.arrays[3], strict=True)
            texts = [f"{text}, moving by at most {move:g}" for text, move in moves]
    if isinstance(bounds, Choices) and bounds.first is not None:
        box = Bounds((bounds.first,), (bounds.first + bounds.count - 1,), (1,), bounds.dtype)
    if isinstance(bounds, Mixed):
        are_whole = (bounds.is_discrete | bounds.is_rounded).tolist()
    else:
        are_whole = [np.dtype(bounds.dtype).kind in "iu"] * size
    return list(map(Output, names, texts, box.low, box.high, are_whole))


def describe(given: Input) -> str:
    """Say which values an input takes, as far as that is known."""
    field, element, facts = given.field, given.element, []
    if field.mask:
        return "1 if that option is allowed and 0 if not"
    if field.choices:
        first = field.starts[element]
        facts.append(f"a whole number from {first} to {first + field.choices[element] - 1}")
    elif field.origin and field.origin[element]:
        facts.append("which needs all the digits of a double")
    if given.constant:
        facts.append(f"trained only on {given.constant}")
    elif given.trained and not field.choices:
        facts.append(f"trained on {' to '.join(map(given.shown, given.trained))}")
    return ", ".join(facts)


def conditions(policy: Policy) -> list[str]:
    """Return sentences on the sampling period, the limits, and what the policy follows."""
    about = policy.about
    period = "The sampling period is UNKNOWN: act at the rate that the policy was trained at."
    if about.get("period"):
        period = f"The sampling period is {about['period']:.9g} s: act once in each."
    limits = ", ".join(f"{name} {sign} {x:.9g}" for name, sign, x in about.get("limits", ()))
    kept = f"It was trained to keep {limits}. Nothing here enforces that."
    follows = [f"It makes {name} follow {target}." for name, target in about.get("follow", ())]
    return [period, kept if limits else "No limits are recorded.", *follows]
