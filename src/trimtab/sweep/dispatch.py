"""Hands runs to this machine or a cluster, and shows one line of progress for all of them."""

import itertools
import math
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from trimtab.config.request import Config
from trimtab.core.children import GRACE_SECONDS
from trimtab.core.cores import allocated_cores
from trimtab.core.errors import TrimtabError
from trimtab.monitor.interruption import Interruption
from trimtab.monitor.progress import Display, Progress
from trimtab.monitor.shortfall import last_standing
from trimtab.monitor.standing import Standing
from trimtab.store.folder import LOCK, RunFolder
from trimtab.store.secrets import scrubbed
from trimtab.sweep.cluster import Cluster
from trimtab.sweep.plan import Point, SweepOptions, SweepPlan
from trimtab.training import parallel
from trimtab.training.launch import launch

_DONE = "finished", "unfinished", "solved"


class SeedResult(NamedTuple):
    score: float | None
    """The return, or the time to the target (infinite if not reached). None after a failure."""
    failure: str | None = None
    standing: Standing | None = None


class LocalRunner:
    """Trains each run in a process of its own on this machine."""

    def __init__(self, options: SweepOptions) -> None:
        self._options = options
        self.slots = 1 if options.gpus else max(allocated_cores() // options.cpus, 1)

    def train(self, config: Config, display: Display, stop: threading.Event) -> str | None:
        """Train or continue the run in `config.out`. Return the cause if it failed."""
        # If an earlier sweep was killed, wait for its run to save and release the folder.
        if (lock := Path(str(config.out), LOCK)).exists():
            with suppress(filelock.Timeout), filelock.FileLock(lock, timeout=3 * GRACE_SECONDS):
                pass
        recipe, environment = config.for_child(), self._options.variables
        outcome = parallel.supervise(launch, recipe, environment, display, stop.is_set)
        return None if outcome is None else str(outcome)


Runner = LocalRunner | Cluster
"""Each has `slots`, the runs that fit at once, and a blocking `train` that many threads call."""


class Dispatcher:
    def __init__(
        self, plan: SweepPlan, runner: Runner, display: Display, interruption: Interruption
    ) -> None:
        self.slots = plan.options.parallel or runner.slots
        self._plan, self._runner, self._display = plan, runner, display
        self.pool = parallel.RunPool(self.slots, interruption)
        self._numbers = itertools.count()

    def submit(self, point: Point, seed: int, group: Path) -> Future[SeedResult]:
        """Queue one seed's run. If it has already finished, its result is only read."""
        folder, number = group / f"seed-{seed}", next(self._numbers)
        return self.pool.submit(self._train, point, seed, folder, _Numbered(self._display, number))

    def skip(self, runs: int) -> None:
        """Count runs that will not be made as done, in the progress display."""
        for _ in range(runs):
            self._display.progress(next(self._numbers), Progress(1, 0, None))

    def _train(self, point: Point, seed: int, path: Path, display: Display) -> SeedResult:
        folder, failure, score = RunFolder(path), None, self._plan.options.score
        try:
            if folder.record().get("status") not in _DONE:
                config = self._plan.run(point, seed, path)
                failure = self._runner.train(config, display, self.pool.stop)
            record = folder.record()
        except TrimtabError as error:
            failure, record = str(error), {}
        display.progress(seed, Progress(1, record.get("steps", 0), None))
        if record.get("status") not in _DONE:
            cause = record.get("error") or failure or "It was stopped."
            return SeedResult(None, scrubbed(cause, self._plan.config(point).given))
        if record["eval_return"] is None:
            return SeedResult(None, "With no simulator there is no return to rank it by.")
        if score == "return":
            return SeedResult(record["eval_return"], standing=last_standing(path))
        return SeedResult(record["solved"][score] if record["solved"] else math.inf)


class _Numbered(Display):
    def __init__(self, display: Display, number: int) -> None:
        self._display, self._number = display, number

    def progress(self, seed: int, progress: Progress) -> None:
        # A mean return over different configs would say nothing.
        self._display.progress(self._number, progress._replace(latest_return=None))
