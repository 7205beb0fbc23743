"""Plays an environment under fixed rules, and keeps all that it returns."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trimtab.envs.episodes import Ending
from trimtab.envs.simulators.base import Simulators
from trimtab.spaces.actions import Choices

Rule = Callable[[int], np.ndarray]
"""The action [A] in [-1, 1] units for each step."""


class Trajectory(NamedTuple):
    frames: np.ndarray
    """[T + 1, F]"""
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    seconds: float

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


class Trials:
    def __init__(self, simulators: Simulators, seconds: float) -> None:
        self._simulators, self.seconds = simulators, seconds
        self.interface = simulators.description.interface
        self.longest = 0
        """The most steps that an episode has taken."""
        self.size = self.interface.bounds.sent_size
        # For each number that is sent, how many listed actions it picks among, or 0.
        self._counts = np.array([
            own.bounds.count if isinstance(own.bounds, Choices) else 0
            for own in self.interface.each
            for _ in range(own.bounds.sent_size)
        ])  # fmt: skip
        self._most_steps = min(max(2**25 // self.interface.frame_size, 50), 20_000)

    def random(self, seed: int) -> Rule:
        rng = np.random.default_rng(seed)
        return lambda step: rng.uniform(-1, 1, self.size)

    def constant(self, value: float) -> Rule:
        return lambda step: np.full(self.size, value)

    def several(self, rule: Callable[[int], Rule], most: int = 20) -> list[Trajectory]:
        """As many episodes as fit in the time, and at least one."""
        deadline, episodes = time.perf_counter() + self.seconds, list[Trajectory]()
        while len(episodes) < most and (left := deadline - time.perf_counter()) > 0:
            episodes.append(self.play(len(episodes), rule(len(episodes)), seconds=left))
            if sum(len(each.rewards) for each in episodes) >= self._most_steps:
                break
        return episodes

    def sent(self, unit: np.ndarray) -> np.ndarray:
        """An action [A] in [-1, 1] units, as every simulator is to be sent it [E, A]."""
        number = np.minimum((unit + 1) / 2 * self._counts // 1, self._counts - 1)
        sent = np.where(self._counts, number, unit).astype(np.float32)
        return np.tile(sent, (self._simulators.count, 1))

    def play(
        self,
        seed: int,
        rule: Rule,
        steps: int = 0,
        seconds: float = 0,
        before: Callable[[int], None] = lambda step: None,
    ) -> Trajectory:
        """An episode of the first simulator. `before` is called ahead of each step."""
        simulators, began = self._simulators, time.perf_counter()
        used = 1 if simulators.independent else simulators.count
        first = simulators.reset(list(range(used)), [seed + n for n in range(used)])
        assert first is not None
        frames, rewards, ends = [first[0].copy()], list[float](), (False, False)
        while not any(ends) and len(rewards) < (steps or self._most_steps):
            before(len(rewards))
            running = np.arange(simulators.count) < used
            outcome = simulators.step(self.sent(rule(len(rewards))), running)
            frames.append(outcome.frame[0].copy())
            rewards.append(float(outcome.reward[0]))
            ends = bool(outcome.terminated[0]), bool(outcome.truncated[0])
            if time.perf_counter() - began > (seconds or self.seconds / 4):
                break
        self.longest = max(self.longest, len(rewards))
        return Trajectory(np.array(frames), np.array(rewards), *ends, time.perf_counter() - began)
