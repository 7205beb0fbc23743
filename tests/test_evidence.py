"""What `auto` reads off replay, on rows whose structure is known."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import replay
from toys import Toy

from trimtab.adapt.evidence import Evidence
from trimtab.adapt.handover import latest, restaged
from trimtab.adapt.progress import Level, Progress
from trimtab.adapt.spread import harmless_spread
from trimtab.core.types import Transition
from trimtab.nets.focus import Focus
from trimtab.spaces.actions import Bounds


def collected(move, length=50, ticks=1_500, envs=2):
    """Rows of random actions. `move` maps a state [E, 2], actions and the step to the next state
    and the reward. Only the state's first number is observed."""
    rng, rows = np.random.default_rng(0), []
    for tick in range(ticks):
        if not (t := tick % length):
            state = rng.uniform(-1, 1, (envs, 2))
        action = rng.uniform(-1, 1, (envs, 1))
        after, reward = move(state, action[:, 0], t)
        flags = np.zeros(envs, bool), np.full(envs, t == length - 1), np.full(envs, t)
        rows.append((state[:, :1], action, reward, after[:, :1], *flags, np.zeros((envs, 0))))
        state = after
    return Transition(*map(np.array, zip(*rows, strict=True)))


def plain(state, action, t):
    noise = np.random.default_rng([t, *abs(state[:, 0] * 1e9).astype(int)]).normal(size=state.shape)
    return 0.8 * state + 0.3 * action[:, None] + 0.3 * noise, -(state[:, 0] ** 2)


def coasting(state, action, t):
    speed = state[:, 1] + 0.1 * action
    return np.stack([state[:, 0] + 0.1 * speed, speed], 1), -abs(state[:, 0])


def delayed(state, action, t):
    return np.stack([0.5 * state[:, 0] + state[:, 1], action], 1), -abs(state[:, 0])


def due(state, action, t):
    return plain(state, action, t)[0], -action - 20.0 * (t == 49)


def dated(state, action, t):
    return np.full_like(state, t + 1), due(state, action, t)[1]


@pytest.mark.parametrize(
    ("move", "is_hidden", "is_timed"),
    [(plain, False, False), (coasting, True, False), (delayed, True, False), (due, False, True)],
)
def test_the_past_and_the_clock_count_only_where_they_explain_something(move, is_hidden, is_timed):
    evidence = Evidence(collected(move))
    assert evidence.hidden > 0.9 if is_hidden else evidence.hidden < 0.3
    assert evidence.timed > 0.9 if is_timed else evidence.timed < 0.3


def test_an_observed_clock_needs_no_other():
    assert Evidence(collected(dated)).timed == 0


def test_the_pace_is_that_of_the_fastest_number_in_any_units():
    rows = collected(plain)
    change = np.sqrt(np.mean((rows.next_observation - rows.observation) ** 2))
    pair = (np.concatenate([1e4 * x, 0 * x + 7], -1) for x in (rows[0], rows[3]))
    wider = rows._replace(**dict(zip(("observation", "next_observation"), pair, strict=True)))
    assert Evidence(wider).pace == pytest.approx(change / rows.observation.std())


def test_the_drift_sees_a_fine_step_through_a_sensors_noise():
    def creeping(state, action, t):
        return state + 0.01 * action[:, None], action

    rows, rng = collected(creeping, length=100), np.random.default_rng(1)
    noise = rng.normal(0, 0.1, (len(rows.reward) + 1, 2, 1))
    noisy = rows._replace(observation=rows[0] + noise[:-1], next_observation=rows[3] + noise[1:])
    assert Evidence(noisy).drift < 0.08 < Evidence(noisy).pace
    assert Evidence(collected(plain)).drift > 0.3


def test_a_dead_time_of_any_length_is_found():
    rows = collected(plain, length=500)
    assert Evidence(rows._replace(reward=np.roll(rows.action[..., 0], 7, 0))).hidden > 0.9


def earning(rewards, length=200, terminated=False):
    """The progress of one environment with these rewards, whose first episode is the warm-up."""
    position = np.arange(len(rewards))[:, None] % length
    ended = (position == length - 1) & terminated
    rows = Transition((), (), np.array(rewards, float)[:, None], (), ended, ended, position, ())
    first = Level.of(Transition._make(field[:length] for field in rows), length)
    return Progress(rows, first, length)


