"""Tests whether chance or another copy decides an episode, beside its seed and its actions."""

from contextlib import suppress
from enum import IntEnum
from functools import partial

import numpy as np

from trimtab.core.errors import EpisodeFailure, TrimtabError
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Simulators

STEPS, ROUNDS, PUSHES = 6, 16, 14
TRIES = 3
"""Box2D's episodes now and then depend a little on earlier ones, so one difference is no proof."""
FIRST, SECOND = np.array([True, False]), np.array([False, True])


class Sharing(IntEnum):
    """The evidence that two copies share state."""

    UNSEEN = 0
    SUSPECTED = 1
    """By statistics, which can be wrong."""
    SHOWN = 2
    """An episode that otherwise repeats exactly changed whenever the other copy was used."""


def repeats(simulators: Simulators, tries: int = TRIES) -> bool:
    """Tell whether a seed and the same actions repeat an episode, with another in between."""
    trials = Trials(simulators)
    with suppress(TrimtabError):
        played = [trials.play(1, trials.random(0), STEPS)]
        for between in range(2, 2 + tries):
            _, again = (trials.play(seed, trials.random(0), STEPS) for seed in (between, 1))
            if any(map(again.equals, played)):
                return True
            played.append(again)
        return False
    return True


def share_state(pair: Simulators) -> Sharing:
    """Compare the first copy alone with the first while the second is in use."""
    trials = Trials(pair)

    def disturb(step: int) -> None:
        with suppress(EpisodeFailure):
            if step % 2 == 0:  # At every other step, so that it need not be watched for an end.
                pair.reset([1], [100 + step])
                pair.step(trials.sent(-trials.random(0)(step)), SECOND)

    for seed in range(3):  # A solver may fail in one.
        with suppress(EpisodeFailure):
            alone = trials.play(seed, trials.random(0), STEPS)
            for _ in range(TRIES):
                if not alone.equals(trials.play(seed, trials.random(0), STEPS)):
                    return Sharing(_feels_pushes(pair, trials) or _feels_resets(pair, trials))
                with suppress(EpisodeFailure):
                    if alone.equals(trials.play(seed, trials.random(0), STEPS, before=disturb)):
                        return Sharing.UNSEEN
            return Sharing.SHOWN
    return Sharing.UNSEEN


def _feels_pushes(pair: Simulators, trials: Trials) -> bool:
    """Tell whether a number of the first copy moves with the second's action in every round.

    The actions come in a random order, so chance does that to one number in 20 million.
    """

    def push(side: int, _: int) -> None:
        for _ in range(STEPS // 2):
            outcome = pair.step(trials.sent(trials.constant(side)(0)), SECOND)
            if outcome.terminated[1] or outcome.truncated[1]:
                break

    moves: dict[int, list[np.ndarray]] = {-1: [], 1: []}
    for seed, side in enumerate(np.random.default_rng(0).permutation([-1, 1] * PUSHES).tolist()):
        with suppress(EpisodeFailure):
            pair.reset([1], [100 + seed])
            frames = trials.play(seed, trials.constant(0), 1, before=partial(push, side)).frames
            moves[side].append(frames[1].astype(float) - frames[0])
        down, up = map(np.array, moves.values())
        if len(down) and len(up) and not any((down.max(0) < up.min(0)) | (up.max(0) < down.min(0))):
            return False
    return min(map(len, moves.values())) > PUSHES - 3


def _feels_resets(pair: Simulators, trials: Trials) -> bool:
    """Tell whether the first copy goes on from where a reset has put the second."""
    if not (suspects := _jumps(pair, trials, interrupts=True)).any():
        return False
    # A number that jumps there by itself, as a touch sensor's does, says nothing.
    return bool((suspects & ~_jumps(pair, trials, interrupts=False, share=0.4, margin=0)).any())


def _jumps(
    pair: Simulators, trials: Trials, interrupts: bool, share: float = 0.7, margin: float = 8
) -> np.ndarray:
    """Mark [F] the numbers of the first copy that land nearer the second's start than their past.

    The second is reset just before that step if it `interrupts`, and otherwise after it.
    """
    rounds, steps = [], max(min(STEPS, trials.longest - 1), 1)

    def reset_other(seed: int) -> np.ndarray:
        return np.array(pair.reset([1], [100 + seed]))[0]

    for seed in range(ROUNDS):
        push = trials.constant((-1) ** seed)
        with suppress(EpisodeFailure):
            if not (episode := trials.play(seed, push, steps)).ended:
                other = reset_other(seed) if interrupts else None
                onward = pair.step(trials.sent(push(0)), FIRST).frame[0].copy()
                other = reset_other(seed) if other is None else other
                rounds.append([episode.frames[-1], other, onward])
    if len(rounds) < ROUNDS // 2:
        return np.zeros(trials.interface.reading_size, bool)
    left, put, reached = np.array(rounds, float).swapaxes(0, 1)
    # Number by number, as only a part of the state may be shared.
    to_own, to_other = (reached - left) ** 2, (reached - put) ** 2
    mostly = (to_other < to_own).mean(0) > share
    # A wall clock is nearer to any later reading, whoever took it.
    is_one_way = abs(np.sign(put - left).mean(0)) > 0.9
    is_clock = ((put - left) * (reached - put) >= 0).all(0) & is_one_way
    return np.asarray(mostly & ~is_clock & (margin * to_other.sum(0) < to_own.sum(0)))
