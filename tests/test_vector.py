"""Vector environments give the same rows as single ones."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit
from helpers import metrics, replay, saved_state
from toys import Spelling, Toy, box

import trimtab
from trimtab.envs.source import Source


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_true_transitions(train, mode):
    env = SyncVectorEnv([partial(Spelling, 3), partial(Spelling, 5, True)], autoreset_mode=mode)
    run = train(env=env, eval_env=Spelling, updates_per_step=1)
    rows = replay(run.path)
    real = rows["position"] >= 0
    assert (~real).any() == (mode is AutoresetMode.NEXT_STEP)
    rows = {name: field[real] for name, field in rows.items()}
    length, _, t = rows["observation"].T
    assert (rows["next_observation"] == rows["observation"] + [0, 0, 1]).all()
    assert (rows["position"] == t).all()
    assert (rows["reward"] == t + 1).all()
    assert (rows["truncated"] == (length == 3) & (t == 2)).all()
    assert (rows["terminated"] == (length == 5) & (t == 4)).all()
    assert 0 <= run.record["steps"] - len(t) < 8
    assert metrics(run.path)[-1]["updates"] == len(t) - 40


class Batched:
    """Two counters that reset within step(), after 2 and 3 steps."""

    num_envs, is_vector_env = 2, True
    single_observation_space = gymnasium.spaces.Dict(t=box(1, 9))
    observation_space = gymnasium.spaces.Dict(t=box(2, 9))
    single_action_space, action_space = box(1), gymnasium.spaces.Box(-1, 1, (2, 1))

    def __init__(self, mode=None, key="final_observation"):
        self.metadata, self.key = {"autoreset_mode": mode} if mode else {}, key

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros((2, 1))
        return {"t": self.t}, {}

    def step(self, actions):
        final = self.t + 1
        over = final[:, 0] == [2, 3]
        self.t = np.where(over[:, None], 0, final)
        return {"t": self.t}, np.ones(2), over & False, over, {self.key: {"t": final}}


class BatchedVector(Batched, VectorEnv): ...


class BatchedEnv(Batched, gymnasium.Env): ...


@pytest.mark.parametrize("kind", [BatchedVector, BatchedEnv])
@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_final_observations_may_come_as_a_batch(key, kind):
    simulators = Source(kind(AutoresetMode.SAME_STEP, key)).open(2)
    simulators.reset([0, 1], [0, 0])
    frames = [simulators.step(np.zeros((2, 1))).frame[:, 0].tolist() for _ in range(4)]
    assert frames == [[1, 1], [2, 2], [1, 3], [2, 1]]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (BatchedVector(), r"does not say when it resets. metadata\['autoreset_mode'\]"),
        (BatchedVector("whenever"), "does not say when it resets"),
        (BatchedVector(AutoresetMode.SAME_STEP, "other"), "last observation is lost"),
        (BatchedEnv(), "does not say when it resets"),
        (BatchedEnv(AutoresetMode.SAME_STEP, "other"), "last observation is lost"),
    ],
)
def test_a_vector_whose_rows_would_be_false_is_refused(env, message):
    def play():
        simulators = Source(env).open(2)
        simulators.reset([0, 1], [0, 0])
        for _ in range(2):
            simulators.step(np.zeros((2, 1)))

    with pytest.raises(trimtab.UsageError, match=message):
        play()


def test_filler_rows_reach_no_value_or_statistic_of_ppo(train):
    env = SyncVectorEnv([partial(Toy, 3), partial(Toy, 5)])
    run = train(
        "ppo", env, eval_env=Toy, envs=2, steps=1_500, discount=0.5, learning_rate=0.03,
        normalize_rewards=False, log_every=100,
    )  # fmt: skip
    assert (
        metrics(run.path)[-2]["critic_loss"] < 1e-3
    )  # A filler's reward of 0 could not be fitted.
    assert 3 < metrics(run.path)[-2]["length"] == metrics(run.path)[-2]["return"] < 5
    assert saved_state(run.path)["moments/scale"] == 0


def test_an_envpool_pool(train):
    envpool = pytest.importorskip("envpool")
    pool = envpool.make_gymnasium("InvertedPendulum-v4", num_envs=2)
    rows = replay(train(env=pool).path)
    real = rows["position"] >= 0
    assert 0.5 < real.mean() < 1
    before, after = (abs(rows[name][real][:, 1]) for name in ("observation", "next_observation"))
    assert before.max() <= 0.2  # The angle past which an episode ends.
    assert (rows["terminated"][real] == (after > 0.2)).all()


def test_a_vector_brings_its_own_number_of_environments(train):
    with pytest.raises(trimtab.UsageError, match="envs is 3, but the environment passed in is 2"):
        train(env=SyncVectorEnv([Toy, Toy]), envs=3)


def test_a_time_limit_is_known_wherever_it_is_stated():
    def limited(*limits):
        return [partial(TimeLimit, Toy(), limit) if limit else Toy for limit in limits]

    def limit_of(env):
        return Source(env).describe(env).limit

    assert limit_of(SyncVectorEnv(limited(5, 7))) == limit_of(limited(7)[0]()) == 7
    assert limit_of(SyncVectorEnv(limited(5, None))) is None
    envpool = pytest.importorskip("envpool")
    assert limit_of(envpool.make_gymnasium("Pendulum-v1", num_envs=2, max_episode_steps=33)) == 33


def test_a_final_observation_that_would_be_overwritten_is_refused(train):
    with (
        closing(AsyncVectorEnv([Spelling], autoreset_mode=AutoresetMode.SAME_STEP)) as env,
        pytest.raises(trimtab.UsageError, match="reuses"),
    ):
        train(env=env)
