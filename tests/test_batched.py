"""Simulators of tensors give true rows, and their critic's observations stay out of the policy."""

import shutil
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
import toy_batches
from gymnasium.vector import AutoresetMode
from helpers import replay
from test_auto import resolved
from toy_batches import EDGE, LIMIT, Carts, Isaac, ManiSkill, ManiSkillVector, Mjlab, Tensor

import trimtab
from trimtab.core.backend import jax, jnp
from trimtab.envs.playing import play
from trimtab.envs.source import Source
from trimtab.envs.suites.in_torch import PastSuccess


def returns_at_rest(env, **settings):
    """Play an episode on each of three carts, which stay where they are."""
    with closing(Source(env, **settings).open(3)) as simulators:
        return play(simulators, [0, 1, 2], lambda *_: np.zeros((3, 1), np.float32), 100)


@pytest.mark.parametrize(
    "make", [Isaac, Mjlab, ManiSkill, ManiSkillVector, partial(ManiSkillVector, auto_reset=False)]
)
def test_replay_holds_the_rows_of_a_single_cart(train, make):
    run = train(env=lambda: make(), eval_every=100)
    rows = replay(run.path)
    real = rows["position"] >= 0
    assert real.mean() > 0.7
    rows = {name: field[real] for name, field in rows.items()}
    place, steps, seen = rows["observation"].T
    moved = place + rows["action"][:, 0]
    np.testing.assert_allclose(rows["next_observation"].T, [moved, steps + 1, moved], atol=1e-6)
    np.testing.assert_allclose(rows["reward"], -abs(moved), atol=1e-6)
    assert (seen == place).all()
    assert (rows["position"] == steps).all()
    assert (rows["terminated"] == (abs(moved) > EDGE)).all()
    assert (rows["truncated"] == (steps + 1 == LIMIT)).all()
    assert min(rows["terminated"].sum(), rows["truncated"].sum()) > 3
    assert [field.path for field in run.policy().interface.fields] == [("policy",)]
    assert run.policy()({"policy": [0.1]}).shape == (1,)
    assert run.policy().about["period"] == 0.02
    assert "the policy's end at ±1" in (run.path / "log.txt").read_text(encoding="utf-8")
    assert len(run.evaluate(4).returns) == 4
    assert not Isaac.is_open


def test_an_evaluation_plays_whole_episodes_though_clocks_start_at_random():
    assert returns_at_rest(Isaac).lengths.tolist() == [LIMIT] * 3


def test_a_finite_horizon_ends_in_a_termination():
    assert not returns_at_rest(Mjlab).terminated.any()
    assert returns_at_rest(Mjlab, env_kwargs={"is_finite_horizon": True}).terminated.all()


def test_given_bounds_replace_the_usual_ones():
    source = Source(Mjlab, action_high=(4,))
    bounds = source.describe(source.make()).interface.bounds
    assert (bounds.low, bounds.high) == ((-1,), (4,))


def test_a_success_need_not_end_an_episode():
    with closing(Source(lambda: PastSuccess(ManiSkill())).open(3)) as simulators:
        played = play(simulators, [0, 1, 2], lambda *_: np.ones((3, 1), np.float32), 100)
        assert simulators.description.wrappers == ()
    assert played.lengths.tolist() == [LIMIT] * 3
    assert played.final_info[:, 0].all()


def test_a_task_that_resets_in_its_own_way_is_refused():
    class Bypassing(Isaac):
        def step(self, action):
            reward, terminated, truncated = self.move(action)
            self.restart(Tensor(np.flatnonzero(truncated.array)))
            return self.observe(), reward, terminated, truncated, {}

    with pytest.raises(trimtab.UsageError, match="last observation is lost"):
        returns_at_rest(Bypassing)


class Own(Carts):
    """A simulator of one's own, with only the spaces of a single cart."""

    def __init__(self, mode="SAME_STEP", fault=None, num_envs=3):
        super().__init__(num_envs)
        del self.action_space
        self.metadata, self.fault = {"autoreset_mode": AutoresetMode[mode]}, fault
        self.resets_itself = mode == "SAME_STEP"

    def reset(self, seed=None, options=None):
        chosen = options and not self.fault and np.flatnonzero(options["reset_mask"].array)
        self.restart(Tensor(chosen) if options and not self.fault else self.everyone, seed)
        return self.observe(), {}

    def step(self, action):
        reward, terminated, truncated = self.move(action)
        seen, ended = self.observe(), np.flatnonzero(terminated.array | truncated.array)
        is_shared = self.fault and self.resets_itself
        final = seen if is_shared else {k: Tensor(x.array.copy()) for k, x in seen.items()}
        self.restart(Tensor(ended[: len(ended) * self.resets_itself]))
        return seen, reward, terminated, truncated, {"final_obs": final} if len(ended) else {}


