"""`trimtab.Agent`, in a loop of the test's own."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same_agent, replay
from toys import Aim, Spot, box

import trimtab
from trimtab.core.randomness import Stream, episode_seed
from trimtab.loops.train_step import TrainStep

SMALL = {"hidden": [16], "batch_size": 16, "steps": 1_000, "learning_rate": 0.01}
OWN = {"ppo": {"block": 32, "epochs": 4, "initial_std": 0.3}}


def make(env, algorithm="td3", **settings):
    own = SMALL | OWN.get(algorithm, {"warmup": 40}) | settings
    return trimtab.Agent(algorithm, env.observation_space, env.action_space, **own)


class Driver:
    def __init__(self, env):
        self.env, self.episodes, self.observation = env, 0, None

    def run(self, agent, steps, waits=False):
        """Returns the actions. With `waits`, it learns only between episodes."""
        actions = []
        for _ in range(steps):
            if self.observation is None:
                seed = episode_seed(0, Stream.TRAINING_EPISODES, self.episodes)
                self.observation, self.episodes = self.env.reset(seed=seed)[0], self.episodes + 1
            actions.append(agent.act(self.observation))
            self.observation, reward, *ends, _ = self.env.step(actions[-1])
            agent.observe(self.observation, reward, *ends)
            self.observation = None if any(ends) else self.observation
            if any(ends) or not waits:
                agent.learn()
        return np.array(actions)


@pytest.mark.slow
def test_it_learns_what_train_learns(train):
    agent = make(Aim(), stack=2)
    Driver(Aim(length=5)).run(agent, 150)
    agent.save("agent")
    own = SMALL | {"steps": 150, "horizon": 1_000, "block": 1, "stack": 2, "overlap": False}
    assert_same_agent(Path("agent"), train(env=Aim, env_kwargs={"length": 5}, **own).path, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_learning_can_wait_and_nothing_compiles_after_the_start(algorithm):
    env, compilations = Aim(low=[0], high=[8], length=25), []
    agent = make(env, algorithm, discount=0, **{"temperature": 0.01} if algorithm == "sac" else {})
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **k: compilations.append(name)
    )
    Driver(env).run(agent, 1_500, waits=True)
    assert compilations == []
    assert agent.policy()([0.8]) == pytest.approx(5.6, abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "own"),
    [
        (Aim, "td3", {"noise.kind": "ou", "priority.kind": "per", "block": 3}),
        (Aim, "ppo", {}),
        (Spot, "wolpertinger", {"grid": 50, "encoder.depth": 1}),
    ],
)
def test_saving_and_loading_is_exact_in_mid_episode(env, algorithm, own):
    whole, part = (make(env(), algorithm, **own) for _ in range(2))
    expected, driver = Driver(env(length=30)).run(whole, 170, waits=True), Driver(env(length=30))
    driver.run(part, 50, waits=True)
    part.save("part")
    driver.run(part, 30, waits=True)
    part.save("part")
    loaded = trimtab.Agent.load("part")
    assert (driver.run(loaded, 90, waits=True) == expected[80:]).all()
    whole.save("whole")
    loaded.save("part")
    assert_same_agent(Path("whole"), Path("part"))
    assert loaded.steps == 170
    assert trimtab.load_policy("part").about["algorithm"] == algorithm
    with pytest.raises(trimtab.UsageError, match="holds another agent"):
        whole.save("part")


def test_the_action_that_was_applied_is_stored():
    agent = make(Aim(low=[0], high=[8]))
    agent.act([0.5])
    with pytest.raises(trimtab.UsageError, match=r"action\[0\] is 9, not within \[0, 8\]"):
        agent.observe([0.25], 1, False, False, action=9)
    agent.observe([0.25], 1, False, False, action=6)
    agent.act([0.25])
    agent.reset()
    agent.act([-1])
    agent.observe([0], 2, False, True)
    assert agent.learn() == {}
    agent.save("agent")
    rows = {name: field.ravel().tolist() for name, field in replay(Path("agent")).items()}
    assert (rows["action"][0], rows["observation"], rows["position"]) == (0.5, [0.5, -1], [0, 0])


def test_calls_out_of_order_raise():
    agent = make(Aim())
    with pytest.raises(trimtab.UsageError, match=r"call act\(\) first"):
        agent.observe([0], 0, False, False)
    agent.act([0])
    with pytest.raises(trimtab.UsageError, match=r"Call observe\(\)"):
        agent.act([0])
    with pytest.raises(trimtab.UsageError, match="reward is nan"):
        agent.observe([0], np.nan, False, False)
    for settings in {"eval_every": 5}, {"envs": 2}:
        with pytest.raises(trimtab.UsageError, match="does not apply to an Agent"):
            make(Aim(), **settings)


def control(agent, steps):
    """Acts on a constant observation, and is paid the step's number."""
    actions = []
    for _ in range(steps):
        actions.append(agent.act([0.5]).item())
        agent.observe([0.5], agent.steps, False, False)
    return actions


