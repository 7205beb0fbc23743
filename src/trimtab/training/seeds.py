"""Trains and summarizes several seeds of one job. Each is a whole run in its own folder."""

import math
import statistics
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from trimtab.config.request import Config
from trimtab.config.stored import continuing
from trimtab.core.cores import allocated_cores
from trimtab.core.errors import Interrupted, RunError, TrimtabError, UsageError
from trimtab.monitor.callbacks import Callbacks
from trimtab.monitor.progress import Shared
from trimtab.monitor.shortfall import last_standing
from trimtab.monitor.standing import Standing
from trimtab.monitor.verdict import RIVALS, radius
from trimtab.spaces.observations import figure
from trimtab.store.folder import ENDED, RunFolder
from trimtab.training import parallel


def each(config: Config, folder: RunFolder) -> list[tuple[RunFolder, Config]]:
    """Return every seed's folder and settings."""
    run = config.run
    seeds = []
    for seed in range(run.seed, run.seed + (run.seeds or 1)):
        place = RunFolder(folder.path / f"seed-{seed}")
        seeds.append((place, replace(config.changed(seed=seed, seeds=None), out=str(place.path))))
    return seeds


def unfinished(config: Config, folder: RunFolder, resuming: bool) -> list[tuple[RunFolder, Config]]:
    """Return the seeds to train together, each checked against what its folder holds."""
    seeds = []
    for place, single in each(config, folder):
        if stored := place.stored_config():
            single = continuing(single, stored, place.path, resuming)
            reached = min(place.record().get("steps", 0), stored.get("steps", math.inf))
            if reached > (config.run.steps or math.inf):
                continue  # This seed was resumed alone, beyond the job's budget.
        seeds.append((place, single))
    return seeds


def train_in_subprocesses(
    launch: parallel.Launcher,
    config: Config,
    folder: RunFolder,
    callbacks: Callbacks,
    platform: str,
    in_turn: bool,
) -> list[TrimtabError]:
    """Train each seed in a process of its own, as many at once as there are cores."""
    waiting = [single for _, single in each(config, folder)]
    callbacks.display.expect(len(waiting))
    if callbacks.callback is not None:  # A callback must run in this process, so seeds take turns.
        mine = replace(callbacks, names_seeds=True)
        each_began = (replace(mine, began=time.perf_counter()) for _ in waiting)
        return list(filter(None, map(partial(parallel.attempt, launch), waiting, each_began)))

    cores = allocated_cores()
    at_once = min(len(waiting), max(cores // (config["workers"] or 1), 1))
    if in_turn and at_once > 1:
        at_once = 1
        callbacks.display.say(
            "The simulator writes as it steps, perhaps to a scratch file, so the seeds take turns. "
            "If its copies share no file, --workers 1 runs them at once."
        )
    environment = parallel.variables(cores // at_once, platform == "cpu")
    interruption, display = callbacks.interruption, Shared(callbacks.display)

    def train(seed: Config) -> TrimtabError | Interrupted | None:
        child, is_over = seed.for_child(), pool.stop.is_set
        outcome = parallel.supervise(launch, child, environment, display, is_over, seed["seed"])
        if isinstance(outcome, Interrupted):  # A signal to one seed stops them all.
            interruption.signal = interruption.signal or outcome.signal
            pool.stop.set()
        return outcome

    with closing(parallel.RunPool(at_once, interruption)) as pool:
        outcomes = pool.results([pool.submit(train, seed) for seed in waiting])
    return [each for each in outcomes if isinstance(each, TrimtabError)]


def summarize(
    config: Config, folder: RunFolder, callbacks: Callbacks, failures: list[TrimtabError]
) -> None:
    """Record the mean of the seeds' last evaluations. Raise if any seed failed."""
    records = {single.run.seed: place.record() for place, single in each(config, folder)}
    ended = {k: r["eval_return"] for k, r in records.items() if r.get("status") in ENDED}
    failed = [seed for seed in records if seed not in ended]
    scores = {seed: score for seed, score in ended.items() if score is not None}
    mean = statistics.fmean(scores.values()) if scores else None
    half = radius(list(scores.values())) if len(scores) > 1 else None
    interval = None if mean is None or half is None else (mean - half, mean + half)
    statuses = {record.get("status") for record in records.values()}
    short = [status for status in ("stopped", "unfinished") if status in statuses]
    standings = [last_standing(folder.path / f"seed-{seed}") for seed in scores]
    standing = Standing.mean(known) if (known := [*filter(None, standings)]) else None
    folder.update_record(
        status="failed" if failed else [*short, "finished"][0],
        steps=min(record.get("steps", 0) for record in records.values()),
        eval_return=mean,
        interval=interval,
        standing=standing and standing._asdict(),
        seeds={str(seed): scores.get(seed) for seed in records},
        seconds={"total": round(time.perf_counter() - callbacks.began, 3)},
    )
    if mean is not None:
        text = f"Mean return of {len(scores)} of {len(records)} seeds: {figure(mean)}"
        ends = " to ".join(map(figure, interval or ()))
        text += f" (95% interval {ends})." if interval else "."
        if standing and standing.failure_rate:
            text = "The seeds have no mean return."
        if standing and standing.faults:
            text += f" In their last evaluations, they {standing.flaws}."
        text += _against_rivals([records[seed].get("verdict") or {} for seed in scores])
        steps = {records[seed]["steps"] for seed in scores}
        if len(steps) > 1:
            text += f" They ran for {min(steps):,} to {max(steps):,} steps."
        folder.log(text)
        callbacks.display.say(text)
    if failures and not failed:  # A seed refused the job, and kept its earlier status.
        raise failures[0]
    if failed:
        mistaken = not ended and all(isinstance(failure, UsageError) for failure in failures)
        causes = "\n".join(dict.fromkeys(map(str, failures)))
        kind = UsageError if mistaken else RunError
        raise kind(f"Failed seeds: {', '.join(map(str, failed))}.\n{causes}")


def _against_rivals(verdicts: list[dict[str, Any]]) -> str:
    """Return a sentence for each rival, on how many seeds beat it and how many lose to it."""
    text = ""
    for name, rival in RIVALS.items():
        results = [each["against"][name] for each in verdicts if name in each.get("against", ())]
        if outcomes := [result["outcome"] for result in results]:
            text += f" Against {rival}, {outcomes.count('beats')} of {len(outcomes)} win"
            text += f" and {outcomes.count('loses')} lose."
    return text
