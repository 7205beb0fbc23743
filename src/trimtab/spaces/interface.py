"""How an environment's observations and actions map to the flat arrays that learners see.

The policy file carries this mapping, so it needs nothing but NumPy.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.stored import from_json, typed
from trimtab.core.types import Array, Spec, namespace
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.control import Control
from trimtab.spaces.layout import Layout
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import Field, nested, show
from trimtab.spaces.roster import Group, Roster

MOST_OBSERVED, MOST_ACTIONS, MOST_AGENTS = 2**24, 10_000, 1_000
"""The first two count numbers: in all agents' stacked observations, and in one action."""

Actions = Bounds | Choices | Mixed


class Member(NamedTuple):
    name: str | int
    group: int
    interface: "Interface"


@dataclass(frozen=True)
class Interface:
    """What a policy takes and gives."""

    fields: tuple[Field, ...]
    bounds: Actions
    stack: int = 1
    action_repeat: int = 1
    team: tuple[Member, ...] = ()
    """Its agents, by group. A team's one field is a `Roster`'s frame."""
    control: Control | None = None
    """Its features end a frame. `encode` gives what comes before them."""

    @classmethod
    def of_team(cls, members: Sequence[Member]) -> "Interface":
        sent = sum(member.interface.bounds.sent_size for member in members)
        bounds = Bounds((-1.0,) * sent, (1.0,) * sent, (sent,), "float32")
        team = cls((), bounds, 1, members[0].interface.action_repeat, tuple(members))
        return replace(team, fields=(Field((), (team.roster.frame_size,)),))

    @classmethod
    def from_dict(cls, stored: dict[str, Any], table: Array = None) -> "Interface":
        """The inverse of `as_dict`, after a trip through JSON. `table` is that of `Choices`."""
        if members := stored.get("team"):
            return cls.of_team([
                Member(typed(str | int, name), typed(int, group), cls.from_dict(agent, table))
                for name, group, agent in members
            ])  # fmt: skip
        actions = stored["bounds"]
        bounds: Actions
        if "low" in actions:
            bounds = from_json(Bounds, actions)
        elif "parts" in actions:
            bounds = from_json(Mixed, actions)
        else:
            bounds = from_json(Choices, actions, table=table)
        rest = {key: stored[key] for key in ("fields", "stack", "action_repeat")}
        control = stored.get("control") and from_json(Control, stored["control"])
        return from_json(cls, rest, bounds=bounds, control=control or None)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda items: {k: v for k, v in items if k != "table"})

    @cached_property
    def roster(self) -> Roster:
        groups = []
        for _, (first, *others) in groupby(self.team, lambda member: member.group):
            agent = first.interface
            groups.append(Group(1 + len(others), agent.observation_size, agent.action_size))
        return Roster(tuple(groups))

    @cached_property
    def seat_numbers(self) -> list[int]:
        """Each member's place in its group."""
        groups = [member.group for member in self.team]
        return [index - groups.index(group) for index, group in enumerate(groups)]

    @property
    def each(self) -> list["Interface"]:
        """That of each agent, even if there is one."""
        return [member.interface for member in self.team] or [self]

    @cached_property
    def layout(self) -> Layout:
        privileged = sum(field.size for field in self.fields if field.privileged)
        numbers = sum(field.size for field in self.fields if not field.camera)
        pictures = tuple(field.camera.output for field in self.fields if field.camera)
        return Layout(self.stack, privileged, numbers + self.added - privileged, pictures)

    @property
    def public(self) -> "Interface":
        """What a policy needs of it."""
        if self.team:
            return self.of_team([m._replace(interface=m.interface.public) for m in self.team])
        return replace(self, fields=tuple(f for f in self.fields if not f.privileged))

    @property
    def added(self) -> int:
        """The numbers of a frame that are not the environment's."""
        return self.control.size if self.control else 0

    @property
    def frame_size(self) -> int:
        return sum(field.size for field in self.fields) + self.added

    @property
    def last_action(self) -> slice:
        """Where a frame has the action that led to it, if there is a `control`."""
        start = self.frame_size - self.added
        return slice(start, start + self.action_size)

    @property
    def spans(self) -> list[tuple[Field, slice]]:
        """Each field, and its place in a frame."""
        stops = accumulate(field.size for field in self.fields)
        return [(f, slice(stop - f.size, stop)) for f, stop in zip(self.fields, stops, strict=True)]

    @property
    def observation_size(self) -> int:
        return self.frame_size * self.stack

    @property
    def action_size(self) -> int:
        return self.bounds.size

    @property
    def choices(self) -> tuple[int, ...]:
        """The options of each discrete choice, whose scores end a learner's action."""
        return self.bounds.groups.counts if isinstance(self.bounds, Mixed) else ()

    def spec(self, envs: int = 1, gaps: bool = False) -> Spec:
        return Spec(self.observation_size, self.action_size, envs, gaps, choices=self.choices)

    def encode(
        self, observation: Any, lead: tuple[int, ...] = (), axis: str = "environment"
    ) -> np.ndarray:
        """An observation, or a batch with the leading axes `lead`, as frames [*lead, size]."""
        if len(self.fields) == 1:
            return self.fields[0].encode(observation, lead, axis)
        parts = [field.encode(observation, lead, axis) for field in self.fields]
        return np.concatenate(parts, axis=-1)

    def encode_many(self, observations: Any) -> np.ndarray:
        """[N, size], where N is the first axis of the observations' arrays."""
        first = next(field for field in self.fields if field.constant is None).find(observations)
        count = len(first) if getattr(first, "ndim", hasattr(first, "__len__")) else 1
        if not count:
            raise UsageError("the batch is empty")
        return self.encode(observations, (count,), "row")

    def decode(self, stacked: np.ndarray) -> Any:
        """A stack [..., D] with no pictures -> its newest observation, in the user's form."""
        frame = stacked[..., stacked.shape[-1] - self.frame_size :]
        return nested({field.path: field.decode(frame[..., span]) for field, span in self.spans})

    @cached_property
    def origins(self) -> np.ndarray:
        """[F] what was taken off each number of a frame."""
        parts = [field.raw(np.zeros(field.size)) for field in self.fields]
        return np.concatenate([*parts, np.zeros(self.added)])

    def first(self, frame: Array) -> Array:
        """The stack [..., D] at an episode's start: its first frame, repeated."""
        return namespace(frame).concatenate([frame] * self.stack, axis=-1)

    def push(self, stacked: Array, frame: Array) -> Array:
        """The stack [..., D] after a new frame, oldest first."""
        if self.stack == 1:
            return frame
        return namespace(frame).concatenate([stacked[..., frame.shape[-1] :], frame], axis=-1)

    def require_same_spaces(self, other: "Interface", mine: str, theirs: str) -> None:
        names, others = ([member.name for member in side.team] for side in (self, other))
        if names != others:
            raise UsageError(
                f"{mine} is for {show(names or 'one agent')}, "
                f"but {theirs} has {show(others or 'one agent')}."
            )
        for (name, _, agent), member in zip(self.team, other.team, strict=True):
            agent.require_same_spaces(member.interface, f"{mine} for {name}", theirs)
        if self.fields != other.fields:
            taken, given = self.describe_fields(), other.describe_fields()
            raise UsageError(f"{mine} takes {taken}, but {theirs} has {given}.")
        if not self.bounds.matches(other.bounds):
            raise UsageError(
                f"{mine} gives actions in {self.bounds}, but {theirs} has {other.bounds}."
            )
        if self.control != other.control:
            raise UsageError(
                f"{mine} keeps {self.control or 'no state'}, but {theirs} has "
                f"{other.control or 'none'}. Give the same memory, residual, rate_limit and "
                "smoothness."
            )

    def describe_fields(self) -> str:
        return "; ".join(map(str, self.fields))
