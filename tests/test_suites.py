"""Other people's tasks by name, against their own packages."""

import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_agent, metrics

import trimtab
from trimtab.config.request import Config
from trimtab.core.backend import jax
from trimtab.envs.source import Source
from trimtab.envs.suites.catalog import spec_of, usual_bounds
from trimtab.envs.suites.in_jax import GymnaxEnv
from trimtab.store.folder import CONFIG, read_config
from trimtab.sweep.plan import SweepPlan

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="EnvPool is installed on Linux only")
with_control_suite = pytest.mark.skipif(
    sys.version_info >= (3, 13) and not find_spec("dm_control"), reason="the extra lacks it there"
)


@with_control_suite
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("dm_control/reacher-hard", marks=with_control_suite),
        pytest.param("MetaWorld/Push-v3", marks=on_linux),
    ],
)
def test_a_task_trains_by_name_and_continues_exactly(name, train):
    short = {"max_episode_steps": 30, "eval_episodes": 1}
    whole = train(env=name, out="whole", steps=200, **short)
    half = train(env=name, out="halves", steps=100, **short)
    trimtab.resume(half.path, steps=200, quiet=True)
    assert_same_agent(whole.path, half.path)
    assert ("eval_success_rate" in metrics(whole.path)[-1]) == name.startswith("MetaWorld")


@on_linux
@pytest.mark.parametrize(("written", "shows"), [("", 1), ("format = 3", 1), ("format = 2", 0)])
def test_meta_world_shows_its_goal_but_to_a_run_that_began_without_it(written, shows):
    Path("config.toml").write_text(f'{written}\nalgorithm = "sac"\nenv = "MetaWorld/PickPlace-v3"')
    env = Config.gather(Path("config.toml"), {}).build(Source).make()
    first, second = (env.reset(seed=seed)[0][-3:] for seed in (0, 1))
    assert first.any() == (first != second).any() == shows


def test_an_earlier_config_hides_the_goal_of_the_tasks_that_are_named_beside_it():
    file = Path("config.toml")
    file.write_text('format = 2\nalgorithm = "sac"\nenv = "MetaWorld/Push-v3"')
    assert Config.gather(file, {"env": "Pendulum-v1"})["env_kwargs"] == {}
    both = Config.gather(file, {"eval_env": "MetaWorld/Reach-v3"})
    assert both["env_kwargs"] == both["eval_env_kwargs"] == {"partially_observable": True}


@on_linux
@pytest.mark.slow
def test_the_command_of_an_earlier_meta_world_run_continues_it(train):
    own = {"env": "MetaWorld/Reach-v3", "env_kwargs": {}, "eval_every": 0}
    file = train(**own | {"env_kwargs": {"partially_observable": True}}, steps=8).path / CONFIG
    with pytest.raises(trimtab.UsageError, match="partially_observable"):
        train(**own, steps=16)
    earlier = file.read_text().replace("format = 3", "format = 2")
    file.write_text(earlier.replace('"partially_observable" = true', ""))
    for steps in 16, 24:
        assert train(**own, steps=steps).record["steps"] == steps
        assert read_config(file)["env_kwargs"] == {"partially_observable": True}


@on_linux
@pytest.mark.parametrize("version", [2, 3])
def test_a_sweep_on_meta_world_goes_on_as_it_began(version):
    lines = 'algorithm = "sac"', 'env = "MetaWorld/Push-v3"', "steps = 9", "sweep.grid.tau = [1]"
    Path("sweep.toml").write_text("\n".join(lines))
    plan = replace(SweepPlan.read(Path("sweep.toml")), defaults=version)
    assert plan.config({})["env_kwargs"] == ({"partially_observable": True} if version < 3 else {})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        pytest.param("dm_control/walker-runn", "dm_control/walker-run", marks=with_control_suite),
        pytest.param("MetaWorld/push-v3", "MetaWorld/Push-v3", marks=on_linux),
    ],
)
def test_a_misspelled_task_gets_the_nearest_name(typed, meant):
    with pytest.raises(trimtab.UsageError, match=meant + r"\?"):
        trimtab.train("td3", typed)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("PandaReach-v3", "panda_gym:PandaReach-v3"),
        ("walker-run", "dm_control/walker-run"),
        ("Boiler-v0", "my_package:Boiler-v0"),
    ],
)
def test_an_unknown_id_gets_its_prefix(typed, meant):
    with pytest.raises(trimtab.UsageError, match=meant):
        trimtab.train("td3", typed)


