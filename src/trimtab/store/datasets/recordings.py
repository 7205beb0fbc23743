"""Whole episodes in a file: the elite archive, and a run's copy of what it was given."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.types import Transition
from trimtab.spaces.interface import Interface
from trimtab.store.files import load_tensors, save_tensors

ELITE = "elite.safetensors"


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
        """From frames as the environment gives them, to those of an interface with a control."""
        if not interface.control:
            return self
        numbers = self.frames[:, interface.layout.privileged :]
        features = interface.control.unrolled(numbers, self.actions)
        return self._replace(frames=np.hstack([self.frames, features]))

    def rows(self, interface: Interface, info: int = 0) -> Transition:
        """As replay stores them. It has none of the `info` numbers that a row keeps."""
        position = np.arange(len(self.actions), dtype=np.int32)
        last = position == position[-1]
        history = np.arange(len(self.frames))[:, None] + np.arange(1 - interface.stack, 1)
        numbers, pixels = np.hsplit(self.frames, [interface.layout.all_numbers])
        stacks = np.hstack(numbers[np.maximum(history, 0).T]).astype(np.float32)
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


def save_recordings(path: Path, recordings: Sequence[Recording], interface: Interface) -> None:
    frames, actions, rewards, terminated = zip(*recordings, strict=True)
    steps = {"frames": frames, "actions": actions, "rewards": rewards}
    arrays = {name: np.concatenate(parts, dtype=np.float32) for name, parts in steps.items()}
    arrays |= {"lengths": np.array(list(map(len, rewards))), "terminated": np.array(terminated)}
    save_tensors(path, "episodes", arrays, {"interface": interface.as_dict()})


def load_recordings(path: Path, interface: Interface) -> list[Recording]:
    """From an archive, or from that of a run folder or of each of its seeds."""
    if path.is_dir():
        files = [*path.glob(ELITE), *sorted(path.glob(f"seed-*/{ELITE}"))]
        if not files:
            raise UsageError(f"{path} has no {ELITE}. A run writes one if elite.episodes is set.")
        return [each for file in files for each in load_recordings(file, interface)]
    arrays, header = load_tensors(path, "episodes")
    theirs = Interface.from_dict(header["interface"])
    theirs.require_same_spaces(interface, str(path), "this environment")
    if theirs.action_repeat != interface.action_repeat:
        raise UsageError(f"{path} was recorded with action_repeat = {theirs.action_repeat}.")
    lengths = arrays["lengths"]
    moved = (arrays["frames"] + (theirs.origins - interface.origins)).astype(np.float32)
    frames = np.split(moved, np.cumsum(lengths + 1)[:-1])
    starts = np.cumsum(lengths)[:-1]
    actions, rewards = np.split(arrays["actions"], starts), np.split(arrays["rewards"], starts)
    return list(map(Recording, frames, actions, rewards, arrays["terminated"].tolist()))
