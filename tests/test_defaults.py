"""What users run: each example, and each learner on each kind of task, with only the budget cut.

Every case is a command in a process of its own, without the flags that make other tests compile
faster.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, EXAMPLES, metrics, with_own_cache

import trimtab
from trimtab.nets.kernels.loading import suit

SINGLE = ["td3", "ddpg", "sac", "naf", "ppo", "wolpertinger"]
TASKS = {
    "states": "Pendulum-v1",
    "goals": "toys:Reach",
    "pictures": "toys:Spot",
    "teams": "toy_teams:Chase",
}
CASES = [(name, kind) for kind in TASKS for name in SINGLE]
CASES += [("maddpg", "teams"), ("matd3", "teams"), ("auto", "states")]

# These two have tests of their own.
CONFIGS = [path for path in sorted(EXAMPLES.glob("*.toml")) if path.stem not in ("unity", "sweep")]
# Enough for the first updates, where those come late.
BUDGETS = {"ddpg-ou": 10_100, "naf-linear-quadratic": 300}


def train(*words, steps):
    faster = ("JAX_DISABLE_MOST_OPTIMIZATIONS", "JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "XLA_FLAGS")
    variables = {k: v for k, v in with_own_cache("../cache").items() if k not in faster}
    done = subprocess.run(
        [*COMMAND, "train", *map(str, words), "--steps", str(steps), "--out", "run", "--json"],
        env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    last = metrics(Path("run"))[-1]
    assert last["updates"] > 0
    assert math.isfinite(last["critic_loss"] + last["eval_return"])
    return json.loads(done.stdout)


def assert_kernels_ran(record):
    assert bool(record["kernels"]) == suit("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "kind"), CASES)
def test_learner(algorithm, kind):
    needed = ["--grid", 100] * (algorithm == "wolpertinger")
    needed += ["--hindsight.kind", "future"] * (kind == "goals" and algorithm != "ppo")
    steps = 2_100 if algorithm == "ppo" else 200
    assert_kernels_ran(train(algorithm, TASKS[kind], *needed, steps=steps))


@pytest.mark.slow
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_example(path):
    steps = BUDGETS.get(path.stem, 2_100 if path.stem.startswith("ppo") else 200)
    record = train("--config", path, "--eval-episodes", 1, steps=steps)
    assert_kernels_ran(record)


@pytest.mark.slow
def test_a_control_task():
    job = "--baseline toy_plants:PI --residual --smoothness 1 --rate-limit 2 --limits spill<1"
    assert_kernels_ran(train("auto", "toy_plants:Tank", *job.split(), steps=200))


@pytest.mark.slow
def test_a_privileged_critic_with_pictures():
    assert_kernels_ran(train("sac", "toys:Spot", "--privileged", "secret", steps=100))


@pytest.mark.parametrize("algorithm", ["td3", "sac", "ppo"])
def test_large_preset(algorithm):
    """Its real size needs a GPU."""
    smaller = {"envs": 8, "hidden": [16], "batch_size": 16, "mixed_precision": True, "steps": 256}
    run = trimtab.train(algorithm, "trimtab/Pendulum-v0", preset="large", quiet=True, **smaller)
    assert metrics(run.path)[-1]["updates"] > 0
    assert math.isfinite(metrics(run.path)[-1]["critic_loss"])
