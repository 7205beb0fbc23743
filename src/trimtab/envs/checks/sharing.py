"""Whether anything but its seed and its actions decides an episode: chance, or another copy."""

import math
from contextlib import suppress

import numpy as np

from trimtab.core.errors import EpisodeFailure, TrimtabError
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Simulators

STEPS, ROUNDS = 6, 16
FIRST, SECOND = np.array([True, False]), np.array([False, True])


def repeats(simulators: Simulators) -> bool:
    """Whether a seed and the same actions give the same episode, with another in between."""
    trials = Trials(simulators, math.inf)
    with suppress(TrimtabError):
        first, _, again = (trials.play(seed, trials.random(0), STEPS) for seed in (1, 2, 1))
        return first.equals(again)
    return True


def share_state(pair: Simulators) -> bool:
    """Compares the first copy alone with the first while the second is in use."""
    trials = Trials(pair, math.inf)

    def disturb(step: int) -> None:
        with suppress(EpisodeFailure):
            if step % 2 == 0:  # At every other step, so that it need not be watched for an end.
                pair.reset([1], [100 + step])
                pair.step(trials.sent(-trials.random(0)(step)), SECOND)

    for seed in range(3):  # A solver may fail in one.
        with suppress(EpisodeFailure):
            alone, again = (trials.play(seed, trials.random(0), STEPS) for _ in range(2))
            if not alone.equals(again):
                return _follows_the_other(pair, trials)
            try:
                return not alone.equals(trials.play(seed, trials.random(0), STEPS, before=disturb))
            except EpisodeFailure:
                return True
    return False


def _follows_the_other(pair: Simulators, trials: Trials) -> bool:
    """For a simulator that never repeats: does a copy go on from where the other was put?"""
    rounds, steps = [], max(min(STEPS, trials.longest - 1), 1)
    for seed in range(ROUNDS):
        push = trials.constant((-1) ** seed)
        episode = trials.play(seed, push, steps)
        if not episode.ended:
            others = pair.reset([1], [100 + seed])
            assert others is not None
            other = others[0].copy()
            onward = pair.step(trials.sent(push(0)), FIRST).frame[0].copy()
            rounds.append([episode.frames[-1], other, onward])
    if len(rounds) < ROUNDS // 2:
        return False
    left, put, reached = np.array(rounds, float).swapaxes(0, 1)
    # Number by number, as only a part of the state may be shared.
    to_own, to_other = (reached - left) ** 2, (reached - put) ** 2
    mostly = (to_other < to_own).mean(0) > 0.7
    # A wall clock is nearer to any later reading, whoever took it.
    is_one_way = abs(np.sign(put - left).mean(0)) > 0.9
    is_clock = ((put - left) * (reached - put) >= 0).all(0) & is_one_way
    return bool((mostly & ~is_clock & (8 * to_other.sum(0) < to_own.sum(0))).any())