@pytest.mark.parametrize(
    "name",
    [
        "BipedalWalkerHardcore-v3",
        "Blackjack-v1",
        "InvertedDoublePendulum-v5",
        "Taxi-v4",
        pytest.param("dm_control/lqr-lqr_2_1", marks=with_control_suite),
        pytest.param("envpool/HumanoidWalk-v1", marks=on_linux),
    ],
)
def test_a_stock_task_starts_with_no_refusal_and_no_false_warning(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    assert import_module("stock_tasks").outcome(name) == ("ok", "")


@with_control_suite
@pytest.mark.parametrize("name", ["dm_control/lqr-lqr_2_1", "dm_control/lqr-lqr_6_2"])
def test_copies_of_lqr_are_one_plant_whose_optimum_is_within_the_bounds(name):
    one, other = (gymnasium.make(spec_of(name)) for _ in range(2))
    from dm_control.suite import lqr_solver

    gain = lqr_solver.solve(one.unwrapped._env)[1]
    for seed in range(5):
        seen, _ = one.reset(seed=seed), other.reset(seed=seed)
        for _ in range(100):
            action = gain @ seen[0]
            assert abs(action).max() < usual_bounds(name)["action_high"][0]
            seen = one.step(action)
            np.testing.assert_array_equal(seen[0], other.step(action)[0])


@with_control_suite
def test_a_task_with_terrain_opens_no_graphics_until_it_is_drawn(monkeypatch):
    env = gymnasium.make(spec_of("dm_control/quadruped-escape"))
    physics = env.unwrapped._env.physics
    # Without a screen, the real one would end the process.
    monkeypatch.setattr(type(physics), "_make_rendering_contexts", lambda _: 1 / 0)
    env.reset(seed=0)
    with pytest.raises(ZeroDivisionError):
        env.unwrapped.render()


@pytest.mark.slow
def test_gymnaxs_cart_pole_is_gymnasiums_and_learns_at_the_defaults():
    pytest.importorskip("gymnax")
    ours, theirs = GymnaxEnv("CartPole-v1"), gymnasium.make("CartPole-v1")
    (state, seen), ended = ours.reset(key := jax.random.key(0)), False
    theirs.reset(seed=0)
    theirs.unwrapped.state = np.array(seen, float)
    while not ended:  # Up to the fall, whose observation must not be that of a new start.
        state, seen, reward, ended, _ = ours.step(state, 1, key)
        expected = theirs.step(1)
        np.testing.assert_allclose(seen, expected[0], atol=1e-4)
        assert (reward, ended) == expected[1:3]
    run = trimtab.train("ppo", "gymnax/CartPole-v1", steps=100_000, out="run", quiet=True)
    assert run.evaluate(5).mean > 150


def test_a_time_limit_of_gymnax_is_no_termination(train):
    pytest.importorskip("gymnax")
    run = train(env="gymnax/Pendulum-v1", env_kwargs={"max_steps_in_episode": 10})
    data = run.transitions()
    assert (data["terminated"].sum(), data["truncated"].sum()) == (0, 20)


@pytest.mark.slow
def test_a_brax_task_trains_by_name(train):
    data = train(env="brax/inverted_pendulum", warmup=100).transitions()
    has_fallen = abs(data["next_observation"][:, 1]) > 0.2
    assert has_fallen.any()
    assert (data["terminated"] == has_fallen).all()
