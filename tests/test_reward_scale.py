"""The warning about rewards that are too small or too large to learn from."""

import numpy as np
import pytest
from toy_teams import Game
from toys import Toy

from trimtab.envs.rewards import scale_advice


class Faint(Toy):
    def pay(self, action):
        return 0.01


class FaintGame(Game):
    def pay(self, first, second):
        return 0.01, -0.01


@pytest.mark.parametrize(
    ("rewards", "scale", "remedy"),
    [
        ([0.01, -0.01], 1, "Set reward_scale = 100."),
        ([0.01, -0.01], 100, None),
        ([1_000], 1, "Set reward_scale = 0.001."),
        ([1], 0.001, "Set reward_scale = 1."),
        ([1, *[0] * 9_999], 1, None),
        ([10, *[0.001] * 999], 1, None),
        ([0, 0], 1, None),
    ],
)
def test_sparse_and_rare_rewards_count_in_full(rewards, scale, remedy):
    advice = scale_advice(np.float32(rewards), scale)
    assert (advice and advice[1]) == remedy


@pytest.mark.parametrize(
    ("algorithm", "env", "scale", "warnings"),
    [
        ("td3", Faint, 1, 1),
        ("td3", Faint, 100, 0),
        ("ppo", Faint, 1, 0),
        ("ddpg", FaintGame, 1, 1),
        ("td3", "trimtab/Pendulum-v0", 1e-4, 1),
    ],
)
def test_a_run_warns_once(train, algorithm, env, scale, warnings):
    run = train(algorithm, env, reward_scale=scale, log_every=20)
    assert (run.path / "log.txt").read_text().count("Set reward_scale") == warnings
