"""Brings what an earlier release stored up to today's format, in memory."""

import re
from typing import Any

import numpy as np

from trimtab.agent.observation_statistics import ObservationStatistics

Arrays = dict[str, np.ndarray]


def upgraded_checkpoint(arrays: Arrays, version: int) -> Arrays:
    for upgrade in _CHECKPOINT_UPGRADES[version - 1 :]:
        arrays = upgrade(arrays)
    return arrays


def earlier_defaults(version: int, preset: str) -> dict[str, Any]:
    """The defaults of a format that differ from today's, for the runs that its sweeps still lack.

    A run itself needs none of this, as its config holds every setting. A setting that is missing
    there takes its field's default, so that must be what the code did before the setting existed.
    """
    if version >= 2:
        return {}
    ranges = {"critic.value_range": (-250.0, 250.0)} if preset == "large" else {}
    return {"standardize_rewards": False, **ranges}


def _bin_moments(arrays: Arrays) -> Arrays:
    """Format 1 kept a plain mean and variance of observations, for an agent or for each group."""
    upgraded = dict(arrays)
    for name in arrays:
        if match := re.fullmatch(r"(agent/moments/(?:\d+/)?)blocks", name):
            old = {
                k: upgraded.pop(match[1] + k) for k in ("blocks", "origin", "offset", "variance")
            }
            mean = old["origin"] + old["offset"]
            new = ObservationStatistics.of_moments(int(old["blocks"]), mean, old["variance"])
            upgraded |= {match[1] + field: array for field, array in new._asdict().items()}
    return upgraded


_CHECKPOINT_UPGRADES = (_bin_moments,)
"""From format 1 to 2, and so on."""
