"""Turns Gymnasium's spaces into an `Interface`, refusing those that cannot be learned."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trimtab.core.errors import UsageError
from trimtab.envs.pixels import Pixels
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.interface import MOST_ACTIONS, Actions
from trimtab.spaces.mixed import MOST_OPTIONS, Mixed, Part
from trimtab.spaces.observations import Field

UNBOUNDED = 1e10
"""Simulators write this, or more, for "no limit"."""
MOST_ONE_HOT = 100
"""The most discrete actions that can do without embeddings."""
Keys = tuple[str | int, ...]
_DISCRETE = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def observation_fields(
    space: Any, pixels: Pixels, privileged: Sequence[str], known: Sequence[Field] = ()
) -> tuple[Field, ...]:
    """Return the arrays in an observation, in the order of a `Layout` and else by sorted keys.

    An array that is among the `known` keeps its origin, and stays a picture or numbers.
    """
    by_place = {(field.path, field.shape): field for field in known if not field.choices}
    found = (_field(path, leaf, pixels, by_place) for path, leaf in _leaves(space))
    fields = [replace(f, privileged=any(map(f.is_under, privileged))) for f in found if f.size]
    if all(field.privileged for field in fields):
        raise UsageError(f"The observation space {space} leaves the policy nothing to see.")
    for field in fields:
        if field.privileged and field.camera:
            raise UsageError(f"{field.name} is a picture, and only numbers can be privileged.")
    return tuple(sorted(fields, key=lambda field: (bool(field.camera), not field.privileged)))


class ActionTable(NamedTuple):
    """Says that the learner takes a finite set of actions, and brings a file's rows, if any."""

    rows: np.ndarray | None
    file: str
    setting: str | None = None
    """The setting that named the file, where that is known."""
    others: tuple[np.ndarray, ...] = ()
    """Further ways to read the file, among which the space may decide."""
    doubt: str = ""
    """The error to give if the space fits several readings. If empty, the first is taken."""
    notices: Mapping[tuple[int, ...], str] = {}
    """What was understood of the file, by the shape of each reading."""


def action_set(
    space: Any,
    table: ActionTable | None,
    low: tuple[float, ...] | None,
    high: tuple[float, ...] | None,
) -> Actions:
    is_discrete = isinstance(space, spaces.Discrete)
    if table is None and isinstance(space, (*_DISCRETE, spaces.Dict, spaces.Tuple)):
        return _mixed(space, low, high)
    if table is None or (table.rows is None and not is_discrete):
        return action_bounds(space, low, high)
    if low or high:
        raise UsageError("action_low and action_high do not apply to a list of actions.")
    fitting = "embeddings" if is_discrete else "allowed_actions"
    if table.setting not in (None, fitting):
        raise UsageError(f"The actions are {space}, so the file belongs in {fitting}.")
    found, refusals = [], []
    for rows in table.rows, *table.others:
        try:
            found.append((_embedded if is_discrete else _allowed)(space, table._replace(rows=rows)))
        except UsageError as error:
            refusals.append(f"{error} {table.doubt}".strip())
    if not found or (len(found) > 1 and table.doubt):
        raise UsageError(table.doubt if found else refusals[0])
    return found[0]


def _mixed(space: Any, low: tuple[float, ...] | None, high: tuple[float, ...] | None) -> Mixed:
    if low or high:
        raise UsageError(f"action_low and action_high apply to a Box, not to {space}.")
    mixed = Mixed(tuple(_part(path, leaf) for path, leaf in _leaves(space)))
    if not mixed.parts or mixed.shape[0] > MOST_ACTIONS:
        raise UsageError(f"An action needs from 1 to {MOST_ACTIONS:,} numbers, got {space}.")
    if mixed.groups.size > MOST_OPTIONS:
        raise UsageError(
            f"Discrete actions are limited to {MOST_OPTIONS} options in all, got {space}. "
            "For a larger Discrete space use wolpertinger."
        )
    return mixed


