"""Builds the agents of a team."""

from itertools import groupby

from trimtab.agent.team import PolicyGroup, Team
from trimtab.agent.views import JointView, PerAgentView
from trimtab.assembly.agent import build_agent
from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.core.types import Job, Spec
from trimtab.envs.simulators.base import Description
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field


def check_for_team(config: Config, interface: Interface) -> None:
    if not interface.team and config.schema.learner.centralized:
        raise UsageError(f"{config.algorithm} needs several agents. This environment has one.")
    listed = [own.bounds for own in interface.each if isinstance(own.bounds, Choices)]
    if listed and any(own.bounds != listed[0] for own in interface.each):
        raise UsageError("With Discrete or listed actions, all agents need the same ones.")


def needs_lockstep(config: Config, job: Job) -> str | None:
    """Name the feature, if any, that needs all agents to decide at the same times."""
    if config.schema.learner.centralized:
        return "a centralized critic"
    stacked = job.picture_side and config["stack"] > 1
    return "a stack of pictures" if stacked and not config.schema.learner.on_policy else None


def build_team(config: Config, description: Description, notices: list[str]) -> Team:
    team, envs = description.interface, config.run.envs
    by_group = [list(members) for _, members in groupby(team.team, lambda member: member.group)]
    if config.schema.learner.centralized:
        groups = [_centralized(config, description, notices)]
        notices.append(f"An actor and a centralized critic for each of {len(team.team)} agents.")
    else:
        margin = max(own.stack - 1 if own.layout.pictures else 0 for _, _, own in team.team)
        groups = []
        for index, members in enumerate(by_group):
            own, agents = members[0].interface, len(members)
            spec = own.spec(envs * agents, gaps=True)
            described = Description(own, description.limit, None, ())
            agent = build_agent(_scaled(config, agents), spec, described, notices, margin=margin)
            groups.append(PolicyGroup(agent, PerAgentView(index, agents)))
        names = (_listed([str(member.name) for member in own]) for own in by_group)
        notices.append(f"One policy for {'; one for '.join(names)}.")
    actions = sum(own.action_size for _, _, own in team.team)
    return Team(Spec(team.observation_size, actions, envs), team.roster, tuple(groups))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


def _centralized(config: Config, description: Description, notices: list[str]) -> PolicyGroup:
    team = description.interface
    if any(own.layout.pictures or own.layout.privileged for _, _, own in team.team):
        raise UsageError(
            "Centralized critics take neither pictures nor privileged keys. "
            "A shared policy takes both."
        )
    size = sum(own.observation_size + 1 for _, _, own in team.team)
    joint = Description(Interface((Field((), (size,)),), team.bounds), description.limit, None, ())
    agents = len(team.team)
    spec = Spec(size, team.action_size, config.run.envs, info=agents, rewards=(agents,))
    agent = build_agent(config, spec, joint, notices, groups=team.roster.groups)
    return PolicyGroup(agent, JointView())


def _scaled(config: Config, agents: int) -> Config:
    """Convert counts of the team's steps to rows, of which a step gives one for each agent."""
    names = [name for name, entry in config.schema.entries.items() if entry.rules.counts_steps]
    scaled = {name: config[name] * agents for name in names if config[name]}
    if "updates_per_step" in config.given:
        scaled["updates_per_step"] = config["updates_per_step"] / agents
    return config.changed(**scaled)
