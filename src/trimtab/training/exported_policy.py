"""The policy that an agent's state stands for."""

from typing import Any

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.agent.team import Team
from trimtab.core.types import Weights
from trimtab.learners.maddpg import MATD3
from trimtab.spaces.interface import Interface
from trimtab.store.policies.policy import Policy, TeamPolicy


def policy_of(
    agent: ActorLearner | Team, interface: Interface, state: AgentState, about: dict[str, Any]
) -> Policy | TeamPolicy:
    if isinstance(agent, ActorLearner):
        weights = agent.policy_weights(state)
        return Policy(interface.public, agent.policy, weights, about, agent.learner.chooser)
    groups = [(own, own.policy_weights(state)) for (own, _), state in agent.with_states(state)]
    if isinstance(agent.learner, MATD3):
        return TeamPolicy(interface, _separated(agent.learner, *groups[0], interface, about), about)
    policies = {}
    for name, group, own in interface.team:
        shared, weights = groups[group]
        policies[name] = Policy(own.public, shared.policy, weights, about, shared.learner.chooser)
    return TeamPolicy(interface.public, policies, about)


def _separated(
    learner: MATD3, agent: ActorLearner, joint: Weights, team: Interface, about: dict[str, Any]
) -> dict[str | int, Policy]:
    """Each agent's own slice of the statistics, and of its group's stacked weights."""
    statistics = {name: array for name, array in joint.items() if name.startswith("observation.")}
    policies, start = {}, 0
    for (name, group, own), seat in zip(team.team, team.seat_numbers, strict=True):
        columns = slice(start, start := start + own.observation_size)
        weights = {key: array[seat] for key, array in learner.actors.of_group(joint, group).items()}
        weights |= {key: array[columns] for key, array in statistics.items()}
        layers = (*agent.preprocessor.layers, *learner.actors.layers[group])
        policies[name] = Policy(own, layers, weights, about)
    return policies
