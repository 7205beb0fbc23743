"""Observations as sensors give them: outliers, placeholders, far numbers, tables."""

import ctypes
import subprocess
from decimal import Decimal
from functools import partial
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import assert_same_agent, replay
from toy_teams import Chase
from toys import Reach, Slide, Toy

import trimtab
from trimtab.agent.observation_statistics import ObservationStatistics
from trimtab.cli.main import main
from trimtab.envs.checks.preflight import Preflight
from trimtab.envs.source import Source

merge = jax.jit(ObservationStatistics.merge)
MOST = float(np.finfo(np.float32).max)
EPOCH = 1.7e9


def statistics_of(values, ticks=8, envs=4):
    """values [N, D]"""
    state = ObservationStatistics.empty(values.shape[1])
    for block in np.float32(values).reshape(-1, ticks, envs, values.shape[1]):
        state = merge(state, block, np.ones((ticks, envs), bool))
    return state


def test_clean_readings_give_their_mean_and_deviation():
    rng = np.random.default_rng(0)
    normal, rare = rng.normal(size=3_200), rng.random(3_200) < 0.01
    columns = [
        1800 + 0.01 * normal, 1e20 * normal, 1e-10 * normal, rare, rare * rng.uniform(1, 9, 3_200),
        np.arange(3_200), np.arange(3_200) > 2_000, rng.lognormal(size=3_200), 0 * normal + 7,
    ]  # fmt: skip
    values = np.float32(np.stack(columns, 1)).astype(float)
    state, deviation = statistics_of(values), values.std(0)
    assert (abs(state.mean - values.mean(0)) <= 0.01 * deviation).all()
    np.testing.assert_allclose(state.scale * deviation, [1] * 8 + [0], rtol=1e-3)


@pytest.mark.parametrize("block", [(1, 1), (8, 4), (100, 8)])
def test_outliers_are_left_out_whenever_they_come(block):
    rng = np.random.default_rng(0)
    clean = np.tile(20 + rng.normal(size=(1_600, 1)), 8)
    clean[:, 6] = np.repeat(
        20 + rng.normal(size=16), 100
    )  # A setpoint, which is constant at first.
    values = clean.copy()
    values[0, 0] = values[1_000, 1] = 1e6
    values[::50, 2], values[::5, 3], values[::100, 4], values[30, 6] = (
        MOST,
        -9999,
        1e3 ** rng.uniform(1, 9, 16),
        9999,
    )
    values[:100, 7] = MOST  # A sensor that takes a while to start.
    values[:, 5] += 1e5
    values[::10, 5] = 0
    state = statistics_of(values, *block)
    np.testing.assert_allclose(state.scale, 1 / clean.std(0), rtol=0.05)
    np.testing.assert_allclose(state.mean - clean.mean(0), [0] * 5 + [1e5, 0, 0], atol=0.1)
    assert state.outlier_share[2] == pytest.approx(0.02, abs=0.002)


def test_gaps_do_not_count():
    block, valid = np.float32([[[9], [1]], [[3], [9]]] * 4), np.array([[0, 1], [1, 0]] * 4, bool)
    state = merge(ObservationStatistics.empty(1), block, valid & False)
    state = merge(state, block, valid)
    assert (state.mean, state.scale) == (2, 1)


class Dropout(Slide):
    def observe(self):
        return np.array([MOST if self.np_random.random() < 0.01 else self.x, self.goal])


@pytest.mark.slow
def test_a_run_learns_through_dropouts_and_names_the_feature():
    run = trimtab.train("td3", Dropout, steps=3_000, quiet=True)
    assert run.evaluate(env=Slide).mean > -2.5
    log = (run.path / "log.txt").read_text()
    assert log.count("observation[0] has outliers beyond") == log.count("Warning") == 1


class Far(Slide):
    def observe(self):
        return np.array([EPOCH + 25 * self.x, self.goal])


@pytest.mark.slow
def test_a_far_number_keeps_its_signal_in_training_and_in_every_export():
    run = trimtab.train("td3", Far, steps=3_000, quiet=True)
    assert run.evaluate().mean > -2.5
    inputs = np.array([[EPOCH + x, 0.0] for x in np.linspace(-4, 4, 9)])
    wanted = np.array([run.policy()(each) for each in inputs])
    assert wanted[0] > 0.3 > -0.3 > wanted[-1]
    with pytest.raises(trimtab.UsageError, match="float64"):
        run.policy()(np.float32(inputs[0]))
    for file in "p.onnx", "p.c":
        assert main(["export", str(run.path), file]) == 0
    (found,) = onnxruntime.InferenceSession("p.onnx").run(["action"], {"observation": inputs})
    np.testing.assert_allclose(found, wanted, atol=2e-5)
    assert "const double *observation" in Path("p.h").read_text()
    subprocess.run(["cc", "-shared", "-fPIC", "-Werror", "p.c", "-o", "p.so", "-lm"], check=True)
    library, state = ctypes.CDLL(Path("p.so").absolute()), ctypes.create_string_buffer(99)
    for each, action in zip(inputs, wanted, strict=True):
        assert (
            library.p_act(state, (ctypes.c_double * 2)(*each), out := (ctypes.c_float * 1)()) == 0
        )
        assert out[0] == pytest.approx(action[0], abs=2e-5)


