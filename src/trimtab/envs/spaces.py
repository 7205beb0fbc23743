"""Turns Gymnasium's spaces into an `Interface`, refusing those that cannot be learned."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.errors import UsageError
from trimtab.core.interface import Bounds, Field

UNBOUNDED = 1e10
"""Simulators write this, or more, for "no limit"."""


def observation_fields(space: Any) -> tuple[Field, ...]:
    """The arrays in an observation, with dict keys sorted so that their order does not matter."""
    fields = tuple(field for field in _walk(space, ()) if field.size)
    if not fields:
        raise UsageError(f"The observation space {space} is empty.")
    return fields


def action_bounds(
    space: Any, low: tuple[float, ...] | None = None, high: tuple[float, ...] | None = None
) -> Bounds:
    """The space's bounds, narrowed by the user's `low` and `high`."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UsageError(
            f"The actions are {space}, but this algorithm needs continuous ones (a Box). "
            "Discrete actions are the job of wolpertinger, which this version does not have."
        )
    if not isinstance(space, spaces.Box) or space.dtype is None or space.dtype.kind != "f":
        raise UsageError(f"The action space should be a Box of floats, got {space}.")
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
    return Bounds(tuple(lows.tolist()), tuple(highs.tolist()), space.shape, space.dtype.name)


def _override(own: np.ndarray, given: tuple[float, ...] | None, name: str) -> np.ndarray:
    if given is None:
        return own
    if len(given) not in (1, own.size):
        raise UsageError(f"{name} needs one number or {own.size}, got {len(given)}.")
    return np.broadcast_to(np.array(given, own.dtype), own.shape)


def _walk(space: Any, path: tuple[str | int, ...]) -> Iterator[Field]:
    match space:
        case spaces.Dict():
            for key in sorted(space.spaces, key=str):
                yield from _walk(space[key], (*path, key))
        case spaces.Tuple():
            for index, part in enumerate(space.spaces):
                yield from _walk(part, (*path, index))
        case spaces.Discrete():
            yield Field(path, (), (int(space.n),), (int(space.start),))
        case spaces.MultiDiscrete():
            choices, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            yield Field(path, space.shape, tuple(choices), tuple(starts))
        case spaces.Box() if _is_picture(space):
            raise UsageError(
                f"{Field(path, ()).name} looks like a picture ({space}), and this version learns "
                "from vectors only. Reduce it to features in a wrapper."
            )
        case spaces.Box() | spaces.MultiBinary():
            yield Field(path, tuple(int(length) for length in space.shape))
        case _:
            raise UsageError(
                f"{Field(path, ()).name} has the space {space!r}. Observations may be Box, "
                "Discrete, MultiDiscrete or MultiBinary, nested in Dict and Tuple."
            )


def _is_picture(space: spaces.Box) -> bool:
    return space.dtype == np.uint8 and sum(length >= 16 for length in space.shape) >= 2
