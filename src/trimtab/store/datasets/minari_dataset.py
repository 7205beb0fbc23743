"""Episodes from a Minari dataset."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import TrimtabError, UsageError
from trimtab.spaces.interface import Interface
from trimtab.store.datasets.recordings import Recording


def data_folder(name: str) -> Path | None:
    """Where the files are, if the name is a dataset's folder."""
    folders = Path(name), Path(name, "data")
    return next((folder for folder in folders if (folder / "metadata.json").exists()), None)


def open_dataset(name: str) -> Any:
    """`name` is a folder, or the id of a dataset on this machine. Nothing is downloaded."""
    try:
        import minari
    except ImportError:
        raise UsageError(
            f"There is no file {name}. If it is a Minari dataset, install the minari extra."
        ) from None
    try:
        folder = data_folder(name)
        return minari.MinariDataset(folder) if folder else minari.load_dataset(name)
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(
            f"{name} is no file, and no Minari dataset that opens here ({error})."
        ) from None


def read_dataset(name: str, interface: Interface) -> list[Recording]:
    dataset = open_dataset(name)
    if interface.action_repeat > 1:
        raise UsageError(f"{name} has an action for every step, so action_repeat must be 1.")
    recordings = []
    for episode in dataset.iterate_episodes():
        try:
            recordings += [_recording(episode, interface)] if len(episode.rewards) else []
        except TrimtabError as error:
            raise UsageError(f"{name}, episode {episode.id}: {error}.") from None
    return recordings


def _recording(episode: Any, interface: Interface) -> Recording:
    steps = len(episode.rewards)
    frames = interface.encode(episode.observations, (steps + 1,), "step")
    try:
        actions = interface.bounds.flat(episode.actions, (steps,))
    except (TypeError, ValueError, LookupError):
        raise UsageError(
            f"actions do not have {math.prod(interface.bounds.shape)} numbers"
        ) from None
    for step, index in np.argwhere(~interface.bounds.allows(actions)):
        raise UsageError(f"action[{index}] of step {step} is {actions[step, index]}, out of bounds")
    for step in np.flatnonzero(~np.isfinite(episode.rewards)):
        raise UsageError(f"the reward of step {step} is {episode.rewards[step]}")
    unit = interface.bounds.encode(actions)
    return Recording(frames, unit, np.asarray(episode.rewards), bool(episode.terminations[-1]))
