"""Finds the origin of a number that is far from zero, and tells tables from pictures."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trimtab.envs.pixels import has_picture_levels
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field

FAR = 2**18
"""At this many times its spread from zero, a number has about 50 values left in float32."""
NEAR = 10
"""A smaller number that barely moves is usually a body at rest, and needs no origin."""
FAINTEST = 8
"""A picture that spans fewer than this many of its 255 levels is nearly blank."""

Key = tuple[int, tuple[str | int, ...]]
"""A field's group of agents and its path."""


def columns(
    interface: Interface, frames: np.ndarray
) -> Iterator[tuple[str | int | None, int, Field, np.ndarray]]:
    """Yield each agent's name and group, with each of its fields and the values [N, size]."""
    each: list[tuple[Any, ...]] = [(None, 0, interface, frames)] if not interface.team else []
    for (name, group, agent), seat in zip(interface.team, interface.seat_numbers, strict=True):
        seats = interface.roster.seats(frames)[group]
        there = (seats.deciding + seats.moved)[:, seat] > 0
        each.append((name, group, agent, seats.observation[there, seat, -agent.frame_size :]))
    for name, group, agent, values in each:
        for field, span in agent.spans if len(values) else ():
            yield name, group, field, field.raw(values[:, span])


def with_origins(interface: Interface, sample: Callable[[Interface], np.ndarray]) -> Interface:
    """Give an origin to each number that float32 would round, judging by `sample`'s frames."""
    # Seen in float32, such a number seems constant. Its digits show once an origin is taken off.
    tentative = _shifted(interface, sample(interface), _is_steady)
    if not has_origins(tentative):
        return interface
    return _shifted(interface, sample(tentative), _loses_digits, tentative)


def has_origins(interface: Interface) -> bool:
    return any(field.origin for agent in interface.each for field in agent.fields)


def has_doubtful_pictures(interface: Interface) -> bool:
    return any(_is_doubtful(field) for agent in interface.each for field in agent.fields)


def _is_doubtful(field: Field) -> bool:
    return bool(field.camera and not has_picture_levels(*field.camera.levels))


def without_blank_pictures(interface: Interface, frames: np.ndarray) -> Interface:
    """Read an array that fills little of its bounds as a table, since pixels would round it."""
    blank = {
        (group, field.path)
        for _, group, field, values in columns(interface, frames)
        if _is_doubtful(field) and np.ptp(values) < FAINTEST
    }
    return _changed(interface, lambda key, f: replace(f, camera=None) if key in blank else f)


def _shifted(
    interface: Interface,
    frames: np.ndarray,
    needs_one: Callable[[np.ndarray], np.ndarray],
    encoded_by: Interface | None = None,
) -> Interface:
    def shared(key: Key) -> Key:
        """Give both goals one key, as hindsight swaps them and so needs one origin."""
        return (key[0], ("desired_goal",)) if key[1] == ("achieved_goal",) else key

    seen = defaultdict(list)
    for _, group, field, values in columns(encoded_by or interface, frames):
        if not (field.choices or field.camera):
            seen[shared((group, field.path)), field.size].append(values)

    def shift(key: Key, field: Field) -> Field:
        if not (parts := seen.get((shared(key), field.size))):
            return field
        values = np.concatenate(parts)
        origin = np.where(needs_one(values), np.median(values, 0), 0)
        return replace(field, origin=tuple(origin.tolist()) if origin.any() else ())

    return _changed(interface, shift)


def _spread(values: np.ndarray) -> np.ndarray:
    """Return the spread of most of the values [N, size], so that a dropout does not count."""
    return np.quantile(abs(values - np.median(values, 0)), 0.65, axis=0)


def _is_steady(values: np.ndarray) -> np.ndarray:
    return abs(np.median(values, 0)) > np.maximum(FAR * _spread(values), NEAR)


def _loses_digits(values: np.ndarray) -> np.ndarray:
    size = abs(np.median(values, 0))
    # An origin is a guess for a number that has not moved: it may be a placeholder, such as 1e30.
    moves = (_spread(values) > 1e-14 * size) | ((size > 1e5) & (size < 1e15))
    return _is_steady(values) & moves & (values != values.astype(np.float32)).any(0)


def _changed(interface: Interface, change: Callable[[Key, Field], Field]) -> Interface:
    def one(group: int, agent: Interface) -> Interface:
        return replace(agent, fields=tuple(change((group, f.path), f) for f in agent.fields))

    if not interface.team:
        return one(0, interface)
    members = [m._replace(interface=one(m.group, m.interface)) for m in interface.team]
    return Interface.of_team(members)
