"""Episodes from a controller's CSV log, in the environment's own units.

A row holds an observation, the action taken on it, and the reward and flags that followed.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field
from trimtab.store.datasets.recordings import Recording
from trimtab.store.datasets.table import Table

Names = list[list[str]]
"""For each number, the names that its column may have."""


def read_log(
    path: Path,
    interface: Interface,
    observation_columns: Sequence[str] = (),
    action_columns: Sequence[str] = (),
    reward_column: str = "reward",
) -> list[Recording]:
    if interface.layout.pictures:
        raise UsageError(f"A log such as {path} cannot hold pictures. Use a Minari dataset.")
    usual = [names for field in interface.fields for names in _field_names(field)]
    observed = _chosen(observation_columns, usual, "observation_columns")
    usual = _numbered(["action", "act"], math.prod(interface.bounds.shape))
    acted = _chosen(action_columns, usual, "action_columns")
    try:
        table = Table(path, [*observed[0], *acted[0], reward_column])
    except LookupError:
        raise UsageError(
            f"{path} has no header. It needs a line that names its columns, such as: "
            + ",".join(names[0] for names in [*observed, *acted, [reward_column]])
        ) from None
    frames = _frames(table, observed, interface)
    actions = _columns(table, acted, "action_columns")
    rewards = _columns(table, [[reward_column]], "reward_column")[:, 0]
    # A row with no action at all holds only the final observation of its episode.
    steps = ~np.isnan(actions).all(1)
    for row, index in np.argwhere(steps[:, None] & ~interface.bounds.allows(actions)):
        wanted = interface.bounds.describe_range(index)
        value = "empty" if np.isnan(actions[row, index]) else f"{actions[row, index]:g}"
        raise table.error(row, f"{acted[index][0]} is {value}, not {wanted}")
    successors = [[f"next {name}" for name in names] for names in observed]
    has_next = table.find(successors[0]) is not None
    following = _frames(table, successors, interface, steps) if has_next else None

    terminated, starts = _episodes(table, steps, frames, following)
    recordings = []
    for start, stop in pairwise(starts):
        last, seen = stop - 1, frames[start:stop]
        if steps[last] and following is not None:
            seen = np.concatenate([seen, following[last:stop]])
        elif steps[last] and terminated[last]:  # What follows is worth 0, whatever it looks like.
            seen = np.concatenate([seen, seen[-1:]])
        taken = slice(start, start + len(seen) - 1)
        for row in np.flatnonzero(np.isnan(rewards[taken])):
            raise table.error(start + row, f"{reward_column} is empty")
        if len(seen) > 1:
            unit, ended = interface.bounds.encode(actions[taken]), terminated[start:stop].any()
            recordings.append(Recording(seen, unit, rewards[taken], bool(ended)))
    return recordings


def _episodes(
    table: Table, steps: np.ndarray, frames: np.ndarray, following: np.ndarray | None
) -> tuple[np.ndarray, list[int]]:
    """Each row's termination flag, and the rows at which episodes start or the table ends."""
    if table.find(["done"]) is not None and table.find(["terminated", "truncated"]) is None:
        raise UsageError(
            f"{table.path} has a column done, which could mean two things. Name it terminated if "
            "nothing can follow, or truncated if time ran out."
        )
    terminated, truncated = (_flags(table, name) for name in ("terminated", "truncated"))
    ends = (terminated | truncated)[:-1] & steps[1:] | ~steps[:-1]
    if following is not None:
        ends |= steps[:-1] & (following[:-1] != frames[1:]).any(1)
    if (column := table.find(["episode", "episode id"])) is not None:
        # Merged cells leave a label on its first row only.
        labels = np.array(table.texts(column), str)
        labels = labels[np.maximum.accumulate(np.arange(len(table)) * (labels != ""))]
        ends |= labels[1:] != labels[:-1]
    if (clock := table.find(["time", "step"])) is not None:
        times = table.times(clock)
        for row in np.flatnonzero(np.isnan(times)) if column is None else ():
            raise table.error(
                row,
                f"{table.header[clock]} is {table.texts(clock)[row]!r}, which is no number, "
                "h:mm:ss or ISO date. Add a column episode, to say where episodes start",
            )
        changes = np.diff(times)
        if (changes < 0).sum() > max((changes >= 0).sum(), 1):
            raise UsageError(f"{table.path} has the newest row first. Sort it by rising time.")
        ends |= changes < 0  # A clock that goes back marks a new trial.
    return terminated, [0, *(np.flatnonzero(ends) + 1).tolist(), len(table)] if len(table) else []


def _flags(table: Table, name: str) -> np.ndarray:
    column = table.find([name])
    values = np.zeros(len(table)) if column is None else np.nan_to_num(table.numbers(column))
    for row in np.flatnonzero(~np.isin(values, (0, 1))):
        raise table.error(row, f"{name} is {values[row]:g}, not 0 or 1")
    return values == 1


def _frames(
    table: Table, names: Names, interface: Interface, needed: np.ndarray | bool = True
) -> np.ndarray:
    numbers, parts, start = _columns(table, names, "observation_columns"), [], 0
    for row, index in np.argwhere(np.isnan(numbers) & np.reshape(needed, (-1, 1))):
        raise table.error(row, f"{names[index][0]} is empty")
    for field in interface.fields:
        values = numbers[:, start : (start := start + math.prod(field.shape))]
        parts.append(field.one_hot(values) if field.choices else field.from_origin(values))
        if field.choices:
            for row in np.flatnonzero((parts[-1].sum(1) != len(field.choices)) & needed):
                raise table.error(row, f"{field.name} is not one of its choices")
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _columns(table: Table, wanted: Names, setting: str) -> np.ndarray:
    columns = []
    for names in wanted:
        if (column := table.find(names)) is None:
            raise UsageError(
                f"{table.path} has no column {names[0]}, only {', '.join(table.header)}. "
                f"Rename one, or give its name in demonstrations.{setting}."
            )
        columns.append(table.numbers(column))
    return np.stack(columns, axis=1)


def _chosen(given: Sequence[str], usual: Names, setting: str) -> Names:
    if given and len(given) != len(usual):
        raise UsageError(f"demonstrations.{setting} needs {len(usual)} names, got {len(given)}.")
    return [[name] for name in given] or usual


def _field_names(field: Field) -> Names:
    path = ".".join(map(str, field.path))
    stems = [path] if path and not path[0].isdigit() else []
    stems += [f"{prefix}.{path}".rstrip(".") for prefix in ("observation", "obs")]
    return _numbered(stems, math.prod(field.shape))


def _numbered(stems: list[str], count: int) -> Names:
    bare = stems if count == 1 else []
    return [[*bare, *(f"{stem}_{index}" for stem in stems)] for index in range(count)]
