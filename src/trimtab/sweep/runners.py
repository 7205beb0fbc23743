"""Runners decide where a sweep's runs train. `train` blocks, and is called from many threads."""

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
        """Train or continue the run in `config.out`. Return the cause if it failed."""

    def close(self) -> None: ...


class LocalRunner:
    """Trains each run in a process of its own on this machine."""

    def __init__(self, options: SweepOptions) -> None:
        self._options = options
        self.slots = 1 if options.gpus else max(allocated_cores() // options.cpus, 1)

    def train(self, config: Config, display: Display, stop: threading.Event) -> str | None:
        # If an earlier sweep was killed, wait for its run to save and release the folder.
        if (lock := Path(str(config.out), LOCK)).exists():
            with suppress(filelock.Timeout), filelock.FileLock(lock, timeout=3 * GRACE_SECONDS):
                pass
        recipe, environment = config.for_child(), variables(self._options)
        outcome = parallel.supervise(launch, recipe, environment, display, stop.is_set)
        return None if outcome is None else str(outcome)

    def close(self) -> None:
        pass


def variables(options: SweepOptions) -> dict[str, str]:
    """Return a run's environment variables. They fix the thread count, which affects results."""
    return parallel.variables(options.cpus, on_cpu=not options.gpus)
