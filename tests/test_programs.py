"""Compiled programs are kept on disk."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same_agent, with_own_cache

import trimtab


def python(code):
    own = with_own_cache("cache")
    return subprocess.check_output([sys.executable, "-c", code], env=own, text=True)


def kept():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("**/programs/*")}


@pytest.mark.slow
def test_a_kept_program_gives_the_run_that_tracing_would():
    job = "'auto', 'Pendulum-v1', steps=200, eval_episodes=1, quiet=True"
    python(f"import trimtab; trimtab.train({job}, out='cold')")
    files = kept()
    assert len(files) == 2
    python(f"import trimtab; trimtab.train({job}, out='warm')")
    assert kept() == files
    for file in files:
        os.truncate(file, 100)
    python(f"import trimtab; trimtab.train({job}, out='mended')")
    assert all(gzip.decompress(file.read_bytes()) for file in files)
    files = kept()
    python(f"import trimtab; trimtab.train({job}, out='again')")
    assert kept() == files
    plain = trimtab.train("auto", "Pendulum-v1", steps=200, eval_episodes=1, quiet=True)
    for name in "cold", "warm", "mended", "again":
        assert_same_agent(plain.path, Path(name))
        assert trimtab.Run(name).record["kernels"] == plain.record["kernels"]


@pytest.mark.slow
def test_a_repeated_job_is_not_traced_again_even_if_only_jax_had_its_program():
    python("""
import pathlib, shutil, sys, trimtab
from trimtab.agent.actor_learner import ActorLearner

def is_traced():
    calls, learn = [], ActorLearner.learn.__code__
    sys.setprofile(lambda frame, *_: frame.f_code is learn and calls.append(1))
    trimtab.train("ddpg", "Pendulum-v1", steps=40, hidden=[4], max_episode_steps=2, quiet=True)
    sys.setprofile(None)
    return bool(calls)

assert [is_traced(), is_traced()] == [True, False]
shutil.rmtree(next(pathlib.Path("cache").glob("**/programs")))
assert [is_traced() for _ in range(3)] == [True, True, False]
""")


def test_whatever_could_change_a_program_changes_its_digest():
    python("""
import functools
from dataclasses import replace
from unittest.mock import patch

import gymnasium, jax, optax
from trimtab.assembly import from_spaces
from trimtab.learners import sac
from trimtab.store.programs.identity import digest

def built(algorithm="sac", **settings):
    box = gymnasium.spaces.Box(-1, 1, (2,))
    described = from_spaces.describe(algorithm, box, box, settings)
    return from_spaces.build(*described, None, None)[1].agent

agent = built()
first = digest(agent)
assert first and first == digest(built())

others = [digest(built(tau=0.061)), digest(built("td3"))]
others.append(digest(replace(agent, c_kernels=False)))
with jax.default_matmul_precision("highest"):
    others.append(digest(agent))
with patch.object(sac, "CHOICE_ENTROPY", 0.4):
    others.append(digest(agent))
with patch.object(sac.SAC, "update", sac.SAC.predict):  # As an edit of the source would.
    others.append(digest(agent))
with patch.object(optax, "scale_by_adam", functools.partial(optax.scale_by_adam, b1=0.0)):
    others.append(digest(agent))
with patch.object(jax.nn, "relu", jax.nn.gelu):
    others.append(digest(agent))
with patch.object(sac, "Squashed", sac.Gaussian):
    others.append(digest(agent))
assert all(others) and len({first, *others}) == len(others) + 1

class Mine(sac.SAC):
    pass

assert digest(built(Mine)) is None
assert digest(built(optimizer="optax:lion")) is None
with patch.object(sac.SAC, "update", functools.wraps(sac.SAC.update)(lambda *_: None)):
    assert digest(agent) is None
with patch.object(sac, "normal", functools.partial(lambda *_: None)):
    assert digest(agent) is None
with patch.object(sac, "normal"):
    assert digest(agent) is None
assert digest(agent) == first
""")
