"""Tries the points of a grid or of an Optuna search, each over several seeds."""

import json
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trimtab.core.errors import require_extra
from trimtab.monitor.standing import Standing
from trimtab.sweep.dispatch import Dispatcher, SeedResult
from trimtab.sweep.plan import Point, Range, SweepPlan

STUDY = "study.db"
FIRST_TRIALS = 3
"""No trial is pruned until this many are complete."""


@dataclass
class Trial:
    name: str
    point: Point
    state: str = "running"
    """One of running, complete, pruned and failed."""
    scores: list[float] = field(default_factory=list)
    cause: str | None = None
    standings: list[dict[str, Any]] = field(default_factory=list)
    """Each seed's `Standing`, where the score is the return."""

    def take(self, results: Sequence[SeedResult]) -> None:
        self.scores += [result.score for result in results if result.score is not None]
        self.standings += [result.standing._asdict() for result in results if result.standing]
        if cause := next((result.failure for result in results if result.failure), None):
            self.state, self.cause = "failed", cause

    def score(self, plan: SweepPlan) -> float:
        """Return the mean return, or the median time, which is finite if most seeds solve."""
        middle = statistics.fmean if plan.options.score == "return" else statistics.median
        return middle(self.scores) if self.scores else math.nan

    def standing(self, plan: SweepPlan, seeds: int | None = None) -> Standing:
        """Return the standing over the first `seeds`, or all. A shorter time scores higher."""
        score = replace(self, scores=self.scores[:seeds]).score(plan)
        each = [Standing(**stored) for stored in self.standings[:seeds]] or [Standing(0)]
        sign = 1 if plan.options.score == "return" else -1
        return Standing.mean(each)._replace(score=sign * score)


Announce = Callable[[Trial], None]


def run_trials(
    trials: list[Trial],
    seeds: range,
    dispatcher: Dispatcher,
    folder: Path,
    announce: Announce = lambda trial: None,
) -> None:
    futures = [[dispatcher.submit(t.point, s, folder / t.name) for s in seeds] for t in trials]
    for trial, runs in zip(trials, futures, strict=True):
        trial.take(dispatcher.pool.results(runs))
        announce(trial)


def run_search(
    plan: SweepPlan, dispatcher: Dispatcher, folder: Path, announce: Announce
) -> list[Trial]:
    """Run an Optuna search. A trial's seeds run in turn, so that a poor one can be pruned."""
    optuna, seeds = require_extra("optuna", "sweep", "A search"), plan.seeds
    states, most = optuna.trial.TrialState, plan.options.trials
    study, waiting = _open_study(optuna, plan, folder)
    dispatcher.skip(len(seeds) * (len(study.trials) - len(waiting)))
    running: dict[Future[SeedResult], tuple[Any, Trial]] = {}

    def advance(asked: Any, trial: Trial) -> None:
        seed, group = seeds[len(trial.scores)], folder / "runs" / trial.name
        running[dispatcher.submit(trial.point, seed, group)] = asked, trial

    while True:
        while len(running) < dispatcher.slots and (waiting or len(study.trials) < most):
            asked = waiting.pop(0) if waiting else study.ask()
            advance(asked, Trial(f"trial-{asked.number}", _suggested(asked, plan)))
        if not running:
            return [Trial(**each.user_attrs["trial"]) for each in study.trials]
        for future in dispatcher.pool.first_done(running):
            asked, trial = running.pop(future)
            trial.take([future.result()])
            if len(trial.scores) == len(seeds):
                trial.state = "complete"
            if trial.state != "failed":
                with warnings.catch_warnings(action="ignore"):  # A continued trial reports again.
                    asked.report(trial.score(plan), len(trial.scores))
            if trial.state == "running" and plan.options.prune and _is_behind(trial, plan, study):
                trial.state = "pruned"
            if trial.state == "running":
                advance(asked, trial)
                continue
            asked.set_user_attr("trial", vars(trial))
            asked.set_constraint("faults", trial.standing(plan).faults)
            state = {"complete": states.COMPLETE, "pruned": states.PRUNED, "failed": states.FAIL}
            score = trial.score(plan) if trial.state == "complete" else None
            study.tell(asked, score, state[trial.state])
            dispatcher.skip(len(seeds) - len(trial.scores) - (trial.state == "failed"))
            announce(trial)


def _is_behind(trial: Trial, plan: SweepPlan, study: Any) -> bool:
    """Return whether most complete trials outrank this one over the same seeds.

    Optuna's own pruner goes by a trial's best report, and an infinite time makes its median NaN.
    """
    ours, seeds = trial.standing(plan), len(trial.scores)
    others = [
        Trial("", {}, scores=stored["scores"], standings=stored.get("standings", []))
        for each in study.trials
        if (stored := each.user_attrs.get("trial", {})).get("state") == "complete"
    ]
    ahead = sum(other.standing(plan, seeds).outranks(ours) for other in others)
    return len(others) >= FIRST_TRIALS and 2 * ahead > len(others)


def _open_study(optuna: Any, plan: SweepPlan, folder: Path) -> tuple[Any, list[Any]]:
    """Return the study, and the trials that an earlier start left running."""
    from sqlalchemy import URL

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = optuna.storages.RDBStorage(str(URL.create("sqlite", database=str(folder / STUDY))))
    study = optuna.create_study(
        storage=storage,
        study_name="sweep",
        direction="maximize" if plan.options.score == "return" else "minimize",
        load_if_exists=True,
    )
    with warnings.catch_warnings(action="ignore"):
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=min(max(plan.options.trials // 3, 3), 10),
            constant_liar=True,  # This keeps concurrent trials from trying the same point.
            seed=(plan.seeds.start + len(study.trials)) % 2**32,
        )
    number = storage.get_study_id_from_name("sweep")
    return study, [
        optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(number, each.number))
        for each in study.get_trials(states=[optuna.trial.TrialState.RUNNING])
    ]


def _suggested(asked: Any, plan: SweepPlan) -> Point:
    point: Point = {}
    for name, values in plan.search.items():
        if not isinstance(values, Range):  # As text, since Optuna takes no list for a choice.
            point[name] = json.loads(asked.suggest_categorical(name, list(map(json.dumps, values))))
        elif _is_whole(plan, name, values):
            point[name] = asked.suggest_int(name, int(values.low), int(values.high), log=values.log)
        else:
            point[name] = _rounded(asked.suggest_float(name, *values[:2], log=values.log), values)
    return point


def _rounded(value: float, span: Range) -> float:
    """Round a value to few digits, but enough to resolve a thousandth of the range."""
    narrowness = max(abs(span.low), abs(span.high)) / (span.high - span.low)
    digits = 4 + max(round(math.log10(narrowness)), 0)
    return float(min(max(float(f"{value:.{digits}g}"), span.low), span.high))


def _is_whole(plan: SweepPlan, name: str, values: Range) -> bool:
    """Return whether to draw ints. The setting's type decides, as a rate may span 0 to 1."""
    if "env_kwargs." in name:
        return all(isinstance(end, int) for end in values[:2])
    config = plan.config(plan.corners[0])
    value = config[config.schema.shorthands.get(name, [name])[0]]
    return name == "k" or isinstance(value[0] if isinstance(value, tuple) else value, int)
