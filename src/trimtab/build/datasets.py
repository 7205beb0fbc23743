"""The episodes that a run is given: demonstrations, and the elite of earlier runs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trimtab.config.request import Config
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.envs.spaces import declared_range
from trimtab.replay.demonstrations import Demonstrations
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure
from trimtab.store.datasets import minari_dataset
from trimtab.store.datasets.plausibility import require_plausible
from trimtab.store.datasets.recordings import (
    Recording,
    archives_in,
    load_recordings,
    save_recordings,
)
from trimtab.store.datasets.saved_replay import read_replay

if TYPE_CHECKING:
    from trimtab.store.datasets.controller_log import Log

Experience = dict[str, list[Recording]]
"""By the name of the part that takes them."""

TRIAL_STEPS, TRIAL_SECONDS = 300, 1.0
_TABLES = (".csv", ".tsv", ".txt", ".lvm", ".xlsx", ".parquet", ".npz")


@dataclass
class Reader:
    """Reads what a config names, each file once."""

    config: Config
    folder: Path | None
    """That of a run which is being continued."""
    simulators: Simulators | None = None
    """Those that may be played, to see what values they give."""
    notices: list[str] = field(default_factory=list)
    _logs: dict[str, "Log"] = field(default_factory=dict)

    def gather(self, description: Description) -> Experience:
        """The run's own copy comes first, so that a changed file cannot change a continued run."""
        experience = {}
        for part in "demonstrations", "elite":
            if not (names := self.config.given.get(f"{part}.load")):
                continue
            if self.folder and (copy := own_copy(self.folder, part)).exists():
                recordings = load_recordings(copy, description.interface)
            else:
                recordings = [each for n in names for each in self._read(n, part, description)]
            if part == "elite":  # An archive may hold episodes of the archives that its run loaded.
                recordings = list({each.frames.tobytes(): each for each in recordings}.values())
            steps = sum(len(each.rewards) for each in recordings)
            mean = figure(np.mean([each.rewards.sum() for each in recordings]))
            text = f"{part}: {len(recordings):,} episodes, {steps:,} steps, return {mean}."
            self.notices.append(text)
            experience[part] = recordings
        return experience

    def log(self, name: str, interface: Interface | None = None) -> "Log | None":
        """None unless the name is that of a table."""
        path = Path(name)
        if path.suffix == ".safetensors" or not (path.is_file() or path.suffix.lower() in _TABLES):
            return None
        from trimtab.store.datasets.controller_log import Log  # Polars is slow to import.

        if name not in self._logs:
            self._logs[name] = Log(path, self._settings, interface.fields if interface else ())
        return self._logs[name]

    @property
    def _settings(self) -> Demonstrations:
        return self.config.build(Demonstrations, loaded=())

    def _read(self, name: str, part: str, description: Description) -> list[Recording]:
        path, interface = Path(name), description.interface
        log = self.log(name, interface)
        if self._settings.reward and part == "demonstrations" and not log:
            raise UsageError(f"demonstrations.reward needs a log's columns, and {name} is none.")
        if is_from_a_run(name):
            wants_replay = self.config["offline"] or not archives_in(path)
            if part == "demonstrations" and path.is_dir() and wants_replay:
                return read_replay(path, interface)
            return load_recordings(path, interface)
        if self.config["residual"]:
            raise UsageError(f"residual cannot learn from {name}, which holds no corrections.")
        if log:
            recordings = self._logs.pop(name).recordings(interface)
            self.notices.append(log.notice)
        else:
            recordings = minari_dataset.read_dataset(name, interface)
        if not recordings:
            raise UsageError(f"{name} holds no complete step.")
        if log and self._settings.check_range:
            self._check(name, log.observed, recordings, description)
        return [each.with_features(interface) for each in recordings]

    def _check(
        self, name: str, columns: list[str], recordings: list[Recording], description: Description
    ) -> None:
        interface, space = description.interface, description.observation_space
        origins = interface.origins[: len(columns)]
        logged = np.concatenate([each.frames for each in recordings]) + origins
        bounds = None if space is None else declared_range(space, interface.fields)
        simulated = None if self._played is None else self._played[:, : len(columns)] + origins
        require_plausible(name, columns, logged, bounds, simulated)

    @cached_property
    def _played(self) -> np.ndarray | None:
        """Frames under random actions, and under the lowest and the highest."""
        if self.simulators is None:
            return None
        trials, frames = Trials(self.simulators, 4 * TRIAL_SECONDS), []
        rules: list[Callable[[int], np.ndarray]] = [trials.random(seed) for seed in range(3)]
        for seed, rule in enumerate([*rules, trials.constant(-1), trials.constant(1)]):
            with suppress(TrimtabError):
                frames.append(trials.play(seed, rule, TRIAL_STEPS).frames)
        return np.concatenate(frames) if frames else None


def is_from_a_run(name: str) -> bool:
    path = Path(name)
    return path.suffix == ".safetensors" or (path.is_dir() and not minari_dataset.data_folder(name))


def keep(experience: Experience, interface: Interface, folder: Path) -> None:
    for part, recordings in experience.items():
        if not (copy := own_copy(folder, part)).exists():
            save_recordings(copy, recordings, interface)


def own_copy(folder: Path, part: str = "demonstrations") -> Path:
    return folder / "inputs" / f"{part}.safetensors"
