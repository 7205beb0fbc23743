"""From a request to a trained folder. Every check that can come before the folder is made does."""

import shlex
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.core import references
from trimtab.core.errors import Interrupted, TrimtabError, UsageError
from trimtab.core.types import Job
from trimtab.envs.simulators import Simulators
from trimtab.store import provenance
from trimtab.store.folder import RunFolder
from trimtab.training import experience, hardware, idle, seeds
from trimtab.training.archive import require_checkpoint
from trimtab.training.config import Config
from trimtab.training.driver import train_here
from trimtab.training.events import Audience
from trimtab.training.opening import open_job
from trimtab.training.preparation import Setup, open_simulators, prepare


def launch(asked: Config, audience: Audience, resuming: bool = False) -> tuple[RunFolder, Config]:
    """Starts the run, or continues it if its folder exists. Returns its folder and settings."""
    folder = RunFolder(Path(asked.out).expanduser() if asked.out else _free_folder(asked))
    if not resuming:
        folder.clear_false_start()
    stored = folder.stored_config()
    with ExitStack() as stack:
        opened = open_job(asked, folder, stored, resuming, stack)
        job, config, _, probe, *_ = opened
        if stored is not None and _is_done(config, folder, probe, resuming):
            solved = folder.record()["status"] == "solved"
            state, way = ("solved", "--solve-at none") if solved else ("finished", "more --steps")
            audience.display.say(f"{folder.path} is {state}. To go on, resume it with {way}.")
            return folder, config
        setup = prepare(opened, folder.path, stack)
        for warning in idle.warnings_about(asked, config):
            audience.display.say(f"Warning: {warning}")
        stack.enter_context(hardware.computing_on(setup.device))
        several = config.run.seeds is not None
        here = not several or _shares_a_program(setup)
        simulators = open_simulators(setup, stack) if here else None
        provenance_entries = _provenance(setup, job)
        if not (stored and asked.complete):
            provenance_entries["named"] = list(asked.given)

        def claim(folder: RunFolder, config: Config, expected: Any) -> RunFolder:
            stack.enter_context(folder.claimed())
            if folder.stored_config() != expected:
                raise UsageError(f"Another job has just changed {folder.path}.")
            require_checkpoint(folder.path)
            folder.write_config(config.for_file())
            experience.keep(setup.experience, probe.description.interface, folder.path)
            first = {key: value for key, value in folder.record().items() if key == "git"}
            folder.update_record(status="running", failed_at=None, **provenance_entries | first)
            return folder

        stack.enter_context(audience.interruption.listening())
        claim(folder, config, stored)
        try:
            if simulators is None:
                setup.probe.close()
                failures = seeds.train_apart(
                    partial(launch, resuming=resuming),
                    config,
                    folder,
                    audience,
                    setup.device.platform,
                )
            else:
                folders = {config.run.seed: folder}
                if several:
                    folders = {
                        own.run.seed: claim(place, own, place.stored_config())
                        for place, own in seeds.unfinished(config, folder, resuming)
                    }
                    audience = replace(audience, names_seeds=True)
                    audience.display.expect(len(folders))
                failures = train_here(setup, simulators, folders, audience, stack)
        except Interrupted:
            folder.update_record(status="interrupted")
            if not audience.names_seeds or several:
                audience.display.say(f"Saved. To continue: {_how_to_continue(config, folder)}")
            raise
        except TrimtabError as error:
            folder.update_record(status="failed", error=str(error))
            raise
        if several:
            seeds.summarize(config, folder, audience, failures)
        elif failures:
            raise failures[0]
    return folder, config


def _is_done(config: Config, folder: RunFolder, probe: Simulators, resuming: bool) -> bool:
    run, target = config.run, config.run.target(probe.description)
    if run.seeds is not None:
        finished = folder.record().get("status") == "finished"
        return finished and all(
            _is_done(own, at, probe, False) for at, own in seeds.each(config, folder)
        )
    record = folder.record()
    reached = record.get("steps", 0)
    if resuming and run.steps and run.steps < min(reached, folder.config().get("steps") or 0):
        raise UsageError(f"--steps is the new total, and the run is already at step {reached:,}.")
    if record.get("status") == "solved" and record["solved"]["target"] == target:
        return True
    spent = [(reached, run.steps), (record.get("episodes", 0), run.episodes)]
    return record.get("status") == "finished" and any(most and n >= most for n, most in spent)


def _shares_a_program(setup: Setup) -> bool:
    """Whether seeds train in one `vmap`. On a CPU, a process for each core is faster."""
    return setup.config.given["loop"] == "device" and setup.device.platform == "gpu"


def _provenance(setup: Setup, job: Job) -> dict[str, Any]:
    file = Path(references.name_of(setup.source.env).rpartition(":")[0])
    return {
        "versions": provenance.versions(),
        "device": setup.device.platform,
        "device_name": setup.device.device_kind,
        "git": provenance.git_state(file.parent if file.suffix == ".py" else Path.cwd()),
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "job": asdict(job),
    }


def _how_to_continue(config: Config, folder: RunFolder) -> str:
    if "<python " in str(config.for_file()):
        return "call trimtab.train again with the same arguments."
    return f"trimtab resume {shlex.quote(str(folder.path))}"


def _free_folder(asked: Config) -> Path:
    def short(reference: Any) -> str:
        name = references.name_of(reference).removeprefix("<python ").rstrip(">").split()[0]
        return "".join(c if c.isalnum() or c == "-" else "_" for c in name.rpartition(":")[2])

    base = f"{short(asked.algorithm)}-{short(asked.given.get('env') or 'env')}"
    path, number = Path("runs", base), 1
    while path.exists():
        number += 1
        path = Path("runs", f"{base}-{number}")
    return path