def test_other_threads_may_learn_save_and_take_policies():
    agent, done = make(Aim()), threading.Event()

    def repeat(call):
        while not done.wait(0.001):
            call()

    with ThreadPoolExecutor(4) as pool:
        calls = agent.learn, agent.learn, agent.policy, lambda: agent.save("agent")
        others = [pool.submit(repeat, call) for call in calls]
        try:
            for _ in range(150):
                control(agent, 2)
                done.wait(0.002)
        finally:
            done.set()
        for other in others:
            other.result()
    loaded = trimtab.Agent.load("agent")
    for each, folder in (agent, "last"), (loaded, "earlier"):
        each.learn()
        each.save(folder)
        assert replay(Path(folder))["reward"].ravel().tolist() == list(range(each.steps))
    assert agent.policy().about["step"] == 300


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_acting_does_not_wait_for_an_update(monkeypatch, algorithm):
    agent, began, may_end = make(Aim(), algorithm), threading.Event(), threading.Event()
    learn = TrainStep.learn

    def slowly(step):
        began.set()
        assert may_end.wait(60)
        return learn(step)

    monkeypatch.setattr(TrainStep, "learn", slowly)
    control(agent, 32)
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(agent.learn)
        assert began.wait(60)
        assert len(set(control(agent, 3))) == 3
        agent.act([0.5])
        may_end.set()
        learning.result()
    agent.observe([0.5], 35, False, False)
    control(agent, 31)
    agent.learn()
    # PPO drops what its old policy chose, so its next rollout is still a step short.
    assert agent.policy().about["step"] == {"td3": 67, "ppo": 32}[algorithm]


def test_load_on_an_instance_is_an_error():
    agent = trimtab.Agent("ddpg", box(1), box(1), hidden=[4])
    agent.save("agent")
    with pytest.raises(trimtab.UsageError, match=r"Agent\.load\(path\)"):
        agent.load("agent")


def test_it_gives_the_notices_of_train(capsys):
    with pytest.warns(UserWarning, match="noise cannot explore"):
        agent = trimtab.Agent("wolpertinger", box(1), box(1), hidden=[4], grid=5, warmup=490)
    assert "grid of 5" in capsys.readouterr().err
    for step in range(500):
        agent.act([9999 if step == 50 else np.sin(step)])
        agent.observe([0], 0, False, True)
    with pytest.warns(UserWarning, match=r"observation\[0\] has outliers"):
        agent.learn()


def test_a_save_trusts_no_folder_that_has_changed():
    agent = make(Aim())
    Driver(Aim()).run(agent, 20)
    agent.save("kept")
    shutil.rmtree("kept")
    agent.save("kept")
    earlier = trimtab.Agent.load("kept")
    Driver(Aim()).run(agent, 20)
    agent.save("kept")
    with pytest.raises(trimtab.UsageError, match="holds another agent"):
        earlier.save("kept")
    assert len(replay(Path("kept"))["reward"]) == 40
