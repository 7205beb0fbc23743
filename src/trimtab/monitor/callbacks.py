"""How a run is watched and stopped from outside."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.types import Transition
from trimtab.envs.episodes import episode_columns
from trimtab.envs.simulators.base import Description
from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.interruption import Interruption
from trimtab.monitor.progress import Display
from trimtab.policy.team import AnyPolicy
from trimtab.spaces.interface import Interface
from trimtab.store.metrics import OWN

Kind = Literal["step", "episode", "evaluation"]


class Live(Protocol):
    """A run as a callback may read and change it."""

    latest_metrics: dict[str, float]
    own_numbers: dict[str, list[float]]
    """The sum and the count of each number that a callback has logged since the last row."""

    @property
    def env_kwargs(self) -> dict[str, Any]: ...

    def policy(self) -> AnyPolicy: ...

    def set_env(self, changes: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Event:
    """What a callback is called with."""

    kind: Kind
    seed: int
    step: int
    data: dict[str, Any]
    stop: Callable[[], None] = field(repr=False)
    """Call it to end the run, which is then evaluated and saved, and can be continued."""
    _run: Live = field(repr=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest row of metrics.csv."""
        return dict(self._run.latest_metrics)

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """What `set_env` and any curriculum have changed so far."""
        return dict(self._run.env_kwargs)

    def policy(self) -> AnyPolicy:
        """Return a copy of the policy as it is now."""
        return self._run.policy()

    def log(self, **numbers: float) -> None:
        """Log numbers. The mean of each goes into the next row of metrics.csv, as own.NAME."""
        for name, value in numbers.items():
            is_number = np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf"
            if not (re.fullmatch(r"[\w./]+", name) and is_number):
                raise UsageError(f"log() takes a plain name and one number, got {name}={value!r}.")
            total = self._run.own_numbers.setdefault(OWN + name, [0.0, 0])
            total[:] = total[0] + np.asarray(value, float).item(), total[1] + 1

    def set_env(self, **env_kwargs: Any) -> None:
        """Make each training episode that begins from now on with these arguments."""
        self._run.set_env(env_kwargs)


Callback = Callable[[Event], object]


class Listener:
    """Keeps one seed's events for a callback, until a point where the run could be saved."""

    def __init__(
        self, callback: Callback | None, seed: int, description: Description, run: Live
    ) -> None:
        self._run = run
        self._callback, self._seed, self._description = callback, seed, description
        self.stop_asked = False
        self.waiting: list[Event] = []

    def on_step(self, interface: Interface, step: int, row: Transition, action: np.ndarray) -> None:
        data = {name: getattr(row, name).copy() for name in Transition._fields[:7]}
        origins = np.tile(interface.origins, interface.stack)
        data["action"] = interface.bounds.decode(action)
        for name in "observation", "next_observation":
            raw = data[name] + origins if origins.any() else data[name]
            data[name] = interface.without_features(raw)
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
            self.waiting.append(Event(kind, self._seed, step, data, self._ask_to_stop, self._run))

    def deliver(self) -> None:
        while self._callback and self.waiting:
            self._callback(self.waiting.pop(0))

    def _ask_to_stop(self) -> None:
        self.stop_asked = True


@dataclass(frozen=True)
class Callbacks:
    """Everything that is told of a run's progress, or that may stop it."""

    display: Display
    callback: Callback | None
    interruption: Interruption
    began: float
    names_seeds: bool = False
    has_trackers: bool = True
    """False where another process mirrors the run."""
