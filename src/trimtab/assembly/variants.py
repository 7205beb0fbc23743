"""Builds a run's agent again, under the settings that `auto` has chosen since it began."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from trimtab.agent.actor_learner import ActorLearner
from trimtab.agent.team import AnyAgent
from trimtab.assembly.agent import build_agent
from trimtab.config.request import Config
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.spaces.interface import Interface


class Variant(NamedTuple):
    config: Config
    agent: AnyAgent
    interface: Interface


Variants = Callable[[Mapping[str, Any]], Variant]
"""Gives the variant that has these chosen settings."""


def variant(first: Variant, description: Description, chosen: Mapping[str, Any]) -> Variant:
    if not chosen:
        return first
    assert isinstance(first.agent, ActorLearner)
    config = first.config.changed(**chosen)
    interface = config.build(Source).staged(replace(first.interface, stages=()))
    spec = replace(first.agent.spec, observations=interface.observation_size)
    agent = build_agent(config, spec, replace(description, interface=interface), [])
    return Variant(config, replace(agent, setpoints=first.agent.setpoints), interface)
