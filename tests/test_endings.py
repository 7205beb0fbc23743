"""However a run stops, it is saved with a true status. A refused command changes nothing."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import COMMAND, assert_same_agent, contents, flags, learning_metrics, wait_until
from toys import Cart, Slide

import trimtab
from trimtab.cli.main import main
from trimtab.loops import change_check
from trimtab.monitor import interruption

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has few signals")
SETTINGS = {"steps": 400, "envs": 2, "eval_every": 100, "log_every": 30}
TRAP = {}


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """A run ignores what its parent ignores, as under nohup or in a shell's background."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in SENT}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def spring(place):
    """Stops the run at the chosen call to the simulator or the callback."""
    if TRAP.get("place") == place and TRAP.get("armed"):
        TRAP["calls"] -= 1
        if not TRAP["calls"]:
            TRAP["way"]()


class Trapped(Slide):
    def observe(self):
        spring("simulator")
        return super().observe()


def callback(event):
    TRAP.update(armed=True, step=event.step)
    spring(event.kind)


def raises(error):
    raise error


def hangs(*numbers):
    for delay, number in enumerate(numbers, 1):
        arguments = threading.main_thread().ident, number
        threading.Timer(0.05 * delay, signal.pthread_kill, arguments).start()
    time.sleep(60)


SENT = [
    getattr(signal, f"SIG{name}", 0) for name in ("TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU")
]
WAYS = [  # Where, how, what the caller gets, and the status.
    *(("simulator", partial(signal.raise_signal, n), SystemExit, "interrupted") for n in SENT),
    ("step", partial(signal.raise_signal, signal.SIGINT), KeyboardInterrupt, "interrupted"),
    *(
        (at, partial(raises, KeyError()), KeyError, "failed")
        for at in ("step", "episode", "evaluation")
    ),
    ("simulator", partial(sys.exit, 0), trimtab.RunError, "failed"),
    ("simulator", partial(raises, KeyboardInterrupt()), KeyboardInterrupt, "interrupted"),
    ("simulator", partial(hangs, signal.SIGTERM, signal.SIGTERM), SystemExit, "interrupted"),
    ("simulator", partial(hangs, signal.SIGINT), KeyboardInterrupt, "interrupted"),
    ("episode", partial(hangs, signal.SIGTERM), SystemExit, "interrupted"),
]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ddpg", "ppo"])
def test_a_run_stopped_in_every_way_equals_an_unbroken_one(train, monkeypatch, algorithm):
    monkeypatch.setattr(interruption, "PATIENCE_SECONDS", 0.5)
    rng, settings = random.Random(algorithm), SETTINGS | {"steps": 1_600, "checkpoint_every": 0}
    settings |= {"overlap": True} if algorithm == "ddpg" else {}
    whole = train(algorithm, Trapped, "whole", **settings)
    for place, way, ending, status in rng.sample(WAYS, len(WAYS)):
        calls = rng.randint(3, 90) if place in ("simulator", "step") else rng.randint(1, 2)
        TRAP.update(
            place=place, way=way, armed=False, calls=calls // 3 + 1 if place == "step" else calls
        )
        with pytest.raises(ending):
            train(algorithm, Trapped, callback=callback, **settings)
        record = trimtab.Run("run").record
        assert record["status"] == status
        # A step in hand is finished after a signal, and dropped after an exception.
        assert record["steps"] - TRAP["step"] in (0, settings["envs"])
    TRAP.clear()
    continued = train(algorithm, Trapped, **settings)
    assert_same_agent(whole.path, continued.path)
    assert learning_metrics(whole.path) == learning_metrics(continued.path)


class StuckInC(Slide):
    def pay(self):
        if self.total == 150 and not Path("stuck").exists():
            import ctypes

            Path("stuck").touch()
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            for _ in range(2):  # No signal ends this, and Python never gets to see one.
                libc.pthread_mutex_lock(mutex)
        return super().pay()


