"""Rewards in any units: the arithmetic, and whole runs."""

import jax
import numpy as np
import pytest
from helpers import metrics
from safetensors.numpy import load_file
from toy_teams import Chase, Game
from toys import Reach, Slide, Toy, box

import trimtab
from trimtab.agent.reward_statistics import LARGEST, RewardStatistics
from trimtab.envs.checks.reward_size import scale_advice
from trimtab.report.rollouts import roll_out

DISCOUNT = 0.99
merge = jax.jit(RewardStatistics.merge, static_argnums=5)


def statistics_of(rewards, terminated=False, block=32):
    state, rewards = RewardStatistics.empty(), np.float32(rewards)
    terminated = np.broadcast_to(terminated, rewards.shape)
    for at in range(0, len(rewards), block):
        rows = rewards[at : at + block], terminated[at : at + block]
        state = merge(state, *rows, np.zeros(block, bool), np.ones(block, bool), DISCOUNT)
    return state


def learned(state, rewards, terminated=False):
    return np.array(state.standardized(jax.numpy.float32(rewards), terminated, False))


def noise(count=6_400):
    return np.random.default_rng(0).normal(size=count)


def test_values_change_by_one_offset_and_one_scale_whether_episodes_end_or_not():
    ends = np.arange(6_400) % 37 == 36
    rewards = 5 + noise() - 20 * ends
    state = statistics_of(rewards, ends)
    seen = learned(state, rewards, ends)
    assert seen.mean() == pytest.approx(0, abs=0.1)
    assert abs(seen).mean() == pytest.approx(1, abs=0.1)
    for start in 0, 20, 36:
        weights = DISCOUNT ** np.arange(37 - start)
        value = state.offsets[2] + state.scale * (seen[start:37] @ weights)
        assert value == pytest.approx(rewards[start:37] @ weights, rel=1e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e4), (1e3, -1e6)])
def test_a_learner_gets_the_same_rewards_in_any_units(scale, offset):
    other = scale * noise() + offset
    wanted = learned(statistics_of(noise()), noise())
    np.testing.assert_allclose(learned(statistics_of(other), other), wanted, atol=0.01)


@pytest.mark.parametrize("block", [1, 32, 1_600])
@pytest.mark.parametrize("at", [0, 5, 1_000, 1_599])
def test_one_huge_reward_changes_little(block, at):
    rewards = noise(1_600)
    rewards[at] = 1e6
    state = statistics_of(rewards, block=block)
    assert learned(state, noise()).std() == pytest.approx(1.25, rel=0.2)
    assert 10 < learned(state, 1e6) < 50


@pytest.mark.parametrize("clutter", [0, 0.01])
def test_a_sparse_prize_counts_in_full(clutter):
    rewards = clutter * noise()
    rewards[[500, 700, 900]] = 5
    state = statistics_of(rewards)
    assert state.scale * (learned(state, 5) - learned(state, 0)) == pytest.approx(5)
    assert learned(state, 5) <= LARGEST * 1.001


def test_the_first_prize_at_an_end_counts_in_full():
    ends = np.arange(6_400) == 5_000
    state = statistics_of(100 * ends - 0.1 * np.tanh(noise()) ** 2, ends)
    assert state.offsets[2] + state.scale * learned(state, 100, True) == pytest.approx(100)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("at_an_end", [False, True])
def test_huge_rewards_that_keep_coming_keep_their_order(sign, at_an_end):
    due = np.arange(6_400) % 200 == 199
    state = statistics_of(noise() * 0.1 + due * sign * (5e4 + 1e3 * noise()), due & at_an_end)
    gap = state.scale * (
        learned(state, sign * 5e4, at_an_end) - learned(state, sign * 4.9e4, at_an_end)
    )
    assert sign * gap == pytest.approx(1e3, rel=0.01) if at_an_end else sign * gap > 0.5


def test_the_scale_follows_costs_that_fall():
    costs = noise(32_000) ** 2 * np.where(np.arange(32_000) < 1_600, 1e4, 1)
    state = statistics_of(-costs)
    assert 0.5 < state.scale < 2
    assert -LARGEST <= learned(state, -1e4) < learned(state, -5)


class Scaled(Chase):
    def __init__(self, scale):
        super().__init__(length=3)
        self.scale = scale

    def pay(self, first, second):
        return [self.scale * float(each) for each in super().pay(first, second)]


