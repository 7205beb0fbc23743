"""Ways to start runs and to look inside their folders."""

import csv
import os
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
TOYS = ROOT / "tests" / "toys.py"
COMMAND = [sys.executable, "-m", "trimtab"]
LEARNERS = ["td3", "ddpg", "sac", "naf", "ppo"]
CACHE_HOME, DATA_HOME = "XDG_CACHE_HOME", "XDG_DATA_HOME"
if os.name == "nt":
    CACHE_HOME = DATA_HOME = "WIN_PD_OVERRIDE_LOCAL_APPDATA"

_SMALL = {"steps": 200, "hidden": [16], "batch_size": 16, "eval_every": 0, "eval_episodes": 1}
SMALL = {
    "off-policy": _SMALL | {"warmup": 40, "block": 4},
    "ppo": _SMALL | {"block": 16, "epochs": 2, "envs": 1},
}


def with_own_cache(folder):
    """The variables for a process that keeps compiled programs there, as it would for a user."""
    shared = "JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"
    variables = {name: value for name, value in os.environ.items() if name not in shared}
    return variables | {CACHE_HOME: str(Path(folder).absolute())}


def flags(**settings):
    words = []
    for name, value in (SMALL["off-policy"] | settings).items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def learning_metrics(folder):
    """Without the columns that depend on the clock or the machine."""
    varying = ("seconds", "cpu_percent", "memory_mb")
    return [{k: v for k, v in row.items() if not k.endswith(varying)} for row in metrics(folder)]


def replay(folder):
    """The saved rows [ticks, E, ...] by field."""
    files = sorted(folder.glob("checkpoint/replay-*"), key=lambda p: int(p.name.split("-")[1]))
    pieces = [load_file(file) for file in files]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def saved_state(folder, prefix="agent/"):
    arrays = load_file(folder / "checkpoint" / "state.safetensors")
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


def assert_same_agent(one, other, tolerance=0):
    """All weights, optimizers and statistics, by default bit for bit."""
    ours, theirs = saved_state(one), saved_state(other)
    assert ours.keys() == theirs.keys()
    assert any(name.endswith("count") and count.all() for name, count in ours.items())
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name], tolerance, tolerance, err_msg=name)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}
