"""Checks a job, and builds all that it needs, before it has a folder."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.agent.team import AnyAgent
from trimtab.build import datasets, hardware
from trimtab.build.agent import build_agent
from trimtab.build.datasets import Experience
from trimtab.build.environment import Opened
from trimtab.build.host_state import use_compilation_cache
from trimtab.build.multi_agent import build_team, check_for_team
from trimtab.build.warm_start import require_same_networks, with_weights_of
from trimtab.config import validate
from trimtab.config.request import Config
from trimtab.config.settings import Watching
from trimtab.core.backend import jax
from trimtab.core.cores import allocated_cores
from trimtab.core.errors import UsageError
from trimtab.core.types import Spec
from trimtab.envs.goals import GoalTask, apart_from
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceSimulators, widened
from trimtab.envs.source import Source
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure


@dataclass(frozen=True)
class Setup:
    """A checked job, ready to train any of its seeds."""

    config: Config
    source: Source
    probe: Simulators
    """The environment that was opened to learn its spaces. It is put to use where it can be."""
    agent: AnyAgent
    experience: Experience
    device: Any
    notices: list[str]
    repeats: bool
    longest: int
    """The most steps that an episode took in the checks."""


def prepare(opened: Opened, folder: Path | None, stack: ExitStack) -> Setup:
    """`folder` is that of a run which is being continued."""
    _, config, source, probe, warnings, repeats, longest = opened
    run, interface = config.run, probe.description.interface
    if run.seeds is not None and source.is_instance:
        raise UsageError("Each seed needs its own environment. Pass a class or a factory.")
    config.build(Watching).check(source.with_env(run.eval_env, run.eval_env_kwargs))
    warnings = [*warnings, *filter(None, [use_compilation_cache()])]
    spec = Spec(interface.observation_size, interface.action_size, run.envs, probe.gaps)
    goals, notices = None, list[str]()
    validate.check_observations(config, interface)
    check_for_team(config, interface)
    if config.given.get("hindsight.kind", "none") != "none":
        if interface.action_repeat > 1:
            raise UsageError("Hindsight cannot recompute a reward that action_repeat has summed.")
        asked = stack.enter_context(source.single())
        if source.is_instance and probe.independent:
            asked = apart_from(asked, interface)
        task = GoalTask(asked, interface)
        if needed := task.info_needed():
            probe.close()
            source = replace(source, log_info=tuple(dict.fromkeys(source.log_info + needed)))
            probe = _opened(source, 1, stack, in_workers=False)
            spec = replace(spec, info=len(source.log_info))
        goals = task.goals(probe)
        if not task.ends_on_goals:
            notices.append("With no compute_terminated, episodes are taken not to end on goals.")
    given = datasets.gather(config, interface, folder)
    agent: AnyAgent
    if interface.team:
        agent = build_team(config, probe.description, notices)
    else:
        agent = build_agent(config, spec, probe.description, notices, given, goals)
    device, reason = choose_device(config, agent)
    if run.init_from is not None and not (folder and (folder / "checkpoint").exists()):
        require_same_networks(config, Path(run.init_from), interface)
        with_weights_of(Path(run.init_from), agent.init(run.seed), run.envs)
    notices += notices_of(config, interface, given, device)
    notices += [f"Warning: {warning}" for warning in warnings]
    notices.insert(0, f"Device: {device.platform} ({reason}).")
    return Setup(
        config, source, probe, agent, given, device, list(dict.fromkeys(notices)), repeats, longest
    )


def notices_of(config: Config, interface: Interface, given: Experience, device: Any) -> list[str]:
    """What the user should know of the episodes, the observations and the device."""
    notices = []
    for part, recordings in given.items():
        steps = sum(len(each.rewards) for each in recordings)
        mean = np.mean([each.rewards.sum() for each in recordings])
        notices.append(
            f"{part}: {len(recordings):,} episodes, {steps:,} steps, return {figure(mean)}."
        )
    for own in interface.each:
        if own.layout.pictures or own.layout.privileged or any(f.origin for f in own.fields):
            stacked = f", {own.stack} frames at a time" * (own.stack > 1)
            notices.append(f"Reading {own.describe_fields()}{stacked}.")
    if warning := hardware.kernel_warning(config.given, device):
        notices.append(f"Warning: {warning}")
    return notices


def open_simulators(setup: Setup, stack: ExitStack) -> tuple[Simulators, Simulators]:
    """Those to train on and those to evaluate on, which may be the same."""
    run, source, probe = setup.config.run, setup.source, setup.probe
    training = probe
    if isinstance(probe, DeviceSimulators):
        # A task may choose its physics by the device that it is made on.
        same_device = setup.device.platform == jax.default_backend()
        training = (
            DeviceSimulators(probe.batch, run.envs)
            if same_device
            else _opened(source, run.envs, stack)
        )
    elif probe.count != run.envs or source.workers or source.isolated:
        probe.close()
        training = _opened(source, run.envs, stack)
    episodes = max(run.eval_episodes, run.solve_episodes if run.solve_at is not None else 0)
    other = source.with_env(run.eval_env, run.eval_env_kwargs)
    if other is source and (source.is_instance or isinstance(probe, DeviceSimulators)):
        return training, widened(training, episodes)
    count = 1 if other.is_instance or source.isolated else min(run.envs, run.eval_episodes)
    evaluation = _opened(other, count, stack)
    training.description.interface.public.require_same_spaces(
        evaluation.description.interface.public, "The policy", "eval_env"
    )
    return training, widened(evaluation, episodes)


def _opened(source: Source, count: int, stack: ExitStack, in_workers: bool = True) -> Simulators:
    simulators = source.open(count, in_workers)
    stack.callback(simulators.close)
    return simulators


def choose_device(config: Config, agent: AnyAgent) -> tuple[Any, str]:
    run, on_device = config.run, config.given["loop"] == "device"
    lanes = (run.seeds or 1) if on_device else 1
    work = lanes * agent.multiplications * config.given["batch_size"]
    device, reason = hardware.choose_device(run.device, work, on_device * run.envs * lanes)
    if config.given["mixed_precision"]:
        hardware.require_bfloat16(device)
    # Seeds that share a program are there twice while they are stacked.
    stacked = device.platform == "gpu" and lanes > 1
    copies = 2 * lanes if stacked else min(run.seeds or 1, allocated_cores())
    hardware.require_room(device, copies * agent.replay_bytes)
    return device, reason
