"""Takes the spaces, origins and a test set of an offline run from its data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from trimtab.assembly.datasets import Reader, is_from_a_run, own_copy
from trimtab.config.request import Config, SetBy
from trimtab.core.errors import UsageError
from trimtab.envs.checks.reading import with_origins
from trimtab.envs.simulators.absent import NoSimulators
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.learners import FOR_OFFLINE
from trimtab.learners.presets import OFFLINE_WITH_TERMINATIONS
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import stored_reading
from trimtab.store.datasets.minari_dataset import open_dataset
from trimtab.store.datasets.recordings import Recording, archive_interface

LEAST_STEPS, MOST_HELD_OUT = 100, 50_000

_IDLE = (
    *("envs", "warmup", "block", "updates_per_step", "overlap", "actuator_noise", "workers"),
    *("noise", "random", "parameter_noise", "priority", "elite", "replay", "demonstrations.share"),
    "n_step",
)
"""Settings, and groups of them, about gathering experience, or that would spoil the estimate."""
_NEEDING_A_SIMULATOR = (
    *("env_kwargs", "wrappers", "eval_env", "eval_env_kwargs", "randomize", "baseline"),
    *("solve_at", "video", "watch_from", "log_info", "hindsight.kind"),
)


def checked_request(asked: Config) -> Config:
    if "imitation" not in asked.schema.entries:
        raise UsageError(f"offline needs {FOR_OFFLINE}, not {asked.schema.learner.__name__}.")
    if not asked["demonstrations.load"]:
        raise UsageError("offline needs data: --demonstrations.load log.csv")
    if asked["episodes"]:
        raise UsageError("An offline run has no episodes to count. Its steps count updates.")
    if asked["env"] is None:
        for name in (name for name in _NEEDING_A_SIMULATOR if name in asked.changed_settings):
            raise UsageError(f"{name} needs a simulator. Name one, or leave it out.")
        columns = {k: asked[f"demonstrations.{k}_columns"] for k in ("observation", "action")}
        names = {f"{k}_names": v for k, v in columns.items() if v and not "".join(v).isdecimal()}
        asked = asked.under(SetBy.IMPLIED, names)
    return asked.changed(loop="host")


def without_idle(asked: Config) -> tuple[Config, list[str]]:
    """Drop the settings that have no effect without a model, and warn of each."""
    typed = [] if asked.complete else [k for k, by in asked.set_by.items() if by is SetBy.USER]
    idle = [name for name in typed if name in _IDLE or name.partition(".")[0] in _IDLE]
    asked = replace(asked, given={k: v for k, v in asked.given.items() if k not in idle})
    return asked, [f"{name} has no effect offline." for name in idle]


def reading_of_data(reader: Reader, interface: Interface | None = None) -> Interface | None:
    """Return how the first source was read by its run, or fit `interface` to a log."""
    name = reader.config["demonstrations.load"][0]
    if reader.folder and own_copy(reader.folder).exists():
        name = str(own_copy(reader.folder))
    if is_from_a_run(name):
        return stored_reading(Path(name)) if Path(name).is_dir() else archive_interface(Path(name))
    if not (interface and reader.config["normalize_observations"]):
        return None
    log = reader.log(name, interface)
    return with_origins(interface, log.sample) if log else None


def without_simulator(source: Source, reader: Reader) -> NoSimulators:
    name, space = reader.config["demonstrations.load"][0], None
    if stored := reading_of_data(reader):
        repeat = source.action_repeat
        interface = source.staged(Interface(stored.fields, stored.bounds, source.stack, repeat))
    elif log := reader.log(name):
        if source.action_low is None or source.action_high is None:
            raise UsageError(
                "With no simulator, give the actions' bounds: --action-low 0 --action-high 100"
            )
        observed, acted = (Box(-np.inf, np.inf, (size,)) for size in log.sizes())
        interface = source.interface(observed, acted)
    else:
        dataset = open_dataset(name)
        interface = source.interface(space := dataset.observation_space, dataset.action_space)
    description = Description(interface, None, None, (), observation_space=space)
    return NoSimulators(source.with_signals(description, None))


def suited_to(recordings: list[Recording], config: Config) -> Config:
    """Choose more careful defaults if episodes can terminate, as small errors then add up."""
    if not any(each.terminated and len(each.rewards) > 1 for each in recordings):
        return config
    careful = OFFLINE_WITH_TERMINATIONS.items()
    return config.changed(**{k: v for k, v in careful if config.set_by[k] is SetBy.PRESET})


def notice_about(held_out: list[Recording]) -> str:
    if not (steps := sum(len(each.rewards) for each in held_out)):
        return "There are too few steps to hold any out, so there is no estimate."
    return f"{steps:,} of those steps are held out, to judge the policy by."


def held_out(recordings: list[Recording]) -> tuple[list[Recording], list[Recording]]:
    """Split off about a tenth of the data to judge by: whole episodes, or else their ends."""
    total = sum(len(each.rewards) for each in recordings)
    if total < LEAST_STEPS:
        return recordings, []
    every = max(10, total // MOST_HELD_OUT)
    chosen = range(every // 2 - 1, len(recordings), every)
    tested = [recordings[index] for index in chosen]
    # One long episode among short ones could be most of the data.
    if 1 / 3 <= every * sum(len(each.rewards) for each in tested) / total <= 2:
        return [each for index, each in enumerate(recordings) if index not in chosen], tested
    cuts = [(each, len(each.rewards) - len(each.rewards) // every) for each in recordings]
    ends = [each.part(cut, len(each.rewards)) for each, cut in cuts if cut < len(each.rewards)]
    return [each.part(0, cut) for each, cut in cuts], ends