def _leaves(space: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield the spaces nested in Dicts and Tuples with their paths, in the order of sorted keys."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from _leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, index))
    else:
        yield path, space


def _part(path: Keys, space: Any) -> Part:
    if isinstance(space, spaces.Discrete):
        ends: Any = space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        ends = space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        ends = 0, 1
    else:
        return Part(path, action_bounds(space), False)
    shape = tuple(map(int, space.shape))
    low, high = (tuple((np.zeros(shape) + end).ravel().tolist()) for end in ends)
    return Part(path, Bounds(low, high, shape, np.dtype(space.dtype).name), True)


def _embedded(space: Any, table: ActionTable) -> Choices:
    count = int(space.n)
    if table.rows is None and count > MOST_ONE_HOT:
        raise UsageError(f"{count:,} actions need embeddings: a file with a vector for each.")
    rows = np.eye(count) if table.rows is None else table.rows
    if len(rows) != count:
        fault = "extra" if len(rows) > count else "missing"
        first = f"row {min(len(rows), count)} (from 0) is {fault}"
        raise UsageError(f"{table.file} has {len(rows):,} rows for {count:,} actions: {first}.")
    return Choices.of(rows, int(space.start), (), space.dtype.name)


def _allowed(space: Any, table: ActionTable) -> Choices:
    if not isinstance(space, spaces.Box) or table.rows is None or space.dtype is None:
        raise UsageError(f"allowed_actions needs a Box of actions, got {space}.")
    if (width := table.rows.shape[1]) != space.low.size:
        raise UsageError(f"{table.file} has {width} numbers a row, and an action {space.low.size}.")
    rows = table.rows.astype(space.dtype)
    changed = ~np.isclose(rows, table.rows, rtol=1e-3)
    outside = (rows < space.low.ravel()) | (rows > space.high.ravel())
    for row, index in np.argwhere(changed | outside):
        value = table.rows[row, index]
        raise UsageError(f"{table.file}, row {row} (from 0): {value:g} does not fit {space}.")
    return Choices.of(rows, None, space.shape, space.dtype.name)


def declared_range(space: Any, fields: Sequence[Field]) -> np.ndarray:
    """Return the lowest and highest value [2, F] that the space allows for each number."""
    parts = []
    for field in fields:
        part: Any = None if field.mask else reduce(getitem, field.path, space)
        is_box = isinstance(part, spaces.Box) and not field.camera
        ends = (part.low.ravel(), part.high.ravel()) if is_box else ([-np.inf], [np.inf])
        parts.append(np.broadcast_to(np.array(ends, float), (2, field.size)))
    return np.hstack(parts)


def is_unbounded(space: Any) -> bool:
    return isinstance(space, spaces.Box) and abs(np.r_[space.low, space.high]).min() >= UNBOUNDED


def action_bounds(
    space: Any, low: tuple[float, ...] | None = None, high: tuple[float, ...] | None = None
) -> Bounds:
    """Return the space's bounds, narrowed by the user's `low` and `high`."""
    if isinstance(space, _DISCRETE):
        raise UsageError(f"The actions are {space}, which auto, sac and ppo take.")
    if not isinstance(space, spaces.Box) or space.dtype is None or space.dtype.kind not in "fiu":
        raise UsageError(
            f"The action space is {space}. It may be a Box of floats or integers, Discrete, "
            "MultiDiscrete or MultiBinary, nested in Dict and Tuple."
        )
    if (size := space.low.size) > MOST_ACTIONS:
        raise UsageError(f"An action is limited to {MOST_ACTIONS:,} numbers, got {size:,}.")
    lowest, highest = space.low.ravel(), space.high.ravel()
    lows, highs = _override(lowest, low, "action_low"), _override(highest, high, "action_high")
    for index, (least, most) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
        if not max(abs(least), abs(most)) < UNBOUNDED:
            raise UsageError(
                f"Action dimension {index} has the bounds [{least:g}, {most:g}], which are too "
                "wide to scale a policy to. Give real limits with action_low and action_high."
            )
        if not lowest[index] <= least <= most <= highest[index]:
            raise UsageError(
                f"action_low and action_high give dimension {index} the range [{least:g}, "
                f"{most:g}], which is not within its own, [{lowest[index]:g}, {highest[index]:g}]."
            )
    if (lows == highs).all():
        raise UsageError("Every action has equal bounds, so a policy would have nothing to choose.")
    low, high = (tuple(map(float, ends)) for ends in (lows, highs))
    return Bounds(low, high, space.shape, space.dtype.name)


def _override(declared: np.ndarray, given: tuple[float, ...] | None, name: str) -> np.ndarray:
    if given is None:
        return declared
    if len(given) not in (1, declared.size):
        raise UsageError(f"{name} needs one number or {declared.size}, got {len(given)}.")
    is_whole = declared.dtype.kind != "f"
    if is_whole and not all(float(number).is_integer() for number in given):
        raise UsageError(f"The actions are whole numbers, so {name} must be too, got {given}.")
    return np.broadcast_to(np.array(given, float if is_whole else declared.dtype), declared.shape)


def _field(path: Keys, space: Any, pixels: Pixels, known: dict[Any, Field]) -> Field:
    match space:
        case spaces.Discrete():
            return Field(path, (), (int(space.n),), (int(space.start),))
        case spaces.MultiDiscrete():
            choices, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            return Field(path, space.shape, tuple(choices), tuple(starts))
        case spaces.Box():
            like = known.get((path, space.shape))
            camera = pixels.camera(space, Field(path, ()).name, bool(like.camera) if like else None)
            shape = tuple(map(int, space.shape))
            return Field(path, shape, camera=camera, origin=like.origin if like else ())
        case spaces.MultiBinary():
            return Field(path, tuple(int(length) for length in space.shape))
        case _:
            raise UsageError(
                f"{Field(path, ()).name} has the space {space!r}. Observations may be Box, "
                "Discrete, MultiDiscrete or MultiBinary, nested in Dict and Tuple."
            )
