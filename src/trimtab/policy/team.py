"""A trained team: one policy for each agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.policy.loaded import Policy
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import show


class TeamPolicy:
    """Maps a dict of observations by agent to a dict of actions."""

    def __init__(
        self, interface: Interface, agents: dict[str | int, Policy], about: dict[str, Any]
    ) -> None:
        self.interface = interface
        self.agents = agents
        """Each agent's own policy."""
        self.about = about
        self.chain, self.is_traceable = None, all(each.is_traceable for each in agents.values())
        # Agents that share a policy share its weights, which are stored once.
        owners = {id(agent.weights): agent for agent in agents.values()}
        numbers = {key: number for number, key in enumerate(owners)}
        self.prefixes = [f"policy{numbers[id(agent.weights)]}/" for agent in agents.values()]
        pairs = zip(self.prefixes, agents.values(), strict=True)
        self.weights = {prefix + k: w for prefix, agent in pairs for k, w in agent.weights.items()}

    @property
    def action_repeat(self) -> int:
        return self.interface.action_repeat

    def __call__(
        self,
        observations: Mapping[str | int, Any],
        *,
        action_mask: Mapping[str | int, Any] | None = None,
    ) -> dict[str | int, np.ndarray]:
        masks = {} if action_mask is None else action_mask
        if not (isinstance(observations, Mapping) and isinstance(masks, Mapping)):
            raise UsageError(
                f"This policy is for {show(list(self.agents))}. Give it a dict of observations by "
                "agent, and any masks likewise, or load one agent's with "
                "load_policy(path, agent=name)."
            )
        actions: dict[str | int, np.ndarray] = {}
        for name, observation in observations.items():
            try:
                if name != "__all__":
                    actions[name] = self.of(name)(observation, action_mask=masks.get(name))
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
        return actions

    def of(self, agent: str | int) -> Policy:
        for name, policy in self.agents.items():
            if str(name) == str(agent):
                return policy
        raise UsageError(f"This policy has no agent {agent!r}, only {show(list(self.agents))}.")

    def reset(self) -> None:
        for policy in self.agents.values():
            policy.reset()

    def act_in(self, theirs: Interface, frames: np.ndarray) -> np.ndarray:
        seats = theirs.roster.seats(frames)
        actions = [
            self.agents[name].act_in(member, seats[group].observation[:, seat])
            for (name, group, member), seat in zip(theirs.team, theirs.seat_numbers, strict=True)
        ]
        return np.concatenate(actions, axis=-1)


AnyPolicy = Policy | TeamPolicy
