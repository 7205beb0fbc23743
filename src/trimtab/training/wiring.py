"""Builds an agent from a run's settings."""

import dataclasses

import numpy as np

from trimtab.agent.agent import Agent
from trimtab.core.errors import TrimtabError, UsageError
from trimtab.core.protocols import Explorer, Learner, Replay
from trimtab.core.references import blame
from trimtab.core.types import Spec
from trimtab.explore.action_noise import ActionNoise
from trimtab.explore.parameter_noise import ParameterNoise
from trimtab.explore.random_actions import RandomActions
from trimtab.nets.network import Network
from trimtab.replay.buffer import Buffer
from trimtab.replay.cadence import Cadence
from trimtab.replay.rollout import Rollout
from trimtab.store.policy import require_portable
from trimtab.training.config import Config

MOST_TICKS = 2**31 - 2**20
"""Counters on the device have 32 bits."""
MOST_DRAWS = 2**28
"""The row numbers of a whole block are drawn at once."""


def build_agent(config: Config, spec: Spec) -> Agent:
    learner = config.build(config.schema.learner, spec=spec)
    replay: Replay
    explorers: tuple[Explorer, ...] = ()
    if learner.on_policy:
        replay = config.build(Rollout, spec=spec, discount=learner.discount)
    else:
        cadence = config.build(Cadence)
        replay = config.build(
            Buffer, spec=spec, cadence=cadence, discount=learner.discount, steps=config.run.steps
        )
        explorers = _explorers(config, spec, cadence)
        if cadence.most_updates(spec.envs) * cadence.batch_size > MOST_DRAWS:
            raise UsageError(
                f"A block would draw more than {MOST_DRAWS:,} rows. "
                "Lower block, updates_per_step or batch_size."
            )
    _check_networks(learner)
    _check_budget(config, learner, replay)
    return config.build(Agent, spec=spec, learner=learner, replay=replay, explorers=explorers)


def _explorers(config: Config, spec: Spec, cadence: Cadence) -> tuple[Explorer, ...]:
    on_weights = config.build(ParameterNoise, spec=spec, block=cadence.block)
    on_actions = config.build(ActionNoise, spec=spec, block=cadence.block)
    random = config.build(RandomActions, spec=spec, block=cadence.block, warmup=cadence.warmup)
    if on_actions.kind == "ou" and on_actions.theta * on_actions.dt >= 2:
        raise UsageError(
            "noise.theta × noise.dt must be below 2, or the noise grows without bound."
        )
    in_use = {on_weights: on_weights.distance, on_actions: on_actions.kind != "none", random: True}
    return tuple(explorer for explorer, used in in_use.items() if used)


def _check_networks(learner: Learner) -> None:
    """Finds mistakes in the user's own networks before the run has a folder."""
    try:
        require_portable(learner.policy)
        weights = learner.weights(learner.init(np.random.default_rng(0)))
        observation = np.zeros((1, learner.spec.observations), np.float32)
        noise = np.zeros((1, learner.spec.actions), np.float32)
        shape = learner.propose(weights, observation, noise).shape
    except TrimtabError:
        raise
    except Exception as error:
        raise UsageError(f"Building the networks raised {blame(error)}") from error
    if shape != noise.shape:
        raise UsageError(f"The policy gives actions of shape {shape}, not {noise.shape}.")


def _check_budget(config: Config, learner: Learner, replay: Replay) -> None:
    run = config.run
    if run.steps is None or run.horizon is None:
        return
    if max(run.steps // run.envs, replay.updates_between(0, run.steps)) > MOST_TICKS:
        raise UsageError(
            f"A run is limited to {MOST_TICKS:,} updates, and steps of each environment."
        )
    parts = [getattr(learner, field.name) for field in dataclasses.fields(learner)]
    if run.steps > run.horizon and any(isinstance(p, Network) and p.stops_learning for p in parts):
        raise UsageError(
            f"The learning rate falls to 0 at the horizon of {run.horizon:,} steps, so nothing "
            f"would be learned after it. Give a new one: --horizon {run.steps}"
        )
