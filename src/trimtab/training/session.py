"""Decides when one seed is evaluated, logged, saved and stopped, between calls to the loop."""

import math
import time
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.assembly.variants import Variants
from trimtab.config.settings import RunSettings
from trimtab.core.errors import UsageError
from trimtab.envs.episodes import LENGTH, RETURN, SUCCESS, absent_info, episode_columns
from trimtab.envs.remaking import REFUSAL
from trimtab.loops.base import Loop, Report, Start
from trimtab.loops.change_check import ROUNDING, differs
from trimtab.loops.episode_runner import EpisodeRunner
from trimtab.monitor.advice import Advisor
from trimtab.monitor.background import BackgroundLoggers
from trimtab.monitor.callbacks import Callbacks, Listener
from trimtab.monitor.estimate import COLUMNS
from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.metrics import ACTIVITIES, MetricMeans
from trimtab.monitor.progress import Progress
from trimtab.monitor.shortfall import shortfall
from trimtab.monitor.verdict import Verdict
from trimtab.policy.file import LATEST, is_whole
from trimtab.policy.team import AnyPolicy
from trimtab.store.folder import METRICS, RunFolder
from trimtab.store.metrics import MetricsFile, read_rows
from trimtab.training import closing
from trimtab.training.adapting import Adapter
from trimtab.training.allowance import Allowance
from trimtab.training.arena import Arena, Evaluator
from trimtab.training.checkpointing import CheckpointManager
from trimtab.training.credentials import Credentials
from trimtab.training.curriculum import Curriculum
from trimtab.training.evaluating import EvaluationManager
from trimtab.training.on_plant.loop import PlantLoop

FAILURES_SHOWN = 3
"""How many simulator failures are shown. Later ones go only to the log."""
SUCCESSES_KEPT = 20
SAVE_SECONDS = 300.0
"""The longest time between saves, since a slow simulator may take hours to `checkpoint_every`."""


