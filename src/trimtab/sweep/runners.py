"""Where a sweep's runs train. A runner is called from several threads, and blocks in each."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import filelock

from trimtab.config.request import Config
from trimtab.core.children import GRACE_SECONDS
from trimtab.core.cores import allocated_cores
from trimtab.monitor.progress import Display
from trimtab.store.folder import LOCK
from trimtab.sweep.plan import SweepOptions
from trimtab.training import parallel
from trimtab.training.launch import launch


class Runner(Protocol):
    slots: int
    """How many runs fit at once."""

    def train(self, config: Config, display: Display, stop: threading.Event) -> str | None:
        """Trains or continues the run in `config.out`. Returns the cause, if it failed."""

    def close(self) -> None: ...


class LocalRunner:
    """A process for each run."""

    def __init__(self, options: SweepOptions) -> None:
        self._options = options
        self.slots = 1 if options.gpus else max(allocated_cores() // options.cpus, 1)

    def train(self, config: Config, display: Display, stop: threading.Event) -> str | None:
        # The runs of a sweep that was killed take a moment to save and leave.
        if (lock := Path(str(config.out), LOCK)).exists():
            with suppress(filelock.Timeout), filelock.FileLock(lock, timeout=3 * GRACE_SECONDS):
                pass
        recipe, environment = config.for_child(), variables(self._options)
        outcome = parallel.supervise(launch, recipe, environment, display, stop.is_set)
        return None if outcome is None else str(outcome)

    def close(self) -> None:
        pass


def variables(options: SweepOptions) -> dict[str, str]:
    """The same on every machine, since a result depends on the number of threads."""
    return parallel.variables(options.cpus, on_cpu=not options.gpus)
