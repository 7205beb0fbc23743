"""Moves a slow simulator into workers, where the user has not said how many to use."""

import hashlib
import os
import pickle
import queue
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from trimtab.core.children import Channel, Child, Closed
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
    trials, times = Trials(probe, TRIAL_SECONDS), list[float]()

    def note_time(_: int) -> None:
        times.append(time.perf_counter())

    try:
        episode = trials.play(0, trials.random(0), TRIAL_STEPS, TRIAL_SECONDS, note_time)
    except TrimtabError:  # The run will name the fault.
        return 0
    seconds = np.median(np.diff([*times, time.perf_counter()])) / probe.count
    pays = seconds * envs >= LEAST_STEP and seconds * (steps or np.inf) >= LEAST_RUN
    return count if pays and _is_the_same_elsewhere(source, episode.frames) else 0


def _is_the_same_elsewhere(source: Source, frames: np.ndarray) -> bool:
    """A worker imports modules anew, without what the program has set in them since."""
    try:
        child = Child(partial(_try_out, source.for_child(), len(frames) - 1))
    except Exception:  # Pickling runs the user's code.
        return False
    answer: Any = Closed
    try:
        with suppress(queue.Empty):
            answer = child.channel.receive(source.worker_timeout)
    finally:
        child.stop()
    if answer is Closed:
        return False
    their_frames, variables = answer
    shared = variables.keys() & sys.modules.keys()
    return np.array_equal(frames, their_frames) and all(
        variables[name] == _variables(name) for name in shared
    )


def _try_out(make: Callable[[], Source], steps: int, channel: Channel) -> None:
    source = make()
    with suppress(TrimtabError), closing(source.open(1)) as simulators:
        trials = Trials(simulators, np.inf)
        frames = trials.play(0, trials.random(0), steps).frames
        channel.send((frames, {name: _variables(name) for name in _simulator_modules()}))


def _simulator_modules() -> list[str]:
    """Those that define an environment, and those that are the user's own files."""
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    names, kinds = [], gymnasium.Env.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        names.append(kind.__module__)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        names += [name] if file and not file.startswith(installed) else []
    # What the main script defines is sent with its values.
    ours = "__main__", "trimtab"
    return [name for name in names if name in sys.modules and name.partition(".")[0] not in ours]


def _variables(module: str) -> dict[str, str]:
    """A digest of each global, and of each attribute of the module's classes."""
    found = {}
    for name, value in list(vars(sys.modules[module]).items()):
        if not (name.startswith("__") or isinstance(value, type(sys))):
            found[name] = _digest(value)
        if isinstance(value, type) and value.__module__ == module:
            own = {key: each for key, each in vars(value).items() if not key.startswith("__")}
            found |= {f"{name}.{key}": _digest(each) for key, each in own.items()}
    return found


def _digest(value: Any) -> str:
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except Exception:  # Such as a lock, a property or a lambda.
        code = getattr(value, "__code__", None)
        return str((code.co_filename, code.co_firstlineno) if code else type(value))
