import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.linalg import solve_discrete_are

from trimtab.envs.tasks import TASKS, double_link
from trimtab.envs.tasks import linear_quadratic as lq


@pytest.mark.filterwarnings("ignore:.*(symmetric|WARN)")
@pytest.mark.parametrize("name", TASKS)
def test_tasks_follow_gymnasium_render_and_agree_in_jax(name):
    env = gymnasium.make(name, render_mode="rgb_array").unwrapped
    check_env(env)
    env.reset(seed=0)
    env.action_space.seed(0)
    first, advance = env.render(), jax.jit(env.task.advance)
    for _ in range(20):
        action = env.action_space.sample()
        in_jax = advance(env.state, action)
        _, reward, terminated, _, _ = env.step(action)
        for ours, theirs in zip(in_jax, (env.state, reward, terminated), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    assert (env.render() != first).any()


def test_the_pendulum_is_gymnasiums_step_by_step():
    theirs, task = gymnasium.make("Pendulum-v1").unwrapped, TASKS["trimtab/Pendulum-v0"]()
    theirs.reset(seed=0)
    advance = jax.jit(task.advance)
    for action in np.random.default_rng(0).uniform(-1, 2, (400, 1)).astype(np.float32):
        state, reward, _ = advance(np.float32(theirs.state), action)
        observation, expected, *_ = theirs.step(action)
        np.testing.assert_allclose(task.observe(np.array(state)), observation, atol=1e-4)
        assert reward == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("push", [0, 1])
def test_the_cart_pole_is_gymnasiums_at_full_force(push):
    theirs = gymnasium.make("CartPole-v1").unwrapped
    ours = gymnasium.make("trimtab/CartPoleContinuous-v0").unwrapped
    ours.state, ended = theirs.reset(seed=0)[0], False
    while not ended:
        observation, reward, ended, _, _ = theirs.step(push)
        result = ours.step(np.array([20 * push - 10]))
        np.testing.assert_allclose(result[0], observation, atol=1e-5)
        assert result[1:3] == (reward, ended)


def test_the_linear_system_is_unstable_and_its_gain_solves_riccati():
    a, b = 0.99**0.5 * lq.DYNAMICS.astype(float), 0.99**0.5 * lq.CONTROL.astype(float)
    p = solve_discrete_are(a, b, lq.STATE_COST, lq.ACTION_COST)
    gain = np.linalg.solve(lq.ACTION_COST + b.T @ p @ b, b.T @ p @ a)
    np.testing.assert_allclose(lq.LinearQuadratic().optimal_gain(0.99), gain, atol=1e-5)
    radii = [max(abs(np.linalg.eigvals(m))) for m in (lq.DYNAMICS - lq.CONTROL @ gain, lq.DYNAMICS)]
    assert radii[0] < 1 < radii[1]


def test_the_double_link_keeps_its_energy_without_friction(monkeypatch):
    monkeypatch.setattr(double_link, "SUBSTEPS", 200)

    def energy(state):
        (a, b), (da, db) = state[:2], state[2:4]
        motion = 0.125 * (da**2 + db**2 / 2 + da * db * np.cos(a - b))
        return motion - 0.25 * 9.81 * (2 * np.cos(a) + np.cos(b))

    task, state = double_link.DoubleLink(damping=0), np.array([1.5, 2.5, 0, 0, 0])
    before = energy(state)
    for _ in range(15):
        state = task.advance(state, np.zeros(2))[0]
        assert energy(state) == pytest.approx(before, abs=0.05)
    assert abs(state[0] - 1.5) > 1


def test_the_double_link_cannot_be_lifted_and_succeeds_after_100_steps_up():
    task = double_link.DoubleLink()
    for signs in [1, 1], [1, -1], [1, 0], [0, 1]:
        state = np.zeros(5)
        for _ in range(300):
            state = task.advance(state, np.multiply(signs, task.action_limit))[0]
            assert np.cos(state[:2]).sum() > 0  # The tip stays below the shoulder.
    for steps_up, angle, success in (98, np.pi, False), (99, np.pi, True), (150, 2.6, False):
        state = task.advance(np.array([angle, angle, 0, 0, steps_up]), np.zeros(2))[0]
        assert task.info(state)["is_success"] == success
