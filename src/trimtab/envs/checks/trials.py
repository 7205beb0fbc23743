"""Plays an environment under fixed rules, and keeps all that it returns."""

import math
import time
from collections.abc import Callable

import numpy as np

from trimtab.envs.playing import Trajectory, play
from trimtab.envs.simulators.base import Simulators
from trimtab.spaces.actions import Choices

Rule = Callable[[int], np.ndarray]
"""The action [A] in [-1, 1] units for each step."""


class Trials:
    def __init__(self, simulators: Simulators, seconds: float = math.inf) -> None:
        self._simulators, self.seconds = simulators, seconds
        self.interface = simulators.description.interface
        self.longest = 0
        """The most steps that an episode has taken."""
        self.size = self.interface.bounds.sent_size
        # For each number that is sent, how many listed actions it picks among, or 0.
        self._counts = np.array([
            agent.bounds.count if isinstance(agent.bounds, Choices) else 0
            for agent in self.interface.each
            for _ in range(agent.bounds.sent_size)
        ])  # fmt: skip
        self._most_steps = min(max(2**25 // self.interface.frame_size, 50), 20_000)

    def random(self, seed: int) -> Rule:
        rng = np.random.default_rng(seed)
        return lambda step: rng.uniform(-1, 1, self.size)

    def constant(self, value: float) -> Rule:
        return lambda step: np.full(self.size, value)

    def several(self, rule: Callable[[int], Rule]) -> list[Trajectory]:
        """Play as many episodes as fit in the time: at least one, and at most 20."""
        deadline, episodes = time.perf_counter() + self.seconds, list[Trajectory]()
        while len(episodes) < 20 and (left := deadline - time.perf_counter()) > 0:
            episodes.append(self.play(len(episodes), rule(len(episodes)), seconds=left))
            if sum(len(each.rewards) for each in episodes) >= self._most_steps:
                break
        return episodes

    def sent(self, unit: np.ndarray) -> np.ndarray:
        """Turn an action [A] in [-1, 1] units into what all simulators are sent [E, A]."""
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
        """Play an episode on the first simulator. `before` is called ahead of each step."""
        deadline = time.perf_counter() + (seconds or self.seconds / 4)

        def act(step: int, _: np.ndarray) -> np.ndarray | None:
            if step and time.perf_counter() > deadline:
                return None
            before(step)
            return self.sent(rule(step))

        episode = play(self._simulators, [seed], act, steps or self._most_steps, record=True).first
        self.longest = max(self.longest, len(episode.rewards))
        return episode
