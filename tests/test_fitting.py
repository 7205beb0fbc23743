"""A model is fitted to plants whose truth is known, and refuses logs that cannot tell."""

from functools import cache

import numpy as np
import pytest
from gymnasium.spaces import Box
from toy_process import DELAY, GAIN, PI, RATE, fitted, played

from trimtab.core.backend import jax
from trimtab.envs.plants.model_env import ModelEnv
from trimtab.envs.source import Source
from trimtab.fitting import excitation
from trimtab.fitting.fit import Fit
from trimtab.fitting.playback import play, step_responses
from trimtab.fitting.replaying import returns
from trimtab.store.datasets.recordings import Recording

LAWS = {
    "linear": lambda error: 0.4 * error,
    "square root": lambda error: np.sign(error) * abs(error) ** 0.5,
    "dead band": lambda error: error * (abs(error) > 0.3),
}


@cache
def usual(signal=2.0):
    return fitted(*played(PI(), signal=signal))


@pytest.mark.parametrize("signal", [2.0, 0.0], ids=["a test signal", "setpoint steps alone"])
def test_a_closed_loop_gives_the_plants_own_step_response(signal):
    fit = usual(signal)
    assert (fit.replayed.tolist(), fit.setpoints.tolist()) == ([0, 1, 1], [0, 1, 0])
    assert (fit.form.network, fit.needs_memory, fit.prices_moves) == (0, True, False)
    assert not excitation.of(fit).is_blind.any()
    truth = GAIN * (1 - (1 - RATE) ** np.maximum(np.arange(1, 21) - DELAY, 0))
    found = step_responses(model := fit.model(), 20)[0, :, :, 0]
    np.testing.assert_allclose(found.mean(1), truth, atol=0.06)
    assert 0 < found[-1].std() < 0.06
    assert model.about["dead_steps"] == DELAY


@pytest.mark.parametrize("law", LAWS)
def test_feedback_alone_is_refused_or_fitted_rightly_and_a_test_signal_is_never_refused(law):
    """The cusp of a controller's law can excite a linear plant."""
    quiet, tested = (fitted(*played(PI(LAWS[law]), signal=n, steps=False)) for n in (0, 1))
    assert not excitation.of(tested).is_blind.any()
    if not excitation.of(quiet).is_blind.all():
        assert law == "square root"
        found = step_responses(quiet.model(), 8)[0, -1, :, 0].mean()
        assert found == pytest.approx(GAIN * (1 - (1 - RATE) ** (8 - DELAY)), rel=0.25)


def test_rounding_is_no_test_signal_and_a_step_test_by_hand_is_one():
    seen, actions, rewards = played(PI(), signal=0, steps=False)
    assert excitation.of(fitted(seen, actions.round(), rewards)).is_blind.all()
    levels = iter(np.repeat([40, 60, 50, 45, 55, 50], 100))
    by_hand = fitted(*played(lambda _: np.array([next(levels)]), 600, 0, steps=False))
    assert not excitation.of(by_hand).is_blind.any()


def test_the_advice_names_only_the_action_that_lacks_a_signal():
    seen, actions, rewards = played(PI())
    fit = fitted(seen, np.hstack([actions, 0 * actions + 30]), rewards)
    text = excitation.advice(fit, excitation.of(fit).is_blind)
    assert "add ±2 to action[1]," in text
    assert "action[0]" not in text


def test_a_coarse_sensor_is_an_output_and_an_error_is_computed():
    seen, actions, rewards = played(PI(lambda error: 0.1 * error), 1_500, 0.3)
    coarse = np.c_[(seen[:, 0] / 3).round() * 3, seen[:, 1:]]
    assert not fitted(coarse, actions, rewards).replayed[0]
    seen, actions, rewards = played(PI(), signal=0)
    with_error = fitted(np.c_[seen, seen[:, 1] - seen[:, 0]], actions, rewards)
    assert (with_error.outputs.tolist(), with_error.setpoints[1]) == ([1, 0, 0, 0], True)
    assert not excitation.of(with_error).is_blind.any()
    found = play(model := with_error.model(), np.array([200]), 100).signals[:, 0, 0]
    level, target, _, error = model.raw(found, slice(4)).T
    np.testing.assert_allclose(error, target - level, atol=1e-3)


