import numpy as np
import pytest
from helpers import assert_same_agent, metrics, replay
from toys import Cart, DeviceToy

import trimtab
from trimtab.envs.source import Source


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_the_host_and_device_loops_agree(train, algorithm):
    own = {"envs": 2, "steps": 192, "stack": 2, "learning_rate": 1e-3}
    own |= {} if algorithm == "ppo" else {"overlap": False}
    host, device = (train(algorithm, Cart, loop=at, out=at, **own) for at in ("host", "device"))
    assert_same_agent(host.path, device.path, tolerance=1e-3)
    for name in "episodes", "return", "length", "eval_return":
        assert metrics(device.path)[-1][name] == pytest.approx(metrics(host.path)[-1][name], 1e-3)


def test_limits_keep_the_final_observation_and_starts_are_fresh(train):
    run = train(env=DeviceToy, envs=2, action_repeat=3, log_info=["t"])
    rows = replay(run.path)
    assert rows["next_observation"][:6, 0, 1].tolist() == [3, 6, 8] * 2
    assert rows["reward"][:3, 0].tolist() == [3, 3, 2]
    assert (rows["truncated"] == (rows["position"] == 2)).all()
    assert not rows["terminated"].any()
    assert (rows["observation"][..., 0] == rows["next_observation"][..., 0]).all()
    starts = rows["observation"][rows["position"] == 0]
    assert len(np.unique(starts[:, 0])) == len(starts) == 68
    assert metrics(run.path)[-1]["info.t.final"] == 8
    assert run.evaluate(3).returns == [8, 8, 8]


def test_a_step_that_is_not_pure_is_refused():
    class Counting(DeviceToy):
        t = 0

        def reset(self, key):
            self.t = 0
            return super().reset(key)

        def step(self, state, action, key):
            self.t += 1
            return super().step(state, action, key)

    class Drawing(DeviceToy):
        def step(self, state, action, key):
            return state, state, np.random.rand(), False, {}

    for env, cause in (Counting, r"self\.t"), (Drawing, r"numpy\.random"):
        simulators = Source(env).open(1)
        simulators.reset([0], [0])
        with pytest.raises(trimtab.UsageError, match=cause):
            simulators.step(np.zeros((1, 1), np.float32))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda _, state, action, key: (state[:1], state, 0.0, False, {}), "keep its form"),
        (lambda _, state, action, key: (state, state, False, action[0], {}), "reward, terminated"),
    ],
)
def test_mistakes_in_a_device_environment_are_refused(train, step, message):
    with pytest.raises(trimtab.UsageError, match=rf"step\(\) of the device.*{message}"):
        train(env=type("Wrong", (DeviceToy,), {"step": step}))


@pytest.mark.slow
def test_a_state_that_was_saved_in_another_form_gives_way_to_fresh_episodes(train):
    class Wrapped(DeviceToy):
        def reset(self, key):
            state, observation = super().reset(key)
            return {"inner": state}, observation

        def step(self, state, action, key):
            state, *rest = super().step(state["inner"], action, key)
            return {"inner": state}, *rest

    forms = [DeviceToy]
    for steps in 100, 200:
        run = train(env=lambda: forms[-1](), steps=steps)
        forms.append(Wrapped)
    assert "Could not bring 1 running" in (run.path / "log.txt").read_text()
    rows = replay(run.path)
    assert rows["position"][98:102, 0].tolist() == [2, 3, 0, 1]
    assert len(np.unique(rows["observation"][..., 0])) == 26


@pytest.mark.slow
def test_a_playground_task(train):
    pytest.importorskip("mujoco_playground")
    run = train(env="playground/CartpoleBalance", envs=2, max_episode_steps=10)
    rows = replay(run.path)
    starts = rows["observation"][rows["position"] == 0]
    assert len(np.unique(starts, axis=0)) == 20
    assert abs(rows["next_observation"][9] - rows["observation"][9])[:, :3].max() < 0.05
    assert 5 < run.record["eval_return"] <= 10
    assert run.policy()(starts[0]).shape == (1,)
