"""Systems against python-control's own simulators, and what a plant's statement adds to them."""

import math

import control
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation
from plant_tools import respond, source_of

from trimtab import UsageError
from trimtab.envs.plants.formula import Formula
from trimtab.envs.plants.plant import Plant
from trimtab.envs.plants.runaway import say_once
from trimtab.envs.playing import play

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAG = control.tf([1], [1, 1], inputs="u", outputs="y")
UNSTABLE = control.ss(1, 1, 1, 0, inputs="u", outputs="y", states="x")
BOUNDS = {"action_low": -1, "action_high": 1}


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    say_once.cache_clear()


def made(system, settings=(), **plant):
    return source_of(system, plant={"reward": "0", "step": 0.1} | plant, **dict(settings)).make()


def nonlinear(slope, states=1):
    return control.nlsys(slope, lambda t, x, u, _: x[:1], inputs="u", states=states, outputs="y")


@pytest.mark.parametrize(
    ("slope", "states", "step"),
    [
        (lambda t, x, u, _: [x[1], 100 * (u[0] - x[0]) - x[1]], 2, 0.2),
        (lambda t, x, u, _: u * math.sin(100 * math.pi * t) ** 2 - x, 1, 1),
        (lambda t, x, u, _: u * (t > 0.3) - x, 1, 0.2),
    ],
    ids=["resonant", "50 Hz", "late"],
)
def test_a_nonlinear_system_in_any_units(slope, states, step):
    system, exact = nonlinear(slope, states), {"rtol": 1e-8, "atol": 1e-10, "method": "LSODA"}
    theirs = control.input_output_response(system, step * np.arange(3), 1, solve_ivp_kwargs=exact)
    for unit in 1, 1e-9, 1e-20, 1e9:
        ours = respond(made(system, step=step), [unit] * 2)[0]
        np.testing.assert_allclose(ours[:, 0] / unit, theirs.outputs, atol=2e-4)


def test_a_state_of_rounding_errors_does_not_stall_the_solver():
    times = []

    def slope(t, x, u, _):
        times.append(t)
        return [u[0] - x[0], math.sin(x[0]) ** 2 + math.cos(x[0]) ** 2 - 1]

    assert respond(made(nonlinear(slope, 2)), [1] * 10)[0][-1] == pytest.approx(
        1 - 1 / math.e, 1e-4
    )
    assert len(times) < 50_000


def test_a_system_without_states():
    square = control.nlsys(None, lambda t, x, u, _: u**2 + t, inputs="u", outputs="y")
    theirs = control.input_output_response(square, [0, 0.1, 0.2], [0, 2, 3]).outputs
    np.testing.assert_allclose(respond(made(square), [2, 3])[0][:, 0], theirs)


@pytest.mark.parametrize("dt", [0, 0.1])
def test_a_matrix_of_transfer_functions(dt):
    tops = [[[1], [2, 1], [0]], [[3], [4], [0.5]]]
    bottoms = [[[1, 0.5], [1, 0.2], [1]], [[1, 0.3, 0.1], [1, -1.5], [1]]]
    system, inputs = control.tf(tops, bottoms, dt), [1, -2, 3]
    times = 0.1 * np.arange(9)
    theirs = [
        sum(control.forced_response(system[row, n], times, u).outputs for n, u in enumerate(inputs))
        for row in (0, 1)
    ]
    np.testing.assert_allclose(
        respond(made(system), [inputs] * 8)[0].T[:, 1:], np.array(theirs)[:, 1:]
    )


@pytest.mark.skipif(control.slycot_check(), reason="Slycot converts it")
def test_an_unstable_pole_is_never_doubled():
    with pytest.raises(UsageError, match="state space, or install Slycot"):
        made(control.tf([[[1]], [[1, 0]]], [[[1, 0, -4]], [[1, 0, -4]]]))