@pytest.mark.parametrize(("mode", "said"), [("SAME_STEP", "overwrites"), ("DISABLED", "ignores")])
def test_a_simulator_of_ones_own_is_refused_only_if_it_would_give_false_rows(train, mode, said):
    assert train(env=lambda: Own(mode)).record["episodes"] > 3
    with pytest.raises(trimtab.UsageError, match=said):
        train(env=lambda: Own(mode, fault=True), out="faulty")


def test_at_its_defaults_a_large_batch_gets_ppo_and_sees_its_episodes_end(monkeypatch):
    config = resolved(Own(num_envs=1_024))
    assert (config.algorithm, config["steps"]) == ("ppo", 2_048_000)
    assert resolved(Own(num_envs=4_096), recurrent=True, steps=1_100_000)["block"] == 32

    monkeypatch.setattr(toy_batches, "LIMIT", 100)
    monkeypatch.setattr(toy_batches, "EDGE", np.inf)
    monkeypatch.setattr(Own, "max_episode_length", 100)
    run = trimtab.train("ppo", lambda: Own(num_envs=64), steps=30_000, epochs=1, quiet=True)
    assert run.record["episodes"] >= 4 * 64


def test_a_teacher_may_see_the_critics_group_that_its_student_must_do_without(train):
    teacher = train("ppo", lambda: Own(), "teacher", privileged=None, envs=3)
    assert [field.path for field in teacher.policy().interface.fields] == [("critic",), ("policy",)]
    shutil.copy(teacher.path / "policy.safetensors", "alone.safetensors")
    assert len(trimtab.Run("alone.safetensors").evaluate(2, env=lambda: Own()).returns) == 2
    student = train("ppo", lambda: Own(), "student", teacher="alone.safetensors", envs=3)
    assert [field.path for field in student.policy().interface.fields] == [("policy",)]


def test_seeds_cannot_share_a_simulator_that_allows_one_instance(train):
    with pytest.raises(trimtab.UsageError, match="one seed at a time"):
        train(env=lambda: Isaac(), seeds=2)
    assert not Isaac.is_open


class Model(NamedTuple):
    mass: Any
    gravity: Any


class State(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    info: Any
    metrics: Any

    def replace(self, **changes):
        return self._replace(**changes)


class Weighing:
    """A task of Playground, whose reward is its model's weight."""

    action_size = 1

    def __init__(self):
        self._mjx_model = self.mjx_model = Model(jnp.ones(()), jnp.full((), 10.0))
        self.unwrapped = self

    def reset(self, key):
        mass, gravity = self._mjx_model
        seen = {"state": jax.random.uniform(key, (2,)), "privileged_state": mass[None]}
        return State(seen, mass * gravity, jnp.zeros(()), {}, {})

    def step(self, state, action):
        return state.replace(reward=self._mjx_model.mass * self._mjx_model.gravity)


@pytest.fixture
def _playground(monkeypatch):
    def randomizer(model, keys):
        masses = jax.vmap(partial(jax.random.uniform, minval=2, maxval=3))(keys)
        return model._replace(mass=masses), Model(0, None)

    registry = SimpleNamespace(
        ALL_ENVS=["Weighing"],
        get_default_config=lambda _: SimpleNamespace(episode_length=5, get={}.get),
        load=lambda *_: Weighing(),
        get_domain_randomizer=lambda _: randomizer,
    )
    monkeypatch.setitem(sys.modules, "mujoco_playground", SimpleNamespace(registry=registry))
    monkeypatch.setitem(sys.modules, "mujoco", SimpleNamespace(mjx=SimpleNamespace(Data=())))


@pytest.mark.usefixtures("_playground")
def test_playground_trains_on_drawn_models_and_is_evaluated_on_the_nominal_one(train):
    run = train(env="playground/Weighing", envs=2)
    rows = run.transitions()
    masses = rows["observation"]["privileged_state"][:, 0]
    assert masses.min() >= 2
    assert len(set(masses)) > 30
    np.testing.assert_allclose(rows["reward"], 10 * masses, 1e-6)
    assert [field.path for field in run.policy().interface.fields] == [("state",)]
    assert run.evaluate(2).returns == [50, 50]


@pytest.mark.usefixtures("_playground")
def test_a_stored_run_of_playground_that_read_a_bare_state_goes_on_so():
    source = Source("playground/Weighing", env_kwargs={"privileged_state": False})
    old = source.describe(source.make()).interface
    assert [(field.path, field.shape) for field in old.fields] == [((), (2,))]
    simulators = replace(source, env_kwargs={}, reading=old).open(1)
    assert simulators.description.interface == old
    simulators.reset([0], [0])
    assert simulators.step(np.zeros((1, 1), np.float32)).reward == 10
