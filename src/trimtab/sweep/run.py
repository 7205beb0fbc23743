"""Runs a sweep, from its file to its report."""

import json
import math
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from trimtab.assembly.environment import open_job
from trimtab.assembly.machine.host_state import as_guest
from trimtab.assembly.machine.workers import may_share_files
from trimtab.assembly.setup import prepare
from trimtab.config.request import Config, SetBy
from trimtab.config.stored import with_stored
from trimtab.config.trust import code_in, remember
from trimtab.core.errors import Interrupted, RunError, UsageError, require_extra
from trimtab.core.files import FORMATS, PARTIAL, read_json, reading, write_atomically, writing
from trimtab.core.shell import quoted
from trimtab.monitor.interruption import Interruption
from trimtab.monitor.progress import Display, Shared
from trimtab.monitor.standing import ranked
from trimtab.report.reading import defines_task
from trimtab.store.folder import CONFIG, LOCK, SWEEP, RunFolder, config_text, read_config
from trimtab.store.secrets import masked
from trimtab.sweep.cluster import Cluster
from trimtab.sweep.dispatch import Dispatcher, LocalRunner
from trimtab.sweep.plan import Point, SweepPlan, label
from trimtab.sweep.trials import Trial, run_search, run_trials

REPORT = "report.html"


def run_sweep(
    plan: SweepPlan, folder: Path, address: str | None, display: Display
) -> dict[str, Any]:
    """Run or continue the sweep, and return what sweep.json holds in the end."""
    require_extra("matplotlib", "sweep", "A sweep")
    if plan.search:
        require_extra("optuna", "sweep", "A search")
    plan = _continuing(plan, folder)
    for point in plan.corners:
        remember(code_in(plan.config(point)))
    with as_guest():
        may_clash = _dry_run(plan, folder)
    if may_clash and not (address or plan.options.parallel):
        plan = replace(plan, options=replace(plan.options, parallel=1))
        display.say(
            "The simulator writes as it steps, perhaps to a scratch file, so the runs take turns. "
            "If its copies share no file, set sweep.parallel."
        )
    interruption, said = Interruption(), Shared(display)

    def announce(trial: Trial) -> None:
        point = f" ({_shown(trial.point)})" * bool(plan.search)
        said.say(f"{trial.name}{point}: {_outcome(trial, plan)}")

    with ExitStack() as stack:
        cluster = stack.enter_context(closing(Cluster(address, plan))) if address else None
        if cluster and not cluster.fitting:
            display.say("No node has the CPUs and GPUs for a run. Waiting for one to join.")
        stack.enter_context(RunFolder(folder).claimed())
        _write_record(plan, folder, {"status": "running"})
        stack.enter_context(interruption.listening())
        dispatcher = Dispatcher(plan, cluster or LocalRunner(plan.options), said, interruption)
        stack.callback(dispatcher.pool.close)
        count = plan.options.trials if plan.search else len(plan.points)
        tasks = len({_task(point) for point in plan.points})
        display.expect(count * len(plan.seeds) + tasks * len(plan.fresh_seeds))
        display.say(f"Configs: {count:,}. Seeds for each: {len(plan.seeds)}.")
        try:
            if plan.search:
                trials = run_search(plan, dispatcher, folder, announce)
            else:
                trials = [Trial(plan.label(point), point, "complete") for point in plan.points]
                run_trials(trials, plan.seeds, dispatcher, folder / "runs", announce)
            winners = _confirm(plan, dispatcher, folder, trials)
        except Interrupted:
            said.say("Stopping. Repeat the command to continue.")
            raise
        return _conclude(plan, folder, trials, winners, display)