class Session:
    loop: Loop
    lane: int
    runner: EpisodeRunner | None = None
    """The loop's runner, if it can remake its environments with other `env_kwargs`."""
    check_endings: Callable[[], None] = staticmethod(lambda: None)
    coaching: PlantLoop | None = None
    rebuild: Callable[[Start], Loop]
    """Builds a loop for the agent that `checkpoints` has now."""

    def __init__(
        self,
        run: RunSettings,
        about: dict[str, Any],
        folder: RunFolder,
        variants: Variants,
        evaluator: Evaluator,
        callbacks: Callbacks,
        loggers: BackgroundLoggers,
        advisor: Advisor,
    ) -> None:
        config, agent, interface = variants({})
        self._run, self.folder, self._agent, self._advisor = run, folder, agent, advisor
        self._evaluator, self._callbacks, self._loggers = evaluator, callbacks, loggers
        description, self._curriculum = evaluator.simulators.description, Curriculum(run)
        self.checkpoints = CheckpointManager(folder.path, agent, interface, about)
        self.start, self._run_state = self.checkpoints.start(run.seed, run.init_from, variants)
        self._credentials = Credentials(folder, run.curriculum)
        if self.start.saved:
            self.start = self.start._replace(saved=self._credentials.restored(self.start.saved))
        self.own_numbers, self.latest_metrics = self._run_state.own_numbers, dict[str, float]()
        self.listener = Listener(callbacks.callback, run.seed, description, self)
        lent = evaluator.instance, evaluator.is_borrowed, "eval_every" not in evaluator.given
        self._allowance = Allowance(run, self._run_state, *lent)
        shared = self, run, self._run_state, evaluator
        arena = Arena(*shared, callbacks.interruption, self._allowance)
        self._evaluations = EvaluationManager(*shared, self.checkpoints, arena)
        adapter = Adapter(self, self._run_state, self.checkpoints, variants, arena)
        self._adapter = adapter if run.adapt and not config.learns_between_episodes else None
        self._verdict: Verdict | None = None
        self._episode_columns = episode_columns(description)
        self._gauges = list(agent.gauges(self.start.state))
        others = ["eval_breach_rate"] * bool(description.limits)
        others += ["eval_baseline"] * (evaluator.source.baseline is not None)
        others += COLUMNS if evaluator.estimate else ()
        others += self._curriculum.columns
        self._means = MetricMeans(
            self._episode_columns, agent.learner.metrics, self._gauges, others
        )
        self._means.window[...] = self._run_state.window or 0
        self._earlier_seconds = self._run_state.seconds["total"]
        self._saved_when = time.perf_counter()
        self.saved_at = self._first_step = self._run_state.saved_at
        self.status, self.seed = "running", run.seed

    def begin(self, loop: Loop, lane: int) -> None:
        """Attach the session to its loop. It writes nothing to the folder before this."""
        self.loop, self.lane = loop, lane
        is_continued = self.start.saved is not None
        del self.start  # Free this seed's own copy of replay.
        path, columns = self.folder.path, self._means.columns
        self._metrics = MetricsFile(path / METRICS, columns, self._run_state.metrics_bytes)
        if self._callbacks.callback:
            self.latest_metrics = [{}, *read_rows(path / METRICS)[0]][-1]
        self._loggers.begin(self.say)
        if is_continued and not is_whole(path / LATEST):
            self.save()

    def switch(self, start: Start) -> None:
        """Go on with another agent. The running episodes are cut short."""
        changes, self.loop = self.env_kwargs, self.rebuild(start)
        if changes:
            self.set_env(changes)

    def sees_a_change(self, table: np.ndarray) -> bool:
        """Store a device environment's sample. Return whether it differs from the last stored."""
        before, self._run_state.fingerprint = self._run_state.fingerprint, table.tolist()
        return before is not None and differs(np.array(before), table, ROUNDING)

    @property
    def step(self) -> int:
        return self.loop.counters.step

    @property
    def env_kwargs(self) -> dict[str, Any]:
        return self.runner.changes if self.runner else {}

    def set_env(self, changes: dict[str, Any]) -> None:
        if self.runner is None:
            raise UsageError(REFUSAL)
        self.runner.change(changes)
        self._credentials.keep(self.runner.changes)

    def next_stop(self) -> int:
        """Return the next step at which something is due."""
        run, step = self._run, self.step
        periods = (run.eval_every, run.log_every, run.checkpoint_every, run.keep_every)
        stops = [(step // period + 1) * period for period in periods if period]
        stops += [self._adapter.next_stop()] if self._adapter else []
        return int(min([*stops, self._allowance.training_end]))

    def attend(self) -> None:
        """Do whatever is due at this step: change stage, evaluate, log, save or finish."""
        run, run_state, step = self._run, self._run_state, self.step
        evaluation = None
        self._enter(self._curriculum.stage_at(step, run_state.stage))
        if self.coaching:
            self.coaching.attend(run_state, is_last=self._share() >= 1)
        if self._adapter and not self.ending():
            self._adapter.attend()
        if self._evaluations.lacks_best and self._evaluator.is_free():
            self._evaluations.restore_best()
        is_first = run_state.evaluated_at < 0 < run.eval_every
        is_due = is_first or self._due(run.eval_every, run_state.evaluated_at)
        is_due = is_due and self._allowance.affords_evaluation(step)
        if not is_first and "eval_every" not in self._evaluator.given:
            is_due = is_due and step >= run_state.evaluated_at + self._evaluator.steps_between
        if is_due := is_due and self._evaluator.is_free():
            evaluation = self._evaluate()
        if is_due or self._due(run.log_every, run_state.logged_at):
            if self.ending() and not is_due:
                evaluation = self._evaluate()
            self._log(evaluation, may_promote=is_due)
        if self._due(run.keep_every, run_state.kept_at):
            self.checkpoints.keep(self.policy())
            run_state.kept_at = step
        if run_state.needs_confirming and (self._evaluator.is_free() or self.ending()):
            self._evaluations.confirm()
        if self.ending():
            self._finish()
        elif self._due(run.checkpoint_every, run_state.saved_at) or self._long_unsaved():
            self.save()
        if self.status == "running":
            self._loggers.show(step, self.policy)
        share = self._share() if self.status == "running" else 1
        self._callbacks.display.progress(run.seed, Progress(share, step, run_state.latest_return))

    def _finish(self) -> None:
        """Evaluate, save, judge and close the run. It goes on if judging shows it is not solved."""
        run_state = self._run_state
        if run_state.evaluated_at != self.step:
            self._log(self._evaluate())
        self.save()  # Save first, since the verdict's episodes may crash the simulator.
        status, verdict = self.ending(), self._evaluations.judge()
        if self._allowance.spent != run_state.spent or self.ending() != status:
            self.save()
        if status := self.ending():
            self._verdict = verdict
            self.close(status)

    def tell(self) -> None:
        if self.listener.waiting:
            self._callbacks.interruption.outside(self.listener.deliver)

    def save(self) -> None:
        run_state = self._run_state
        with run_state.timing("save"):
            run_state.saved_at, run_state.seconds["total"] = self.step, self.seconds()
            run_state.spent = self._allowance.spent
            run_state.metrics_bytes = self._metrics.commit()
            run_state.window = self._means.window.tolist()
            state = self.loop.state(self.lane, self.checkpoints.keeps_rows)
            snapshot = self._credentials.hidden(self.loop.snapshot(self.lane))
            self.checkpoints.save(state, self.loop.counters, snapshot, run_state)
            self.saved_at = self.step
            self._write_record()
        self._saved_when = time.perf_counter()

    def close(self, status: str, error: str | None = None) -> None:
        self.status = status
        self._metrics.close()
        self._write_record(error=error, failed_at=None if error is None else self.step)
        self._loggers.close(status)
        if error is None:
            self._say_closing_lines()

    def _say_closing_lines(self) -> None:
        if failed := self._run_state.failed_episodes:
            self.say(f"The simulator failed in {failed:,} training episode(s).")
        if self.status != "interrupted":
            self.warn(filter(None, [shortfall(self.folder.path)]))
            self.warn(self._advisor.at_end(self.policy(), self._evaluator.simulators.description))
        is_unasked = not {"memory", "residual", "clock", "stack"} & set(self._evaluator.given)
        stages = self.checkpoints.interface.stages
        is_given_a_state = is_unasked and any(
            stage.switch in ("memory", "clock") for stage in stages
        )
        choices = closing.of_choices(self._run_state, is_given_a_state)
        trials = [self.coaching.closing_line()] if self.coaching else ()
        for line in (*choices, *trials, *(self._verdict.lines if self._verdict else ())):
            self.say(line)
        outcome = self._run_state, self._verdict, self._allowance.spent
        text = closing.last_line(self.status, self.step, self.seconds(), *outcome)
        if self.saved_at != self.step:
            text += f". It was last saved at step {self.saved_at:,}"
        self.say(f"{text}.")

    def say(self, text: str) -> None:
        self.folder.log(text)
        self.show(text)

    def show(self, text: str) -> None:
        prefix = f"seed {self._run.seed}: " * self._callbacks.names_seeds
        self._callbacks.display.say(prefix + self.folder.scrubbed(text))

    def warn(self, warnings: Iterable[object]) -> None:
        for warning in warnings:
            self.say(f"Warning: {warning}")

    def absorb(self, report: Report) -> None:
        """Add a report of the loop's episodes, updates and times to the run's figures."""
        run_state, sums = self._run_state, report.sums
        run_state.seconds["collect"] += report.collect_seconds
        run_state.seconds["learn"] += report.learn_seconds
        report.require_sound(self._agent.learner.metrics, self.step)
        if sums is not None:
            self._means.add_updates(sums)
        for cause in report.failed_episodes:
            run_state.failed_episodes += 1
            tell = self.say if run_state.failed_episodes <= FAILURES_SHOWN else self.folder.log
            tell(f"Warning: by step {self.step:,}, {cause}. That episode ends as truncated.")
        if report.episodes is not None:
            self._absorb_episodes(report.episodes)

    def _absorb_episodes(self, table: np.ndarray) -> None:
        run_state, window = self._run_state, self._run.solve_window
        self._means.add_episodes(table)
        if not run_state.episodes:
            for key in absent_info(table, self._evaluator.simulators.description):
                self.say(f"Warning: the first episode had no number info[{key!r}] to log.")
        run_state.episodes += len(table)
        run_state.longest = max(run_state.longest, int(table[:, LENGTH].max()))
        won = table[table[:, SUCCESS] > 0][-SUCCESSES_KEPT:, [RETURN, LENGTH]].tolist()
        run_state.successes = [*run_state.successes, *won][-SUCCESSES_KEPT:]
        columns = self._episode_columns
        scores = table[-window:, columns.index("score") if "score" in columns else RETURN]
        run_state.recent_returns = [*run_state.recent_returns, *scores.tolist()][-window:]
        run_state.latest_return = fmean(run_state.recent_returns)
        if len(run_state.recent_returns) == window and not run_state.trial:
            self._evaluations.consider(run_state.latest_return)
        self.check_endings()
        self.listener.on_episodes(self.step, table)

    def _evaluate(self) -> Evaluation | None:
        if evaluation := self._evaluations.evaluate():
            self.warn(self._advisor.on_state(self.state()))
            self.listener.on_evaluation(self.step, evaluation)
        return evaluation

    def _enter(self, stage: int) -> None:
        if (stages := self._curriculum.stages) and stage != self._run_state.stage:
            self._run_state.stage = stage
            self.set_env(stages[stage])
            shown = ", ".join(f"{name}={value}" for name, value in stages[stage].items())
            self.say(f"step {self.step:,}: stage {stage + 1} of {len(stages)}, with {shown}")

    def _try_stage(self) -> float:
        """Score the policy on the current stage, promote it if it passes, and return the score."""
        needed, stage = self._run.promote_at, self._run_state.stage
        found = self._evaluations.score_on_stage(self._curriculum.stages[stage])
        if needed is not None and found.score >= needed and not found.failure_rate:
            self._enter(stage + 1)
        return found.score

    def _log(self, evaluation: Evaluation | None, may_promote: bool = False) -> None:
        """Write a row of metrics, then call the callbacks that are due."""
        run_state = self._run_state
        row: dict[str, float] = {"stage": run_state.stage + 1} if self._curriculum.stages else {}
        # A closing evaluation must not promote, or a resumed run would differ from an unbroken one.
        if may_promote and self._curriculum.is_on_trial(run_state.stage):
            row["stage_return"] = self._try_stage()
        row |= self._means.take(evaluation)
        if evaluation and (baseline := self._evaluations.baseline) and not any(baseline.failures):
            row["eval_baseline"] = baseline.mean
        if run_state.estimate and 0 < run_state.evaluated_at == self.step:
            row |= {k: x for k in COLUMNS if (x := run_state.estimate.get(k)) is not None}
        if self._gauges:
            row |= self._agent.gauges(self.state())
        self.warn(self._advisor.on_metrics(row))
        if self._advisor.wants_rows and self._agent.learner.metrics[0] in row:
            self.warn(self._advisor.on_rows(self.loop.state(self.lane, with_rows=True)))
        self.latest_metrics = self._write(row)
        run_state.logged_at = self.step
        self.tell()
        if self.own_numbers:  # A callback has just logged numbers, which belong to this step.
            self._write({})
        self._loggers.logged(self.step, self.policy if evaluation else None)

    def _write(self, row: dict[str, float]) -> dict[str, float]:
        run_state = self._run_state
        row |= {"step": self.step, "seconds": round(self.seconds(), 4)}
        row |= {"episodes": run_state.episodes, "updates": self.loop.counters.updates}
        row |= {f"{name}_seconds": round(run_state.seconds[name], 4) for name in ACTIVITIES}
        row |= {name: total / count for name, (total, count) in self.own_numbers.items()}
        self.own_numbers.clear()
        self._metrics.write(row)
        return row

    def ending(self) -> str | None:
        if self._run_state.solved:
            return "solved"
        if self._share() >= 1:
            is_short = self._run_state.stage < len(self._curriculum.stages) - 1
            return "unfinished" if is_short else "finished"
        return "stopped" if self.listener.stop_asked else None

    def _share(self) -> float:
        by_steps = self.step / max(self._allowance.training_end, 1)
        return min(max(by_steps, self._run_state.episodes / (self._run.episodes or math.inf)), 1)

    def _due(self, period: int, last: int) -> bool:
        return period > 0 and self.step // period > last // period

    def _long_unsaved(self) -> bool:
        elapsed = time.perf_counter() - self._saved_when
        return self._run.checkpoint_every > 0 and elapsed > SAVE_SECONDS

    def state(self) -> AgentState:
        return self.loop.state(self.lane)

    def policy(self) -> AnyPolicy:
        return self.checkpoints.policy(self.state(), self.step)

    def seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._callbacks.began

    def _write_record(self, **entries: Any) -> None:
        run_state = self._run_state
        seconds = run_state.seconds | {"total": self.seconds()}
        entries |= {"advantage": run_state.advantage} if run_state.advantage else {}
        entries |= {"estimate": run_state.estimate} if run_state.estimate else {}
        entries |= {"choices": run_state.choices} if self._run.adapt else {}
        entries |= {"trials": self.coaching.trials} if self.coaching else {}
        entries |= {"training_steps": self.saved_at} if self._evaluator.instance else {}
        if self._verdict:
            verdict = self._verdict.as_dict()
            entries["verdict"] = verdict | {"text": self.folder.scrubbed(verdict["text"])}
        elif self.step != self._first_step:  # A stored verdict is about an earlier policy.
            entries["verdict"] = None
        self.folder.update_record(
            status=self.status,
            steps=self.saved_at and self.saved_at + run_state.spent,
            standing=run_state.standing,
            episodes=run_state.episodes,
            failed_episodes=run_state.failed_episodes,
            eval_return=run_state.eval_return,
            solved=run_state.solved,
            seconds={name: round(value, 3) for name, value in seconds.items()},
            **entries,
        )
