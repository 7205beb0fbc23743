"""Reads the interface from a file's header, and upgrades what earlier formats wrote."""

from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.stored import from_json, typed
from trimtab.core.types import Array, Weights
from trimtab.policy.ranges import EXTREMES, TRAINED
from trimtab.policy.stages import STAGES, with_stages
from trimtab.policy.validate import check_interface
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.interface import Actions, Interface, Member
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import LARGEST


def read_interface(stored: dict[str, Any], table: Array = None) -> Interface:
    """Invert `Interface.as_dict`, after a trip through JSON. `table` is that of `Choices`."""
    if members := stored.get("team"):
        return Interface.of_team([
            Member(typed(str | int, name), typed(int, group), read_interface(agent, table))
            for name, group, agent in members
        ])  # fmt: skip
    actions = stored["bounds"]
    bounds: Actions
    if "low" in actions:
        bounds = from_json(Bounds, actions)
    elif "parts" in actions:
        bounds = from_json(Mixed, actions)
    else:
        bounds = from_json(Choices, actions, table=table)
    rest = {key: stored[key] for key in ("fields", "stack", "action_repeat")}
    interface = from_json(Interface, rest, bounds=bounds)
    control = stored.get("control")
    listed = _as_stages(control, bounds) if control else stored.get("stages")
    if not listed:
        return interface
    check_interface(interface.public)  # The stages' sizes follow from it.
    kinds = {type(stage).__name__: type(stage) for stage in STAGES}
    names = [each["type"] for each in listed]
    if names != [name for name in kinds if name in names] or names[0] != next(iter(kinds)):
        raise ValueError("its stages are unknown or out of order")
    fields = ({k: v for k, v in each.items() if k != "type"} for each in listed)
    try:
        return with_stages(interface, list(map(from_json, (kinds[n] for n in names), fields)))
    except UsageError as error:
        raise ValueError(str(error).rstrip(".")) from None


def _as_stages(control: dict[str, Any], bounds: Actions) -> list[dict[str, Any]]:
    """Upgrade the one table in which format 2 kept all stages, in [-1, 1] units."""
    limits = (np.array(control["rate_limit"] or 0) * bounds.box.arrays[3]).tolist()
    share = control["residual"] / 2
    stages = {
        "numbers": {"type": "LastAction"},
        "rate_limit": {"type": "RateLimit", "rate_limit": limits},
        "residual": {"type": "Correction", "residual": True, "residual_limit": share},
        "filters": {"type": "Filters", "memory": True, "rates": control["filters"]},
    }
    return [stage for key, stage in stages.items() if control[key]]


def known_extremes(weights: Weights, layers: list[dict[str, Any]]) -> Weights:
    """Upgrade format 2, whose range of training was cut where the network clips its inputs.

    An end that was cut may hide any reading, such as a placeholder, so it stays open.
    """
    if not weights.keys() >= set(TRAINED):
        return {}
    ends = np.array([weights[name] for name in TRAINED])
    for limit in (each["limit"] for each in layers if each["type"] == "Standardize"):
        reach = abs(ends - weights["observation.mean"]) * weights["observation.scale"]
        ends = np.where(reach < 0.99 * limit, ends, [[-LARGEST], [LARGEST]])
    return dict(zip(EXTREMES, ends.astype(np.float32), strict=True))
