"""Which arguments are drawn as whole numbers, and at which values a policy is evaluated."""

from collections import deque
from functools import cache
from pathlib import Path

import control
import numpy as np
import pytest
from plant_tools import respond, source_of
from toy_plants import Tank
from toys import DeviceToy

from trimtab import UsageError
from trimtab.config.request import Config
from trimtab.core.backend import jax, jnp
from trimtab.envs.source import Source

TASK = {"plant": {"reward": "y", "step": 0.1}}


def lags(gain=1, order=2):
    return control.tf([gain], np.poly([-1] * order), outputs="y")


def annotated(gain: float = 1, delay: int = 2, stages: "int | None" = None, mass=1):
    return Tank()


class Delayed(Tank):
    def __init__(self, delay=2):
        super().__init__()
        self.delay = delay

    def pay(self, action):
        return len(deque(maxlen=self.delay))


def whole(source):
    return [name for name, ends in source.ranges.items() if type(ends[0]) is int]


def test_whole_numbers_only_where_a_type_or_the_user_says_so():
    ranges = {name: [1, 3] for name in ("gain", "delay", "stages", "mass")}
    assert whole(source_of(annotated, randomize=ranges)) == ["delay", "stages"]
    asked = source_of(annotated, randomize=ranges, randomize_whole=["mass"])
    assert whole(asked) == ["delay", "stages", "mass"]
    assert whole(asked.with_env(None, {"mass": 2})) == ["delay", "stages"]
    assert whole(source_of(annotated, randomize={"delay": [0.5, 3]})) == []
    for name in "mass", "mas":
        with pytest.raises(UsageError, match=f"needs two whole numbers for it, as in {name}=1,3"):
            whole(source_of(annotated, randomize={"mass": [0.5, 3]}, randomize_whole=[name]))


@pytest.mark.parametrize(("env", "name", "task"), [(lags, "order", TASK), (Delayed, "delay", {})])
def test_an_argument_that_must_be_whole_says_how_to_ask(env, name, task):
    with pytest.raises(UsageError, match=rf"real numbers for {name}\. .*randomize_whole"):
        respond(source_of(env, randomize={name: [1, 3]}, **task).make(), [[1, 1]])
    asked = source_of(env, randomize={name: [1, 3]}, randomize_whole=[name], **task).make()
    assert len(respond(asked, [np.ones(asked.action_space.shape)])[1]) == 1


def test_a_run_of_an_earlier_release_draws_as_it_did():
    lines = ["format = 2", 'algorithm = "td3"', 'env = "test_randomizing:annotated"']
    lines += ["randomize = {mass = [1, 3], stages = [1, 3]}"]
    for more, expected in ([], ["mass"]), (["randomize_whole = []"], ["stages"]):
        Path("config.toml").write_text("\n".join(lines + more))
        assert whole(Config.gather(Path("config.toml"), {}).build(Source)) == expected


NONLINEAR = control.nlsys(
    lambda t, x, u, p: p["gain"] * u - x, inputs=1, states=1, outputs="y", params={"gain": 1}
)


@pytest.mark.parametrize("system", [lags, NONLINEAR], ids=["factory", "params"])
def test_a_system_is_evaluated_at_its_defaults(system):
    usual = source_of(system, randomize={"gain": [0.9, 3.0]}, **TASK).usual()
    assert respond(usual.make(), [1] * 200)[1][-1] == pytest.approx(1, abs=1e-4)


class Geared(DeviceToy):
    """Shows its gain and its gear, in reset() and in step() alike."""

    def __init__(self, gain=1.0, gear: int = 1):
        self.shown = jnp.array([gain * float(jnp.ones(())), jnp.array([0, 10, 20, 30])[gear]])

    def reset(self, key):
        return 0.0, self.shown

    def step(self, state, action, key):
        return state, self.shown, 0.0, False, {}


def test_each_episode_in_jax_keeps_a_draw_of_its_own():
    source = Source(Geared, randomize={"gain": [2, 3], "gear": [1, 3]})
    simulators, everyone = source.open(64), list(range(64))
    first = simulators.reset(everyone, everyone)
    assert len(set(first[:, 0])) == 64
    assert 2 <= first[:, 0].min() < 2.2 < 2.8 < first[:, 0].max() <= 3
    assert set(first[:, 1]) == {10, 20, 30}
    assert (simulators.reset([0], [5]) == first[5]).all()
    assert (simulators.step(np.zeros((64, 1), np.float32)).frame == first[[5, *everyone[1:]]]).all()
    assert source.usual().open(1).reset([0], [0]).tolist() == [[1, 10]]


def limited(gear=1):
    env = DeviceToy()
    env.max_episode_steps = gear
    return env


class Counting(Geared):
    def __init__(self, gear=1):
        super().__init__(gain=gear)
        self.calls = 0

    def reset(self, key):
        self.calls += 1
        return super().reset(key)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda gear: Geared(float(gear)), "gear as a traced array.*\n.*env_kwargs"),
        (lambda gear: Geared(jnp.ones(int(gear)).sum()), "gear as a traced array"),
        (lambda gear: Geared(gear=gear), "real numbers for gear"),
        (limited, "gear as a traced array"),
        (cache(lambda gear: Geared(gear)), "gear as a traced array"),
        (lambda gear, kept={}: kept.setdefault(0, Geared(gear)), "gear, but neither"),
        (lambda gear: type("Broken", (Geared,), {"step": None})(gear), "^The device environment"),
        (Counting, r"changes self\.calls"),
    ],
    ids=["float", "shape", "index", "time limit", "cache", "singleton", "broken", "counter"],
)
def test_a_draw_that_cannot_reach_an_environment_in_jax_is_refused(env, message):
    with pytest.raises(UsageError, match=message):
        Source(env, randomize={"gear": [1, 3]}).open(1).reset([0], [0])


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ("trimtab/Pendulum-v0", "g"),
        ("trimtab/CartPoleContinuous-v0", "pole_mass"),
        ("trimtab/DoubleLink-v0", "damping"),
        pytest.param("gymnax/Pendulum-v1", "m", marks=pytest.mark.slow),
    ],
)
def test_a_task_in_jax_steps_as_if_made_with_its_draw(env, name):
    pytest.importorskip(env.partition("/")[0])
    drawn = Source(env, randomize={name: [0.5, 2.0]}).make()
    key, action = jax.random.key(0), jnp.ones(drawn.action_space.shape)
    state = drawn.reset(key)[0]
    fixed = Source(env, {name: float(state[0][name])}).make()
    ours, theirs = jax.jit(drawn.step)(state, action, key), fixed.step(state[1], action, key)
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5)
    assert abs(ours[1] - Source(env).make().step(state[1], action, key)[1]).max() > 1e-4


def test_a_built_in_task_is_evaluated_at_its_defaults():
    assert Source("trimtab/Pendulum-v0", randomize={"g": [9, 15]}).usual().make().task.g == 10
