"""Opens a job's environment, and settles the settings that depend on it."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.build.action_search import action_table
from trimtab.build.limits import MOST_WORKERS, require_fitting
from trimtab.build.multi_agent import needs_lockstep
from trimtab.build.warm_start import with_units_of
from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.core.types import Job
from trimtab.envs.checks import faults
from trimtab.envs.checks.preflight import Preflight
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceEnv, DeviceSimulators
from trimtab.envs.source import Source
from trimtab.store.checkpoint import stored_reading
from trimtab.store.folder import RunFolder


class Opened(NamedTuple):
    job: Job
    config: Config
    source: Source
    probe: Simulators
    warnings: list[str]
    repeats: bool
    longest: int
    """The most steps that an episode took in the checks."""


def open_job(
    asked: Config,
    folder: RunFolder,
    stored: dict[str, Any] | None,
    resuming: bool,
    stack: ExitStack,
) -> Opened:
    """`stored` is the config that the folder holds, if any."""
    reading = stored_reading(folder.path) if stored else None
    if stored:
        asked = asked.under(stored, folder.record().get("named", ()))
    if init_from := asked.run.init_from:
        reading = reading or stored_reading(Path(init_from))
        asked = asked if stored else with_units_of(Path(init_from), asked)
    wiring: dict[str, Any] = {
        "action_table": action_table(asked, folder.path if stored else None),
        "seed": asked.run.seed,
    }
    preflight = Preflight(asked.build(Source, reading=reading, **wiring))
    with ExitStack() as on_error:
        on_error.callback(preflight.abandon)
        if not stored:
            preflight.require_plain_observations()
        if not reading:
            preflight.tell_tables_from_pictures()
        source, own_repeat = preflight.source, getattr(preflight.env, "_action_repeat", 1)
        if isinstance(preflight.env, DeviceEnv) and "action_repeat" not in asked.given:
            asked = asked.changed(action_repeat=own_repeat)
            source = preflight.source = replace(source, action_repeat=own_repeat)
        with closing(source.around(preflight.env, borrowed=True)) as probe:
            job, config = _resolve(asked, source, probe, folder, stored, resuming)
        if job.picture_side or probe.description.interface.team:  # The preset has a say in these.
            wiring |= {"reading": source.reading, "lockstep": needs_lockstep(config, job)}
            preflight.source = config.build(Source, **wiring)
        require_fitting(config, preflight.source.describe(preflight.env).interface)
        if not reading and config.given["normalize_observations"]:
            preflight.find_origins()
        preflight.try_seeds()
        env, source = preflight.finish(), preflight.source
        if source.isolated and config.run.envs > MOST_WORKERS:
            raise UsageError(f"envs is limited to {MOST_WORKERS}, as each needs a process.")
        on_error.pop_all()
    probe = stack.enter_context(closing(source.around(env)))
    found = [*faults.in_bounds(probe.description.interface), *preflight.findings]
    warnings = [str(finding) for finding in found if finding.name != "discrete"]
    return Opened(job, config, source, probe, warnings, preflight.repeats, preflight.longest)


def _resolve(
    asked: Config,
    source: Source,
    probe: Simulators,
    folder: RunFolder,
    stored: dict[str, Any] | None,
    resuming: bool,
) -> tuple[Job, Config]:
    if source.is_instance or not probe.independent:  # It brings its own number of environments.
        if asked.given.get("envs", probe.count) != probe.count:
            raise UsageError(
                f"envs is {asked.given['envs']}, but the environment passed in is {probe.count}. "
                "Pass a class or a factory of single environments, and trimtab makes as many."
            )
        asked = asked.changed(envs=probe.count)
    device_loop = isinstance(probe, DeviceSimulators) and source.loop != "host"
    if stored is None:
        job = asked.job(probe.description, device_loop)
        return job, asked.resolved(job)
    # Presets and the horizon follow the first start's budget, not today's.
    job = asked.job(probe.description, device_loop, folder.record().get("job", {}).get("steps"))
    asked = asked.changed(horizon=asked.given.get("horizon") or stored.get("horizon"))
    return job, asked.resolved(job).continuing(stored, folder.path, may_shorten=resuming)
