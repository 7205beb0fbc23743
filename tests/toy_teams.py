"""Small PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from toys import box


class Shifts(ParallelEnv):
    """Agent n works from step start to stop, sees (n, step, episode), and is paid 10n + step.

    `worker_0` terminates, and the others are truncated.
    """

    SHIFTS = {"worker_0": (0, 2), "worker_1": (0, 6), "worker_2": (3, 6), "boss": (1, 4)}  # noqa: RUF012
    possible_agents = tuple(SHIFTS)

    def observation_space(self, agent):
        return spaces.Dict({"note": box(3, np.inf)}) if agent == "boss" else box(3, np.inf)

    def action_space(self, agent):
        return spaces.Box(2, 5, (2,)) if agent == "boss" else box(1)

    def reset(self, seed=None, options=None):
        self.t, self.episode = 0, seed % 1000
        self.agents = self.at_work()
        return self.observe(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(name).contains(own) for name, own in actions.items())
        self.t += 1
        self.agents = self.at_work()
        left = {name: name not in self.agents for name in actions}
        return (
            self.observe({*actions, *self.agents}),
            {name: 10 * self.possible_agents.index(name) + self.t for name in actions},
            {name: gone and name == "worker_0" for name, gone in left.items()} | {"__all__": False},
            {name: gone and name != "worker_0" for name, gone in left.items()},
            {name: {"number": self.possible_agents.index(name)} for name in actions},
        )

    def at_work(self):
        return [name for name, (start, stop) in self.SHIFTS.items() if start <= self.t < stop]

    def observe(self, names):
        seen = {name: [self.possible_agents.index(name), self.t, self.episode] for name in names}
        return {name: {"note": own} if name == "boss" else own for name, own in seen.items()}


class Game(ParallelEnv):
    """One step, in which all see nothing."""

    possible_agents = ("player_0", "player_1")

    def __init__(self, length=1, terminates=True):
        self.length, self.terminates = length, terminates

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return box(1)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        self.cue = np.random.default_rng(seed).uniform(-1, 1)
        return self.observe(), {}

    def step(self, actions):
        self.t += 1
        over = self.t == self.length
        self.agents = [] if over else self.agents
        rewards = dict(zip(actions, self.pay(*(a[0] for a in actions.values())), strict=True))
        ends = (dict.fromkeys(actions, over and self.terminates is own) for own in (True, False))
        return self.observe(), rewards, *ends, {}

    def observe(self):
        return {name: [0.0] for name in self.possible_agents}

    def pay(self, first, second):
        return 1.0, 2.0


class Sides(Game):
    """The first is paid for 0.5, and the second for -0.5."""

    def pay(self, first, second):
        return -((first - 0.5) ** 2), -((second + 0.5) ** 2)


class Chase(Game):
    """The first sees a cue and wants half of it. They disagree on what the second should do."""

    def observe(self):
        return {"player_0": [self.cue], "player_1": [0.0]}

    def pay(self, first, second):
        return -((first - self.cue / 2) ** 2) - (second - 0.5) ** 2, -((second + 0.5) ** 2)