@pytest.mark.slow
def test_a_far_number_across_workers_a_resume_a_log_and_a_callback(train):
    Path("log.csv").write_text(f"obs_0,obs_1,action,reward\n{EPOCH + 1.5},0,0,0\n{EPOCH + 2},0,,\n")
    seen, settings = [], {"env": Far, "demonstrations": {"load": ["log.csv"]}}
    whole = train(
        out="whole", callback=lambda e: seen.append(e.data.get("observation")), **settings
    )
    assert abs(seen[0][0, 0] - EPOCH) < 50
    assert seen[0][0, 0] != np.float32(seen[0][0, 0])
    train(callback=lambda event: event.step == 90 and event.stop(), **settings)
    assert_same_agent(whole.path, train(workers=1, **settings).path)
    origin = whole.policy().interface.origins[0]
    frames = trimtab.core.files.load_tensors(
        whole.path / "inputs/demonstrations.safetensors", "episodes"
    )[0]
    np.testing.assert_allclose(
        frames["frames"][:, 0] + origin, [EPOCH + 1.5, EPOCH + 2], rtol=0, atol=1e-4
    )


class Unreliable(Far):
    def observe(self):
        if self.t == 3 and self.goal > 0:
            raise ArithmeticError
        return super().observe() if self.t % 4 != 1 else np.array([1e300, self.goal])


def test_failures_and_placeholders_do_not_hide_a_far_number():
    preflight = Preflight(Source(Unreliable))
    preflight.find_origins()
    assert preflight.source.reading.origins == pytest.approx([EPOCH, 0], abs=50)


class FarChase(Chase):
    def observe(self):
        return {"player_0": [EPOCH + self.cue], "player_1": [EPOCH]}


class FarReach(Reach):
    def observe(self):
        return {key: value.astype(float) + EPOCH for key, value in super().observe().items()}

    def step(self, action):
        observation, _, *rest = super().step(action)
        goals = observation["achieved_goal"], observation["desired_goal"]
        return observation, self.compute_reward(*goals, {}), *rest

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired).sum(-1)


@pytest.mark.slow
def test_far_numbers_of_a_team_and_of_goals(train):
    policy = train(env=FarChase, out="team").policy(agent="player_0")
    assert policy([EPOCH + 0.5]) != policy([EPOCH - 0.5])
    rows = replay(train(env=FarReach, hindsight={"kind": "future"}).path)
    assert 0.1 < rows["observation"].std() < 3


def test_an_agent_finds_the_origin_at_its_first_step():
    env = Far()
    agent = trimtab.Agent("td3", env.observation_space, env.action_space, hidden=[8], warmup=20)
    observation = env.reset(seed=0)[0]
    for _ in range(24):
        observation, *rest, _ = env.step(agent.act(observation))
        agent.observe(observation, *rest)
    agent.learn()
    agent.save("agent")
    policy = trimtab.Agent.load("agent").policy()
    assert policy([EPOCH + 1, 0]) != policy([EPOCH + 2, 0])


@pytest.mark.parametrize("env", ["Hopper-v5", "FetchPush-v4", "toys:Slide", "toys:Toy"])
def test_ordinary_numbers_get_no_origin(env):
    preflight = Preflight(Source(env))
    preflight.find_origins()
    assert not preflight.source.describe(preflight.env).interface.origins.any()


class Table(Toy):
    def __init__(self, shape, high, most=100):
        super().__init__()
        self.observation_space, self.most = spaces.Box(0, high, shape), most

    def observe(self):
        return self.np_random.uniform(0, self.most, self.observation_space.shape)


@pytest.mark.parametrize(
    ("shape", "high", "is_picture"),
    [
        ((30, 20), 1e5, False),
        ((30, 20), np.inf, False),
        ((50, 50), 1e5, False),
        ((50, 50), 100, True),
    ],
)
def test_a_table_stays_numbers(train, shape, high, is_picture):
    run = train(env=partial(Table, shape, high), steps=8)
    assert bool(run.policy().interface.layout.pictures) == is_picture
    assert is_picture or replay(run.path)["observation"].std() > 20
    assert len(run.evaluate(1).returns) == 1


class Objects(Slide):
    def observe(self):
        return np.array([Decimal(self.x), np.array([self.goal])], dtype=object)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array(reward, dtype=object), *rest


def test_numbers_in_an_array_of_objects(train):
    run = train(env=Objects)
    assert_same_agent(run.path, train(env=Slide, out="plain").path)
    for odd in None, "1":
        with pytest.raises(trimtab.UsageError, match="should be numbers"):
            run.policy()(np.array([odd, 1.0], dtype=object))
