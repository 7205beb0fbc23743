"""Takes a request to a trained folder. All checks that can run before the folder is made do so."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.assembly.environment import Opened, open_job
from trimtab.assembly.machine import hardware, workers
from trimtab.assembly.machine.host_state import as_guest
from trimtab.assembly.setup import Setup, open_simulators, prepare
from trimtab.config import validate
from trimtab.config.request import Config, SetBy
from trimtab.core import references
from trimtab.core.errors import Interrupted, TrimtabError, UsageError
from trimtab.core.shell import quoted
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceSimulators
from trimtab.monitor.callbacks import Callbacks
from trimtab.policy.file import BEST, LATEST, is_whole
from trimtab.store import provenance
from trimtab.store.folder import LOCK, RunFolder
from trimtab.training import seeds
from trimtab.training.claims import Claims
from trimtab.training.quieting import quieted
from trimtab.training.runner import train_here


def launch(
    asked: Config, callbacks: Callbacks, resuming: bool = False, accepts_changes: bool = False
) -> tuple[RunFolder, Config]:
    """Start the run, or continue it if its folder exists. Return its folder and settings."""
    folder = RunFolder(Path(asked.out).expanduser() if asked.out else _usual_path(asked))
    found = folder.stored_config() if asked.out else None
    stored = None if found and not resuming and folder.is_false_start() else found
    with as_guest(), ExitStack() as stack:
        opened = open_job(asked, folder, stored, resuming, stack)
        config, probe = opened.config, opened.probe
        if stored is not None and _is_done(config, folder, probe, resuming):
            solved = folder.record()["status"] == "solved"
            state, way = ("solved", "--solve-at none") if solved else ("finished", "more --steps")
            callbacks.display.say(f"{folder.path} is {state}. To go on, resume it with {way}.")
            return folder, config
        opened, notices = (opened, []) if stored else quieted(opened)
        opened, setup = prepare(opened, folder.path if stored else None, stack, accepts_changes)
        setup.notices.extend(notices)
        config = opened.config  # Its data may have had a say.
        for warning in validate.warnings_about(asked, config):
            callbacks.display.say(f"Warning: {warning}")
        stack.enter_context(hardware.computing_on(setup.device))
        several = config.run.seeds is not None
        is_here = not several or _shares_a_program(opened, setup)
        simulators = open_simulators(opened, setup.device, stack) if is_here else None
        entries = _provenance(opened, setup)
        if not (stored and asked.complete):
            named = (name for name, by in asked.set_by.items() if by is SetBy.USER)
            entries["named"] = [k for k in named if config.set_by.get(k) is not SetBy.STORED]
        stack.enter_context(callbacks.interruption.listening())
        claims = Claims(setup, opened.probe.description.interface, entries, stack)
        if not asked.out:
            folder = stack.enter_context(_new_folder(folder.path))
        claims.take(folder, config, found, clear=found is not stored)
        places = [place for place, _ in seeds.each(config, folder)] if several else []
        undo = claims.commit_provisionally(folder, places) if several else lambda: False
        try:
            if simulators is None:
                in_turn = workers.may_share_files(opened.source, opened.probe)
                opened.probe.close()
                again = partial(launch, resuming=resuming, accepts_changes=accepts_changes)
                platform = setup.device.platform
                failures = seeds.train_in_subprocesses(
                    again, config, folder, callbacks, platform, in_turn
                )
            else:
                folders = {} if several else {config.run.seed: folder}
                for place, its in seeds.unfinished(config, folder, resuming) if several else ():
                    claims.take(place, its, place.stored_config())
                    folders[its.run.seed] = place
                    callbacks.display.expect(len(folders))
                shown = replace(callbacks, names_seeds=callbacks.names_seeds or several)
                failures = train_here(
                    opened, setup, simulators, folders, shown, stack, claims.commit, accepts_changes
                )
        except BaseException as error:
            if not (isinstance(error, TrimtabError) and undo()):
                claims.end(error)
            if isinstance(error, Interrupted) and claims.has_begun and not callbacks.names_seeds:
                callbacks.display.say(f"To continue: {_how_to_continue(config, folder)}")
            raise
        if failures and (not several or undo()):
            raise failures[0]
        if several:
            seeds.summarize(config, folder, callbacks, failures)
    return folder, config


def _is_done(config: Config, folder: RunFolder, probe: Simulators, resuming: bool) -> bool:
    run, target = config.run, config.run.target(probe.description)
    if run.seeds is not None:
        finished = folder.record().get("status") == "finished"
        each = seeds.each(config, folder)
        return finished and all(_is_done(its, place, probe, False) for place, its in each)
    record = folder.record()
    reached = record.get("steps", 0)
    if resuming and run.steps and run.steps < min(reached, folder.config().get("steps") or 0):
        raise UsageError(f"--steps is the new total, and the run is already at step {reached:,}.")
    if not (is_whole(folder.path / LATEST) and is_whole(folder.path / BEST)):
        return False  # They are written again from the checkpoint.
    if record.get("status") == "solved" and record["solved"]["target"] == target:
        return True
    if "training_steps" in record:  # An instance may end with a few steps to spare.
        reached = max(reached, folder.config().get("steps") or 0)
    spent = [(reached, run.steps), (record.get("episodes", 0), run.episodes)]
    return record.get("status") == "finished" and any(most and n >= most for n, most in spent)


def _shares_a_program(opened: Opened, setup: Setup) -> bool:
    """Tell whether seeds train in one `vmap`. On a CPU, a process for each is faster."""
    on_gpu = setup.config["loop"] == "device" and setup.device.platform == "gpu"
    probe = opened.probe
    return on_gpu and isinstance(probe, DeviceSimulators) and not probe.batch.env._shares_buffers


def _provenance(opened: Opened, setup: Setup) -> dict[str, Any]:
    file = Path(references.name_of(opened.source.env).rpartition(":")[0])
    return {
        "versions": provenance.versions(),
        "device": setup.device.platform,
        "device_name": setup.device.device_kind,
        "matmul_precision": hardware.matmul_precision(setup.device) or "float32",
        "git": provenance.git_state(file.parent if file.suffix == ".py" else Path.cwd()),
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "job": asdict(opened.job),
        "setpoints": list(getattr(setup.agent, "setpoints", ())),
    }


def _how_to_continue(config: Config, folder: RunFolder) -> str:
    if "<python " in str(config.for_file()):
        return "call trimtab.train again with the same arguments."
    return f"trimtab resume {quoted(folder.path)}"


def _usual_path(asked: Config) -> Path:
    def short(reference: Any) -> str:
        is_file = references.is_fmu(reference) or references.is_model(reference)
        name = Path(reference).stem if is_file else references.name_of(reference)
        name = name.removeprefix("<python ").rstrip(">").split()[0]
        return "".join(c if c.isalnum() or c == "-" else "_" for c in name.rpartition(":")[2])

    return Path("runs", f"{short(asked.algorithm)}-{short(asked.given.get('env') or 'env')}")


@contextmanager
def _new_folder(usual: Path) -> Iterator[RunFolder]:
    """Make the first free folder of name, name-2 and so on. Remove it if it stays empty."""
    for number in itertools.count(1):
        path = usual.with_name(f"{usual.name}-{number}") if number > 1 else usual
        try:
            path.mkdir(parents=True)  # Of several jobs that try at once, only one succeeds.
            break
        except OSError as error:
            if not (path.exists() or path.is_symlink()):
                raise UsageError(f"Could not write to {path}: {error.strerror}.") from None
    try:
        yield RunFolder(path)
    finally:
        with suppress(OSError):
            if all(entry.name == LOCK for entry in path.iterdir()):
                (path / LOCK).unlink(missing_ok=True)
                path.rmdir()
