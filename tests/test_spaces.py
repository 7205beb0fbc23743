import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_agent, replay, saved_state
from toys import Aim, Spelling, Toy, box

import trimtab
from trimtab.envs.source import Source


def with_spaces(observation_space=Toy.observation_space, action_space=Toy.action_space, **methods):
    members = {"observation_space": observation_space, "action_space": action_space}
    return type("Custom", (Toy,), members | methods)


def test_action_units_do_not_change_learning(train):
    plain = train(env=Aim, env_kwargs={"low": [-1] * 4, "high": [1] * 4}, out="plain")
    odd = {"low": [0, -3, -0.01, -100], "high": [10, -1, 0.01, 100]}
    assert_same_agent(plain.path, train(env=Aim, env_kwargs=odd).path, tolerance=1e-4)


def test_observation_units_do_not_change_learning(train):
    plain, odd = (
        saved_state(train(env=Aim, env_kwargs=own | {"length": 5}, out=out).path, "agent/learner/")
        for out, own in (("plain", {}), ("odd", {"center": 40, "spread": 25}))
    )
    for name, array in plain.items():
        np.testing.assert_allclose(odd[name], array, atol=1e-3, err_msg=name)


@pytest.mark.slow
def test_a_fixed_action_and_a_feature_far_from_zero(train):
    awkward = {"low": [-0.01, 5], "high": [0.01, 5], "center": 1800, "spread": 0.01}
    run = train(env=Aim, env_kwargs=awkward, steps=2_000, block=20, learning_rate=0.01)
    assert run.policy()([1800.008]) == pytest.approx([0.004, 5], abs=0.001)
    assert run.policy()([1799.992]) == pytest.approx([-0.004, 5], abs=0.001)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_environment_gets_what_it_declared(shape, dtype):
    space, received = spaces.Box(0.1, 0.7, shape, dtype), []
    env = with_spaces(action_space=space, pay=lambda _, action: received.append(action) or 0)
    simulators = Source(env).open(1)
    simulators.reset([0], [0])
    for unit in -7, -1, 0, 1:
        simulators.step(np.full((1, space.low.size), unit, np.float32))
    assert all((a.shape, a.dtype) == (shape, dtype) and space.contains(a) for a in received)
    assert [a.mean() for a in received] == pytest.approx([0.1, 0.1, 0.4, 0.7], abs=1e-3)


def test_nested_observations_are_matched_by_name():
    inner = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-9, 9, (2, 2))])
    parts = [("z", inner), ("a", spaces.MultiDiscrete([2, 2])), ("m", spaces.MultiBinary(1))]
    observation = {"m": [1], "z": (1, [[1, 2], [3, 4]]), "a": np.array([1, 0])}
    for order in parts, parts[::-1]:
        interface = Source(with_spaces(spaces.Dict(order))).open(1).description.interface
        assert interface.encode(observation).tolist() == [0, 1, 1, 0, 1, 0, 0, 1, 1, 2, 3, 4]
    with pytest.raises(trimtab.UsageError, match=r"\['z'\]\[0\] should be in range\(-1, 2\)"):
        interface.encode(observation | {"z": (2, np.eye(2))})
    with pytest.raises(trimtab.UsageError, match=r"observation\['a'\] is missing"):
        interface.encode({"m": [1]})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (with_spaces(action_space=box(1, np.inf)), "dimension 0 .* action_low and action_high"),
        (with_spaces(action_space=box(2, np.float32([1, 1e38]))), "dimension 1"),
        (with_spaces(action_space=spaces.Text(5)), "Box of floats or integers"),
        ("CartPole-v1", "wolpertinger"),
        (with_spaces(spaces.Text(5)), "Observations may be"),
        (with_spaces(spaces.Box(0, np.inf, (64, 64))), "shaped like a picture"),
        (with_spaces(None), "no observation_space"),
    ],
)
def test_spaces_that_cannot_be_learned_are_refused_before_a_folder_is_made(
    train, tmp_path, env, message
):
    with pytest.raises(trimtab.UsageError, match=message):
        train(env=env)
    assert not (tmp_path / "run").exists()


def test_bounds_can_be_given_for_an_unbounded_space():
    source = Source(with_spaces(action_space=box(2, np.inf)), action_low=(-2,), action_high=(0, 6))
    bounds = source.open(1).description.interface.bounds
    assert bounds.decode(np.zeros(2)).tolist() == [-1, 2]


def stepping(result):
    simulators = Source(with_spaces(step=lambda *_: result)).open(1)
    simulators.reset([0], [0])
    return simulators.step(np.zeros((1, 1), np.float32))


@pytest.mark.parametrize(
    "result",
    [
        ([2], 3, 1, 0, None),
        [2.0, np.array([3.0]), np.array([True]), np.False_, {}],
        (np.array([[2]], np.int64), np.float16(3), 1.0, False, {"note": "text"}),
    ],
)
def test_loose_types_are_accepted_where_their_meaning_is_clear(result):
    assert [part.item() for part in stepping(result)[:4]] == [2, 3, True, False]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (([2], 3, False, {}), r"should return \(observation, reward, terminated, truncated, info"),
        (([2], None, False, False, {}), "reward should be one number, got None"),
        (([2], [1, 2], False, False, {}), "reward should be one number"),
        (([2], 3, "no", False, {}), "terminated should be"),
        ((["2"], 3, False, False, {}), r"observation should be numbers of shape \(1,\)"),
        (([2], 3, False, False, 7), "info should be a dict"),
    ],
)
def test_other_results_name_the_method_and_what_came(result, message):
    with pytest.raises(trimtab.UsageError, match=rf"step\(\) of environment 0: .*{message}"):
        stepping(result)


def test_wrappers_as_settings(train):
    def doubled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)

    run = train(
        env=Spelling, wrappers=[doubled], max_episode_steps=5, action_repeat=2, stack=2,
        reward_scale=100,
    )  # fmt: skip
    rows = {name: field[3:6, 0] for name, field in replay(run.path).items()}
    assert rows["observation"][:, [2, 5]].tolist() == [[0, 0], [0, 2], [2, 4]]
    assert rows["next_observation"][:, [2, 5]].tolist() == [[0, 2], [2, 4], [4, 5]]
    assert (rows["observation"][:, [1, 4]] == 2).all()
    assert rows["reward"].tolist() == [6, 14, 10]
    assert (rows["truncated"].tolist(), rows["terminated"].any()) == ([0, 0, 1], False)
    assert run.evaluate(2).returns == [30, 30]

    policy = run.policy()
    first, later, again = (policy([8, 30, t]) for t in (0, 2, 2))
    policy.reset()
    assert policy([8, 30, 0]) == first != later != again
    assert policy.action_repeat == 2


def test_actuator_noise_reaches_the_simulator_in_training_only(train):
    run = train(env=with_spaces(pay=lambda _, action: action[0]), actuator_noise=0.1)
    rows = replay(run.path)
    free = abs(rows["action"][..., 0]) < 0.7
    assert (rows["reward"] - rows["action"][..., 0])[free].std() == pytest.approx(0.1, rel=0.2)
    assert run.evaluate(3).mean == pytest.approx(8 * run.policy()([0])[0])
