"""DeepMind Control and Meta-World by name, against their own packages."""

import sys

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_agent, metrics

import trimtab
from trimtab.envs.suites import spec_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="EnvPool is installed on Linux only")


@pytest.mark.parametrize("name", ["cartpole-swingup-sparse", "cartpole-swingup_sparse-v0"])
def test_an_episode_of_the_control_suite_is_the_suites_own(name):
    ours = gymnasium.make(spec_of(f"dm_control/{name}"))
    from dm_control import suite

    theirs = suite.load("cartpole", "swingup_sparse")
    ours.reset(seed=0)
    theirs.reset()
    with theirs.physics.reset_context():
        theirs.physics.set_state(ours.unwrapped._env.physics.get_state())
    for action in np.random.default_rng(0).uniform(-1, 1, (1_000, 1)):
        seen, reward, terminated, truncated, _ = ours.step(action)
        step = theirs.step(action)
        np.testing.assert_allclose(seen, np.hstack(list(step.observation.values())), atol=1e-5)
        assert (reward, terminated, truncated) == (step.reward, False, step.last())
    assert truncated


@pytest.mark.parametrize(
    "name", ["dm_control/reacher-hard", pytest.param("MetaWorld/Push-v3", marks=on_linux)]
)
def test_a_task_trains_by_name_and_continues_exactly(name, train):
    short = {"max_episode_steps": 30, "eval_episodes": 1}
    whole = train(env=name, out="whole", steps=200, **short)
    half = train(env=name, out="halves", steps=100, **short)
    trimtab.resume(half.path, steps=200, quiet=True)
    assert_same_agent(whole.path, half.path)
    assert ("eval_success_rate" in metrics(whole.path)[-1]) == name.startswith("MetaWorld")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("dm_control/walker-runn", "dm_control/walker-run"),
        pytest.param("MetaWorld/push-v3", "MetaWorld/Push-v3", marks=on_linux),
    ],
)
def test_a_misspelled_task_gets_the_nearest_name(typed, meant):
    with pytest.raises(trimtab.UsageError, match=meant + r"\?"):
        trimtab.train("td3", typed)
