"""Checks a job, and builds all that it needs, before it has a folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trimtab.agent.team import AnyAgent
from trimtab.assembly import offline
from trimtab.assembly.agent import build_agent
from trimtab.assembly.agreement import check_start
from trimtab.assembly.control import integral_notices, require_signals, unforeseen_setpoints
from trimtab.assembly.curriculum import check_stages
from trimtab.assembly.datasets import Gathered, Reader, keep
from trimtab.assembly.environment import Opened, playable
from trimtab.assembly.from_logs import Logs
from trimtab.assembly.machine import hardware, workers
from trimtab.assembly.machine.host_state import use_compilation_cache
from trimtab.assembly.modeling import batch_of
from trimtab.assembly.multi_agent import build_team
from trimtab.assembly.teacher import keep_teacher, open_teacher
from trimtab.assembly.warm_start import require_same_networks, with_weights_of
from trimtab.config.request import Config
from trimtab.config.settings import Watching
from trimtab.core import references
from trimtab.core.backend import jax
from trimtab.core.cores import allocated_cores
from trimtab.core.errors import UsageError
from trimtab.core.types import Spec
from trimtab.envs.checks import faults
from trimtab.envs.goals import GoalTask, apart_from
from trimtab.envs.simulators.absent import NoSimulators
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.envs.simulators.device import DeviceSimulators, widened
from trimtab.envs.source import Source
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Interface
from trimtab.store.datasets.recordings import Recording


@dataclass(frozen=True)
class Setup:
    """A checked job, ready to train any of its seeds, or to be a `trimtab.Agent`."""

    config: Config
    agent: AnyAgent
    experience: Gathered
    held_out: list[Recording]
    """Demonstrations that an offline run does not learn from."""
    logs: Logs | None
    device: Any
    device_reason: str
    notices: list[str]
    warnings: list[str]

    def about(self, description: Description, wrappers: Sequence[str] = ()) -> dict[str, Any]:
        """Return what a policy file says of its origin. `init_from` reads the smoothness."""
        about = description.aims | {"algorithm": references.name_of(self.config.algorithm)}
        about |= {"wrappers": wrappers, "smoothness": self.config["smoothness"]}
        about["integral_time"] = description.follows and self.config["integral_time"]
        stated = self.experience.stated.public(description.interface).as_about()
        return {name: value for name, value in about.items() if value} | stated

    def keep_inputs(self, interface: Interface, folder: Path) -> None:
        """Copy into a run's folder what it was given, so that it can go on without those files."""
        keep(self.experience, interface, folder)
        keep_teacher(getattr(self.agent, "teaching", None), folder)
        if self.logs:
            self.logs.keep(folder)


def assemble(
    config: Config,
    description: Description,
    spec: Spec,
    reader: Reader,
    probe: Simulators | None = None,
    task: GoalTask | None = None,
    logs: Logs | None = None,
) -> Setup:
    run, interface, folder = config.run, description.interface, reader.folder
    warnings, given, notices = [use_compilation_cache()], reader.gather(description), reader.notices
    learned, held_out, logged = dict(given), list[Recording](), list[Recording]()
    if logs and logs.model:
        learned, held_out, logged = {}, logs.held_out(interface), given["demonstrations"]
    elif logs:
        logged, held_out = offline.held_out(given["demonstrations"])
        learned = {"demonstrations": logged}
        config = config if folder else offline.suited_to(given["demonstrations"], config)
    elif config.learns_between_episodes:
        learned = {}
    notices += [*logs.notices, offline.notice_about(held_out)] if logs else []
    setpoints = tuple(unforeseen_setpoints(config, probe, logged, folder)) if probe else ()
    description = replace(description, setpoints=setpoints)
    notices += [f"{s.name} is taken for a setpoint that steps with no warning." for s in setpoints]
    notices += integral_notices(config, description)
    if task and not task.ends_on_goals:
        notices.append("With no compute_terminated, episodes are taken not to end on goals.")
    agent: AnyAgent
    if interface.team:
        agent = build_team(config, description, notices)
    elif config["teacher"]:
        agent = build_agent(config, spec, description, notices, imitates=True)
        agent = replace(agent, teaching=open_teacher(config, description, folder))
    else:
        agent = build_agent(
            config, spec, description, notices, learned, task.goals() if task else None
        )
    device, reason = _choose_device(config, agent)
    if run.init_from is not None and not (folder and (folder / "checkpoint").exists()):
        require_same_networks(config, Path(run.init_from), agent, interface)
        warnings += check_start(Path(run.init_from), given.stated, reader.accepts_changes)
        with_weights_of(Path(run.init_from), agent.init(run.seed), run.envs)
    notices = list(dict.fromkeys([*notices, *_notices(interface)]))
    warnings += [text.removeprefix("Warning: ") for text in notices if text.startswith("Warning: ")]
    notices = [text for text in notices if not text.startswith("Warning: ")]
    warnings += [str(found) for found in faults.in_bounds(interface) if found.name != "discrete"]
    warnings += [hardware.kernel_warning(config.given, device)]
    return Setup(
        config, agent, given, held_out, logs, device, reason, notices, list(filter(None, warnings))
    )