def one_run(plan: SweepPlan, folder: Path, number: int) -> Config:
    """Return a grid's run by its number, for a scheduler's array job."""
    runs = [(point, seed) for point in plan.points for seed in plan.seeds]
    if plan.search or not 0 <= number < len(runs):
        wanted = "a grid" if plan.search else f"a number from 0 to {len(runs) - 1}"
        raise UsageError(f"--only needs {wanted}.")
    plan = _continuing(plan, folder)
    if not (folder / SWEEP).exists():  # So that later commands are held to these settings.
        with writing(folder), filelock.FileLock(folder / LOCK):  # The jobs start all at once.
            _write_record(plan, folder, {"status": "running"})
    point, seed = runs[number]
    return plan.run(point, seed, folder / "runs" / plan.label(point) / f"seed-{seed}")


def _continuing(plan: SweepPlan, folder: Path) -> SweepPlan:
    """Return the plan with the defaults that its folder began with, or refuse another sweep."""
    if not (folder / SWEEP).exists():
        names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
        if folder.is_file() or any(n not in (LOCK, "runs") and PARTIAL not in n for n in names):
            raise UsageError(f"{folder} is not a sweep, and is not empty. Choose a new folder.")
        plan.require_one_task()
        return plan
    record = read_json(folder / SWEEP, "sweep")
    with reading(folder / SWEEP):
        before, now = dict(masked(record["settings"])), plan.identity
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise UsageError(
            f"{folder} holds a sweep with other settings:\n"
            + "".join(f"  {k}: {before.get(k)!r} there, {now.get(k)!r} now\n" for k in changed)
            + "Choose another folder. Only a grid, its seeds and the rest of [sweep] may change."
        )
    return replace(plan, defaults=record.get("defaults", record["format"]))


def _dry_run(plan: SweepPlan, folder: Path) -> bool:
    """Build each algorithm on each environment, so that a bad file costs no run.

    Settings that clash only in some combinations are left to fail as trials. It returns whether
    runs at the same time might share a scratch file.
    """
    may_clash = False
    failures: dict[tuple[str, str], UsageError | None] = {}
    for point in plan.corners:
        job = str(point.get("algorithm")), _task(point)
        if failures.get(job, True) is None:
            continue
        try:
            with ExitStack() as stack:
                place = RunFolder(folder / "dry-run")
                config = plan.run(point, 0, place.path).changed(device="cpu")
                opened = open_job(config, place, None, False, stack)
                opened.config.run.target(opened.probe.description)
                may_clash |= may_share_files(opened.source, opened.probe)
                prepare(opened, None, stack)
            failures[job] = None
        except UsageError as error:
            failures.setdefault(job, UsageError(f"{plan.file.name}, with {_shown(point)}: {error}"))
    for failure in filter(None, failures.values()):
        raise failure
    return may_clash


def _task(point: Point) -> str:
    """Name a point's task. Scores can be compared only within one task."""
    defining = {k: v for k, v in point.items() if defines_task(k)}
    return label(defining, masked(defining)) if defining else ""


def _confirm(
    plan: SweepPlan, dispatcher: Dispatcher, folder: Path, trials: list[Trial]
) -> dict[str, Trial]:
    """Retrain each task's best trial on fresh seeds, as being picked inflated its first score."""
    finished = [t for t in trials if t.state == "complete" and math.isfinite(t.score(plan))]
    leaders: dict[str, Trial] = {}
    for trial in ranked(finished, lambda trial: trial.standing(plan)):
        leaders.setdefault(_task(trial.point) if plan.grid else "", trial)
    winners = {task: Trial(each.name, each.point, "complete") for task, each in leaders.items()}
    run_trials(list(winners.values()), plan.fresh_seeds, dispatcher, folder / "confirmation")
    return winners


def _with_presets(plan: SweepPlan, trial: Trial, folder: Path) -> Config:
    """Return a trial's config. Where earlier presets applied, add the values that they chose."""
    config, runs = plan.config(trial.point), folder / "runs" / trial.name
    files = runs.glob(f"seed-*/{CONFIG}") if config.defaults < FORMATS["sweep"] else ()
    file = min(files, default=None)
    return with_stored(config, read_config(file), {"named": ["horizon"]}) if file else config


