import jax
import numpy as np
import pytest
from helpers import metrics, replay, saved_state
from toys import Aim, Toy

from trimtab.core.types import Clock, Spec
from trimtab.explore.action_noise import ActionNoise
from trimtab.explore.holding import Holding
from trimtab.explore.random_actions import RandomActions


def actions(explorer, clock=None, length=10**9, proposed=0.0):
    """[T, E, A] over one block."""
    draws = jax.device_get(explorer.plan((), {}, jax.random.key(0), clock or Clock(0, 0, 0.0))[1])
    envs, carry, taken = explorer.spec.envs, explorer.start(), []
    for t in range(explorer.block):
        action = np.full((envs, explorer.spec.actions), proposed)
        action, carry = explorer.act(action, carry, draws, t, np.full(envs, t % length))
        taken.append(action)
    return np.array(taken)


def correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


@pytest.mark.parametrize("dt", [1.0, 0.2])
def test_ou_noise_has_the_predicted_variance_and_correlation(dt):
    noise = actions(ActionNoise(Spec(1, 2, envs=200), 1_000, "ou", 0.2, dt=dt))[200:]
    keep = 1 - 0.15 * dt
    assert noise.var() == pytest.approx(0.2**2 * dt / (1 - keep**2), rel=0.04)
    assert correlation(noise[5:], noise[:-5]) == pytest.approx(keep**5, abs=0.02)
    assert abs(correlation(noise[:, 1:], noise[:, :-1])) < 0.03
    assert abs(correlation(noise[..., 0], noise[..., 1])) < 0.03


def test_noise_is_independent_across_steps_environments_and_actions():
    noise = actions(ActionNoise(Spec(1, 3, envs=3), 2_000))
    for axis in range(3):
        assert abs(correlation(noise, np.roll(noise, 1, axis))) < 0.03


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_a_critic_learns_the_applied_action_and_ppo_the_drawn_one(train, algorithm):
    wide = {"initial_std": 3} if algorithm == "ppo" else {"noise": {"scale": 3}}
    largest = abs(saved_state(train(algorithm, Toy, **wide).path, "loop/")["block/action"]).max()
    assert largest > 2 if algorithm == "ppo" else largest == 1


def test_each_environment_takes_each_length_of_hold_in_turn():
    draws = np.arange(8 * 2 * 3).reshape(8, 2, 3)
    for tick, lengths in {0: (1, 2), 8: (2, 4), 24: (8, 1)}.items():
        held = Holding(Spec(1, 3, envs=2), 8, hold=8)(draws, tick)
        for env, length in enumerate(lengths):
            np.testing.assert_array_equal(held[:, env], draws[::length, env].repeat(length, 0))


def test_sac_holds_its_random_actions(train):
    run = train("sac", Toy, envs=1, block=8, warmup=32, steps=40)
    blocks = replay(run.path)["action"][:32].reshape(4, 8, -1)
    assert [len(np.unique(block, axis=0)) for block in blocks] == [8, 4, 2, 1]


def test_ou_noise_starts_afresh_with_each_episode():
    noise = actions(ActionNoise(Spec(1, 2, envs=200), 1_000, "ou", 0.2), length=10)
    assert noise[10::10].std() == pytest.approx(0.2, rel=0.02)
    assert abs(correlation(noise[10::10], noise[9:-1:10])) < 0.03


@pytest.mark.parametrize(("progress", "scale"), [(0.0, 0.4), (0.25, 0.25), (0.9, 0.1)])
def test_gaussian_noise_anneals_and_spreads(progress, scale):
    noise = ActionNoise(Spec(1, 8, envs=2), 1_000, "gaussian", 0.4, 0.1, anneal=0.5, spread=0.75)
    by_env = actions(noise, Clock(0, 0, progress)).std((0, 2))
    assert by_env == pytest.approx([scale, scale / 4], rel=0.03)


def test_random_phases_follow_the_warm_up_at_their_ratio():
    explorer = RandomActions(Spec(1, 1, envs=2), 25, warmup=10, phase=0.3, cycle=20)
    is_random = actions(explorer, proposed=9)[:, 0, 0] != 9
    assert is_random.tolist() == [True] * 5 + ([False] * 7 + [True] * 3) * 2


def test_a_share_of_whole_actions_is_uniform():
    explorer = RandomActions(Spec(1, 2, envs=20), 1_000, 10**6, during_warmup=False, share=0.3)
    taken = actions(explorer, proposed=9)
    assert ((taken == 9).any(-1) == (taken == 9).all(-1)).all()
    assert (taken != 9).mean() == pytest.approx(0.3, abs=0.01)
    assert np.quantile(taken[taken != 9], [0, 0.25, 1]) == pytest.approx([-1, -0.5, 1], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ddpg", "naf"])
def test_parameter_noise_settles_at_its_distance(train, algorithm):
    noise = {"distance": 0.2, "scale": 0.001, "factor": 1.05, "check_every": 4}
    run = train(algorithm, Aim, steps=3_000, log_every=20, parameter_noise=noise)
    distances = [row["parameter_noise_distance"] for row in metrics(run.path)]
    assert distances[1] < 0.05
    assert np.median(distances[50:]) == pytest.approx(0.2, rel=0.2)
    assert not any("norm" in name for name in saved_state(run.path, "agent/explorers/"))


def test_parameter_noise_is_held_for_an_episode_and_differs_by_environment(train):
    run = train(
        "ddpg", Toy, envs=2, warmup=10**6, normalize_observations=False,
        parameter_noise={"distance": 0.2}, noise={"kind": "none"}, random={"during_warmup": False},
    )  # fmt: skip
    by_episode = replay(run.path)["action"][:96].reshape(12, 8, 2)
    assert (by_episode == by_episode[:, :1]).all()
    assert len(np.unique(by_episode)) == 24