NAMED = {"lambda": 2, "in": 3, "flow rate": 5, "T°": 7, "a[1,2]": 11, "der(h)": 13, "h": 17}
NAMED |= {"max": 19, "tank.h": 23, "µ": 29, "x'": 31, "x": 37, "e5": 41, "p": 1e7, "2nd": 43}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("lambda^in + flow rate * T°", 43),
        ("a[1, 2] + der( h ) - h + tank.h", 30),
        ("max(max, µ) + x' - x + 2nd", 66),
        ("1e5 + e5 + 1.e5", 200_041),
        ("-(p - 0)^2", -1e14),
        ("h > 3 and not (x < 0 or 1 < in < 2)", 1),
        ("(-p)^101", -math.inf),
        ("9^9^9 + exp(p)", math.inf),
    ],
)
def test_formulas(text, value):
    assert Formula("plant.reward", text, NAMED)(NAMED) == value


@pytest.mark.parametrize("text", ["[y]", "(lambda: 1)()", "y.real", "__import__('os')", "y; y"])
def test_a_formula_is_only_arithmetic(text):
    with pytest.raises(UsageError):
        Formula("plant.reward", text, ["y"])


def test_ends_terminates_an_episode():
    observations, rewards, terminated = respond(made(LAG, ends="y > 0.5", reward="y"), [1] * 20)
    assert (len(rewards), terminated) == (math.ceil(10 * math.log(2)), True)
    assert rewards[-1] == observations[-1, 0]


def test_a_linear_plant_that_no_action_can_hold_ends_and_pays_for_the_rest():
    env = made(UNSTABLE, BOUNDS, reward="-y^2")
    with pytest.warns(UserWarning, match="ran away"):
        observations, rewards, terminated = respond(env, [1] * 200)
    assert terminated
    assert observations[-2, 0] < 2 < observations[-1, 0]  # An input of -1 holds it up to 1.
    assert rewards[-1] == pytest.approx(-(observations[-1, 0] ** 2) * (201 - len(rewards)))
    assert respond(env, [0] * 5 + [1] * 195)[1].sum() > rewards.sum()


@pytest.mark.parametrize(
    ("plant", "settings"),
    [
        ({"reward": "y"}, BOUNDS),
        ({"reward": "-y^2", "ends": "y > 1000"}, BOUNDS),
        ({"reward": "-y^2", "start": {"x": 3}}, BOUNDS),
        ({"reward": "-y^2"}, {"action_low": -100, "action_high": 1}),
    ],
)
def test_growth_that_may_be_meant_ends_nothing(plant, settings):
    observations, _, terminated = respond(made(UNSTABLE, settings, **plant), [1] * 30)
    assert observations[-1, 0] > 15
    assert not terminated


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("reward", ["-y^2", "-exp(y)", "-abs(y)"])
@pytest.mark.parametrize("slope", [lambda x: 50 * x, np.square, np.expm1], ids=["50x", "x²", "exp"])
def test_numbers_that_overflow_end_an_episode_within_float32(slope, reward):
    env = made(nonlinear(lambda t, x, u, _: slope(x) + u), reward=reward)
    with pytest.warns(UserWarning, match="ran away"):
        observations, rewards, terminated = respond(env, [1] * 200)
    assert terminated
    assert rewards[-1] < -1e25
    assert np.isfinite(np.float32([*observations[:, 0], 1e4 * rewards.sum()])).all()
    assert respond(env, [0] * 5 + [1] * 195)[1].sum() > rewards.sum()


def test_exponential_growth_of_any_model_is_mentioned():
    with pytest.warns(UserWarning, match="y grew exponentially.*plant.ends"):
        assert not respond(made(nonlinear(lambda t, x, u, _: x + u)), [1] * 200)[2]
    say_once.cache_clear()
    respond(made(control.tf([1e7], [1, 0, 0, 0, 0])), [1] * 200)  # It only grows as t⁴.


