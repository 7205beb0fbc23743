"""Simulators of several agents, each of which the loops see as one environment."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np

from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.fields import Needs, setting
from trimtab.core.types import Array
from trimtab.envs import masks
from trimtab.envs.multi_agent.adapter import Name, TeamAdapter, Turn
from trimtab.envs.simulators.local import InProcess
from trimtab.envs.simulators.results import read_info
from trimtab.policy.chain import Chain
from trimtab.spaces.actions import one_of
from trimtab.spaces.interface import MOST_AGENTS, Interface, Member
from trimtab.spaces.observations import ABSENT, Field

SCORES: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "sum": math.fsum, "max": max}


@dataclass(frozen=True)
class Teamwork:
    needs = Needs.TEAM

    groups: Literal["roles", "spaces", "none"] = setting(
        "roles", "Which agents share a policy: those alike in name and spaces, in spaces, or none."
    )
    identity: bool = setting(False, "Tell a shared policy which agent it acts for.")
    score: Literal["mean", "sum", "max"] = setting(
        "mean", "How the agents' returns make the score that solve_at and the best policy go by."
    )
    ends: Literal["all", "any"] = setting(
        "all", "End an episode when all agents have, or any.", defines_task=True
    )

    def interface(self, agents: dict[Name, Interface]) -> Interface:
        """Return the team's interface, given that of each agent."""
        if not 0 < len(agents) <= MOST_AGENTS:
            raise UsageError(f"There should be 1 to {MOST_AGENTS:,} agents, not {len(agents):,}.")
        groups: dict[Any, list[Name]] = {}
        for name, interface in agents.items():
            role = re.fullmatch(r"(.*?)[-_ ]?\d+", str(name))
            likeness = {"roles": role[1] if role else name, "spaces": None, "none": name}
            groups.setdefault((likeness[self.groups], interface), []).append(name)
        members = []
        for group, ((_, interface), names) in enumerate(groups.items()):
            for index, name in enumerate(names):
                badge = Field((), (), (len(names),), (0,), constant=index)
                told = self.identity and len(names) > 1
                members.append(Member(name, group, _with(interface, badge) if told else interface))
        return Interface.of_team(members)


@dataclass(eq=False)
class TeamSimulators(InProcess):
    envs: list[TeamAdapter]
    rules: Teamwork = Teamwork()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._episodes = [_Episode(self._interface, frame) for frame in self.outcome.frame]
        self._has_masks = any(agent.mask_is_beside for agent in self._interface.each)
        team = self._interface.team
        self._unmasked = [name for name, _, own in team if masks.is_maskable(own) and not own.mask]

    def _reset(self, index: int, seeds: dict[int, int]) -> np.ndarray:
        turn = self.envs[index].reset(seeds[index])
        self._episodes[index].begin(turn, self._masks(index, turn))
        return self.outcome.frame[index]

    def _decoded(self, _: int, actions: Array, seen: Array) -> dict[Name, Any]:
        decoded, start, team = {}, 0, self._interface
        seats = team.roster.seats(seen)
        for (name, group, interface), seat in zip(team.team, team.seat_numbers, strict=True):
            sent = actions[:, start : (start := start + interface.bounds.sent_size)]
            sent = interface.obeying(sent, seats[group].observation[:, seat])
            decoded[name] = interface.bounds.decode(sent)
        return decoded

    def _masks(self, index: int, turn: Turn) -> Mapping[Name, Any]:
        """Return the action masks that came beside the agents' observations."""
        for name in self._unmasked if self.description.refuses_masks else ():
            masks.require_none_in_info(None if self._has_masks else turn.infos)
            masks.require_none_in_info(turn.infos.get(name))
        if not self._has_masks:
            return {}
        env = getattr(self.envs[index], "env", None)
        # The environment's method may fail once all agents have ended.
        return masks.by_agent(env if turn.deciding else None, turn.infos)

    def _step(self, index: int, actions: dict[Name, np.ndarray]) -> None:
        adapter, episode, outcome = self.envs[index], self._episodes[index], self.outcome
        episode.require_options()
        chosen = {name: one_of(actions[name], index) for name in episode.deciding}
        turn = adapter.hold(chosen, self._interface.action_repeat)
        before = fmean(episode.returns.values())
        episode.advance(turn, self._masks(index, turn), first_lives_only=adapter.respawns)
        returns = list(episode.returns.values())
        over = episode.ended >= episode.returns.keys() if adapter.respawns else not turn.deciding
        over = over or bool(self.rules.ends == "any" and episode.ended)
        over = over or episode.steps >= (self.description.limit or math.inf)
        lockstep = self.description.lockstep
        if lockstep and not over and episode.living - turn.deciding.keys():
            raise UsageError(f"agents decide at different times, which {lockstep} cannot follow")
        # These rewards add up to the mean of the agents' returns, even as agents join.
        outcome.reward[index] = fmean(returns) - before
        outcome.truncated[index] = over
        each = (episode.returns.get(member.name, math.nan) for member in self._interface.team)
        numbers = _pooled(turn, self.description.info_keys)
        outcome.info[index] = [*numbers, SCORES[self.rules.score](returns), *each]


