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
from trimtab.core.types import Array, Spec
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.groups import Groups
from trimtab.spaces.layout import Layout
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.observations import Field, nested, show
from trimtab.spaces.roster import Group, Roster
from trimtab.spaces.stage import FROM_ACTIONS, Stage

MOST_OBSERVED, MOST_ACTIONS, MOST_AGENTS = 2**24, 10_000, 1_000
"""Limits on the numbers in all stacked observations, on those in one action, and on agents."""

Actions = Bounds | Choices | Mixed


class Member(NamedTuple):
    name: str | int
    group: int
    interface: "Interface"


@dataclass(frozen=True)
class Interface:
    """The observations that a policy takes, its stages, and the actions that it gives."""

    fields: tuple[Field, ...]
    bounds: Actions
    stack: int = 1
    action_repeat: int = 1
    team: tuple[Member, ...] = ()
    """A team's agents, by group. A team's one field is a `Roster`'s frame."""
    stages: tuple[Stage, ...] = ()
    """The steps between plant and network. In a frame, their features follow the numbers."""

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
        """The interface of each agent, even if there is only one."""
        return [member.interface for member in self.team] or [self]

    @cached_property
    def layout(self) -> Layout:
        privileged = sum(field.size for field in self.fields if field.privileged)
        numbers = sum(field.size for field in self.fields if not field.camera)
        pictures = tuple(field.camera.output for field in self.fields if field.camera)
        mask = tuple(n for f, span in self.spans if f.mask for n in range(span.start, span.stop))
        return Layout(self.stack, privileged, numbers + self.added - privileged, pictures, mask)

    @cached_property
    def mask(self) -> Field | None:
        """The field that holds the action mask, if the policy obeys one."""
        return next((field for field in self.fields if field.mask), None)

    @cached_property
    def mask_is_beside(self) -> bool:
        """Whether the action mask has to be passed beside the observation."""
        return any(field.mask == "beside" for field in self.fields)

    def mask_in(self, frames: Array) -> Array:
        """Return the mask [..., N] of readings, or of a stack's newest frame. None if unmasked."""
        if not self.mask:
            return None
        first = max(frames.shape[-1] - self.frame_size, 0) + self.layout.mask[0]
        return frames[..., first : first + self.mask.size]

    def obeying(self, sent: Array, frames: Array) -> Array:
        """Return the actions [..., A] with the best allowed option in place of a forbidden one."""
        return self.groups.hardened(sent, self.mask_in(frames)) if self.mask else sent

    def require_options(self, frames: np.ndarray) -> None:
        """Raise a UsageError unless the masks of these readings or stacks leave an action."""
        if self.mask and np.count_nonzero(self.groups.is_unusable(self.mask_in(frames))):
            raise UsageError(
                f"{self.mask.name} is missing or allows no option, where an action is needed. "
                "Give 0s and 1s that allow one, such as waiting, or end the episode there"
            )

    @property
    def public(self) -> "Interface":
        """The interface without its privileged fields, which a policy does not take."""
        if self.team:
            return self.of_team([m._replace(interface=m.interface.public) for m in self.team])
        return replace(self, fields=tuple(f for f in self.fields if not f.privileged))

    def staged_like(self, other: "Interface") -> "Interface":
        """Return the interface with another's stages, as `auto` may have added some to a policy."""
        return self if self.stages == other.stages else replace(self, stages=other.stages)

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

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.choices)

    def spec(self, envs: int = 1, gaps: bool = False) -> Spec:
        layout, sizes = self.layout, (self.observation_size, self.action_size)
        newest = (self.stack - 1) * layout.numbers - layout.privileged
        mask = newest + layout.mask[0] if self.mask else None
        return Spec(*sizes, envs, gaps, choices=self.choices, mask=mask)

    def encode(
        self,
        observation: Any,
        lead: tuple[int, ...] = (),
        axis: str = "environment",
        mask: Any = None,
    ) -> np.ndarray:
        """Flatten an observation, or a batch with the leading axes `lead`, to [*lead, size].

        `mask` is the action mask, which takes the place of any in the observation.
        """
        if mask is None and self.mask_is_beside:
            raise UsageError("the task has an action mask, so action_mask is needed beside it")
        if mask is not None and not self.mask:
            raise UsageError("action_mask applies only to a policy that was trained with one")
        if len(self.fields) == 1 and mask is None:
            return self.fields[0].encode(observation, lead, axis)
        parts = [
            field.encode_array(mask, lead)
            if field.mask and mask is not None
            else field.encode(observation, lead, axis)
            for field in self.fields
        ]
        return np.concatenate(parts, axis=-1)

    def encode_many(self, observations: Any, mask: Any = None) -> np.ndarray:
        """Flatten a batch to [N, size], where N is the first axis of its arrays."""
        given = (field for field in self.fields if field.constant is None)
        first = min(given, key=lambda field: bool(field.mask)).find(observations)
        count = len(first) if getattr(first, "ndim", hasattr(first, "__len__")) else 1
        if not count:
            raise UsageError("the batch is empty")
        return self.encode(observations, (count,), "row", mask)

    def without_features(self, stacked: np.ndarray) -> np.ndarray:
        """Drop the features of stages from rows [N, ...] of one frame or several."""
        frames = stacked.reshape(len(stacked), -1, self.frame_size)
        return np.delete(frames, self.features, -1).reshape(len(stacked), -1)

    def decode(self, stacked: np.ndarray) -> Any:
        """Return the newest observation of a stack [..., D] with no pictures, as users see it."""
        frame = stacked[..., stacked.shape[-1] - self.frame_size :]
        spans = ((field, span) for field, span in self.spans if field.mask != "beside")
        return nested({field.path: field.decode(frame[..., span]) for field, span in spans})

    def observed(self, reading: np.ndarray) -> Any:
        """Return the observation that a reading [R] of numbers stands for."""
        return nested({field.path: field.decode(reading[span]) for field, span in self.spans})

    @cached_property
    def origins(self) -> np.ndarray:
        """[F] the `Field.origin` that was subtracted from each number of a frame."""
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
        if other.mask and not self.mask:
            raise UsageError(
                f"{mine} was made without an action mask, but {theirs} has one, which changes "
                "what the networks take. Train anew, or hide the mask with a wrapper."
            )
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
                "Give the same memory, clock, residual, rate_limit and smoothness."
            )

    def describe_stages(self) -> str:
        """Return a text that differs wherever the stages would act differently."""
        return ", ".join(map(str, self.stages))

    def describe_fields(self) -> str:
        return "; ".join(map(str, self.fields))
