"""Trains a fresh agent in a model, and compares policies there."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.assembly.agent import build_agent
from trimtab.assembly.modeling import batch_of
from trimtab.assembly.variants import Variant
from trimtab.envs.plants.model import PlantModel
from trimtab.envs.simulators.base import Description
from trimtab.envs.simulators.device import DeviceSimulators
from trimtab.envs.source import Source
from trimtab.loops.device import DeviceLoop
from trimtab.monitor.evaluation import evaluate
from trimtab.monitor.standing import Standing
from trimtab.policy.loaded import Policy
from trimtab.spaces.signals import Signal
from trimtab.training.checkpointing import first_start
from trimtab.training.exported_policy import policy_of

EPISODES = 32


class Candidate(NamedTuple):
    chosen: dict[str, Any]
    """The settings that its model called for."""
    variant: Variant
    state: AgentState
    """A state without replay's rows."""
    born: int = 0
    """The step of the round that trained it, which tells it from all others."""
    tried_to: int = 0
    """The step at which its last trial ended, or 0."""
    lead: float = 0.0
    """What it has gained on the baseline in its trials."""

    def policy(self, about: Mapping[str, Any] = {}) -> Policy:
        policy = policy_of(self.variant.agent, self.variant.interface, self.state, dict(about))
        assert isinstance(policy, Policy)
        return policy


def trained(
    variant: Variant, model: PlantModel, task: Description, source: Source, steps: int, seed: int
) -> Generator[np.ndarray | None, None, AgentState]:
    """Train for so many steps. Yield metric sums every so often, and return the state."""
    assert isinstance(variant.agent, ActorLearner)
    config = variant.config.changed(steps=steps, horizon=steps, **{"replay.capacity": steps})
    stepping = (
        model.arrays["shifts"].any(0) & bool(variant.interface.added) & (not source.anticipate)
    )
    setpoints = tuple(Signal("", int(column)) for column in np.flatnonzero(stepping))
    task = replace(task, interface=variant.interface, setpoints=setpoints)
    batch = batch_of(model, task, source)
    agent = build_agent(config, variant.agent.spec, batch.description, [])
    loop = DeviceLoop(agent, variant.interface, batch, steps, [first_start(agent, seed, None)])
    while loop.counters.step < steps:
        (report,) = loop.run(steps, bool)
        report.require_sound(agent.learner.metrics, loop.counters.step)
        yield report.sums
    return loop.state(0)


def standing(policy: Policy, model: PlantModel, task: Description, source: Source) -> Standing:
    """Play a policy in the model, on the same episodes as any other."""
    batch = batch_of(model, replace(task, interface=policy.interface), source, doubt=0)
    simulators = DeviceSimulators(batch, EPISODES)
    return Standing.of(evaluate(policy, simulators, range(EPISODES), model.about["episode_steps"]))
