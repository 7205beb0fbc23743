"""Keeps a few episodes, to tell whether a continued run has the simulator that it had."""

import platform
import zlib
from dataclasses import dataclass, field

import numpy as np

from trimtab.core.errors import EpisodeFailure, NotFinite
from trimtab.envs.simulators import Outcome, Simulators

MOST_STEPS, MOST_NUMBERS = 2_000, 2**16
"""Of one episode."""
ROUNDING = 1e-4
"""On another machine, a first difference below this share is put down to rounding."""
_NAMES = ("first", "last", "running")


@dataclass
class Take:
    """The beginning of an episode of the first simulator."""

    seed: int
    frames: list[np.ndarray]
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)

    @property
    def table(self) -> np.ndarray:
        """[steps + 1, F + 1]"""
        return np.column_stack([self.frames, [0.0, *self.rewards]])

    def add(self, action: np.ndarray, outcome: Outcome) -> None:
        self.actions.append(action.copy())
        self.frames.append(outcome.frame[0].copy())
        self.rewards.append(float(outcome.reward[0]))


def replayed(simulators: Simulators, seed: int, actions: list[np.ndarray]) -> np.ndarray:
    """The table of a `Take`, as far as the episode goes now."""
    take, first = (
        Take(seed, [np.zeros(simulators.description.interface.frame_size)]),
        np.arange(simulators.count) == 0,
    )
    try:
        frames = simulators.reset([0], [seed])
        assert frames is not None
        take.frames[0] = frames[0].copy()
        for action in actions:
            take.add(action, outcome := simulators.step(np.tile(action, (len(first), 1)), first))
            if outcome.terminated[0] or outcome.truncated[0]:
                break
    except (EpisodeFailure, NotFinite):
        pass
    return take.table


def differs(then: np.ndarray, now: np.ndarray, tolerance: float = 0.0) -> bool:
    """It goes by the first step that differs, as rounding errors grow from there."""
    for before, after in zip(then, now, strict=False):
        if (before != after).any():
            sizes = abs(then).max(0)
            return bool((abs(after - before) > tolerance * (sizes + 1e-6 * sizes.max())).any())
    return len(then) != len(now)


class Witness:
    def __init__(self) -> None:
        self._takes: dict[str, Take] = {}
        self._machine = _this_machine()

    def begin(self, seed: int, frame: np.ndarray) -> None:
        if (before := self._takes.get("running")) and before.actions:
            self._takes["last" if "first" in self._takes else "first"] = before
        self._takes["running"] = Take(seed, [frame.copy()])

    def add(self, action: np.ndarray, outcome: Outcome) -> None:
        take = self._takes.get("running")
        if take and len(take.actions) < min(
            MOST_STEPS, max(MOST_NUMBERS // len(take.frames[0]), 4)
        ):
            take.add(action, outcome)

    def snapshot(self) -> dict[str, np.ndarray]:
        arrays = {
            f"witness/{name}/{k}": np.array(v)
            for name, take in self._takes.items()
            for k, v in vars(take).items()
        }
        return arrays | {"witness/machine": np.array(self._machine)}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        for name in _NAMES:
            if (prefix := f"witness/{name}/") + "seed" in saved:
                lists = (list(saved[prefix + part]) for part in ("frames", "actions", "rewards"))
                self._takes[name] = Take(int(saved[prefix + "seed"]), *lists)
        self._machine = int(saved.get("witness/machine", self._machine))

    def sees_a_change(self, simulators: Simulators, is_fresh: bool, repeats: bool) -> bool:
        """Replays the episodes. One that comes out differently proves a change only where chance
        can be ruled out.

        `is_fresh` says that the simulators are newly made, and `repeats` that a short trial has
        repeated on them.
        """
        takes = [self._takes[name] for name in _NAMES if name in self._takes]
        if not (is_fresh or repeats):
            return False  # It may be a real plant.
        tolerance, began_alike = ROUNDING * (self._machine != _this_machine()), False
        for take in takes if is_fresh else takes[-2:]:
            now = replayed(simulators, take.seed, take.actions)
            if differs(take.table, now, tolerance):
                if not repeats:  # It keeps a count of its own, as a curriculum does.
                    return began_alike
                return not differs(now, replayed(simulators, take.seed, take.actions))
            began_alike = True
        return False

    def forget(self) -> None:
        self._takes, self._machine = {}, _this_machine()


def _this_machine() -> int:
    return zlib.crc32(platform.node().encode())
