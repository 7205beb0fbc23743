"""Whole episodes in a file: the elite archive, and a run's copy of what it was given."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.files import load_tensors, reading, save_tensors
from trimtab.core.types import Transition
from trimtab.policy.chain import Chain
from trimtab.policy.stored import read_interface
from trimtab.spaces.interface import Interface

ELITE = "elite.safetensors"
_chain = lru_cache(1)(Chain)
"""The episodes of a log share a chain, and so its compiled program."""


class Recording(NamedTuple):
    """One episode of T steps."""

    frames: np.ndarray
    """[T + 1, F] flat and not stacked."""
    actions: np.ndarray
    """[T, A] in [-1, 1] units."""
    rewards: np.ndarray
    terminated: bool

    @classmethod
    def of_rows(cls, rows: Transition, interface: Interface) -> "Recording":
        stacks = np.concatenate([rows.observation[:1], rows.next_observation])
        frames = stacks[:, stacks.shape[1] - interface.layout.all_numbers :]
        if interface.layout.pictures:
            pixels = np.concatenate([rows.pictures[:1, 0, -1], rows.pictures[:, 1, -1]])
            frames = np.concatenate([frames, pixels], axis=1)
        return cls(frames, rows.action, rows.reward, bool(rows.terminated[-1]))

    def with_features(self, interface: Interface) -> "Recording":
        """Return the episode with the features that the interface's stages add to its frames."""
        frames = self.frames.astype(np.float32)
        if interface.added:
            frames = _chain(interface).along(frames, self.actions)
        return self._replace(frames=frames, rewards=self.rewards.astype(np.float32))

    def without_features(self, interface: Interface) -> "Recording":
        """Invert `with_features`, with the actions that reached the plant."""
        if not interface.added:
            return self
        applied = self.frames[1:, interface.last_action]
        return self._replace(frames=interface.without_features(self.frames), actions=applied)

    def part(self, start: int, stop: int) -> "Recording":
        steps, frames = slice(start, stop), self.frames[start : stop + 1]
        ends = self.terminated and stop == len(self.rewards)
        return Recording(frames, self.actions[steps], self.rewards[steps], ends)

    def history(self, interface: Interface) -> np.ndarray:
        """Return the frames' numbers [T + 1, stack] that each observation is stacked from."""
        newest = np.arange(len(self.frames))[:, None]
        return np.maximum(newest + np.arange(1 - interface.stack, 1), 0)

    def rows(self, interface: Interface, info: int = 0) -> Transition:
        """Return the episode as rows of replay, with NaN for each of `info` numbers."""
        position = np.arange(len(self.actions), dtype=np.int32)
        last = position == position[-1]
        numbers, pixels = np.hsplit(self.frames, [interface.layout.all_numbers])
        stacks = np.hstack(numbers[self.history(interface).T]).astype(np.float32)
        pictures = np.stack([pixels[:-1], pixels[1:]], 1)[:, :, None].astype(np.uint8)
        return Transition(
            observation=stacks[:-1],
            action=self.actions.astype(np.float32),
            reward=self.rewards.astype(np.float32),
            next_observation=stacks[1:],
            terminated=last & self.terminated,
            truncated=last & (not self.terminated),
            position=position,
            info=np.full((len(position), info), np.nan, np.float32),
            pictures=pictures if pictures.size else (),
        )


def are_same(first: Sequence[Recording], second: Sequence[Recording]) -> bool:
    """Tell whether the episodes are equal but for rounding, which differs between machines."""
    ends = [[(len(each.rewards), each.terminated) for each in side] for side in (first, second)]
    if ends[0] != ends[1]:
        return False
    for name in "frames", "actions", "rewards":
        ours = np.concatenate([getattr(each, name) for each in first])
        theirs = np.concatenate([getattr(each, name) for each in second])
        if not np.allclose(ours, theirs, 1e-6, 1e-6 * theirs.std(0)):
            return False
    return True


def save_recordings(
    path: Path, recordings: Sequence[Recording], interface: Interface, about: dict[str, Any]
) -> None:
    frames, actions, rewards, terminated = zip(*recordings, strict=True)
    steps = {"frames": frames, "actions": actions, "rewards": rewards}
    arrays = {name: np.concatenate(parts, dtype=np.float32) for name, parts in steps.items()}
    arrays |= {"lengths": np.array(list(map(len, rewards))), "terminated": np.array(terminated)}
    save_tensors(path, "episodes", arrays, {"interface": interface.as_dict(), "about": about})


def archives_in(folder: Path) -> list[Path]:
    return [*folder.glob(ELITE), *sorted(folder.glob(f"seed-*/{ELITE}"))]


def archive_interface(path: Path) -> Interface:
    return read_interface(load_tensors(path, "episodes", with_arrays=False)[1]["interface"])


def archive_about(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(load_tensors(path, "episodes", with_arrays=False)[1].get("about", {}))


def load_recordings(path: Path, interface: Interface) -> list[Recording]:
    """Load an archive, or the archive of a run folder or of each of its seeds."""
    if path.is_dir():
        if not (files := archives_in(path)):
            raise UsageError(f"{path} has no {ELITE}. A run writes one if elite.episodes is set.")
        return [each for file in files for each in load_recordings(file, interface)]
    arrays, header = load_tensors(path, "episodes")
    lengths = arrays["lengths"]
    frames = np.split(arrays["frames"], np.cumsum(lengths + 1)[:-1])
    starts = np.cumsum(lengths)[:-1]
    actions, rewards = np.split(arrays["actions"], starts), np.split(arrays["rewards"], starts)
    recordings = list(map(Recording, frames, actions, rewards, arrays["terminated"].tolist()))
    return adopted(recordings, read_interface(header["interface"]), interface, str(path))


def adopted(
    recordings: list[Recording], theirs: Interface, ours: Interface, source: str
) -> list[Recording]:
    """Convert another run's episodes to this run's origins and stages."""
    is_alike = theirs.describe_stages() == ours.describe_stages() or ours.takes_baseline
    bare = theirs if is_alike else replace(theirs, stages=ours.stages)
    bare.require_same_spaces(ours, source, "this environment")
    if theirs.action_repeat != ours.action_repeat:
        raise UsageError(f"{source} was recorded with action_repeat = {theirs.action_repeat}.")
    if not is_alike:
        recordings = [each.without_features(theirs).with_features(ours) for each in recordings]
    if not (shift := bare.origins - ours.origins).any():
        return recordings
    return [each._replace(frames=(each.frames + shift).astype(np.float32)) for each in recordings]
