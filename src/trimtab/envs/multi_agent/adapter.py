"""What a simulator of several agents must do, and PettingZoo's parallel API in those terms."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from trimtab.core.errors import TrimtabError, UsageError
from trimtab.envs.simulators.results import read_flag, read_reward, read_start
from trimtab.spaces.observations import show

Name = str | int


class Arrival(NamedTuple):
    """The end of one agent's transition."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class Turn(NamedTuple):
    arrivals: dict[Name, Arrival]
    deciding: dict[Name, Any]
    """The observation of each agent that needs an action."""
    infos: Mapping[Name, Any]


class TeamAdapter(ABC):
    spaces: dict[Name, tuple[Any, Any]]
    """The observation space and the action space of every agent that may appear."""
    respawns = False
    """Whether agents start again by themselves, so that the simulator never ends an episode."""

    @abstractmethod
    def reset(self, seed: int) -> Turn: ...

    @abstractmethod
    def step(self, actions: dict[Name, Any]) -> Turn: ...

    @abstractmethod
    def close(self) -> None: ...

    def hold(self, actions: dict[Name, Any], steps: int) -> Turn:
        """Repeat the actions for that many steps, or until an agent comes or goes."""
        turn = self.step(actions)
        for _ in range(steps - 1):
            steady = turn.deciding.keys() == turn.arrivals.keys() == actions.keys()
            if not steady or any(arrival.ended for arrival in turn.arrivals.values()):
                break
            before, turn = turn.arrivals, self.step(actions)
            for name, arrival in turn.arrivals.items():
                turn.arrivals[name] = arrival._replace(reward=before[name].reward + arrival.reward)
        return turn


class PettingZooAdapter(TeamAdapter):
    def __init__(self, env: Any) -> None:
        if hasattr(env, "agent_iter"):
            raise UsageError(
                "This PettingZoo environment has agents take turns. Use its parallel_env, "
                "or wrap it in pettingzoo.utils.aec_to_parallel."
            )
        self.env = env
        names = [name for name in env.possible_agents if name != "__all__"]
        if not all(isinstance(name, Name) for name in names):
            raise UsageError(f"Agents should be named by text or Python ints, got {show(names)}.")
        self.spaces = {n: (env.observation_space(n), env.action_space(n)) for n in names}

    def reset(self, seed: int) -> Turn:
        observations, infos = read_start(self.env, seed)
        deciding = {name: _entry(observations, name, "observation") for name in self._present()}
        return Turn({}, deciding, infos or {})

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def step(self, actions: dict[Name, Any]) -> Turn:
        result = self.env.step(copy.deepcopy(actions))
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise UsageError(f"it should return five dicts by agent, but returned {show(result)}")
        observations, rewards, terminations, truncations, infos = result
        present, arrivals = self._present(), {}
        for name in actions:
            try:
                ends = _ends(terminations, truncations, name, name in present)
                # What follows a termination is worth 0, so it need not be shown.
                unseen = ends[0] and name not in observations
                observation = None if unseen else _entry(observations, name, "observation")
                reward = read_reward(_entry(rewards, name, "reward"))
                arrivals[name] = Arrival(observation, reward, *ends)
            except TrimtabError as error:
                raise type(error)(f"{name}: {error}") from None
        deciding = {
            name: _entry(observations, name, "observation")
            for name in present
            if not any(_ends(terminations, truncations, name, True))
            and (name in actions or name in observations)
        }
        return Turn(arrivals, deciding, infos or {})

    def _present(self) -> list[Name]:
        present = [name for name in self.env.agents if name != "__all__"]
        for name in present:
            if name not in self.spaces:
                raise UsageError(f"the agent {name!r} is not among possible_agents")
        return present


def _entry(table: Any, name: Name, what: str) -> Any:
    if not isinstance(table, Mapping) or name not in table:
        raise UsageError(f"there is no {what} for {name!r} in {show(table)}")
    return table[name]


def _ends(terminations: Any, truncations: Any, name: Name, present: bool) -> tuple[bool, bool]:
    """Return an agent's end flags, or else the team's. An agent that vanishes is truncated."""
    for key in name, "__all__":
        terminated = read_flag(terminations.get(key, False), "terminated")
        truncated = read_flag(truncations.get(key, False), "truncated")
        if terminated or truncated:
            return terminated and not (truncated and key == "__all__"), truncated
    return False, not present


def is_team(env: Any) -> bool:
    return isinstance(env, TeamAdapter) or hasattr(env, "possible_agents")


def adapted(env: Any) -> TeamAdapter:
    return env if isinstance(env, TeamAdapter) else PettingZooAdapter(env)