def _conclude(
    plan: SweepPlan, folder: Path, trials: list[Trial], winners: dict[str, Trial], display: Display
) -> dict[str, Any]:
    from trimtab.report.page import PageTable
    from trimtab.report.writing import ReportOptions, write_report

    best, lines = [], []
    for task, winner in winners.items():
        path = folder / (f"best-{task}.toml" if len(winners) > 1 else "best.toml")
        settings = _with_presets(plan, winner, folder).for_file()
        settings[SetBy.USER.value].pop("seeds", None)
        text = f"# The best of a sweep. On fresh seeds: {_outcome(winner, plan).splitlines()[0]}\n"
        write_atomically(path, (text + config_text(settings)).encode())
        best.append(_entry(winner, plan) | {"config": str(path)})
        lines += [f"Best: {_shown(winner.point)}. On fresh seeds: {_outcome(winner, plan)}"]
        lines += [f"To train it: trimtab train --config {quoted(path)}"]
    entries = [_entry(trial, plan) for trial in trials]
    retrained = winners.values()
    unconfirmed = any(winner.state == "failed" for winner in retrained)
    status = "failed" if unconfirmed or not best else "finished"
    record = _write_record(plan, folder, {"status": status, "best": best, "trials": entries})

    def table(title: str, caption: str, listed: Iterable[Trial]) -> PageTable:
        rows = [[trial.name, _shown(trial.point), _outcome(trial, plan)] for trial in listed]
        return PageTable(title, caption, ["trial", "settings", "outcome"], rows)

    tables = [
        table("Best", "Trained again on fresh seeds. This is the figure to quote.", retrained),
        table("Trials", "The best of these scores is too high, as it was picked for that.", trials),
    ]
    if any((runs := folder / "runs").glob("*/*/config.toml")):
        options = ReportOptions(play=False, within=runs)
        write_report([runs], folder / REPORT, options, tables, f"Sweep of {plan.file.name}")
        lines.append(f"The report is {folder / REPORT}.")
    failed = [f"{t.name} {_outcome(t, plan)}" for t in trials if t.state == "failed"]
    display.close()
    print("\n".join(failed + lines))
    if not best:
        raise RunError("No trial completed with a score, so there is no best config.")
    if unconfirmed:
        raise RunError("The best config failed on a fresh seed. Repeat the command to try again.")
    return record


def _entry(trial: Trial, plan: SweepPlan) -> dict[str, Any]:
    def known(score: float) -> float | None:
        return score if math.isfinite(score) else None

    standing = trial.standing(plan)
    return vars(trial) | {
        "breach_rate": standing.breach_rate,
        "failure_rate": standing.failure_rate,
        "point": masked(trial.point),
        "score": known(trial.score(plan)),
        "scores": list(map(known, trial.scores)),
    }


def _write_record(plan: SweepPlan, folder: Path, entries: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"format": FORMATS["sweep"], "defaults": plan.defaults}
    record |= {"settings": plan.identity, **entries}
    write_atomically(folder / SWEEP, f"{json.dumps(record, indent=2, default=str)}\n".encode())
    return record


def _outcome(trial: Trial, plan: SweepPlan) -> str:
    if trial.state == "failed":
        return f"failed: {trial.cause}"
    each = ", ".join(f"{score:,.5g}" if math.isfinite(score) else "never" for score in trial.scores)
    score = f"{trial.score(plan):,.5g}".replace("inf", "never")
    standing, text = trial.standing(plan), f"{plan.options.score} {score} ({each})"
    text = "no return" if standing.failure_rate else text
    text += f", and {standing.flaws}" * bool(standing.faults)
    return f"{'pruned at ' * (trial.state == 'pruned')}{text}."


def _shown(point: Point) -> str:
    settings = ", ".join(f"{name} = {value}" for name, value in masked(point).items())
    return settings or "the file's settings"
