"""Plays whole episodes: for evaluation, for the checks of a simulator, and for reports."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.envs.episodes import Ending
from trimtab.envs.simulators.base import Outcome, Simulators


class Trajectory(NamedTuple):
    frames: np.ndarray
    """[T + 1, F]"""
    actions: np.ndarray
    """[T, A] as they were sent."""
    rewards: np.ndarray
    terminated: bool
    truncated: bool

    def equals(self, other: "Trajectory") -> bool:
        """As far as both went, since a slow one is cut by the clock."""
        steps = min(len(self.rewards), len(other.rewards))
        same_end = len(self.rewards) == len(other.rewards) or not (self.ended and other.ended)
        return (
            same_end
            and np.array_equal(self.frames[: steps + 1], other.frames[: steps + 1])
            and np.array_equal(self.rewards[:steps], other.rewards[:steps])
        )

    @property
    def ending(self) -> Ending:
        return Ending(len(self.rewards), self.terminated, self.truncated)

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class Played(NamedTuple):
    """A row for each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    unfinished: np.ndarray
    final_info: np.ndarray
    first: Trajectory
    """The first episode, with its steps if they were recorded."""


def play(
    simulators: Simulators,
    seeds: Sequence[int],
    act: Callable[[int, np.ndarray], np.ndarray | None],
    most_steps: int,
    record: bool = False,
) -> Played:
    """An episode for each seed, side by side on as many simulators.

    `act` gets the step's number and observations [E, D], and gives what to send, or None to stop.
    """
    count, used, interface = simulators.count, len(seeds), simulators.description.interface
    started = list(range(used if simulators.independent else count))
    padded = np.minimum(np.arange(count), used - 1)
    first = simulators.reset(started, [seeds[padded[index]] for index in started])
    assert first is not None
    observation, running = interface.first(first[padded]), np.arange(count) < used
    returns, lengths = np.zeros(count), np.zeros(count, int)
    finals = Outcome.empty(count, simulators.description).info
    frames, actions, rewards, ends = [first[0].copy()], [], [], (False, False)
    for step in range(most_steps):
        if not running.any() or (sent := act(step, observation)) is None:
            break
        outcome = simulators.step(sent, running)
        np.copyto(observation, interface.push(observation, outcome.frame), where=running[:, None])
        np.add(returns, outcome.reward, out=returns, where=running)
        np.copyto(finals, outcome.info, where=running[:, None])
        if record and running[0]:
            frames.append(outcome.frame[0].copy())
            actions.append(sent[0].copy())
            rewards.append(float(outcome.reward[0]))
            ends = bool(outcome.terminated[0]), bool(outcome.truncated[0])
        lengths += running
        running &= ~(outcome.terminated | outcome.truncated)
    trajectory = Trajectory(np.array(frames), np.array(actions), np.array(rewards), *ends)
    return Played(returns[:used], lengths[:used], running[:used], finals[:used], trajectory)