def start(env, **options):
    words = ["train", "td3", f"{__file__}:{env}", "--out", "run", *flags(steps=300, envs=1)]
    return subprocess.Popen([*COMMAND, *words], **options)


@pytest.mark.slow
def test_a_hang_in_c_is_saved_and_ended(train):
    with start("StuckInC") as process:
        wait_until(Path("stuck").exists)
        for _ in range(2):
            process.terminate()
            time.sleep(0.1)
        assert process.wait(30) == 128 + signal.SIGTERM
    assert [trimtab.Run("run").record[key] for key in ("status", "steps")] == ["interrupted", 149]
    continued = trimtab.resume("run", quiet=True)
    assert_same_agent(train(env=Slide, out="whole", steps=300, envs=1).path, continued.path)


class Slow(Slide):
    def pay(self):
        if self.total == 100:
            Path("midway").touch()
            wait_until(Path("go on").exists)
        return super().pay()


def test_a_terminal_that_closes_and_a_kill():
    ours, theirs = os.openpty()
    with start("Slow", stdout=theirs, stderr=theirs) as process:
        wait_until(Path("midway").exists)
        assert trimtab.Run("run").record["status"] == "running"
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        Path("go on").touch()
    os.close(theirs)
    assert process.returncode == 128 + signal.SIGHUP
    record = trimtab.Run("run").record
    assert (record["status"], record["steps"]) == ("interrupted", 100)
    Path("run/run.json").write_text(json.dumps(record | {"status": "running"}))
    assert trimtab.Run("run").record["status"] == "killed"


def test_a_long_call_gets_a_checkpoint(train, monkeypatch):
    def wait_for_a_save(event):
        if event.kind == "step" and event.step == 77:
            wait_until(lambda: trimtab.Run("run").record.get("steps") == 77, 20)

    monkeypatch.setattr(interruption, "STUCK_SECONDS", 0.3)
    assert_same_agent(
        train(env=Slide, callback=wait_for_a_save).path, train(env=Slide, out="b").path
    )


class Forking(Slide):
    def reset(self, **arguments):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join()
        return super().reset(**arguments)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_simulator_may_end_children_of_its_own(train):
    assert train(env=Forking, steps=60).record["status"] == "finished"


def test_a_longer_episode_is_a_change_and_a_simulator_that_is_down_is_none(train, monkeypatch):
    train(env=Slide)
    step = Slide.step
    monkeypatch.setattr(Slide, "step", lambda *both: (*step(*both)[:3], False, {}))
    with pytest.raises(trimtab.UsageError, match="--accept-changed-env"):
        train(env=Slide, steps=300)
    monkeypatch.setattr(Slide, "step", lambda *_: raises(ConnectionError()))
    with pytest.raises(trimtab.RunError, match="ConnectionError"):
        train(env=Slide, steps=300)
    assert trimtab.Run("run").record["status"] == "finished"


class Edited(Slide):
    def pay(self):
        return super().pay() * (float(os.getenv("GAIN", "1")) if self.t > 20 else 1)


