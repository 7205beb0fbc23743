import numpy as np
import pytest
from helpers import assert_same_agent, metrics, replay
from toys import Cart, DeviceToy

import trimtab


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_the_host_and_device_loops_agree(train, algorithm):
    host, device = (
        train(algorithm, Cart, envs=2, steps=192, stack=2, loop=loop, out=loop)
        for loop in ("host", "device")
    )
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


def test_a_state_that_changes_form_is_refused(train):
    class Growing(DeviceToy):
        def step(self, state, action, key):
            return state[:1], state, 0.0, False, {}

    with pytest.raises(trimtab.UsageError, match=r"step\(\) of the device.*keep its form"):
        train(env=Growing)


def test_a_playground_task(train):
    pytest.importorskip("mujoco_playground")
    run = train(env="playground/CartpoleBalance", envs=2, max_episode_steps=10)
    rows = replay(run.path)
    starts = rows["observation"][rows["position"] == 0]
    assert len(np.unique(starts, axis=0)) == 20
    assert abs(rows["next_observation"][9] - rows["observation"][9])[:, :3].max() < 0.05
    assert 5 < run.record["eval_return"] <= 10
    assert run.policy()(starts[0]).shape == (1,)