def test_noise_changes_only_what_is_read():
    task = {"reward": "-(y - target)^2", "vary": {"target": [0, 1]}, "ends": "y > 1.01"}
    true, rewards, _ = respond(made(LAG, **task), [1] * 200)
    env = made(LAG, noise={"y": 0.5}, **task)
    read, paid, terminated = respond(env, [1] * 200)
    assert not terminated
    np.testing.assert_array_equal(paid, rewards)
    np.testing.assert_array_equal(read[:, 1], true[:, 1])
    assert (read != true)[:, 0].all()
    assert np.std((read - true)[:, 0]) == pytest.approx(0.5, rel=0.15)
    np.testing.assert_array_equal(respond(env, [1] * 200)[0], read)
    assert respond(env, [], seed=1)[0][0, 0] != read[0, 0]


def breaches(system, limit, plant=(), **settings):
    """In 20 steps at an action of 1."""
    plant = {"reward": "0", "step": 0.1, **dict(plant)}
    simulators = source_of(system, plant=plant, limits=[limit], **BOUNDS | settings).open(1)
    return play(simulators, [0], lambda *_: np.ones((1, 1)), 20).breaches[0]


@pytest.mark.parametrize("name", ["y", "obs[0]", "level"])
def test_limits_go_by_true_values(name):
    names = {"observation_names": ["level (m)"]} if name == "level" else {}
    assert breaches(LAG, f"{name} < 0.5", {"noise": {"y": 10}}, **names) == 14


def test_true_values_are_found_behind_a_wrapper_that_moves_them():
    def swapped(env):
        return TransformObservation(env, lambda seen: seen[::-1], env.observation_space)

    plant, names = {"noise": {"y": 10}, "outputs": ["y", "u"]}, ["u", "y"]
    found = [
        breaches(LAG, f"{k} < 0.5", plant, wrappers=[swapped], observation_names=names)
        for k in names
    ]
    assert found == [20, 14]


@pytest.mark.parametrize("outputs", [["v"], ["v", "V"], ["V", "v"]])
def test_names_that_differ_in_case_are_two_signals(outputs):
    motor = control.ss(-np.eye(2), [[1], [1e3]], np.eye(2), 0, outputs=["v", "V"])
    assert [breaches(motor, f"{name} < 12", {"outputs": outputs}) for name in "vV"] == [0, 20]


def test_a_name_that_fits_two_signals_is_refused():
    twins = control.ss(-1, 1, [[1], [100]], 0)
    names = ["inlet T (K)", "inlet T (°C)"]
    with pytest.raises(UsageError, match=r"inlet_T may mean inlet T \(K\) or inlet T \(°C\)"):
        breaches(twins, "inlet_T < 2", observation_names=names)
    assert [breaches(twins, f"{name} < 2", observation_names=names) for name in names] == [0, 20]
    assert breaches(twins, "T < 2", observation_names=["T (K)", "T"]) == 20


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        ({"noise": {"yy": 1}}, "plant.noise has yy.*Did you mean y"),
        ({"noise": {"y": -1}}, "a standard deviation for y"),
        ({"noise": {"y": [0, 1]}}, "a standard deviation for y"),
        ({"ends": "z > 1"}, "plant.ends uses z"),
        ({"ends": "y = 1"}, "plant.ends should read like"),
    ],
)
def test_mistakes_are_named(plant, message):
    with pytest.raises(UsageError, match=message):
        made(LAG, **plant)


def test_a_formula_tells_a_goal_from_a_failure():
    cart = control.ss(0, 1, 1, 0, inputs="u", outputs="x")
    task = {"reward": "-1", "step": 1.0, "ends": "abs(x) > 2.5", "success": "x > 2.5"}
    env = Plant(**task).make(cart, 9, "")
    for push in 1.0, -1.0:
        env.reset(seed=0)
        *_, terminated, _, info = [env.step(np.array([push])) for _ in range(3)][-1]
        assert (terminated, info["is_success"]) == (True, push > 0)
    env = Plant(**task | {"ends": "x - 2.5"}).make(cart, 9, "")
    env.reset(seed=0)
    with pytest.raises(UsageError, match="should be a condition"):
        env.step(np.array([1.0]))
