"""Keeps a few episodes, to tell whether a continued run has the simulator that it had."""

import json
import platform
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trimtab.core.errors import EpisodeFailure
from trimtab.envs.playing import play
from trimtab.envs.remaking import Remakable
from trimtab.envs.simulators.base import Outcome, Simulators

MOST_STEPS, MOST_NUMBERS = 2_000, 2**16
"""The most steps, and the most numbers, that are kept of one episode."""
INSTANCE_STEPS = 8
"""The most steps to replay of an episode on an instance, which may be a real plant."""
ROUNDING = 1e-4
"""On another machine, differences that creep up to this share are put down to rounding."""
_MIXED = 0
"""The machine's tag when the kept episodes come from several machines."""
_NAMES = ("first", "last", "running")


def packed(value: Any) -> np.ndarray:
    """Encode a value as JSON in an array of bytes, which a checkpoint can hold."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpacked(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


@dataclass
class Sample:
    """The beginning of an episode of the first simulator."""

    seed: int
    frames: list[np.ndarray]
    actions: list[np.ndarray] = field(default_factory=list)
    results: list[tuple[float, bool, bool]] = field(default_factory=list)
    """The reward, terminated and truncated of each step."""
    changes: np.ndarray = field(default_factory=lambda: packed({}))
    """The changes to the environment's arguments that the episode began with."""

    @property
    def table(self) -> np.ndarray:
        """The readings and results as one array [steps + 1, F + 3]."""
        return np.column_stack([self.frames, np.array([(0, 0, 0), *self.results], float)])


def replayed(simulators: Simulators, seed: int, actions: list[np.ndarray]) -> np.ndarray:
    """Play these actions again, and return the table that a `Sample` of them would have."""
    sent = [np.tile(action, (simulators.count, 1)) for action in actions]
    episode = play(simulators, [seed], lambda step, _: sent[step], len(sent), record=True).first
    ends = np.zeros((len(episode.frames), 2))
    ends[-1] = episode.terminated, episode.truncated
    return np.column_stack([episode.frames, [0, *episode.rewards], ends])


def differs(then: np.ndarray, now: np.ndarray, tolerance: float = 0.0) -> bool:
    """Tell an edit, which shows soon or all at once, from rounding errors that grow slowly."""
    steps, sizes = min(len(then), len(now)), abs(then).max(0)
    errors = (abs(now[:steps] - then[:steps]) / (sizes + 1e-6 * sizes.max() + 1e-300)).max(1)
    for step in np.flatnonzero(errors > tolerance)[:1]:
        return not tolerance or step < 20 or bool(errors[step] > 1_000 * errors[step - 1])
    return False


class ChangeCheck:
    def __init__(self, reading_size: int) -> None:
        self._room = min(MOST_STEPS, max(MOST_NUMBERS // reading_size, 4))
        self._samples: dict[str, Sample] = {}
        self._machine = _this_machine()

    def begin(self, seed: int, frame: np.ndarray, changes: dict[str, Any]) -> None:
        if (before := self._samples.get("running")) and before.actions:
            self._samples["last" if "first" in self._samples else "first"] = before
        self._samples["running"] = Sample(seed, [frame.copy()], changes=packed(changes))

    def add(self, actions: np.ndarray, outcome: Outcome) -> None:
        """Add a step to the running episode. The caller must not change `actions` [E, A] later."""
        if (sample := self._samples.get("running")) and len(sample.actions) < self._room:
            sample.actions.append(actions[0])
            sample.frames.append(outcome.frame[0].copy())
            sample.results.append((outcome.reward[0], outcome.terminated[0], outcome.truncated[0]))

    def snapshot(self) -> dict[str, np.ndarray]:
        arrays = {
            f"witness/{name}/{k}": np.array(v)
            for name, sample in self._samples.items()
            for k, v in vars(sample).items()
        }
        return arrays | {"witness/machine": np.array(self._machine)}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        for name in _NAMES:
            if (prefix := f"witness/{name}/") + "seed" in saved:
                frames, actions, results = (
                    list(saved[prefix + part]) for part in ("frames", "actions", "results")
                )
                seed, changes = saved[prefix + "seed"], saved.get(prefix + "changes", packed({}))
                self._samples[name] = Sample(int(seed), frames, actions, results, changes)
        if saved.get("witness/machine", self._machine) != self._machine:
            self._machine = _MIXED

    def sees_a_change(self, simulators: Simulators, is_fresh: bool, repeats: bool) -> bool:
        """Replay the kept episodes, and tell whether one differs where chance is ruled out.

        `is_fresh` says that the simulators are newly made, and `repeats` that a short trial has
        repeated on them.
        """
        samples = [self._samples[name] for name in _NAMES if name in self._samples]
        if not (is_fresh or repeats):
            return False  # It may be a real plant.
        tolerance, began_alike = ROUNDING * (self._machine != _this_machine()), False
        samples, failures = samples if is_fresh else samples[-2:], 0
        were_changed = any(unpacked(sample.changes) for sample in samples)
        for sample in samples:
            try:
                if were_changed and isinstance(simulators, Remakable):
                    simulators.remake([0], unpacked(sample.changes))
                actions = sample.actions if is_fresh else sample.actions[:INSTANCE_STEPS]
                now = replayed(simulators, sample.seed, actions)
                if differs(sample.table, now, tolerance):
                    if not repeats:  # It keeps a count of its own, as a curriculum does.
                        return began_alike
                    return not differs(now, replayed(simulators, sample.seed, actions))
                began_alike = True
            except EpisodeFailure:
                if (failures := failures + 1) == len(samples) > 1:
                    raise  # It is down, which is no change.
        return False

    def forget(self) -> None:
        self._samples, self._machine = {}, _this_machine()


def _this_machine() -> int:
    return zlib.crc32(platform.node().encode())
