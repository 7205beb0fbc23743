"""Builds an agent from a run's settings, and refuses those that make no sense together."""

import dataclasses
from typing import Any

from trimtab.agent.actor_learner import ActorLearner
from trimtab.agent.forgetting import Forgetting
from trimtab.agent.penalties import Penalties
from trimtab.agent.preprocessor import Preprocessor
from trimtab.agent.recurrence import Recurrence
from trimtab.agent.rewards import RewardScaler
from trimtab.assembly.action_search import build_search
from trimtab.assembly.datasets import Experience
from trimtab.assembly.dry_run import dry_run
from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.core.protocols import Explorer, Learner, Replay
from trimtab.core.types import Goals, Spec, Transition, Units
from trimtab.envs.simulators.base import Description
from trimtab.explore.action_noise import ActionNoise
from trimtab.explore.holding import Holding
from trimtab.explore.parameter_noise import ParameterNoise
from trimtab.explore.random_actions import RandomActions
from trimtab.explore.repeating import Repeating
from trimtab.nets.atoms import reach_for
from trimtab.nets.chooser import ActionSet
from trimtab.nets.critic import Critic, checked_range
from trimtab.nets.focus import Focus
from trimtab.nets.gru import GRU
from trimtab.nets.layers import Columns
from trimtab.nets.network import Network, networks_of
from trimtab.nets.vision import Encoder
from trimtab.replay.buffer import Buffer
from trimtab.replay.demonstrations import Demonstrations
from trimtab.replay.elite import Elite
from trimtab.replay.hindsight import Hindsight
from trimtab.replay.priorities import Priorities
from trimtab.replay.returns import Returns
from trimtab.replay.rollout import Rollout
from trimtab.replay.update_schedule import UpdateSchedule
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface

MOST_TICKS = 2**31 - 2**20
"""Counters on the device have 32 bits."""
HALF_RANGE = 250.0
"""What half of a value_range is in a learner's units. It suits rewards near 1."""


def build_agent(
    config: Config,
    spec: Spec,
    description: Description,
    notices: list[str],
    experience: Experience | None = None,
    goals: Goals | None = None,
    margin: int | None = None,
    **wiring: Any,
) -> ActorLearner:
    """Build the agent, and add to `notices` what the user should know of it.

    `wiring` goes to the learner. `margin` gives the rings of a team's agents one length.
    """
    if ActionSet in config.schema.parts:
        wiring["search"], found = build_search(config, description.interface)
        notices += found
    learner, preprocessor, scaler = build_learner(config, spec, description.interface, **wiring)
    replay: Replay
    sequence = preprocessor.recurrence.sequence if preprocessor.recurrence else 1
    exploration: dict[str, Any] = {"explorers": ()}
    if learner.on_policy:
        replay = config.build(Rollout, spec=spec, discount=learner.discount, sequence=sequence)
    else:
        replay = _buffer(config, learner, description, experience or {}, goals, margin)
        replay = dataclasses.replace(replay, sequence=min(sequence, replay.batch_size))
        exploration["explorers"] = _explorers(config, spec, replay.schedule)
        exploration["holding"] = config.build(Holding, spec=spec, block=replay.block)
    _check_budget(config, learner, replay, description.limit)
    if learner.on_policy and 0 < (config.run.steps or 0) < (rollout := replay.block * spec.envs):
        notices.append(
            f"Warning: a rollout takes {rollout:,} steps, so this budget ends before any update. "
            "Raise steps, or lower envs or block."
        )
    parts = {"learner": learner, "replay": replay, "preprocessor": preprocessor, "scaler": scaler}
    interface = description.interface
    forgets = interface.added and replay.is_offline
    newest = (interface.stack - 1) * interface.layout.all_numbers
    control = {
        "penalties": _penalties(config, description),
        "forgetting": Forgetting(tuple(interface.sources.tolist())) if forgets else None,
        "setpoints": tuple(newest + signal.column for signal in description.setpoints),
    }
    agent = config.build(ActorLearner, spec=spec, **control, **exploration, **parts)
    return dry_run(agent, config["batch_size"])


def build_learner(
    config: Config, spec: Spec, interface: Interface, **wiring: Any
) -> tuple[Learner, Preprocessor, RewardScaler]:
    layout, focus = interface.layout, _focus(config, interface)
    encoder = config.build(Encoder, layout=layout) if layout.pictures else None
    parts = {"encoder": encoder, "focus": focus, "recurrence": _recurrence(config, interface)}
    preprocessor = config.build(Preprocessor, layout=layout, **parts)
    seen = dataclasses.replace(spec, observations=preprocessor.size)
    config, fixed = _with_atoms_placed(config)
    learner = _fitted(config.build(config.schema.learner, spec=seen, **wiring), preprocessor)
    units = {"discount": learner.discount, "shape": spec.rewards, "fixed": fixed}
    return learner, preprocessor, config.build(RewardScaler, is_finite=config["clock"], **units)


def _recurrence(config: Config, interface: Interface) -> Recurrence | None:
    if not config["recurrent"]:
        return None
    layout, gru = interface.layout, GRU(config["recurrent_width"])
    return config.build(
        Recurrence, gru=gru, first=layout.privileged, readings=layout.numbers - interface.added
    )


def _focus(config: Config, interface: Interface) -> Focus | None:
    if not config.given.get("focus.scale"):
        return None
    if (
        not isinstance(interface.bounds, Bounds)
        or config["residual"]
        or ActionSet in config.schema.parts
    ):
        raise UsageError("focus needs actions that are one Box, and no residual or Wolpertinger.")
    return config.build(Focus, centers=tuple(interface.bounds.center(config["focus.on"]).tolist()))