class _Episode:
    """Keeps one environment's frame up to date."""

    def __init__(self, team: Interface, frame: np.ndarray) -> None:
        self._frame, self._groups = frame, team.roster.seats(frame)
        self._places = {
            name: (Chain(interface), self._groups[group], seat)
            for (name, group, interface), seat in zip(team.team, team.seat_numbers, strict=True)
        }
        self.deciding: list[Name] = []
        self.returns: dict[Name, float] = {}
        self.living: set[Name] = set()
        self.ended: set[Name] = set()
        self.steps = 0
        self._given: Mapping[Name, Any] = {}

    def begin(self, turn: Turn, given: Mapping[Name, Any]) -> None:
        if not turn.deciding:
            raise UsageError("no agent is there to act")
        self._frame[:] = 0
        self.returns, self.living, self.ended, self.steps = {}, set(), set(), -1
        self.advance(turn, given, False)

    def advance(self, turn: Turn, given: Mapping[Name, Any], first_lives_only: bool) -> None:
        """Take in a turn, with the action masks `given` beside its observations."""
        self.steps, self._given = self.steps + 1, given
        for seats in self._groups:
            for flags in seats.deciding, *seats[4:]:
                flags[:] = 0
        for name, arrival in turn.arrivals.items():
            _, seats, seat = self._places[name]
            seen = seats.observation[seat]
            if arrival.observation is not None:
                seen = self._stacked(name, seen, arrival.observation, has_started=True)
            seats.successor[seat] = seats.observation[seat] = seen
            seats.position[seat] += 1
            seats.moved[seat] = 1
            seats.reward[seat], seats.terminated[seat], seats.truncated[seat] = arrival[1:]
            if not (first_lives_only and name in self.ended):
                self.returns[name] += arrival.reward
            if arrival.ended:
                self.living.remove(name)
                self.ended.add(name)
        for name, observation in turn.deciding.items():
            _, seats, seat = self._places[name]
            seats.deciding[seat] = 1
            if name not in self.living:
                seen = seats.observation[seat]
                seen[:] = self._stacked(name, seen, observation, has_started=False)
                seats.position[seat] = 0
                self.living.add(name)
                self.returns.setdefault(name, 0.0)
        self.deciding = list(turn.deciding)

    def require_options(self) -> None:
        for name in self.deciding:
            chain, seats, seat = self._places[name]
            try:
                chain.interface.require_options(seats.observation[seat])
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None

    def _stacked(self, name: Name, earlier: Array, observation: Any, has_started: bool) -> Array:
        """Return an agent's observation [D]. Its seat holds its stack, as agents move in turns."""
        chain = self._places[name][0]
        interface, mask = chain.interface, self._given.get(name)
        mask = ABSENT if mask is None else mask
        try:
            reading = interface.encode(observation, mask=mask if interface.mask_is_beside else None)
        except TrimtabError as error:
            raise type(error)(f"{name}: {error}") from None
        return chain.observe({"frames": earlier, "started": np.array(has_started)}, reading)[0]


def _pooled(turn: Turn, keys: tuple[str, ...]) -> list[float]:
    """Return success if no agent reports a failure, and the agents' mean of each other number."""
    rows = [read_info(turn.infos[name], keys) for name in turn.arrivals if turn.infos.get(name)]
    columns = range(1 + len(keys))
    success, *others = ([row[n] for row in rows if not math.isnan(row[n])] for n in columns)
    return [min(success, default=math.nan), *(fmean(values or [math.nan]) for values in others)]


def _with(interface: Interface, field: Field) -> Interface:
    fields = sorted((*interface.fields, field), key=lambda each: each.camera is not None)
    return replace(interface, fields=tuple(fields))
