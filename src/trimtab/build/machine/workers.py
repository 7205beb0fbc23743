"""Moves a slow simulator into workers, where the user has not said how many to use."""

import os
import time
from contextlib import closing
from dataclasses import replace

import numpy as np

from trimtab.core.errors import TrimtabError
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceSimulators
from trimtab.envs.source import Source

LEAST_STEP, LEAST_RUN = 0.004, 5.0
"""Seconds of simulation that repay workers: in a step of all environments, and in the run."""
TRIAL_STEPS, TRIAL_SECONDS = 50, 0.2


def worth_having(source: Source, probe: Simulators, envs: int, steps: int | None) -> int:
    """How many workers, or 0. Call it within `as_guest`, for a simulator that repeats."""
    count = min(envs, int(os.environ["PJRT_NPROC"]))  # Its share, beside other seeds.
    is_bound = source.is_instance or source.isolated or source.env == "unity"
    if count < 2 or is_bound or not probe.independent or isinstance(probe, DeviceSimulators):
        return 0
    try:
        trials, times = Trials(probe, TRIAL_SECONDS), list[float]()
        here = trials.play(
            0,
            trials.random(0),
            TRIAL_STEPS,
            TRIAL_SECONDS,
            lambda _: times.append(time.monotonic()),
        )
        seconds = np.median(np.diff([*times, time.monotonic()])) / probe.count
        if seconds * envs < LEAST_STEP or seconds * (steps or np.inf) < LEAST_RUN:
            return 0
        # A worker imports the user's modules anew, without what the program has since set in them.
        with closing(replace(source, workers=1).open(1)) as worker:
            there = Trials(worker, np.inf).play(0, trials.random(0), len(here.rewards))
    except TrimtabError:  # It cannot leave this process, or has a fault that the run will name.
        return 0
    pairs = (here.frames, there.frames), (here.rewards, there.rewards)
    return count if all(np.array_equal(*pair) for pair in pairs) else 0
