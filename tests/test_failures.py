"""Kills, signals, full disks and broken simulators."""

import errno
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import COMMAND, SMALL, assert_same_agent, flags, learning_metrics, replay, wait_until
from toys import Faulty, Toy, Unrepeatable

import trimtab
from trimtab.store.folder import RunFolder

LONG = {"steps": 3_000, "checkpoint_every": 70, "log_every": 50, "max_episode_steps": 33}


def start(**settings):
    words = ["train", "td3", "Pendulum-v1", "--out", "run", *flags(**LONG | settings)]
    return subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True)


def saved_steps():
    return RunFolder(Path("run")).record().get("steps", 0)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_equals_an_unbroken_one(train):
    whole, rng = train(out="whole", **LONG), random.Random(0)
    for _ in range(3):
        before = saved_steps()
        with start() as process:
            wait_until(lambda before=before: saved_steps() > before)
            time.sleep(rng.uniform(0, 0.05))  # Most of this run's time goes into saving.
            process.kill()
    assert saved_steps() < 3_000
    continued = train(**LONG)
    assert_same_agent(whole.path, continued.path)
    assert learning_metrics(whole.path) == learning_metrics(continued.path)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
def test_a_signal_saves_and_prints_the_way_on_and_a_second_job_is_refused(train):
    settings = {"steps": 10**6, "workers": 1, "replay.capacity": 3_000}
    with start(**settings) as process:
        wait_until(saved_steps)
        with pytest.raises(trimtab.UsageError, match="Another job is using"):
            train(**LONG | settings)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGUSR1)
        said = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGUSR1
    assert "To continue: trimtab resume run" in said
    assert f"Interrupted at step {saved_steps():,}" in said
    assert children
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_in_python_a_signal_saves_and_then_has_its_usual_effect(train, number, ending):
    with pytest.raises(ending):
        train(env=Toy, callback=lambda event: event.step == 77 and signal.raise_signal(number))
    assert saved_steps() == 77


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_full_disk_leaves_the_previous_checkpoint(train, monkeypatch, writes):
    whole, fsync, left = train(env=Toy, out="whole"), os.fsync, []

    def filling(descriptor):
        if left and not left.pop():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    def fill_disk(event):
        if event.kind == "step" and event.step == 150:
            left.extend([False] * 99 + [True] * writes)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        with pytest.raises(trimtab.RunError, match=r"(?s)No space left.*saved at step 100"):
            train(env=Toy, checkpoint_every=100, callback=fill_disk)
    assert_same_agent(whole.path, train(env=Toy).path)


@pytest.mark.parametrize(
    ("fault", "message", "saved"),
    [
        ("observation", r"observation\[0\] is nan", 99),
        ("reward", "reward is inf", 99),
        ("shape", r"shape \(1,\), got an array of float64 with shape \(2,\)", 99),
    ],
)
def test_a_bad_step_stops_the_run_before_it_is_stored(train, fault, message, saved):
    errors = trimtab.RunError, trimtab.UsageError
    with pytest.raises(errors, match=rf"At step 100, step\(\) of environment 0.*{message}"):
        train(env=Faulty, env_kwargs={"fault": fault}, checkpoint_every=40)
    assert saved_steps() == saved
    assert all(np.isfinite(field).all() for field in replay(Path("run")).values())


def test_the_corrected_command_reuses_the_folder_of_a_false_start_only(train):
    for at in 1, 2:
        with pytest.raises(trimtab.RunError, match="solver broke"):
            train(env=Faulty, env_kwargs={"fault": "raises", "at": at})
    with pytest.raises(trimtab.UsageError, match="other settings"):
        train(env=Toy)


def test_divergence_names_the_loss_and_sends_no_nan(train):
    with pytest.raises(trimtab.RunError, match=r"diverged by step \d+: critic_loss is the first"):
        train(env=Faulty, env_kwargs={"fault": "none"}, learning_rate=1e20)


def test_an_episode_that_cannot_be_replayed_is_cut_and_the_log_says_so(train):
    train(env=Unrepeatable, callback=lambda event: event.step == 101 and event.stop())
    run = train(env=Unrepeatable)
    assert "Could not bring 1 running episode" in (run.path / "log.txt").read_text()
    rows = replay(run.path)
    assert rows["position"][99:103, 0].tolist() == [3, 4, 0, 1]
    assert not rows["terminated"].any()


def test_replay_that_cannot_fit_is_refused_with_the_sizes(train):
    with pytest.raises(trimtab.UsageError, match=r"Replay needs [\d,.]+ GB.* free"):
        train(stack=1_000, steps=5e8, replay={"capacity": 5e8})
    run = train("ddpg", Toy, replay={"capacity": 5e8})
    assert len(replay(run.path)["reward"]) == SMALL["off-policy"]["steps"]