def prepare(
    opened: Opened, folder: Path | None, stack: ExitStack, accepts_changes: bool = False
) -> tuple[Opened, Setup]:
    """Check and assemble a job on a simulator, which hindsight may have to open again."""
    config, source, probe = opened.config, opened.source, opened.probe
    run, interface = config.run, probe.description.interface
    if run.seeds is not None and source.is_instance:
        raise UsageError("Each seed needs its own environment. Pass a class or a factory.")
    config.build(Watching).check(source.with_env(run.eval_env, run.eval_env_kwargs))
    spec = interface.spec(run.envs, probe.gaps)
    require_signals(probe)
    check_stages(config, probe)
    if any(limit.signal.in_info for limit in probe.description.limits):
        spec = replace(spec, info=len(probe.description.info_keys))
    task, notices = None, []
    if config.given.get("hindsight.kind", "none") != "none":
        try:
            task, source, probe = _goal_task(source, probe, stack)
        except UsageError as error:
            if opened.without_hindsight is None:
                raise
            config, notices = opened.without_hindsight, [f"auto uses no hindsight: {error}"]
        if task and opened.without_hindsight:
            notices = ["The task has goals, so auto learns with hindsight."]
        if probe is not opened.probe:
            opened.probe.close()
            spec = replace(spec, info=len(probe.description.info_keys))
    reader = opened.reader or Reader(config, folder)
    reader.accepts_changes = accepts_changes
    reader.simulators = playable(source, probe)
    setup = assemble(config, probe.description, spec, reader, probe, task, opened.logs)
    if source.action_table and isinstance(actions := interface.each[0].bounds, Choices):
        setup.notices[:0] = filter(None, [source.action_table.notices.get(actions.table.shape)])
    setup.notices[:0] = notices
    setup.notices.extend(workers.advice(source, probe, run.envs, run.steps))
    setup.warnings.extend(dict.fromkeys(opened.warnings))
    return opened._replace(config=setup.config, source=source, probe=probe), setup


def _goal_task(
    source: Source, probe: Simulators, stack: ExitStack
) -> tuple[GoalTask, Source, Simulators]:
    """Check the task's judgment of goals. Return it, and simulators that log the info it reads."""
    asked, interface = stack.enter_context(source.single()), probe.description.interface
    if source.is_instance and probe.independent:
        asked = apart_from(asked, interface)
    task = GoalTask(asked, interface)
    if needed := task.info_needed():
        source = replace(source, log_info=tuple(dict.fromkeys(source.log_info + needed)))
        probe = stack.enter_context(closing(source.open(1, in_workers=False)))
    task.try_on(probe)
    return task, source, probe


def _notices(interface: Interface) -> Iterator[str]:
    for each in interface.each:
        if each.layout.pictures or each.layout.privileged or any(f.origin for f in each.fields):
            stacked = f", {each.stack} frames at a time" * (each.stack > 1)
            yield f"Reading {each.describe_fields()}{stacked}."


def open_simulators(opened: Opened, device: Any, stack: ExitStack) -> tuple[Simulators, Simulators]:
    """Open the simulators to train on and those to evaluate on, which may be the same."""
    training, evaluation = _simulators(opened, device, stack)
    if opened.logs and opened.logs.model:
        batch = batch_of(opened.logs.model, training.description, opened.source, is_wary=True)
        training = DeviceSimulators(batch, opened.config.run.envs)
    return training, evaluation


def _simulators(opened: Opened, device: Any, stack: ExitStack) -> tuple[Simulators, Simulators]:
    run, source, probe = opened.config.run, opened.source, opened.probe
    training = probe
    if isinstance(probe, NoSimulators):
        return probe, probe
    if isinstance(probe, DeviceSimulators):
        if device.platform == jax.default_backend():
            training = DeviceSimulators(probe.batch, run.envs)
        else:  # A task may choose its physics by the device that it is made on.
            training = stack.enter_context(closing(source.open(run.envs)))
    elif probe.count != run.envs or source.workers or source.isolated:
        probe.close()
        training = stack.enter_context(closing(source.open(run.envs)))
    episodes = max(run.eval_episodes, run.solve_episodes if run.solve_at is not None else 0)
    other = source.with_env(run.eval_env, run.eval_env_kwargs)
    if other is source and source.is_instance and opened.config.learns_between_episodes:
        return training, NoSimulators(training.description)  # Its trials are its evaluations.
    if other is source and (source.is_instance or isinstance(probe, DeviceSimulators)):
        return training, widened(training, episodes)
    count = 1 if other.is_instance or source.isolated else min(run.envs, run.eval_episodes)
    evaluation = stack.enter_context(closing(other.open(count)))
    trained, evaluated = (each.description.interface.public for each in (training, evaluation))
    trained.require_same_spaces(evaluated, "The policy", "eval_env")
    return training, widened(evaluation, episodes)


def _choose_device(config: Config, agent: AnyAgent) -> tuple[Any, str]:
    run, on_device = config.run, config["loop"] == "device"
    lanes = (run.seeds or 1) if on_device else 1
    work = lanes * agent.multiplications * config["batch_size"]
    device, reason = hardware.choose_device(run.device, work, on_device * run.envs * lanes)
    if config["mixed_precision"]:
        hardware.require_bfloat16(device)
    # Seeds that share a program are there twice while they are stacked.
    stacked = device.platform == "gpu" and lanes > 1
    copies = 2 * lanes if stacked else min(run.seeds or 1, allocated_cores())
    hardware.require_room(device, copies * agent.replay_bytes)
    return device, reason
