"""Brings what an earlier release stored up to today's format, in memory."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from trimtab.agent.observation_statistics import ObservationStatistics
from trimtab.core.protocols import Learner
from trimtab.core.types import Job
from trimtab.learners.maddpg import MADDPG, MATD3
from trimtab.learners.sac import SAC
from trimtab.learners.td3 import TD3
from trimtab.policy.stored import read_interface

Arrays = dict[str, np.ndarray]


def _was_small(job: Job) -> bool:
    return job.observations <= 8 and job.actions <= 4


_FAST_2: dict[str, Any] = {
    "n_step": lambda job: 2 if job.has_choices else 1,
    **dict.fromkeys(
        ("actor.hidden", "critic.hidden"), lambda job: (64, 64) if _was_small(job) else (128, 128)
    ),
    "critic.pessimism": lambda job: (
        "never" if _was_small(job) or job.actions <= 2 else "terminations"
    ),
}
_SAC_FAST_2: dict[str, Any] = {**_FAST_2, "final_rate": 0.3, "final_entropy": None}
_MADDPG_FAST_2: dict[str, Any] = {
    "learning_rate": 1e-3,
    "rate_schedule": "constant",
    "final_rate": 0.0,
    "tau": 0.01,
    "updates_per_step": 0.1,
    "block": lambda job: max(100 // job.envs, 1),
    "replay.recency": 0.0,
}
_FAST_1: dict[str, Any] = {
    "actor.hidden": (64, 64),
    "critic.hidden": (96, 96),
    "critic.atoms": None,
    "critic.pessimism": "always",
    "critic.learning_rate": 2e-3,
    "rate_schedule": "constant",
    "final_rate": 0.0,
    "n_step": 2,
    "priority.kind": "lap",
    "replay.recency": 0.0,
    "noise.hold": 1,
    "bfloat16_kernels": False,
}
_SAC_FAST_1: dict[str, Any] = {
    **_FAST_1,
    "actor.learning_rate": 1e-3,
    "policy_delay": 1,
    "tau": 0.012,
    "temperature": 0.2,
    "temperature_rate": 1e-3,
    "target_entropy": -1.0,
}
_TD3_FAST_1: dict[str, Any] = {
    **_FAST_1,
    "actor.layer_norm": False,
    "actor.learning_rate": 2e-3,
    "tau": 0.025,
    "critic.prediction": 5.0,
    "saturation_penalty": 0.01,
    "warmup": lambda job: min(15_000, job.steps // 20),
    "noise.scale": 0.3,
    "noise.spread": 0.8,
}


def upgraded_checkpoint(arrays: Arrays, header: dict[str, Any]) -> Arrays:
    for upgrade in _CHECKPOINT_UPGRADES[header["format"] - 1 :]:
        arrays = upgrade(arrays, header)
    return _unknown_samples(arrays) | arrays


def earlier_defaults(
    version: int, learner: type[Learner], preset: str, job: Job, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the defaults of a sweep's format that differ from today's, for its remaining runs.

    A run itself needs none of this, as its config holds every setting. A setting that is missing
    there takes its field's default, so that must be what the code did before the setting existed.
    """
    earlier: dict[str, Any] = {}
    if version >= 3:
        return earlier
    if preset == "fast" and job.is_plain and learner.presets in (SAC.presets, TD3.presets):
        earlier |= _SAC_FAST_2 if learner.presets is SAC.presets else _FAST_2
    if preset == "fast" and learner.presets in (MADDPG.presets, MATD3.presets):
        earlier |= _MADDPG_FAST_2
    if version == 2:
        return earlier
    earlier |= {"standardize_rewards": False, "workers": 0}
    if preset == "large" and not learner.on_policy:
        earlier["critic.value_range"] = (-250.0, 250.0)
    if preset == "fast" and learner.presets is SAC.presets and job.is_plain:
        earlier |= _SAC_FAST_1
    if preset == "fast" and learner.presets is TD3.presets and job.is_plain:
        earlier |= _TD3_FAST_1
        if given.get("normalize_observations") is False:  # In raw units it drowns the values' loss.
            earlier["critic.prediction"] = 0.0
    return earlier


def _bin_moments(arrays: Arrays, header: dict[str, Any]) -> Arrays:
    """Upgrade format 1, which kept a plain mean and variance for an agent or for each group."""
    upgraded = dict(arrays)
    for name in arrays:
        if match := re.fullmatch(r"(agent/moments/(?:\d+/)?)blocks", name):
            old = "blocks", "origin", "offset", "variance"
            blocks, origin, offset, variance = (upgraded.pop(match[1] + field) for field in old)
            new = ObservationStatistics.of_moments(int(blocks), origin + offset, variance)
            upgraded |= {match[1] + field: array for field, array in new._asdict().items()}
    return upgraded


def _add_stages(arrays: Arrays, header: dict[str, Any]) -> Arrays:
    """Upgrade format 2, whose loops kept the stack, and whose simulators added the features."""
    arrays = {name.replace("agent/memory/", "agent/stores/"): x for name, x in arrays.items()}
    if "loop/observation" in arrays:  # The device loop.
        started = arrays["loop/position"] > 0
        arrays["loop/stages/frames"] = arrays["loop/observation"]
    elif "loop/seen" in arrays:  # An Agent keeps the stack from before the newest frame.
        started, seen = arrays["loop/counts"][2:] > 0, arrays["loop/seen"]
        frame_size = len(seen) // header["interface"]["stack"]
        arrays["loop/stages/frames"] = np.roll(seen, frame_size)[None]
    else:  # The host loop replays its episodes, and compares the readings of some.
        if header.get("interface", {}).get("control"):
            interface = read_interface(header["interface"])
            size, after = interface.fields_size, interface.last_action.stop
            kept = np.r_[:size, after : after + interface.reading_size - size]
            sampled = (name for name in arrays if re.search(r"witness/\w+/frames$", name))
            arrays |= {name: arrays[name][:, kept] for name in sampled}
        return arrays
    return arrays | {"loop/stages/started": started[:, None].astype(np.float32)}


def _unknown_samples(arrays: Arrays) -> Arrays:
    """Return what stands in where a run kept no sample of its readings."""
    means = (name for name in arrays if re.fullmatch(r"agent/moments/(\d+/)?mean", name))
    empty = ObservationStatistics.empty
    return {name[:-4] + "sample": empty(len(arrays[name])).sample for name in means}


_CHECKPOINT_UPGRADES = (_bin_moments, _add_stages)
"""The first upgrades format 1 to 2, and so on."""
