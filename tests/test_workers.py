import importlib
import os
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest
from helpers import assert_same_agent, learning_metrics, metrics
from toys import Faulty, Telling

import trimtab
from trimtab.build.machine.workers import worth_having
from trimtab.envs.source import Source


def test_results_do_not_depend_on_the_number_of_workers(train):
    here, apart = (train(envs=3, workers=n, max_episode_steps=9, out=f"{n}") for n in (0, 2))
    assert_same_agent(here.path, apart.path)
    assert learning_metrics(here.path) == learning_metrics(apart.path)


@pytest.fixture
def slow(tmp_path, monkeypatch):
    """A module whose simulator takes 2 ms a step, on a machine of two cores."""
    monkeypatch.setenv("PJRT_NPROC", "2")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow_plant.py").write_text("""
import os, time
from gymnasium.envs.classic_control import PendulumEnv

GAIN = 1.0
LIMITS = {"late": 1}

class Slow(PendulumEnv):
    bonus = 0

    def step(self, action):
        time.sleep(0.002)
        return *super().step(GAIN * action)[:4], {"process": os.getpid()}
""")
    yield importlib.import_module("slow_plant")
    del sys.modules["slow_plant"]


def test_a_slow_simulator_gets_workers_and_the_same_result(slow):
    job = {"steps": 3_000, "envs": 4, "max_episode_steps": 50, "log_info": ["process"]}
    unset = trimtab.train("auto", slow.Slow, **job, quiet=True)
    here = trimtab.train("auto", slow.Slow, **job, quiet=True, workers=0)
    assert metrics(here.path)[-1]["info.process.final"] == os.getpid()
    assert metrics(unset.path)[-1]["info.process.final"] != os.getpid()
    assert_same_agent(here.path, unset.path)


@pytest.mark.parametrize(
    "case", ["slow", "quick", "global", "entry", "attribute", "unsendable", "short", "one core"]
)
def test_workers_come_only_where_they_pay_and_change_nothing(slow, monkeypatch, case):
    lock = threading.Lock()
    env = {"quick": slow.PendulumEnv, "unsendable": lambda: lock and slow.Slow()}
    source = Source(env.get(case, slow.Slow), max_episode_steps=50)
    # The last two change nothing in the steps that are tried.
    slow.GAIN = 0.5 if case == "global" else 1.0
    slow.LIMITS["late"] += case == "entry"
    slow.Slow.bonus += case == "attribute"
    monkeypatch.setenv("PJRT_NPROC", "1" if case == "one core" else "3")
    with closing(source.open(1)) as probe:
        count = worth_having(source, probe, 4, 100 if case == "short" else 100_000)
    assert count == (3 if case == "slow" else 0)


def test_workers_never_import_jax_and_may_print(train):
    run = train(env=Telling, envs=2, workers=1, log_info=["jax", "t"])
    last = metrics(run.path)[-1]
    assert (last["info.jax"], last["info.t"], last["info.t.final"]) == (0, 4.5, 8)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("exits", "exited with 7"), ("hangs", "hung")],
)
def test_a_failing_worker_is_named_and_the_run_is_saved(train, fault, cause):
    timeout = 8 if fault == "hangs" else 300
    before = set(psutil.Process().children())  # multiprocessing keeps a server from Python 3.14.
    with pytest.raises(trimtab.RunError, match=rf"worker 0 \(environments 0 to 1\).*{cause}"):
        train(
            env=Faulty, env_kwargs={"fault": fault, "at": 51}, envs=2, workers=1,
            worker_timeout=timeout,
        )  # fmt: skip
    assert [trimtab.Run("run").record[key] for key in ("status", "steps")] == ["failed", 100]
    assert set(psutil.Process().children()) <= before


def test_a_script_needs_no_main_guard_and_its_own_ids_reach_workers(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import gymnasium, sys
from gymnasium.envs.classic_control import PendulumEnv
from trimtab.envs.source import Source

class Mine(PendulumEnv): ...

gymnasium.register("Mine-v0", Mine, max_episode_steps=7)
simulators = Source("Mine-v0", workers=2).open(2)
print(simulators.description.limit, simulators.reset([0, 1], [0, 1]).shape)
simulators.close()
"""
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "7 (2, 3)\n"


def test_an_environment_that_cannot_travel_gets_the_fix(train):
    lock = threading.Lock()
    with pytest.raises(trimtab.UsageError, match=r"file\.py:name, or set workers = 0"):
        train(env=lambda: lock and Telling(), workers=1)
