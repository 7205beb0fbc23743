"""What the loops need from a set of simulators, wherever these run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from trimtab.core.types import Array, namespace
from trimtab.spaces.interface import Interface
from trimtab.spaces.signals import Limit, Signal
from trimtab.spaces.stated import Stated


def success_key(info: Mapping[str, Any]) -> str:
    return "is_success" if "is_success" in info else "success"


def look_up(info: Mapping[str, Any], name: str, lead: tuple[int, ...] = ()) -> Any:
    """Return the entry `key`, or the element `key[3]` of an array, or NaN if there is none."""
    key, _, index = name.removesuffix("]").rpartition("[")
    if name not in info and index.isdecimal() and info.get(key) is not None:
        xp = namespace(info[key]) if hasattr(info[key], "__array_namespace__") else np
        return xp.asarray(info[key]).reshape((*lead, -1))[..., int(index)]
    return math.nan if info.get(name) is None else info[name]


@dataclass
class Meter:
    """Counts the steps that an environment takes outside training."""

    steps: int = 0


@dataclass(frozen=True)
class Description:
    """What is known of an environment before it runs."""

    interface: Interface
    limit: int | None
    """The most decisions in an episode, if that is known."""
    reward_threshold: float | None
    info_keys: tuple[str, ...]
    lockstep: str | None = None
    """What, if anything, needs all agents of a team to decide at the same times."""
    wrappers: tuple[str, ...] = ()
    """The wrappers that may change observations or actions."""
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()
    follows: tuple[tuple[Signal, Signal | float], ...] = ()
    """Signals, each with what it should follow."""
    setpoints: tuple[Signal, ...] = ()
    """The signals whose sudden steps a learner should not learn to expect."""
    refuses_masks: bool = False
    """Whether an action mask that turns up in `info` is an error, as the policy takes none."""
    observation_space: Any = field(default=None, compare=False, repr=False)
    meter: Meter = field(default_factory=Meter, compare=False, repr=False)
    stated: Stated = Stated()
    """What the environment itself states, whatever names the settings give."""

    @property
    def told(self) -> Stated:
        """The environment's period, with the names that the run uses."""
        return Stated(self.observation_names, self.action_names, self.stated.period)

    @property
    def aims(self) -> dict[str, Any]:
        """The limits and what follows what, by name, as a policy file states them."""

        def named(signal: Signal | float) -> str | float:
            return (signal.sensor or signal.name) if isinstance(signal, Signal) else signal

        limits = [[named(x.signal), "<" if x.is_upper else ">", x.bound] for x in self.limits]
        return {"limits": limits, "follow": [list(map(named, pair)) for pair in self.follows]}

    @property
    def team_keys(self) -> tuple[str, ...]:
        """The names of the columns that a team adds to `Outcome.info`."""
        names = [f"return.{member.name}" for member in self.interface.team]
        return ("score", *names) if names else ()


class Outcome(NamedTuple):
    """One step of each of E simulators. The arrays may be reused by the next step."""

    frame: Array
    """[E, reading_size] the true next reading, which no stage of the policy has seen yet."""
    reward: Array
    terminated: Array
    truncated: Array
    info: Array
    """[E, 1 + K + …] success, the numbers chosen from `info`, `team_keys`. NaN where absent."""

    @classmethod
    def empty(cls, count: int, description: Description) -> "Outcome":
        return cls(
            np.zeros((count, description.interface.reading_size), np.float32),
            np.zeros(count),
            np.zeros(count, bool),
            np.zeros(count, bool),
            np.full((count, 1 + len(description.info_keys + description.team_keys)), np.nan),
        )

    @classmethod
    def of(cls, simulators: "Simulators") -> "Outcome":
        """Return arrays to hold each outcome: the simulators' own if they reuse any."""
        own = getattr(simulators, "outcome", None)
        return own or cls.empty(simulators.count, simulators.description)


class Simulators(Protocol):
    description: Description
    count: int
    independent: bool
    """Whether each can be seeded and stepped alone, which replaying an episode needs."""
    gaps: bool
    """Whether `reset` may leave its work to the next step."""

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray | None:
        """Return their first readings, or None if the next step will bring them."""

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        """Apply actions [E, A] in [-1, 1] units. Only rows that are `running` mean anything.

        No forbidden option reaches a plant, even from a check that steps blindly.
        """

    def close(self) -> None: ...
