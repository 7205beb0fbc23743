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
from trimtab.core.types import Spec
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.layout import Layout
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import Field, nested, show
from trimtab.spaces.roster import Group, Roster
from trimtab.spaces.stage import FROM_ACTIONS, Stage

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
    stages: tuple[Stage, ...] = ()
    """What lies between the plant and the network. Their features follow a frame's numbers."""

    @classmethod
    def of_team(cls, members: Sequence[Member]) -> "Interface":
        sent = sum(member.interface.bounds.sent_size for member in members)
        bounds = Bounds((-1.0,) * sent, (1.0,) * sent, (sent,), "float32")
        team = cls((), bounds, 1, members[0].interface.action_repeat, tuple(members))
        return replace(team, fields=(Field((), (team.roster.frame_size,)),))

    def as_dict(self) -> dict[str, Any]:
        spaces = replace(self, stages=(), team=())
        own = asdict(spaces, dict_factory=lambda items: {k: v for k, v in items if k != "table"})
        team = [[name, group, agent.as_dict()] for name, group, agent in self.team]
        return own | {"team": team, "stages": [stage.as_dict() for stage in self.stages]}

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
    def has_state(self) -> bool:
        """Whether an action depends on earlier steps."""
        return self.stack > 1 or any(stage.sizes for stage in self.stages)

    @property
    def takes_baseline(self) -> bool:
        return any(stage.takes_baseline for stage in self.stages)

    @cached_property
    def fields_size(self) -> int:
        """The numbers that `encode` gives."""
        return sum(field.size for field in self.fields)

    @property
    def reading_size(self) -> int:
        """The numbers that a plant gives at each step: the fields, then any baseline's action."""
        return self.fields_size + self.action_size * self.takes_baseline

    @cached_property
    def added(self) -> int:
        """The features that stages add to a frame."""
        return sum(len(stage.sources) for stage in self.stages)

    @property
    def frame_size(self) -> int:
        return self.fields_size + self.added

    @property
    def features(self) -> slice:
        """Where a frame has the features of stages."""
        return slice(self.layout.all_numbers - self.added, self.layout.all_numbers)

    @cached_property
    def sources(self) -> np.ndarray:
        """For each number of a frame, the column that it is made of, or `FROM_ACTIONS`."""
        found, first = list(range(self.features.start)), self.layout.privileged
        for stage in self.stages:
            found += [n if n == FROM_ACTIONS else found[first + n] for n in stage.sources]
        return np.array(found, int)

    @property
    def last_action(self) -> slice:
        """Where a frame with features has the action that led to it."""
        return slice(self.features.start, self.features.start + self.action_size)

    @property
    def spans(self) -> list[tuple[Field, slice]]:
        """Each field, and its place in a reading."""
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

    def without_features(self, stacked: np.ndarray) -> np.ndarray:
        """Drop the features of stages from rows [N, ...] of one frame or several."""
        frames = stacked.reshape(len(stacked), -1, self.frame_size)
        return np.delete(frames, self.features, -1).reshape(len(stacked), -1)

    def decode(self, stacked: np.ndarray) -> Any:
        """A stack [..., D] with no pictures -> its newest observation, in the user's form."""
        frame = stacked[..., stacked.shape[-1] - self.frame_size :]
        return nested({field.path: field.decode(frame[..., span]) for field, span in self.spans})

    @cached_property
    def origins(self) -> np.ndarray:
        """[F] what was taken off each number of a frame."""
        parts = [field.raw(np.zeros(field.size)) for field in self.fields]
        return np.concatenate([*parts, np.zeros(self.added)])  # Like features, pixels have none.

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
        if (ours := self.describe_stages()) != (others_stages := other.describe_stages()):
            raise UsageError(
                f"{mine} keeps {ours or 'no state'}, but {theirs} has {others_stages or 'none'}. "
                "Give the same memory, residual, rate_limit and smoothness."
            )

    def describe_stages(self) -> str:
        """Return a text that differs wherever the stages would act differently."""
        return ", ".join(map(str, self.stages))

    def describe_fields(self) -> str:
        return "; ".join(map(str, self.fields))
