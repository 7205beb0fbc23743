"""Reads episodes from a Minari dataset."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import TrimtabError, UsageError
from trimtab.spaces.interface import Interface
from trimtab.store.datasets.recordings import Recording

_SPACES = "observation_space", "action_space"
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, AssertionError


def data_folder(name: str) -> Path | None:
    """Return the folder that holds a dataset's files, or None if `name` is no such path."""
    folders = Path(name), Path(name, "data")
    return next((folder for folder in folders if (folder / "metadata.json").exists()), None)


def open_dataset(name: str) -> Any:
    """Open a dataset by its folder, or by its id on this machine. Nothing is downloaded."""
    try:
        import minari
    except ImportError:
        raise UsageError(
            f"There is no file {name}. If it is a Minari dataset, install the minari extra."
        ) from None
    try:
        folder = data_folder(name) or minari.storage.get_dataset_path(name) / "data"
        metadata = json.loads((folder / "metadata.json").read_bytes())
        # Without them, Minari would make the dataset's environment, which could run any code.
        if not all(isinstance(metadata.get(key), str) for key in _SPACES):
            raise UsageError(
                f"{name} does not state its spaces, and Minari would run the code that it names to "
                "find them. If you trust it, open it with minari.MinariDataset, and add "
                f"{' and '.join(_SPACES)} to its metadata.json, as minari.serialization."
                "serialize_space writes them."
            )
        return minari.MinariDataset(folder)
    except TrimtabError:
        raise
    except (OSError, ImportError, *_MALFORMED) as error:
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
        count = math.prod(interface.bounds.shape)
        raise UsageError(f"actions do not have {count} numbers") from None
    for step, index in np.argwhere(~interface.bounds.allows(actions)):
        raise UsageError(f"action[{index}] of step {step} is {actions[step, index]}, out of bounds")
    for step in np.flatnonzero(~np.isfinite(episode.rewards)):
        raise UsageError(f"the reward of step {step} is {episode.rewards[step]}")
    unit = interface.bounds.encode(actions)
    return Recording(frames, unit, np.asarray(episode.rewards), bool(episode.terminations[-1]))
