"""Reads the episodes that a run is given: demonstrations, and the elite of earlier runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trimtab.assembly.agreement import require_agreement, stated_by_run
from trimtab.config.request import Config
from trimtab.core import references
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.envs.spaces import declared_range
from trimtab.replay.demonstrations import Demonstrations
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure
from trimtab.spaces.stated import Stated
from trimtab.store.datasets import minari_dataset
from trimtab.store.datasets.plausibility import require_plausible
from trimtab.store.datasets.recordings import (
    Recording,
    adopted,
    archive_about,
    archives_in,
    are_same,
    load_recordings,
    save_recordings,
)
from trimtab.store.datasets.saved_replay import read_replay

if TYPE_CHECKING:
    from trimtab.store.datasets.controller_log import Log

Experience = dict[str, list[Recording]]
"""Episodes, by the name of the part that takes them."""

JUDGE = "inputs/judge.safetensors"
"""Where a run that learns in a model of its logs keeps the model of the held-out ones."""
TRIAL_STEPS, TRIAL_SECONDS = 300, 1.0
_TABLES = (".csv", ".tsv", ".txt", ".lvm", ".xlsx", ".parquet", ".npz")


class Gathered(Experience):
    """Experience, with what is known of its sources."""

    stated = Stated()
    """All that the simulator and the episodes' sources state."""
    counts: tuple[int, ...] = ()
    """How many demonstrations each source gave."""


@dataclass
class Reader:
    """Reads what a config names, each file once."""

    config: Config
    folder: Path | None
    """The run's folder, if the run is being continued."""
    simulators: Simulators | None = None
    """Simulators that may be played, to see what values they give."""
    accepts_changes: bool = True
    """Whether a continued run may go on with its own copy of logs that have changed."""
    notices: list[str] = field(default_factory=list)
    _logs: dict[str, "Log"] = field(default_factory=dict)
    _gathered: tuple[Gathered, Interface] | None = None

    def gather(self, description: Description) -> Gathered:
        """Read every source and compare what they state. A continued run takes its own copy."""
        experience, theirs = self._gathered or (self._gather(description), description.interface)
        for part, recordings in experience.items():  # The data may have called for other stages.
            experience[part] = adopted(recordings, theirs, description.interface, part)
        self._gathered = experience, description.interface
        return experience

    def _gather(self, description: Description) -> Gathered:
        experience, sources, interface = Gathered(), dict[str, Stated](), description.interface
        for part in "demonstrations", "elite":
            if not (names := self.config.given.get(f"{part}.load")):
                continue
            if self.folder and (copy := own_copy(self.folder, part)).exists():
                recordings, about = load_recordings(copy, interface), archive_about(copy)
                sources[str(copy)] = Stated.from_about(about)
                if part == "demonstrations":
                    experience.counts = tuple(about.get("counts", ()))
                    self._require_unchanged(experience.counts, recordings, interface)
            else:
                each_source = [self._checked(name, part, description, sources) for name in names]
                recordings = list(chain(*each_source))
                if part == "demonstrations":
                    experience.counts = tuple(map(len, each_source))
            if part == "elite":  # An archive may hold episodes of the archives that its run loaded.
                recordings = list({each.frames.tobytes(): each for each in recordings}.values())
            steps = sum(len(each.rewards) for each in recordings)
            mean = figure(np.mean([each.rewards.sum() for each in recordings]))
            text = f"{part}: {len(recordings):,} episodes, {steps:,} steps, return {mean}."
            self.notices.append(text)
            experience[part] = recordings
        experience.stated = reduce(Stated.completed, sources.values(), description.told)
        return experience

    def log(self, name: str, interface: Interface | None = None) -> "Log | None":
        """Open a table once, or return None if the name is not that of a table."""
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

    def _checked(
        self, name: str, part: str, description: Description, sources: dict[str, Stated]
    ) -> list[Recording]:
        """Read one source's episodes. Compare what it states with `sources`, and add it there."""
        interface = description.interface
        recordings, log = self._read(name, part, interface)
        stated = log.stated if log else Stated()
        if from_a_run := is_from_a_run(name):
            stated = stated_by_run(Path(name))
        sources[name] = require_agreement(name, stated, description.told, sources, self.config)
        if log and self._settings.check_range:
            self._check(name, log.observed, recordings, description)
        return recordings if from_a_run else [each.with_features(interface) for each in recordings]

    def _read(
        self, name: str, part: str, interface: Interface
    ) -> "tuple[list[Recording], Log | None]":
        path, log = Path(name), self.log(name, interface)
        if self._settings.reward and part == "demonstrations" and not log:
            raise UsageError(f"demonstrations.reward needs a log's columns, and {name} is none.")
        if is_from_a_run(name):
            if (path / JUDGE).exists():  # Its replay has the steps of a model, and none of a plant.
                return load_recordings(own_copy(path), interface), None
            wants_replay = self.config["offline"] or not archives_in(path)
            if part == "demonstrations" and path.is_dir() and wants_replay:
                return read_replay(path, interface), None
            return load_recordings(path, interface), None
        if self.config["residual"]:
            raise UsageError(f"residual cannot learn from {name}, which holds no corrections.")
        if interface.mask_is_beside:
            raise UsageError(
                f"{name} holds no action masks, which this task gives beside its observation. "
                "Put the mask in the observation of both, or load episodes of a trimtab run."
            )
        if log:
            recordings = self._logs.pop(name).recordings(interface)
            self.notices.append(log.notice)
        else:
            recordings = minari_dataset.read_dataset(name, interface)
        if not recordings:
            raise UsageError(f"{name} holds no complete step.")
        return recordings, log

    def _require_unchanged(
        self, counts: Sequence[int], kept: list[Recording], interface: Interface
    ) -> None:
        """Read the logs again, which also reveals an edit to anything their rewards use."""
        can_read = not self.accepts_changes and references.can_be_found(self._settings.reward)
        names, again = self.config["demonstrations.load"], Reader(self.config, None)
        for name, count, stop in zip(names, counts, accumulate(counts), strict=False):
            if is_from_a_run(name):
                continue
            if not (can_read and Path(name).exists()):
                self.notices.append(f"The run goes on with its own copy of {name} and its rewards.")
                continue
            try:
                found, cause = again._read(name, "demonstrations", interface)[0], ""
            except UsageError as error:
                found, cause = [], f" {error}"
            theirs = [each.without_features(interface) for each in kept[stop - count : stop]]
            if not are_same(found, theirs):
                raise UsageError(
                    f"{name}, or its reward function, has changed since {self.folder} began."
                    f"{cause} To learn from the new data, train in another folder. To go on with "
                    "the old data all the same, pass --accept-changed-env."
                )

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
        """Collect frames under random actions, and under the lowest and the highest."""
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


def keep(experience: Gathered, interface: Interface, folder: Path) -> None:
    for part, recordings in experience.items():
        if not (copy := own_copy(folder, part)).exists():
            about = experience.stated.as_about() | {"counts": experience.counts}
            save_recordings(copy, recordings, interface, about)


def own_copy(folder: Path, part: str = "demonstrations") -> Path:
    return folder / "inputs" / f"{part}.safetensors"
