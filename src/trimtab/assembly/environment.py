"""Opens a job's environment, and settles the settings that depend on it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.assembly import from_logs, offline
from trimtab.assembly.action_search import action_table
from trimtab.assembly.curriculum import with_final_task
from trimtab.assembly.datasets import Gathered, Reader
from trimtab.assembly.machine.limits import MOST_WORKERS, require_fitting
from trimtab.assembly.modeling import check_for_model
from trimtab.assembly.multi_agent import check_for_team, needs_lockstep
from trimtab.assembly.warm_start import with_networks_of
from trimtab.config import validate
from trimtab.config.auto import (
    against_hindsight,
    free_settings,
    wants_a_model,
    wants_hindsight,
    with_freedom,
    with_learner,
)
from trimtab.config.request import Config, SetBy
from trimtab.config.resolve import job_of, provisional, resolve
from trimtab.config.stored import continuing, with_stored
from trimtab.core.errors import UsageError
from trimtab.core.types import Job
from trimtab.envs.checks.faults import ONE_COPY
from trimtab.envs.checks.preflight import Preflight
from trimtab.envs.simulators.base import Description, Meter, Simulators
from trimtab.envs.simulators.device import DeviceEnv, DeviceSimulators
from trimtab.envs.source import Source
from trimtab.envs.suites.catalog import usual_bounds
from trimtab.learners import FOR_CHOICES
from trimtab.spaces.interface import Interface
from trimtab.store.checkpoint import stored_reading
from trimtab.store.folder import RunFolder

Settle = Callable[[Config, Source, Simulators], tuple[Job, Config]]


class Opened(NamedTuple):
    job: Job
    config: Config
    source: Source
    probe: Simulators
    warnings: list[str]
    repeats: bool
    longest: int
    """The most steps that an episode took in the checks."""
    has_clock: bool = False
    """Whether the checks found the step's number in the observation."""
    reader: Reader | None = None
    """Holds any log that has been opened for its spaces, so that it is read once."""
    logs: from_logs.Logs | None = None
    without_hindsight: Config | None = None
    """What to fall back on, if `auto` has chosen hindsight and the task turns out not to suit."""


def open_job(
    asked: Config,
    folder: RunFolder,
    stored: dict[str, Any] | None,
    resuming: bool,
    stack: ExitStack,
) -> Opened:
    """Open and try out the environment. `stored` is the config that the folder holds, if any."""
    asked, continued = with_final_task(asked), folder.path if stored else None
    asked = with_stored(asked, stored, folder.record()) if stored else asked
    asked, wiring = with_inputs(asked.under(SetBy.IMPLIED, usual_bounds(asked["env"])), continued)
    settle = partial(_resolve, folder, stored, resuming)
    if asked.given.get("offline"):
        return _open_offline(asked, wiring, continued, settle, stack)
    wiring["meter"] = Meter()
    preflight, reading = Preflight(provisional(asked).build(Source, **wiring)), wiring["reading"]
    with ExitStack() as on_error:
        on_error.callback(preflight.abandon)
        if not stored:
            preflight.require_plain_observations()
        preflight.find_masks()
        if not reading:
            preflight.tell_tables_from_pictures()
        source, own_repeat = preflight.source, getattr(preflight.env, "_action_repeat", 1)
        if isinstance(preflight.env, DeviceEnv) and "action_repeat" not in asked.given:
            asked = asked.changed(action_repeat=own_repeat)
            source = preflight.source = replace(source, action_repeat=own_repeat)
        with closing(source.around(preflight.env, borrowed=True)) as probe:
            job, config = settle(asked, source, probe)
        if job.picture_side or probe.description.interface.team:  # The preset has a say in these.
            wiring |= {"reading": source.reading, "lockstep": needs_lockstep(config, job)}
            preflight.source = config.build(Source, **wiring)
        check_job(config, preflight.source.describe(preflight.env).interface)
        is_plant = source.is_instance and probe.independent
        may_model = is_plant and not stored and wants_a_model(asked, probe.description.interface)
        is_modeled = may_model or (is_plant and config.learns_between_episodes)
        # The checks act at random, which a plant with a baseline or limits is to be spared.
        if not (is_modeled and (source.baseline or source.limits)):
            if not reading and config["normalize_observations"]:
                preflight.find_origins()
            if not stored:
                preflight.look_for_clock()
            preflight.try_seeds()
        env, source = preflight.finish(), preflight.source
        if preflight.is_alone:
            stack.callback(getattr(env, "close", lambda: None))
            if config.run.seeds and not probe.independent:
                raise UsageError("A process can hold one such simulator. Train one seed at a time.")
            if probe.independent and (asked.given.get("envs", 1) > 1 or config.run.seeds):
                raise UsageError(f"{ONE_COPY.problem} Train with envs = 1, and one seed at a time.")
            with closing(source.around(env)) as probe:
                job, config = settle(asked, source, probe)
        if source.isolated and config.run.envs > MOST_WORKERS:
            raise UsageError(f"envs is limited to {MOST_WORKERS}, as each needs a process.")
        on_error.pop_all()
    probe = stack.enter_context(closing(source.around(env)))
    if may_model and wants_a_model(asked, probe.description.interface):
        job, config = settle(asked.changed(model_based=True), source, probe)
    check_for_model(config, probe.description.interface, probe.independent)
    warnings = list(map(str, preflight.findings))
    found = preflight.repeats, preflight.longest, bool(preflight.has_clock)
    opened = Opened(job, config, source, probe, warnings, *found)
    if stored or not wants_hindsight(asked, config, probe.description.interface):
        return opened
    if setting := against_hindsight(config):
        warnings.append(f"The task has goals, but {setting} keeps auto from using hindsight.")
        return opened
    job, aimed = settle(asked.changed(**{"hindsight.kind": "future"}), source, probe)
    return opened._replace(job=job, config=aimed, without_hindsight=config)


