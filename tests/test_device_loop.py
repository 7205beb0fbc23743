from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_agent, metrics, replay
from toys import Cart, DeviceReach, DeviceToy, box

import trimtab
from trimtab.core.backend import jax, jnp
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import evaluate
from trimtab.monitor.references import blind_actors, evaluate_baseline
from trimtab.policy.chain import Chain
from trimtab.policy.stages.filters import Filters
from trimtab.training import launch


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


class Drifting(trimtab.DeviceEnv):
    """A noisy level, whose episodes end at different times."""

    observation_space, action_space, max_episode_steps = box(1, np.inf), box(1), 9

    def __init__(self, gain=0.3):
        self.gain = gain

    def reset(self, key):
        level = jax.random.uniform(key, (1,), minval=-1)
        return level, level

    def step(self, level, action, key):
        level = level + self.gain * action + 0.2 * jax.random.normal(key)
        return level, level, -abs(level[0]), abs(level[0]) > 1, {"gain": self.gain}


class Integrating:
    total = 0.0

    def __call__(self, observation):
        self.total += observation[0]
        return jnp.tanh(-0.3 * self.total)  # Whoever has a plant in JAX may use it here too.


CONTROL = {"baseline": Integrating, "residual": True, "rate_limit": [0.5], "smoothness": 1}
CONTROL |= {"stack": 2, "limits": ["observation[0] < 0.8"], "envs": 2}
CONTROL |= {"randomize": {"gain": [0.1, 0.5]}}


def assert_rows_follow_the_numpy_chain(run, baseline=None):
    interface, rows = run.policy().interface, replay(run.path)
    chain, size = Chain(interface), interface.fields_size
    assert run._settings["loop"] == "device"
    assert (rows["position"][1:] == 0).any()
    for env in range(rows["position"].shape[1]):
        for tick, position in enumerate(rows["position"][:, env]):
            now, after = (rows[name][tick, env] for name in ("observation", "next_observation"))
            if not position:
                state, controller = chain.start(), baseline and baseline()
            for stacked in (after,) if position else (now, after):
                if stacked is after:
                    state = chain.track(state, chain.act(state, rows["action"][tick, env]))
                reading = stacked[-interface.frame_size :][:size]
                reading = np.append(reading, controller(reading)) if baseline else reading
                expected, state = chain.observe(state, reading)
                np.testing.assert_allclose(stacked, expected, atol=1e-5)


@pytest.mark.slow
def test_every_control_feature_runs_in_the_device_loop_and_resumes_exactly(train):
    whole = train(env=Drifting, **CONTROL, horizon=200)
    assert_rows_follow_the_numpy_chain(whole, Integrating)
    for steps in 104, 200:
        broken = train(env=Drifting, out="broken", steps=steps, horizon=200, **CONTROL)
    assert replay(broken.path)["position"][52].any()
    assert_same_agent(whole.path, broken.path)
    policy, baseline = whole.evaluate(3, trace=True), whole.evaluate_baseline(3, trace=True)
    for ours, theirs in zip(policy.traces, baseline.traces, strict=True):
        assert ours.observations["observation[0]"][0] == theirs.observations["observation[0]"][0]


@pytest.mark.slow
@pytest.mark.parametrize("residual", [False, True])
def test_seeds_that_share_a_process_keep_their_own_stages_and_plants(train, monkeypatch, residual):
    monkeypatch.setattr(launch, "_shares_a_program", lambda *_: True)
    settings = CONTROL | {"residual": residual, "memory": True, "log_info": ["gain"]}
    runs = train(env=Drifting, seeds=2, steps=80, **settings).seeds
    for run in runs:
        assert_rows_follow_the_numpy_chain(run, Integrating if residual else None)
    assert len({metrics(run.path)[-1]["info.gain.final"] for run in runs}) == 2


@pytest.mark.slow
def test_hindsight_runs_in_the_device_loop_with_stages(train):
    run = train(env=DeviceReach, memory=True, rate_limit=[0.5], hindsight={"kind": "future"})
    assert_rows_follow_the_numpy_chain(run)


class Filmed(Drifting):
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (24, 24, 3), np.uint8), level=box(1, np.inf)
    )

    def reset(self, key):
        level = super().reset(key)[0]
        return level, {"camera": jnp.full((24, 24, 3), 200, np.uint8), "level": level}

    def step(self, level, action, key):
        level, _, *rest = super().step(level, action, key)
        return level, self.reset(key)[1] | {"level": level}, *rest


@pytest.mark.slow
def test_a_baseline_sees_whole_pictures_from_the_device_loop(train):
    seen = set()

    def baseline(observation):
        camera = observation["camera"]
        seen.add((camera.shape, camera.dtype.name, camera.max()))
        return -observation["level"]

    settings = {"baseline": baseline, "residual": True, "stack": 2, "pixels": {"size": 16}}
    assert train(env=Filmed, steps=48, **settings)._settings["loop"] == "device"
    assert seen == {((24, 24, 3), "uint8", 200)}


@pytest.mark.slow
def test_a_baseline_that_raises_stops_the_device_loop(train):
    class Failing(Integrating):
        calls = 0

        def __call__(self, observation):
            Failing.calls += 1
            return [1 / max(150 - Failing.calls, 0)]

    with pytest.raises(trimtab.RunError, match="baseline raised ZeroDivisionError"):
        train(env=Drifting, baseline=Failing, residual=True, loop="device", anticipate=True)


@pytest.mark.parametrize("env", [Drifting, "trimtab/Pendulum-v0"], ids=["class", "task"])
@pytest.mark.parametrize("loop", ["auto", "host"])
@pytest.mark.parametrize("memory", [False, True])
def test_the_baseline_meets_the_episodes_of_the_policy(env, loop, memory):
    ranges = {"gain" if env is Drifting else "g": [0.1, 5.0]}
    settings = {"stages": (Filters(memory=memory),), "randomize": ranges, "max_episode_steps": 5}
    source = Source(env, loop=loop, baseline=lambda observation: [0], **settings)
    with closing(source.open(3)) as simulators:
        idle = evaluate(blind_actors(simulators, 0)["nothing"], simulators, [1, 2, 3], 5)
    assert len(set(idle.returns)) == 3
    assert evaluate_baseline(source, [1, 2, 3], 5).returns == pytest.approx(idle.returns, 1e-5)
