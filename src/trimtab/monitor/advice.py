"""Warnings about what an agent meets as it learns, such as outliers. Each is given once."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.agent.observation_statistics import EDGES
from trimtab.agent.team import AnyAgent, Team
from trimtab.agent.views import PerAgentView
from trimtab.envs.checks.reward_size import scale_advice
from trimtab.envs.simulators.base import Description
from trimtab.policy.loaded import Policy
from trimtab.policy.team import AnyPolicy
from trimtab.spaces.interface import Interface
from trimtab.spaces.signals import Signal

MOST_FEATURES = 5
Numbers = list[tuple[str, float]]
"""The name and origin of each number of an observation."""


class Advisor:
    def __init__(self, agent: AnyAgent, interface: Interface, settings: Mapping[str, Any]) -> None:
        self._agent, self._interface = agent, interface
        self._range = settings.get("critic.atoms") and settings["critic.value_range"]
        self._reward_scale = settings["reward_scale"]
        self._is_offline = settings.get("offline")
        self._said: set[str] = set()
        # PPO scales rewards itself.
        is_scaled = settings["standardize_rewards"] or agent.learner.on_policy
        self.wants_rows = not (is_scaled or self._is_offline)
        """Whether `on_rows` has yet to be called."""

    def on_state(self, state: AgentState) -> list[str]:
        found: list[tuple[str, str]] = []
        for agent, part, names in self._each(state):
            found += islice(_outliers(part, names), MOST_FEATURES)
            found += _clipped_rewards(agent, part)
        return self._new(found)

    def on_metrics(self, means: Mapping[str, float]) -> list[str]:
        if not (self._range and "q" in means):
            return []
        from_middle = abs(self._reward_scale * means["q"] - np.mean(self._range))
        is_near = from_middle > 0.4 * np.ptp(self._range)
        text = "Values are near the edge of value_range. A new run needs a wider one, or none."
        return self._new([("value_range", text)] * bool(is_near))

    def on_rows(self, state: AgentState) -> list[str]:
        """Advise on the scale of the rewards. `state` must include its replay rows."""
        self.wants_rows = False
        rewards = [np.array(part.stores.rows.reward).ravel() for _, part, _ in self._each(state)]
        advice = scale_advice(np.concatenate(rewards), self._reward_scale)
        return [f"{' '.join(advice)} Ignore this if other rewards are to come."] if advice else []

    def at_end(self, policy: AnyPolicy, description: Description) -> list[str]:
        """Warn of inputs that never varied: any input offline, and `follow`'s setpoints online.

        Other constants are ignored online, since many simulators pad their observations with them.
        """
        if not isinstance(policy, Policy):
            return []
        ranges, hidden = policy.ranges, self._interface.layout.privileged
        inputs = ranges.inputs
        if not self._is_offline:
            targets = [to for _, to in description.follows if isinstance(to, Signal)]
            columns = [to.column - hidden for to in targets if not to.in_info]
            inputs = [inputs[int(ranges.owners[n]) - 1] for n in sorted(set(columns)) if n >= 0]
        found = [f"{each.name} was always {each.constant}" for each in inputs if each.constant]
        if not found:
            return []
        if (more := len(found) - MOST_FEATURES) > 0:
            found[MOST_FEATURES:] = [f"and {more:,} more never varied"]
        return [
            f"In training, {', '.join(found)}. The policy has not learned to respond to another "
            "value. If one can occur, as with a setpoint, train on data that has it."
        ]

    def _new(self, found: list[tuple[str, str]]) -> list[str]:
        fresh = {subject: text for subject, text in found if subject not in self._said}
        self._said |= fresh.keys()
        return list(fresh.values())

    def _each(self, state: AgentState) -> Iterator[tuple[ActorLearner, AgentState, Numbers]]:
        """Yield each learner, its state, and the numbers that it observes."""
        if not isinstance(self._agent, Team):
            yield self._agent, state, _numbers(self._interface, "")
            return
        for (agent, view), part in self._agent.with_states(state):
            members = self._interface.team
            if isinstance(view, PerAgentView):
                members = tuple(member for member in members if member.group == view.group)[:1]
            yield agent, part, [n for m in members for n in _numbers(m.interface, f" of {m.name}")]


def _numbers(interface: Interface, owner: str) -> Numbers:
    return [
        (f"{field.name}[{index}]{owner}", field.origin[index] if field.origin else 0.0)
        for field in interface.fields
        if not field.camera
        for index in range(field.size)
    ] * interface.stack


def _outliers(state: AgentState, numbers: Numbers) -> Iterator[tuple[str, str]]:
    if not state.moments:
        return
    mean, scale, far, share = (np.array(each, float) for each in state.moments[-4:])
    # Values within 100 standard deviations may be the tail of a range that is still growing.
    for index in np.flatnonzero((share > 0) & (abs(far - mean) * scale > 100)):
        if index >= len(numbers):  # The rest is the policy's memory, which repeats the same inputs.
            break
        name, origin = numbers[index]
        where = "near" if abs(far[index]) < EDGES[-1] else "beyond"
        text = (
            f"{name} has outliers {where} {origin + far[index]:.6g}, in {share[index]:.2%} of its "
            "readings. They are left out of its statistics, and the policy sees them clipped."
        )
        yield name, text


def _clipped_rewards(agent: ActorLearner, state: AgentState) -> Iterator[tuple[str, str]]:
    for index in np.ndindex(agent.scaler.shape) if state.rewards else ():
        moments = type(state.rewards)(*(np.array(each, float)[index] for each in state.rewards))
        seen, counted, exist = moments.extremes()
        # Large costs that the policy has since learned to avoid are clipped too, harmlessly.
        is_far = abs(seen - moments.level) > 1_000 * abs(counted - moments.level)
        is_news = is_far | ((moments.slopes < 1) & (seen != counted))
        for at in map(tuple, np.argwhere(exist & is_news)):
            before, after = (each[at] / agent.scaler.reward_scale for each in (seen, counted))
            text = f"A reward of {before:.6g} is far beyond the usual ones, and is learned from"
            yield "reward", f"{text} as {after:.6g}. Returns count it in full."
