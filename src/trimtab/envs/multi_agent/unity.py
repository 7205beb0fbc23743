"""A Unity player or the editor as a team. Agent ids come and go, and are given lasting names."""

import glob
import math
import queue
import shutil
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.children import Closed, Piped
from trimtab.core.errors import SimulatorError, TrimtabError, UsageError
from trimtab.core.fields import Needs, setting
from trimtab.envs.multi_agent import unity_player
from trimtab.envs.multi_agent.adapter import Arrival, Name, TeamAdapter, Turn

SURVEY_STEPS = 50
"""Steps at the start in which agents are counted, as some may ask for their first action late."""
MOST_IDLE_STEPS = 100_000
_SET_UP = "docs/teams.md has the commands that make one."
_OLD = "Builds from before ML-Agents 1.0 speak another protocol: rebuild with 1.0 or newer."


@dataclass(frozen=True)
class Unity:
    needs = Needs.UNITY

    python: str | None = setting(
        None, "For env = unity: a Python 3.10 with mlagents-envs.", adjustable=True, is_program=True
    )
    player: str | None = setting(
        None, "A player build; if none, the editor.", adjustable=True, is_program=True
    )
    worker_id: int = setting(
        0, "Each player takes the first free one from here on.", least=0, adjustable=True
    )
    time_scale: float = setting(20.0, "How much faster than real time.", above=0, adjustable=True)
    no_graphics: bool = setting(False, "Run without a window. Cameras then see nothing.")
    agents: int | None = setting(
        None, "The most agents of a behavior at once, if more come later.", least=1, most=1_000
    )
    timeout: int = setting(60, "Seconds to wait for Unity.", least=10, adjustable=True)