class Curriculum(gymnasium.Wrapper):
    def __init__(self, period=1):
        super().__init__(Slide())
        self.period, self.steps = period, 0

    def step(self, action):
        self.steps += 1
        return super().step(action / (1 + self.steps // self.period / 100))


class Gusty(Slide):
    """Its chance is not seeded, and shows only late in an episode."""

    def pay(self):
        return super().pay() + np.random.default_rng().random() * (self.t > 15)


@pytest.mark.parametrize("steps", [23, 200])
def test_an_edited_simulator_is_refused_until_it_is_accepted(train, monkeypatch, steps):
    train(env=Edited, steps=steps)
    monkeypatch.setenv("GAIN", "1.01")
    before = contents("run")
    with pytest.raises(trimtab.UsageError, match="--accept-changed-env"):
        trimtab.resume("run", steps=300)
    assert contents("run") == before
    run = trimtab.resume("run", steps=300, accept_changed_env=True)
    assert run.record["changes"][0]["step"] == steps
    assert trimtab.resume("run", steps=320).record["status"] == "finished"


@pytest.mark.parametrize("period", [1, 100])
def test_a_curriculum_that_would_start_again_is_refused(train, period):
    train(env=Curriculum, env_kwargs={"period": period})
    with pytest.raises(trimtab.UsageError, match="--accept-changed-env"):
        trimtab.resume("run", steps=300)


def test_an_edited_device_environment_is_refused(train, monkeypatch):
    train(env=Cart)
    step = Cart.step
    monkeypatch.setattr(
        Cart, "step", lambda self, state, action, key: step(self, state, 2 * action, key)
    )
    with pytest.raises(trimtab.UsageError, match="--accept-changed-env"):
        train(env=Cart, steps=300)


def test_chance_and_another_machines_rounding_are_no_change(train, monkeypatch):
    train(env=Gusty, out="gusty")
    assert trimtab.resume("gusty", steps=300).record["steps"] == 300
    train(env=Edited)
    monkeypatch.setattr(change_check, "_this_machine", lambda: 7)
    monkeypatch.setenv("GAIN", "1.01")
    with pytest.raises(trimtab.UsageError, match="--accept-changed-env"):
        train(env=Edited, steps=300)
    monkeypatch.setenv("GAIN", "1.0000001")
    assert train(env=Edited, steps=300).record["steps"] == 300


@pytest.mark.parametrize("seeds", [None, 2])
def test_a_refused_resume_leaves_the_folder_untouched(train, seeds):
    train(env=Slide, seeds=seeds, callback=lambda event: None)
    for state in Path("run").rglob("state.safetensors"):
        state.write_bytes(state.read_bytes()[:-5])
    before = contents("run")
    with pytest.raises(trimtab.UsageError, match="damaged"):
        trimtab.resume("run", steps=300, callback=lambda event: None)
    assert contents("run") == before


def test_a_refused_start_leaves_no_folder(train):
    class Broken(Cart):
        def step(self, state, action, key):
            raise KeyError

    with pytest.raises(trimtab.UsageError):
        train(env=Broken)
    assert not Path("run").exists()


def test_metrics_that_were_cut_lose_only_their_last_row(train):
    rows = learning_metrics(train(env=Slide, log_every=50).path)
    file = Path("run/metrics.csv")
    file.write_bytes(file.read_bytes()[:-30])
    after = learning_metrics(trimtab.resume("run", steps=250).path)
    assert after[:-1] == rows[:-1]
    assert after[-1]["step"] == 250


@pytest.mark.parametrize("name", ["policy.safetensors", "best.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_a_lost_policy_is_written_again(train, name, damage):
    path = train(env=Slide).path / name
    before = trimtab.load_policy(path)([0.3, 0.1])
    damage(path)
    assert main(["resume", "run"]) == 0
    assert trimtab.load_policy(path)([0.3, 0.1]) == before
    assert trimtab.Run("run").record["status"] == "finished"


@pytest.mark.slow
def test_the_advice_to_a_diverged_run_can_be_followed(train):
    with pytest.raises(trimtab.RunError, match="--learning-rate"):
        train(env=Slide, learning_rate=1e20, checkpoint_every=20)
    with pytest.raises(trimtab.UsageError, match="other settings"):
        train(env=Slide, learning_rate=1e-3, checkpoint_every=20)
    assert main(["resume", "run", "--learning-rate", "1e-3"]) == 0
    (change,) = trimtab.Run("run").record["changes"]
    assert change["critic.learning_rate"] == [1e20, 1e-3]


def test_eval_names_the_seeds_that_are_unfinished(train, capsys):
    with pytest.raises(KeyboardInterrupt):
        train(
            env=Slide,
            seeds=2,
            callback=lambda e: e.step == 50 and signal.raise_signal(signal.SIGINT),
        )
    assert main(["eval", "run"]) == 2
    assert "seed-0 (interrupted), seed-1 (not started)" in capsys.readouterr().err
