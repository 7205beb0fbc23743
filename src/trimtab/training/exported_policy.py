"""The policy that an agent's state stands for."""

from typing import Any

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.agent.team import Team
from trimtab.policy.envelope import envelope
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import TrainedRanges
from trimtab.policy.team import TeamPolicy
from trimtab.spaces.interface import Interface

BINDING = 1e-5
"""A limit binds if this share of training's recent steps breached it."""


def policy_of(
    agent: ActorLearner | Team, interface: Interface, state: AgentState, about: dict[str, Any]
) -> Policy | TeamPolicy:
    if isinstance(agent, ActorLearner):
        ((layers, weights),) = agent.learner.exported(agent.policy_weights(state))
        chooser = agent.learner.chooser
        if state.multipliers and about.get("limits"):
            pairs = zip(about["limits"], np.array(state.multipliers.share) > BINDING, strict=True)
            about = about | {"binding": [name for (name, *_), binds in pairs if binds]}
        if state.moments and len(state.moments.sample):
            ranges, layout = TrainedRanges(interface.public, weights, about), interface.layout
            newest = layout.public(np.array(state.moments.sample))[:, -layout.numbers :]
            weights = weights | envelope(newest[:, : len(ranges.owners)], ranges, about)
        return Policy(interface.public, agent.from_raw(layers), weights, about, chooser)
    groups = [(group.agent, its_state) for group, its_state in agent.with_states(state)]
    policies: dict[str | int, Policy] = {}
    if not agent.learner.centralized:
        shared = [(g, g.learner.exported(g.policy_weights(state))) for g, state in groups]
        for name, index, member in interface.team:  # The file keeps shared weights once.
            group, ((layers, weights),) = shared[index]
            layers, chooser = group.from_raw(layers), group.learner.chooser
            policies[name] = Policy(member.public, layers, weights, about, chooser)
        return TeamPolicy(interface.public, policies, about)
    ((joint, state),) = groups
    weights, start = joint.policy_weights(state), 0
    statistics = {name: array for name, array in weights.items() if name.startswith("observation.")}
    actors = joint.learner.exported(weights)
    for (name, _, member), (layers, actor) in zip(interface.team, actors, strict=True):
        columns = slice(start, start := start + member.observation_size)
        actor |= {key: array[columns] for key, array in statistics.items()}
        policies[name] = Policy(member, joint.from_raw(layers), actor, about)
    return TeamPolicy(interface, policies, about)