class ScaledReach(Reach):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def compute_reward(self, achieved, desired, info):
        return self.scale * super().compute_reward(achieved, desired, info)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        *((name, Slide, {}) for name in ("td3", "ddpg", "sac", "naf", "ppo")),
        ("wolpertinger", Slide, {"grid": 50}),
        ("sac", Slide, {"preset": "large", "envs": 2, "updates_per_step": 1}),
        ("td3", ScaledReach, {"hindsight": {"kind": "future"}}),
        *((name, Scaled, {"updates_per_step": 0.5}) for name in ("maddpg", "matd3")),
    ],
)
def test_a_power_of_two_changes_no_bit_and_logs_keep_the_units(train, algorithm, env, settings):
    small, large = (
        train(algorithm, env, f"{n}", env_kwargs={"scale": 2.0**n}, **settings).path
        for n in (-30, 20)
    )
    ours, theirs = (load_file(path / "policy.safetensors") for path in (small, large))
    assert all((ours[name] == theirs[name]).all() for name in ours)
    before, after = metrics(small)[-1], metrics(large)[-1]
    assert after["updates"] > 0
    powers = (
        {"eval_return": 1} if algorithm == "ppo" else {"q": 1, "actor_loss": 1, "critic_loss": 2}
    )
    has_atoms = algorithm in ("sac", "td3")
    for name, power in powers.items():  # A cross-entropy has no unit.
        if name in before and not (has_atoms and name == "critic_loss"):
            assert after[name] == pytest.approx(before[name] * 2.0 ** (50 * power), rel=1e-5)


class Leave(Toy):
    """The higher the action, the likelier an end with `prize`. Staying pays `wage`, for ever."""

    def __init__(self, wage, prize):
        super().__init__(length=20)
        self.wage, self.prize = wage, prize

    def step(self, action):
        self.t += 1
        leaves = bool(action[0] > self.np_random.uniform(-0.8, 0.8))
        return self.observe(), self.prize if leaves else self.wage, leaves, self.t == 20, {}


@pytest.mark.slow
@pytest.mark.parametrize(("wage", "prize", "best"), [(1e3, 3e3, 5e3), (-1e3, -3e3, -3e3)])
@pytest.mark.parametrize("more", [{}, {"atoms": 51, "value_range": [-1e4, 1e4]}])
def test_with_terminations_an_offset_keeps_its_meaning(wage, prize, best, more):
    run = trimtab.train(
        "td3", Leave, env_kwargs={"wage": wage, "prize": prize}, steps=2_000, discount=0.8,
        n_step=1, quiet=True, **more,
    )  # fmt: skip
    assert (run.policy()([0])[0] > 0) == (best == prize)
    assert roll_out(run.path, run.policy()).predicted == pytest.approx(best, rel=0.05)


def test_a_value_range_is_in_the_users_units(train):
    run = train(
        env=Slide, env_kwargs={"offset": 1e3}, value_range=[0, 1_900], discount=0.5, steps=1_000,
        learning_rate=0.03,
    )  # fmt: skip
    assert metrics(run.path)[-1]["q"] < 1_990  # Unclipped, it would be 1,999.


def test_an_agent_standardizes_too():
    actions = []
    for scale in 1, 2**20:
        agent = trimtab.Agent("sac", box(1), box(1), hidden=[8], warmup=10, batch_size=8)
        for step in range(40):
            action = agent.act([step % 3])
            agent.observe([(step + 1) % 3], scale * float(action[0]), False, False)
            agent.learn()
        actions.append(agent.policy()([1]))
    assert actions[0] == actions[1]


class Spike(Slide):
    def pay(self):
        return 1e6 if self.total == 300 else super().pay()


@pytest.mark.slow
def test_learning_goes_on_after_a_huge_reward_and_the_log_says_so():
    run = trimtab.train("ddpg", Spike, steps=3_000, quiet=True)
    assert run.evaluate(env=Slide).mean > -2.5
    assert (run.path / "log.txt").read_text().count("A reward of 1e+06") == 1


class Faint(Toy):
    def pay(self, action):
        return 0.01


class FaintGame(Game):
    def pay(self, first, second):
        return 0.01, -0.01


@pytest.mark.parametrize(
    ("rewards", "scale", "remedy"),
    [
        ([0.01, -0.01], 1, "reward_scale = 100,"),
        ([0.01, -0.01], 100, None),
        ([1_000], 1, "reward_scale = 0.001,"),
        ([1, *[0] * 9_999], 1, None),
        ([0, 0], 1, None),
    ],
)
def test_the_advice_counts_sparse_rewards_in_full(rewards, scale, remedy):
    advice = scale_advice(np.float32(rewards), scale)
    assert remedy in advice[1] if remedy else advice is None


@pytest.mark.parametrize(
    ("algorithm", "env", "preset", "warnings"),
    [("td3", Faint, "paper", 1), ("td3", Faint, "fast", 0), ("ddpg", FaintGame, "paper", 1)],
)
def test_only_rewards_that_are_taken_as_given_draw_advice(train, algorithm, env, preset, warnings):
    run = train(algorithm, env, preset=preset, log_every=20)
    assert (run.path / "log.txt").read_text().count("reward_scale") == warnings