@pytest.mark.parametrize(
    "cost",
    [
        lambda error, valve, move: error**2,
        lambda error, valve, move: abs(error) + 0.01 * valve,
        lambda error, valve, move: error**2 + 0.5 * abs(move),
    ],
)
def test_a_usual_cost_is_recovered_far_beyond_the_data(cost):
    seen, actions, _ = played(PI(), 1_500)
    moves = np.diff(actions[:, 0], prepend=actions[0, 0])
    fit = fitted(seen, actions, -cost(seen[1:, 0] - seen[:-1, 1], actions[:, 0], moves))
    model, rows = fit.model(), np.array([[[10, 70, 0, 95], [20, 70, 0, 5.0]]])
    after = model.standard(np.array([[12, 70, 0.0]]), slice(3))
    found = model.reward(model.standard(rows, slice(None)), after)
    np.testing.assert_allclose(found, -cost(-58, 95, 90), 1e-3)
    assert fit.prices_moves == (cost(0, 0, 1) > 0)


def test_another_controller_meets_the_luck_of_the_log():
    model, first = usual().model(), np.array([500])
    again = play(model, first, 50, is_disturbed=True)
    logged = model.arrays["rows"][501:551, None, None, :3]
    np.testing.assert_allclose(
        again.signals, np.broadcast_to(logged, again.signals.shape), atol=1e-3
    )
    brisk, copies = lambda error: 1.2 * error, []

    def acting(readings, _):
        copies.extend(PI(brisk) for _ in readings[len(copies) :])
        return np.array([pi(x) / 50 - 1 for pi, x in zip(copies, readings, strict=True)])

    ours, theirs = returns(model, acting, np.array([0]), np.array([0]), np.array([1_000]))
    np.testing.assert_allclose(theirs, played(PI())[2][:1_000].sum(), 1e-3)
    np.testing.assert_allclose(ours.mean(), played(PI(brisk), 1_000, 0)[2].sum(), 0.05)


def test_the_environment_steps_as_the_model_does_in_numpy():
    model = usual().model()
    env, key = ModelEnv(model), jax.random.key(3)
    state, _ = jax.jit(env.reset)(key)
    _, observation, reward, terminated, _ = jax.jit(env.step)(state, np.float32([70]), key)
    window, (outside, noise) = np.array(state.window), np.array(state.at) + 1
    window[0, 3] = model.standard(70, slice(3, 4))[0]
    outside = np.clip(model.arrays["rows"][outside, :3] + state.shift, *model.arrays["range"])
    after = model.advance(window[None], np.array(outside)[None], int(state.member))
    after += model.arrays["noise"][noise]
    np.testing.assert_allclose(observation, model.raw(after[0], slice(3)), atol=1e-3)
    np.testing.assert_allclose(
        reward, -((observation[0] - model.raw(window, slice(4))[0, 1]) ** 2), 1e-3
    )
    assert not terminated


def episodes(move, count, steps):
    rng, found = np.random.default_rng(0), []
    for _ in range(count):
        frames, actions = [rng.uniform(-0.3, 0.3, 2)], rng.uniform(-1, 1, (steps, 1))
        while len(frames) <= steps and abs(frames[-1][0]) < 2:
            frames.append(move(*frames[-1], actions[len(frames) - 1, 0]))
        taken, frames = actions[: len(frames) - 1], np.array(frames)
        found.append(Recording(frames, taken, -(frames[1:, 0] ** 2), abs(frames[-1, 0]) >= 2))
    return Fit(found, Source().interface(Box(-9, 9, (2,)), Box(-1, 1, (1,))))


@pytest.mark.slow
def test_a_network_is_added_only_to_a_curved_plant_and_needs_no_memory():
    curved = episodes(lambda x, y, u: np.array([0.7 * x + 0.4 * np.sin(3 * y), y / 2 + u]), 10, 80)
    assert (curved.form.network, curved.needs_memory) == (1, False)
    model = curved.trained
    window = model.standard(np.array([[[0.2, 0.5, 0.1]] * 2]), slice(None))
    after = model.raw(model.advance(window[None], np.zeros((1, 2))), slice(2))
    np.testing.assert_allclose(after.mean(0)[0], [0.14 + 0.4 * np.sin(1.5), 0.35], atol=0.02)


def test_a_trip_is_found_on_the_signal_that_causes_it():
    fit = episodes(lambda x, y, u: np.array([1.1 * x + 0.2 * y, y / 2 + u]), 40, 100)
    model = fit.model()
    assert not fit.form.network
    np.testing.assert_allclose(model.raw(model.arrays["ends"], slice(2))[:, 0], [-2, 2], atol=0.05)
    assert np.isinf(model.arrays["ends"][:, 1]).all()
