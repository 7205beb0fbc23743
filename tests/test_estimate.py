"""When an offline run has no estimate to give."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from gymnasium.spaces import Box

from trimtab.assembly.offline import NO_TEST_SIGNAL, doubt_about, held_out
from trimtab.envs.source import Source
from trimtab.monitor.estimate import Estimator
from trimtab.store.datasets.recordings import Recording

INTERFACE = Source(None).interface(Box(-9, 9, (2,)), Box(-1, 1, (1,)))
LAWS = {
    "PI": lambda error, total, level, last: 2 * error + 0.2 * total,
    "saturating": lambda error, total, level, last: 9 * error + total,
    "scheduled": lambda error, total, level, last: (1 + 6 * level**2) * error + 0.2 * total,
    "square root": lambda error, total, level, last: np.sign(error) * abs(error) ** 0.5,
    "relay": lambda error, total, level, last: np.sign(error) if abs(error) > 0.1 else last,
    "dead band": lambda error, total, level, last: 3 * error * (abs(error) > 0.05),
    "table": lambda error, total, level, last: 0.6 * np.sin(9 * error) + 0.3 * np.cos(5 * level),
}


@cache
def logged(law, signal, episodes=30):
    """A lag with a noisy sensor, under a controller to whose action a test signal is added."""
    rng, found = np.random.default_rng(0), []
    for _ in range(episodes):
        (level, target), total, action = rng.uniform(-0.6, 0.6, 2), 0.0, 0.0
        frames, actions = [], []
        for _ in range(101):
            seen = level + 0.03 * rng.normal()
            total = np.clip(total + target - seen, -4, 4)
            wanted = LAWS[law](target - seen, total, seen, action)
            action = float(np.clip(wanted + signal * rng.normal(), -1, 1))
            frames.append([seen, target])
            actions.append([action])
            level += 0.1 * (action - level)
        frames = np.float32(frames)
        rewards = -(np.diff(frames[1:])[:, 0] ** 2)
        found.append(Recording(frames, np.float32(actions[:-1]), rewards, False))
    return found


def doubt(recordings, interface=INTERFACE):
    return doubt_about(*held_out(recordings), interface)


@pytest.mark.parametrize("law", LAWS)
def test_a_test_signal_is_missed_under_any_controller_and_only_if_there_is_none(law):
    assert doubt(logged(law, 0)) == NO_TEST_SIGNAL
    assert doubt(logged(law, 0.05)) != NO_TEST_SIGNAL


def test_each_action_needs_a_test_signal():
    pairs = zip(logged("PI", 0), logged("PI", 0.3), strict=True)
    both = [a._replace(actions=np.hstack([a.actions, b.actions])) for a, b in pairs]
    interface = Source(None).interface(Box(-9, 9, (2,)), Box(-1, 1, (2,)))
    assert doubt(both, interface) == NO_TEST_SIGNAL


@pytest.mark.parametrize("signal", [0, 0.3])
def test_what_a_fit_misses_of_a_network_is_not_taken_for_a_test_signal(signal):
    rng = np.random.default_rng(0)
    frames = (rng.normal(size=(30, 201, 6)) @ rng.normal(size=(6, 12))) / 3
    hidden = np.maximum(frames[:, :-1] @ rng.normal(size=(12, 32)) / 3, 0)
    actions = np.tanh(hidden @ rng.normal(size=(32, 2)) / 8) + signal * rng.normal(
        size=(30, 200, 2)
    )
    episodes = [
        Recording(*each, np.zeros(200), False) for each in zip(frames, actions, strict=True)
    ]
    interface = Source(None).interface(Box(-9, 9, (12,)), Box(-1, 1, (2,)))
    assert bool(doubt(episodes, interface)) == (not signal)


def test_a_short_log_and_a_hidden_integral_give_no_estimate():
    assert doubt(logged("square root", 0.1)) == ""
    assert "too few" in doubt(logged("square root", 0.1)[:10])
    rng, drifting = np.random.default_rng(0), []
    for each in logged("square root", 0.1):
        integral = 0.03 * rng.normal(size=(100, 1)).cumsum(0) + rng.uniform(-1, 1)
        drifting.append(each._replace(actions=(each.actions + integral) / 3))
    assert "--memory" in doubt(drifting)


@dataclass
class Constant:
    """A policy that always gives 1."""

    about: dict

    def act_in(self, interface, stacked):
        return np.ones((len(stacked), 1))


@pytest.mark.parametrize(
    ("updates", "slope", "expected"),
    [(2_000, 0.25, -7.5), (1_999, 0.25, "needs 2,000 updates"), (2_000, 5, "promises more")],
)
def test_no_figure_comes_from_a_barely_trained_critic_or_from_the_cap(updates, slope, expected):
    rewards = np.tile([0.0, -2], 5)
    episodes = [Recording(np.zeros((11, 2)), np.zeros((10, 1)), rewards, False)]
    estimator = Estimator(lambda state, x, action: slope * action[:, 0], INTERFACE, episodes, "")
    estimate = estimator(Constant({"step": updates}), None)
    assert (estimate.logged_return, estimate.stray) == (-10, 0.5)
    if isinstance(expected, str):
        assert estimate.estimated_return is None
        assert expected in str(estimate)
    else:
        assert estimate.estimated_return == expected
