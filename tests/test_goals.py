import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_agent, metrics, replay
from toys import DeviceReach, Reach

import trimtab
from trimtab.envs.goals import GoalTask
from trimtab.envs.source import Source
from trimtab.training.loop_builder import LoopBuilder

FUTURE = {"kind": "future"}


@pytest.mark.slow
@pytest.mark.parametrize("env", [Reach, DeviceReach])
def test_hindsight_learns_from_a_sparse_reward(train, env):
    run = train(
        env=env, hindsight=FUTURE, steps=3_000, warmup=200, block=20, hidden=[32, 32], tau=0.05,
        batch_size=64, learning_rate=3e-3, discount=0.8, eval_episodes=30, action_penalty=0.1,
    )  # fmt: skip
    assert metrics(run.path)[-1]["eval_success_rate"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env"), [("naf", Reach), ("sac", DeviceReach)])
def test_all_parts_of_replay_together_resume_exactly(train, algorithm, env):
    donor = train(env=env, max_episode_steps=10, elite={"episodes": 3}, out="donor")
    settings = {
        "hindsight": FUTURE, "priority": {"kind": "per"}, "n_step": 3, "replay": {"capacity": 64},
        "elite": {"episodes": 2, "load": donor.path}, "demonstrations": {"load": donor.path},
        "parameter_noise": {"distance": 0.2}, "envs": 2, "max_episode_steps": 10, "log_every": 40,
    }  # fmt: skip
    whole = train(algorithm, env, out="whole", **settings)

    def interrupt(event):
        if event.step > 100:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        train(algorithm, env, callback=interrupt, **settings)
    assert trimtab.Run("run").record["steps"] < 200
    (donor.path / "elite.safetensors").unlink()  # The run has its own copy.
    assert_same_agent(whole.path, train(algorithm, env, **settings).path)


class OneGoalAtATime(Reach):
    def compute_reward(self, achieved, desired, info):
        return float(np.linalg.norm(achieved - desired) < 0.1) - 1

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.1)


class ReadsInfo(Reach):
    def info(self):
        return {"effort": np.array([0.0, self.t])}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info["effort"][1]


@pytest.mark.parametrize(
    ("env", "rewards"), [(Reach, [0, -1]), (OneGoalAtATime, [0, -1]), (ReadsInfo, [-5, -6])]
)
def test_reward_functions_of_every_form_are_called_rightly(env, rewards):
    task = GoalTask(env(), Source(env).open(1).description.interface)
    keys = task.info_needed()
    task.try_on(Source(env, log_info=keys).open(1))
    goals = task.goals()
    info = np.float32([[5 * (key == "effort[1]") for key in keys]] * 2)
    result = goals.evaluator(np.float32([[0, 0], [1, 0]]), np.zeros((2, 2)), info, np.ones(2, bool))
    assert [part.tolist() for part in result] == [rewards, [True, False]]


def test_a_reward_that_disagrees_with_step_is_refused(train):
    def halved(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward / 2)

    with pytest.raises(trimtab.UsageError, match=r"reward -0\.5 where compute_reward gives -1"):
        train(env=Reach, wrappers=[halved], hindsight=FUTURE)


def test_a_reward_that_ignores_the_goal_that_it_is_given_is_refused(train):
    class Stubborn(Reach):
        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, np.full(2, 9), info)

    with pytest.raises(trimtab.UsageError, match="should depend on the desired goal"):
        train(env=Stubborn, hindsight=FUTURE)


def test_rows_keep_the_info_that_the_reward_reads(train):
    rows = replay(train(env=ReadsInfo, hindsight=FUTURE).path)
    assert (rows["info"][..., -1] == rows["position"] + 1).all()


@pytest.mark.parametrize("env", [Reach, DeviceReach])
def test_no_part_of_replay_is_copied_by_an_update(train, monkeypatch, env):
    build, loops = LoopBuilder.loop, []
    monkeypatch.setattr(LoopBuilder, "loop", lambda *a: loops.append(build(*a)) or loops[-1])
    train(
        env=env, hindsight=FUTURE, priority={"kind": "per"}, n_step=3, elite={"episodes": 2},
        max_episode_steps=10, steps=1e6, eval_every=1, callback=lambda event: event.stop(),
    )  # fmt: skip
    # The smallest of replay's arrays has a byte for each of its million rows.
    step = getattr(loops[0], "_train_step", None)
    compiled = step.compiling.result() if step else loops[0]._compiled
    assert compiled.memory_analysis().temp_size_in_bytes < 500_000


def test_an_agent_relabels_by_the_functions_that_it_is_given():
    env, asked = Reach(), []

    def compute_reward(achieved, desired, info):
        asked.append((achieved, desired))
        return env.compute_reward(achieved, desired, info)

    make = partial(trimtab.Agent, "td3", env.observation_space, env.action_space, hidden=[4])
    with pytest.raises(trimtab.UsageError, match="needs compute_reward"):
        make(hindsight={"kind": "final"})
    with pytest.raises(trimtab.UsageError, match="is for hindsight"):
        make(compute_reward=compute_reward)
    agent = make(hindsight={"kind": "final"}, compute_reward=compute_reward, warmup=4)
    seen = env.reset(seed=0)[0]
    for _ in range(env.length):
        seen, reward, *ends, _ = env.step(agent.act(seen))
        with pytest.raises(trimtab.UsageError, match="would learn from wrong rewards"):
            agent.observe(seen, reward + 1, *ends)
        agent.observe(seen, reward, *ends)
    asked.clear()
    agent.learn()
    assert (asked[-1][1] == seen["achieved_goal"]).all()
