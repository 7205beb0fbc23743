"""Tells whether copies of a simulator would gain from running at once, and whether they must not.

Workers are never started unasked: no trial can show that copies may run at once.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil

from trimtab.core.errors import TrimtabError
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceSimulators
from trimtab.envs.source import Source

LEAST_STEP, LEAST_RUN = 0.004, 5.0
"""Seconds of simulation that repay workers: in a step of all environments, and in the run."""
TRIAL_STEPS, TRIAL_SECONDS = 10, 0.2


def advice(source: Source, probe: Simulators, envs: int, steps: int | None) -> list[str]:
    """Suggest `workers` if it is unset and the simulator is slow. Call this within `as_guest`."""
    count = min(envs, int(os.environ["PJRT_NPROC"]))  # Its share, beside other seeds.
    if count < 2 or source.workers is not None or source.env == "unity":
        return []
    if not len(times := _rises(source, probe, time.perf_counter)):
        return []
    seconds = np.median(times) / probe.count
    if seconds * envs < LEAST_STEP or seconds * (steps or np.inf) < LEAST_RUN:
        return []
    return [f"The simulator is slow. If its copies share no file, --workers {count} is faster."]


def may_share_files(source: Source, probe: Simulators) -> bool:
    """Tell whether most steps write something, unless the user has asked for workers."""
    process = psutil.Process()
    if source.workers or source.env == "unity" or not hasattr(process, "io_counters"):
        return False
    with suppress(psutil.Error, OSError, ValueError):  # Some kernels keep no such count.
        writes = _rises(source, probe, lambda: process.io_counters().write_count)
        return bool(len(writes) and np.median(writes))
    return False


def _rises(source: Source, probe: Simulators, read: Callable[[], float]) -> np.ndarray:
    """Measure how much a count rises in each step of a short trial, if one can be made."""
    is_plain = probe.independent and not isinstance(probe, DeviceSimulators)
    if source.env is None or source.is_instance or not is_plain:
        return np.zeros(0)
    trials, counts = Trials(probe, TRIAL_SECONDS), list[float]()
    with suppress(TrimtabError):  # The run will name the fault.
        trials.play(
            0, trials.random(0), TRIAL_STEPS, TRIAL_SECONDS, lambda _: counts.append(read())
        )
    return np.diff([*counts, read()])