def test_a_stall_takes_flat_rewards_and_enough_episodes():
    rising = np.linspace(0, 1, 6_000)
    assert not earning(rising).has_stalled
    assert earning(np.minimum(rising, 0.2)).has_stalled
    assert earning(1e6 + 1e3 * np.minimum(rising, 0.2)).has_stalled
    assert not earning(np.minimum(rising, 0.2), length=1_000).has_stalled


def test_attainment_and_greed_go_by_the_gain_over_the_warmup():
    early = np.r_[np.zeros(200), np.tile(np.arange(200) < 40, 29)]
    assert earning(early).attainment == pytest.approx(0.2)
    assert not earning(np.r_[np.zeros(400), np.ones(5_600)], 400).is_greedy
    assert earning(np.r_[np.zeros(400), np.tile(np.arange(400) < 80, 14)], 400).is_greedy
    assert earning(np.r_[np.zeros(200), np.ones(5_800)]).attainment == 1


def test_a_fine_is_feared_if_the_policy_avoids_it_and_earns_less():
    def feared(step_reward, at=20):
        progress = earning(np.full(6_000, step_reward))
        progress.rows.reward[at], progress.rows.terminated[at] = -100, True
        return progress.feared

    assert feared(0.01) == 100
    assert feared(1.0) is None
    assert feared(0.01, at=199) is None  # That is a deadline's price.


@pytest.mark.parametrize(
    ("low", "high", "best", "found"),
    [(-100, 100, 0, ("zero", 0.01)), (0, 200, 100, ("middle", 0.01)), (-2, 2, 0, None)],
)
def test_the_spread_is_found_around_the_better_constant_action(low, high, best, found):
    bounds = Bounds((low,), (high,), (1,), "float32")

    class Played:
        failures = ()

        def __init__(self, actor):
            actions = bounds.decode(actor.act_in(None, range(500)))
            self.mean = np.exp(-((actions - best) ** 2)).mean()

    assert harmless_spread(bounds, Played, at_random=0.01, earned=0.02) == found
    assert harmless_spread(bounds, Played, at_random=1.5, earned=0.02) is None


@pytest.mark.parametrize("centers", [(0.0, -1.0), (0.5, 1.0)])
def test_a_focus_keeps_the_whole_range_and_has_an_inverse(centers):
    focus, outputs = Focus(centers, 0.002), np.linspace([-1, -1], [1, 1], 101, dtype=np.float32)
    actions = focus({}, outputs)
    np.testing.assert_allclose(actions[[0, -1]], outputs[[0, -1]], atol=1e-5)
    np.testing.assert_allclose(focus.inverse(actions), outputs, atol=1e-4)
    assert (np.mean(abs(actions - centers) < 0.02, 0) > 0.35).all()


def test_the_latest_rows_of_a_ring_come_oldest_first():
    ring = Transition(*[np.array([5, 6, 2, 3, 4])] * 8)
    assert latest(ring, 7, 3).reward.tolist() == [4, 5, 6]
    assert latest(ring, 7, 99).reward.tolist() == [2, 3, 4, 5, 6]
    assert latest(ring, 2, 99).reward.tolist() == [5, 6]


def test_restaged_rows_are_those_that_the_stages_would_have_made(train):
    run = train(env=Toy, memory=True, clock=True, envs=2, max_episode_steps=13)
    rows, staged = Transition(**replay(run.path)), run.policy().interface
    pair = (np.delete(x, staged.features, -1) for x in (rows[0], rows[3]))
    bare = rows._replace(**dict(zip(("observation", "next_observation"), pair, strict=True)))
    again = restaged(bare, replace(staged, stages=()), staged)
    np.testing.assert_allclose(again.observation, rows.observation, atol=1e-6)
    np.testing.assert_allclose(again.next_observation, rows.next_observation, atol=1e-6)
    np.testing.assert_array_equal(rows.observation[..., -1], rows.position)
    fewer = restaged(rows, staged, replace(staged, stages=()))
    np.testing.assert_array_equal(fewer.next_observation, bare.next_observation)
