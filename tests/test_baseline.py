"""A user's controller begins each episode with no past, or is refused."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
from toys import box

import trimtab
from trimtab.policy.baseline import Baseline
from trimtab.spaces.actions import Bounds

BOUNDS = Bounds((-100.0,), (100.0,), (1,), "float64")
EPISODE = [[0.0], [0.0], [3.0], [1.0], [-3.0], [0.5], [2.5], [-1.0], [0.2]]
TOTAL = [0.0]


class Integrator:
    total = 0.0

    def __call__(self, observation):
        self.total += observation[0] + 1
        return [self.total]


class Resettable(Integrator):
    def reset(self):
        self.total = 0.0


class Thermostat:
    is_on = False

    def __call__(self, observation):
        self.is_on = observation[0] < -2 or (self.is_on and observation[0] < 2)
        return [float(self.is_on)]


def with_a_global(observation, gain=1.0):
    TOTAL[0] += gain * observation[0] + 1e-3
    return [TOTAL[0]]


def wrapped(controller):
    return lambda observation: controller(observation)


def noisy(controller):
    rng = np.random.default_rng(0)
    return lambda observation: controller(observation) + rng.normal(size=1)


def play(given, is_shared=True, copies=2):
    """Actions [episodes, steps, copies] of copies that run side by side."""
    baselines, actions = [Baseline(given, BOUNDS, is_shared) for _ in range(copies)], []
    for _ in range(3):
        for each in baselines:
            each.reset()
        actions.append([[100 * each(seen)[0] for each in baselines] for seen in EPISODE])
    return np.array(actions)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: wrapped(Resettable()),
        lambda: wrapped(Resettable().__call__),
        lambda: wrapped(Thermostat()),
        lambda: noisy(Integrator()),
        lambda: with_a_global,
        lambda: partial(with_a_global, gain=2.0),
        lambda: lambda: with_a_global,
        lambda: lambda observation, pid=Integrator(): pid(observation),  # noqa: B008
        lambda: (lambda pid: lambda *seen: pid(*seen))(Integrator()),
    ],
)
def test_a_state_that_cannot_be_reset_is_refused(make, is_shared):
    with pytest.raises(trimtab.UsageError, match=r"keeps a state.*baseline=pid"):
        play(make(), is_shared, copies=1)


def test_copies_may_not_share_a_controller_that_can_be_reset():
    pid = Resettable()
    assert (play(lambda: pid, copies=1) == play(Resettable, copies=1)).all()
    with pytest.raises(trimtab.UsageError, match="would share the state"):
        play(lambda: pid)


@pytest.mark.parametrize(
    "given",
    [
        Integrator,
        Integrator(),
        Resettable(),
        Resettable().__call__,
        partial(Integrator),
        partial(Resettable().__call__),
        partial(Integrator.__call__, Integrator()),
        lambda: wrapped(Integrator()),
    ],
)
def test_a_state_that_can_be_copied_or_reset_starts_afresh(given):
    right = np.cumsum(np.add(EPISODE, 1), 0)
    np.testing.assert_allclose(play(given), np.broadcast_to(right, (3, len(EPISODE), 2)), 1e-5)


def test_a_function_may_count_its_calls_and_draw_random_numbers():
    calls, space = itertools.count(), box(1)

    def counting(observation=(0.0,)):
        next(calls)
        return observation

    np.testing.assert_allclose(play(counting)[2], np.tile(EPISODE, 2), 1e-5)
    draws = np.random.default_rng(0).normal(size=3 * len(EPISODE))
    np.testing.assert_allclose(play(noisy(lambda _: 0), copies=1).ravel(), draws, 1e-5)
    for given in (
        lambda _: space.sample(),
        lambda: wrapped(partial(lambda rng, _: rng.normal(size=1), np.random.default_rng())),
        lambda _: [np.random.normal()],
        lambda _: [random.gauss(0, 1)],
    ):
        assert len(np.unique(play(given))) > 40