class UnityAdapter(TeamAdapter):
    respawns = True

    def __init__(self, settings: Unity, seed: int) -> None:
        python = settings.python and shutil.which(settings.python)
        if not python:
            found = f"There is no program {settings.python}. " if settings.python else ""
            wanted = "unity.python should be a Python with mlagents-envs."
            raise UsageError(f"{found}{wanted} {_SET_UP}")
        # ML-Agents adds the ending that a build has on this system.
        if settings.player and not glob.glob(f"{glob.escape(settings.player)}*"):
            raise UsageError(f"unity.player names {settings.player}, which does not exist.")
        self._settings = settings
        self._child = Piped([python, unity_player.__file__], {"PYTHONPATH": ""}, codec=unity_player)
        self._names: dict[tuple[str, int], Name] = {}
        self._waiting: set[Name] = set()
        """The agents that have been told to act, and whose transition has not ended."""
        self._deciders: dict[str, list[Name]] = {}
        self._child.channel.send(asdict(settings) | {"seed": seed})
        try:
            self._survey()
        except TrimtabError as error:
            self.close()
            raise UsageError(f"Could not start Unity: {error}") from None

    def reset(self, seed: int) -> Turn:
        self._names, self._waiting = {}, set()
        return self._until_needed(None)

    def step(self, actions: dict[Name, Any]) -> Turn:
        stacked = {key: [actions[name] for name in names] for key, names in self._deciders.items()}
        return self._until_needed({key: np.array(rows) for key, rows in stacked.items() if rows})

    def close(self) -> None:
        self._child.stop()

    def _survey(self) -> None:
        behaviors, counts = {}, dict[str, int]()
        living: dict[str, set[int]] = {}
        for step in range(SURVEY_STEPS):
            behaviors = self._exchange({} if step else None)
            for key, behavior in behaviors.items():
                ids = living.get(key, set()) - set(behavior["terminals"]["ids"])
                living[key] = ids | set(behavior["decisions"]["ids"])
                counts[key] = max(counts.get(key, 0), len(living[key]))
        self._seats: dict[str, list[str]] = {}
        self.spaces = {}
        for key in sorted(behaviors):
            stem, count = key.replace("?team=", "-team"), self._settings.agents or counts[key]
            self._seats[key] = [f"{stem}_{n}" for n in range(count)]
            self.spaces |= {name: self._spaces(key, behaviors[key]) for name in self._seats[key]}

    def _spaces(self, key: str, behavior: dict[str, Any]) -> tuple[Any, Any]:
        if behavior["discrete"]:
            raise UsageError(
                f"the behavior {key} has discrete actions, and all must be continuous."
            )
        if self._settings.no_graphics and any(len(shape) == 3 for shape in behavior["shapes"]):
            raise UsageError(f"{key} has a visual observation, which unity.no_graphics blanks.")
        sensors = [
            spaces.Box(0, 1, shape) if len(shape) == 3 else spaces.Box(-math.inf, math.inf, shape)
            for shape in behavior["shapes"]
        ]
        observed = sensors[0] if len(sensors) == 1 else spaces.Tuple(sensors)
        return observed, spaces.Box(-1, 1, (behavior["continuous"],))

    def _until_needed(self, actions: dict[str, np.ndarray] | None) -> Turn:
        """Step until an agent needs an action or none is left. Agents may end in between."""
        turn = Turn({}, {}, {})
        for _ in range(MOST_IDLE_STEPS):
            for key, behavior in self._exchange(actions).items():
                self._take_in(key, behavior, turn)
            if turn.deciding or (turn.arrivals and not self._waiting):
                return turn
            actions = {}
        raise SimulatorError(f"no agent asked for a decision in {MOST_IDLE_STEPS:,} steps")

    def _take_in(self, key: str, behavior: dict[str, Any], turn: Turn) -> None:
        # Ends come first: an id that is in both batches has ended, and begun again.
        ends, decisions = behavior["terminals"], behavior["decisions"]
        for row, (agent, cut) in enumerate(zip(ends["ids"], ends["interrupted"], strict=True)):
            if (name := self._names.get((key, agent), "")) in self._waiting:
                turn.arrivals[name] = Arrival(*_row(ends, row), not cut, cut)
                self._waiting.remove(name)
        for row, agent in enumerate(decisions["ids"]):
            if (name := self._names.get((key, agent), "")) in self._waiting:
                turn.arrivals[name] = Arrival(*_row(decisions, row), False, False)
        self._waiting |= {self._names[key, n] for n in decisions["ids"] if (key, n) in self._names}
        self._deciders[key] = [self._name(key, agent) for agent in decisions["ids"]]
        for row, name in enumerate(self._deciders[key]):
            turn.deciding[name] = _row(decisions, row)[0]

    def _name(self, key: str, agent: int) -> Name:
        """Return an agent's name. A new id takes the name of an agent that has ended."""
        if (key, agent) not in self._names:
            free = [name for name in self._seats.get(key, ()) if name not in self._waiting]
            if not free:
                raise UsageError(
                    f"more agents of {key} appeared than the {len(self._seats.get(key, ()))} "
                    "at the start. Set unity.agents to the most that there can be"
                )
            name = min(free, key=lambda name: name in self._names.values())
            self._names = {k: taken for k, taken in self._names.items() if taken != name}
            self._names[key, agent] = name
            self._waiting.add(name)
        return self._names[key, agent]

    def _exchange(self, actions: dict[str, np.ndarray] | None) -> dict[str, Any]:
        self._child.channel.send(actions)
        try:
            reply = self._child.channel.receive(3 * self._settings.timeout)
        except queue.Empty:
            self._child.stop(patience=0)
            raise SimulatorError("Unity hung, and was stopped.") from None
        if reply is Closed:
            cause = f"{self._settings.python} {self._child.cause_of_death()}"
            raise SimulatorError(f"{cause}. It needs mlagents-envs. {_SET_UP}")
        if "error" in reply:
            raise SimulatorError(self._explained(reply["error"], reply["text"].strip()))
        return dict(reply["behaviors"])

    def _explained(self, kind: str, text: str) -> str:
        if kind in ("ModuleNotFoundError", "ImportError"):
            return f"{self._settings.python} cannot import mlagents-envs ({text}). {_SET_UP}"
        if "version is not compatible" in text:
            return f"{text.splitlines()[0]} {_OLD}"
        if kind == "UnityTimeOutException":
            waited = self._settings.timeout
            return f"Unity gave no answer in {waited} s. In the editor, press Play. {_OLD}"
        return f"the Unity player failed or was closed: {text}"


def _row(steps: dict[str, Any], row: int) -> tuple[Any, float]:
    sensors = tuple(sensor[row] for sensor in steps["observations"])
    return sensors[0] if len(sensors) == 1 else sensors, float(steps["rewards"][row])
