"""trimtab as a guest on a machine: limits, caches, and the state of the calling program."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import COMMAND, flags, with_own_cache

from trimtab.cli.main import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses ulimit and XDG folders")


@pytest.mark.parametrize(
    "words",
    [
        "td3 --envs 1e7", "td3 --envs 5000", "td3 --hidden 1000000", "td3 --seeds 100000",
        "td3 --eval-episodes 1e9", "td3 --workers 1e5", "td3 --warmup 1e12", "td3 --atoms 1e6",
        "td3 --critics 1e4", "td3 --stack 1e7", "ppo --block 1e9", "ppo --epochs 1e9",
        "td3 --hidden" + " 9" * 200, "td3 --elite.episodes 1e7", "td3 --action-repeat 1e9",
    ],
    ids=lambda words: words[:25],
)  # fmt: skip
def test_a_size_past_its_limit_is_refused(capsys, words):
    algorithm, *rest = words.split()
    assert main(["train", algorithm, "Pendulum-v1", *rest, "--out", "run"]) == 2
    said = capsys.readouterr().err
    assert rest[0][2:].replace("-", "_") in said
    assert "at most" in said or "limited to" in said
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("td3 --hidden 16000 16000", "hidden"),
        ("td3 --batch-size 1e6 --hidden 2000", "batch_size"),
        ("ppo --envs 4000 --block 1e6", "block"),
    ],
)
def test_sizes_that_do_not_fit_together_are_refused_under_a_cap(words, cause):
    began = time.monotonic()
    job = f'ulimit -v {4 << 20}; exec "$@" train {words} --env Pendulum-v1 --out run'
    done = subprocess.run(["sh", "-c", job, "sh", *COMMAND], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "GB" in done.stderr
    assert cause in done.stderr
    assert time.monotonic() - began < 60


def train_with_cache(folder, out):
    words = (
        "train",
        "ddpg",
        "Pendulum-v1",
        "--out",
        out,
        *flags(steps=60, batch_size=32, hidden=[8, 8]),
    )
    done = subprocess.run(
        [*COMMAND, *words],
        env=with_own_cache(folder),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
def test_damaged_caches_are_built_again(tmp_path):
    train_with_cache(tmp_path / "cache", "first")
    files = [*tmp_path.glob("cache/**/*-cache"), *tmp_path.glob("cache/**/programs/*")]
    halves = {file: file.stat().st_size // 2 for file in files}
    for file, size in halves.items():
        os.truncate(file, size)
    assert "Warning" not in train_with_cache(tmp_path / "cache", "second")
    assert len(files) >= 4
    assert all(file.stat().st_size > 1.5 * size for file, size in halves.items())


def test_without_a_cache_the_kernels_still_run_and_the_message_is_true(tmp_path):
    (tmp_path / "file").touch()
    said = train_with_cache(tmp_path / "file" / "cache", "run")
    assert "cannot be written" in said
    assert "JAX_COMPILATION_CACHE_DIR" in said  # Windows ignores XDG_CACHE_HOME.
    assert "kernels" not in said


@pytest.mark.slow
def test_calls_leave_the_program_as_it_was():
    code = """
import os, signal, threading, weakref
import gymnasium.envs.classic_control, trimtab
before = dict(os.environ), signal.getsignal(signal.SIGHUP), threading.active_count()
small = dict(hidden=[4], batch_size=4, steps=30)
trimtab.train("ddpg", "trimtab/Pendulum-v0", eval_episodes=1, quiet=True, **small).evaluate(1)
import jax
settings = dict(jax.config.values)
assert not settings["jax_compilation_cache_dir"]
assert settings["jax_persistent_cache_min_compile_time_secs"]
import gc; gc.disable()
trimtab.train("ddpg", "Pendulum-v1", eval_episodes=1, quiet=True, **small)
assert not jax.live_arrays(), len(jax.live_arrays())
box = gymnasium.spaces.Box(-1, 1, (1,))
trimtab.Agent("ddpg", box, box, **small)
assert jax.config.values == settings
after = dict(os.environ), signal.getsignal(signal.SIGHUP), threading.active_count()
assert after == before, after[0].items() ^ before[0].items()
"""
    ours = ("PJRT_NPROC", "XLA_PYTHON_CLIENT_PREALLOCATE", "TF_CPP_MIN_LOG_LEVEL")
    variables = {k: v for k, v in with_own_cache("cache").items() if k not in ours}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


def test_help_survives_a_narrow_encoding():
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"--noise.scale" in subprocess.check_output(
        [*COMMAND, "train", "td3", "--help-all"], env=narrow
    )