def _penalties(config: Config, description: Description) -> Penalties | None:
    interface, smoothness = description.interface, config["smoothness"]
    if not (smoothness or description.limits or config["residual"]):
        return None
    patience, numbers = max(config["horizon"] / 20, 1_000), interface.layout.all_numbers
    limits, is_residual = description.limits, config["residual"]
    return Penalties(smoothness, interface.last_action, limits, numbers, is_residual, patience)


def _with_atoms_placed(config: Config) -> tuple[Config, Units | None]:
    """Fix the rewards' units by the user's `value_range`, since atoms cannot move later."""
    for name in (name for name, on in config.given.items() if name.endswith(".atoms") and on):
        name = name.replace(".atoms", ".value_range")
        bounds = config[name]
        if not (bounds or config["standardize_rewards"]):
            raise UsageError("atoms need a value_range, unless standardize_rewards is on.")
        if bounds and config["standardize_rewards"]:
            low, high = checked_range(bounds)
            units = Units((low + high) / 2, (high - low) / (2 * HALF_RANGE))
            return config.changed(**{name: (-HALF_RANGE, HALF_RANGE)}), units
    return config, None


def _fitted(learner: Any, preprocessor: Preprocessor) -> Learner:
    name = type(learner).__name__
    has_features = preprocessor.encoder or preprocessor.recurrence
    if has_features and not (networks_of(learner) and "critic_loss" in learner.metrics):
        raise UsageError(
            f"To train an encoder or a GRU, {name} needs a Network and a metric critic_loss."
        )
    if isinstance(getattr(learner, "critic", None), Critic):
        critic = dataclasses.replace(learner.critic, reach=reach_for(learner.discount))
        learner = dataclasses.replace(learner, critic=critic)
    if not preprocessor.layout.privileged:
        return learner
    if not all(isinstance(getattr(learner, part, None), Network) for part in ("actor", "critic")):
        raise UsageError(
            f"privileged needs an actor and a critic, which {name} does not keep apart."
        )
    border = preprocessor.actor_size
    actor = dataclasses.replace(learner.actor, columns=Columns(0, border))
    critic = dataclasses.replace(learner.critic, columns=Columns(border, preprocessor.size))
    return dataclasses.replace(learner, actor=actor, critic=critic)


def _buffer(
    config: Config,
    learner: Learner,
    description: Description,
    experience: Experience,
    goals: Goals | None,
    margin: int | None,
) -> Buffer:
    spec, steps, interface = learner.spec, config.run.steps, description.interface
    stack = interface.stack if interface.layout.pictures else 0
    if config.learns_from_rows:
        steps = 1  # The ring is never written.
    elif config["env"] is None and not config["offline"]:
        steps = None  # The user owns the loop, and may go on for longer.
    elif steps and spec.gaps and margin is None:
        steps *= 2  # A vector environment's gaps are not counted, and may be every other row.
    rows = {k: [each.rows(interface, spec.info) for each in v] for k, v in experience.items()}
    if rows and spec.info and goals:
        raise UsageError("compute_reward reads info, which loaded episodes do not hold.")
    shown = config.build(Demonstrations, loaded=rows.get("demonstrations", ()))
    return config.build(
        Buffer,
        spec=spec,
        schedule=config.build(UpdateSchedule),
        returns=config.build(Returns, discount=learner.discount),
        steps=steps,
        priorities=config.build(Priorities) if config["priority.kind"] != "none" else None,
        hindsight=config.build(Hindsight, goals=goals) if goals else None,
        elite=_elite(config, description, rows.get("elite", [])),
        demonstrations=shown if shown.loaded else None,
        picture_stack=stack,
        margin=max(stack - 1, 0) if margin is None else margin,
    )


def _elite(config: Config, description: Description, loaded: list[Transition]) -> Elite | None:
    if not config["elite.episodes"]:
        return None
    if description.limit is None:
        raise UsageError("Elite episodes need a known time limit. Set max_episode_steps.")
    longest = max([description.limit, *(len(episode.reward) for episode in loaded)])
    return config.build(Elite, longest=longest, loaded=loaded)


def _explorers(config: Config, spec: Spec, schedule: UpdateSchedule) -> tuple[Explorer, ...]:
    on_weights = config.build(ParameterNoise, spec=spec, block=schedule.block)
    on_actions = config.build(ActionNoise, spec=spec, block=schedule.block)
    random = config.build(RandomActions, spec=spec, block=schedule.block, warmup=schedule.warmup)
    in_use = {on_weights: on_weights.distance, on_actions: on_actions.kind != "none", random: True}
    in_use[Repeating(spec, config["decide_every"])] = config["decide_every"] > 1
    return tuple(explorer for explorer, used in in_use.items() if used)


def _check_budget(config: Config, learner: Learner, replay: Replay, limit: int | None) -> None:
    run = config.run
    if run.steps and max(run.steps // run.envs, replay.updates_between(0, run.steps)) > MOST_TICKS:
        raise UsageError(
            f"A run is limited to {MOST_TICKS:,} updates, and steps of each environment."
        )
    if not any(network.stops_learning for network in networks_of(learner)):
        return
    steps = run.steps or (run.episodes or 0) * (limit or 0)
    if not steps:
        raise UsageError(
            "The learning rate falls to 0, and the run's length is not known beforehand. "
            "Set steps, max_episode_steps, or a final_rate above 0."
        )
    if steps > (run.horizon or steps):
        raise UsageError(
            f"The learning rate falls to 0 at the horizon of {run.horizon:,} steps, so nothing "
            f"would be learned after it. Give a new one: --horizon {steps}"
        )
