import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import assert_same_agent, learning_metrics, metrics
from toys import Faulty, Slide, Telling

import trimtab
from trimtab.assembly.machine import workers
from trimtab.envs.source import Source
from trimtab.training import seeds


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_workers(train):
    here, apart = (train(envs=3, workers=n, max_episode_steps=9, out=f"{n}") for n in (0, 2))
    assert_same_agent(here.path, apart.path)
    assert learning_metrics(here.path) == learning_metrics(apart.path)


class Scratch(Slide):
    """Hands its state to a slow solver through a file with a fixed name."""

    def step(self, action):
        Path("solver.in").write_text(repr(float(self.x)))
        time.sleep(0.003)
        self.x = float(Path("solver.in").read_text())
        return super().step(action)


class SlowSlide(Slide):
    def step(self, action):
        time.sleep(0.003)
        return super().step(action)


@pytest.mark.slow
def test_a_slow_simulator_with_a_scratch_file_gives_true_rows(train, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "2")
    monkeypatch.setattr(workers, "LEAST_RUN", 0)
    run = train(env=Scratch, envs=2)
    assert "--workers 2 is faster" in (run.path / "log.txt").read_text()
    assert_same_agent(run.path, train(env=Slide, envs=2, out="plain").path)


def test_copies_that_were_given_processes_unasked_take_turns():
    frames = []
    for source in Source(Scratch, isolated=True), Source(Slide):
        with closing(source.open(2)) as pair:
            pair.reset([0, 1], [0, 1])
            frames.append([pair.step(np.float32([[0.1], [-0.1]])).frame.copy() for _ in range(20)])
    np.testing.assert_array_equal(*frames)


@pytest.mark.parametrize("case", ["slow", "quick", "set", "short", "one core"])
def test_workers_are_advised_only_where_they_pay(monkeypatch, case):
    source = Source(Slide if case == "quick" else SlowSlide, workers=0 if case == "set" else None)
    monkeypatch.setenv("PJRT_NPROC", "1" if case == "one core" else "3")
    with closing(source.open(1)) as probe:
        said = workers.advice(source, probe, 4, 100 if case == "short" else 100_000)
    assert ["--workers 3" in text for text in said] == [True] * (case == "slow")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not count a process's writes")
@pytest.mark.parametrize(
    ("env", "count", "in_turn"), [(Scratch, None, True), (Scratch, 1, False), (Slide, None, False)]
)
def test_seeds_take_turns_where_steps_write_files(monkeypatch, env, count, in_turn):
    def note_pool(at_once, interruption):
        raise LookupError(at_once)

    monkeypatch.setattr(seeds, "allocated_cores", lambda: 2)
    monkeypatch.setattr(seeds.parallel, "RunPool", note_pool)
    with pytest.raises(LookupError, match="^1$" if in_turn else "^2$"):
        trimtab.train("td3", env, seeds=2, steps=100, workers=count, quiet=True)


def test_workers_never_import_jax_and_may_print(train):
    run = train(env=Telling, envs=2, workers=1, log_info=["jax", "t"])
    last = metrics(run.path)[-1]
    assert (last["info.jax"], last["info.t"], last["info.t.final"]) == (0, 4.5, 8)


@pytest.mark.slow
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
