"""How a run is watched and stopped from outside."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from trimtab.core.types import Transition
from trimtab.envs.episodes import episode_columns
from trimtab.envs.simulators.base import Description
from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.progress import Display
from trimtab.monitor.signals import Interruption

Kind = Literal["step", "episode", "evaluation"]


@dataclass(frozen=True)
class Event:
    """What a callback is called with."""

    kind: Kind
    seed: int
    step: int
    data: dict[str, Any]
    stop: Callable[[], None] = field(repr=False)
    """Call it to end the run, which is then evaluated and saved, and can be continued."""


Callback = Callable[[Event], object]


class Listener:
    """Keeps one seed's events for a callback, until a point where the run could be saved."""

    def __init__(self, callback: Callback | None, seed: int, description: Description) -> None:
        self._callback, self._seed, self._description = callback, seed, description
        self._origins = np.tile(description.interface.origins, description.interface.stack)
        self.stop_asked = False
        self.waiting: list[Event] = []

    def on_step(self, step: int, row: Transition, action: np.ndarray) -> None:
        data = {name: getattr(row, name).copy() for name in Transition._fields[:7]}
        interface = self._description.interface
        applied = row.next_observation[:, interface.last_action] if interface.control else action
        data["action"] = interface.bounds.decode(applied)
        for name in "observation", "next_observation":
            raw = data[name] + self._origins if self._origins.any() else data[name]
            data[name] = raw[:, : interface.observation_size - interface.added]
        flags = {name: data[name].astype(bool) for name in ("terminated", "truncated")}
        self._tell("step", step, data | flags)

    def on_episodes(self, step: int, table: np.ndarray) -> None:
        for row in table.tolist() if self._callback else ():
            known = zip(episode_columns(self._description), row, strict=True)
            self._tell("episode", step, {k: value for k, value in known if not math.isnan(value)})

    def on_evaluation(self, step: int, result: Evaluation) -> None:
        self._tell("evaluation", step, {"mean": result.mean, "std": result.std, **vars(result)})

    def _tell(self, kind: Kind, step: int, data: dict[str, Any]) -> None:
        if self._callback is not None:
            self.waiting.append(Event(kind, self._seed, step, data, self._ask_to_stop))

    def deliver(self) -> None:
        while self._callback and self.waiting:
            self._callback(self.waiting.pop(0))

    def _ask_to_stop(self) -> None:
        self.stop_asked = True


@dataclass(frozen=True)
class Callbacks:
    """Who is told of a run, and who may stop it."""

    display: Display
    callback: Callback | None
    interruption: Interruption
    began: float
    names_seeds: bool = False
    has_trackers: bool = True
    """False where another process mirrors the run."""
