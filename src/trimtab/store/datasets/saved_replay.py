"""The replay that a run has saved, as episodes."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.files import reading
from trimtab.core.types import Transition
from trimtab.policy.file import stored_interface
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import Checkpoint, stored_reading
from trimtab.store.datasets.recordings import Recording, adopted


def saved_interface(folder: Path) -> Interface:
    interface = stored_reading(folder)
    if not (Checkpoint(folder / "checkpoint").exists() and interface):
        raise UsageError(f"{folder} is no run of one seed with a checkpoint.")
    if interface.team:
        raise UsageError(f"{folder} has several agents, whose checkpoint cannot be read back.")
    if isinstance(interface.bounds, Choices):  # Only the policy file holds their table.
        return replace(interface, bounds=stored_interface(folder).bounds)
    return interface


def saved_rows(folder: Path) -> tuple[Transition, Interface]:
    """Return the rows [N, ...] of one environment after another's, oldest first."""
    checkpoint, interface = Checkpoint(folder / "checkpoint"), saved_interface(folder)
    if not (arrays := checkpoint.read_rows()):
        raise UsageError(f"{folder} has no replay. PPO and offline runs keep none.")
    with reading(checkpoint.folder):
        is_real = arrays["position"].T >= 0
        fields = {k: arrays[k].swapaxes(0, 1)[is_real] for k in Transition._fields if k in arrays}
        rows = Transition(**fields)
    # An episode may end with no flag: it is still running, or its simulator failed.
    column = np.nonzero(is_real)[0]
    goes_on = np.append((np.diff(rows.position) == 1) & (np.diff(column) == 0), False)
    return rows._replace(truncated=rows.truncated | ~(goes_on | rows.terminated)), interface


def read_replay(folder: Path, interface: Interface) -> list[Recording]:
    """Return the episodes in the replay of a run, or of each of its seeds."""
    if seeds := sorted(folder.glob("seed-*")):
        return [each for seed in seeds for each in read_replay(seed, interface)]
    rows, theirs = saved_rows(folder)
    stops = np.flatnonzero(rows.terminated | rows.truncated) + 1
    episodes = [
        Recording.of_rows(Transition._make(field[start:stop] for field in rows), theirs)
        for start, stop in pairwise([0, *stops.tolist()])
    ]
    return adopted(episodes, theirs, interface, str(folder))