def _open_offline(
    asked: Config,
    wiring: dict[str, Any],
    continued: Path | None,
    settle: Settle,
    stack: ExitStack,
    examines: bool = True,
) -> Opened:
    """Take the spaces from the simulator, if there is one, and all else from the data."""
    asked = offline.checked_request(asked)
    reader = Reader(asked, continued)
    reading = wiring["reading"] or offline.reading_of_data(reader)
    source = provisional(asked).build(Source, **wiring | {"reading": reading})
    env = None if source.env is None else source.make()

    def opened(source: Source, borrowed: bool) -> Simulators:
        if env is None:
            return offline.without_simulator(source, reader)
        return stack.enter_context(closing(source.around(env, borrowed=borrowed)))

    def settled(asked: Config, logs: from_logs.Logs | None) -> Opened:
        asked, warnings = (asked, []) if asked["model_based"] else offline.without_idle(asked)
        job, config = settle(asked, source, opened(source, True))
        reader.config, own = config, config.build(Source, **wiring | {"reading": reading})
        description = opened(own, True).description
        check_job(config, interface := description.interface)
        for signal in (limit.signal for limit in description.limits if limit.signal.in_info):
            raise UsageError(f"Offline, limits are on the observation. It has no {signal.name}.")
        own = replace(own, reading=reading or offline.reading_of_data(reader, interface))
        probe = opened(own, borrowed=logs is None)
        return Opened(job, config, own, probe, warnings, False, 0, reader=reader, logs=logs)

    if continued and not asked["model_based"]:
        return settled(asked, from_logs.Logs(doubt="the run uses no model"))
    if continued and (kept := from_logs.stored(continued)):
        return settled(asked, kept)
    first = settled(asked, None)
    reading, description = first.source.reading, first.probe.description
    reader.simulators = playable(first.source, first.probe)
    if not examines:
        return first
    free = free_settings(asked, first.config, first.job, description.interface)
    logs = from_logs.examined(asked, free, reader.gather(description), description)
    return settled(asked.changed(**logs.chosen), logs)


def read_logs(asked: Config, stack: ExitStack) -> tuple[Gathered, Description, list[str]]:
    """Read an offline request's data. Return it, its task, and notices on how it was read."""
    asked, wiring = with_inputs(asked, None)
    settle = partial(_resolve, RunFolder(Path()), None, False)
    opened = _open_offline(asked, wiring, None, settle, stack, examines=False)
    reader, description = opened.reader, opened.probe.description
    assert reader
    return reader.gather(description), description, reader.notices


def playable(source: Source, probe: Simulators) -> Simulators | None:
    """Return the simulators, unless they may be a real plant, or cannot be played one by one."""
    return None if source.is_instance or not probe.independent else probe


def with_inputs(asked: Config, folder: Path | None) -> tuple[Config, dict[str, Any]]:
    """Take in what a continued run's folder, `init_from` and a file of actions say.

    Return the request, and the fields of its `Source` that are not settings.
    """
    reading = stored_reading(folder) if folder else None
    if init_from := asked["init_from"]:
        reading = reading or stored_reading(Path(init_from))
        asked = asked if folder else with_networks_of(Path(init_from), asked)
    table = action_table(asked, folder)
    wiring = {"reading": reading, "action_table": table, "seed": asked["seed"]}
    wiring["copies"] = asked.given.get("envs")
    # The user's own candidates can obey a mask.
    return asked, wiring | {"refuses_masks": not (folder or asked.given.get("candidates"))}


def check_job(config: Config, interface: Interface) -> None:
    """Refuse a learner or settings that do not suit these spaces, or this machine."""
    if any(each.choices for each in interface.each) and not config.schema.learner.takes_choices:
        raise UsageError(
            f"{config.schema.learner.__name__} needs continuous actions (a Box), and these have a "
            f"discrete part. Use {FOR_CHOICES}."
        )
    require_fitting(config, interface)
    validate.check_needs(config, interface)
    validate.check_switches(config)
    check_for_team(config, interface)


def _resolve(
    folder: RunFolder,
    stored: dict[str, Any] | None,
    resuming: bool,
    asked: Config,
    source: Source,
    probe: Simulators,
) -> tuple[Job, Config]:
    if source.is_instance or not probe.independent:  # It brings its own number of environments.
        if asked.given.get("envs", probe.count) != probe.count:
            raise UsageError(
                f"envs is {asked['envs']}, but the environment passed in is {probe.count}. "
                "Pass a class or a factory of single environments, and trimtab makes as many."
            )
        asked = asked.changed(envs=probe.count)
    device_loop = isinstance(probe, DeviceSimulators) and source.loop != "host"
    device_loop = device_loop and not asked.learns_between_episodes
    asked = with_learner(asked, probe.description, device_loop)
    if stored is None:
        job = job_of(asked, probe.description, device_loop)
        return job, with_freedom(asked, job, probe.description, probe.independent)
    # Presets and the horizon follow the first start's budget, not today's.
    job = job_of(asked, probe.description, device_loop, folder.record().get("job", {}).get("steps"))
    if not asked["horizon"]:
        asked = asked.changed(SetBy.STORED, horizon=stored.get("horizon"))
    return job, continuing(resolve(asked, job), stored, folder.path, resuming)
