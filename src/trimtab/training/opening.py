"""Opens a job's environment, and settles the settings that depend on it."""

from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from trimtab.core.errors import UsageError
from trimtab.core.types import Job
from trimtab.envs.device import DeviceSimulators
from trimtab.envs.simulators import Simulators
from trimtab.envs.source import Source
from trimtab.store.folder import RunFolder
from trimtab.training.action_sets import action_table
from trimtab.training.config import Config
from trimtab.training.team_wiring import needs_lockstep


class Opened(NamedTuple):
    job: Job
    config: Config
    source: Source
    probe: Simulators


def open_job(
    asked: Config,
    folder: RunFolder,
    stored: dict[str, Any] | None,
    resuming: bool,
    stack: ExitStack,
) -> Opened:
    """`stored` is the config that the folder holds, if any."""
    wiring: dict[str, Any] = {
        "action_table": action_table(asked, folder.path),
        "seed": asked.run.seed,
    }
    source = asked.build(Source, **wiring)
    env = source.make()
    probe = stack.enter_context(closing(source.around(env)))
    job, config = _resolve(asked, source, probe, folder, stored, resuming)
    if job.picture_side or probe.description.interface.team:  # The preset has a say in these.
        source = config.build(Source, **wiring, lockstep=needs_lockstep(config, job))
        probe = source.around(env)
    return Opened(job, config, source, probe)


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
