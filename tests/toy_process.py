"""A first-order process with dead time whose numbers are known, and its logs."""

from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from trimtab.envs.source import Source
from trimtab.fitting.fit import Fit
from trimtab.store.datasets.recordings import Recording

GAIN, RATE, DELAY = 0.8, 0.15, 3
NAMES = ["level", "target", "load"]
COLUMNS = {"observation_columns": NAMES, "action_columns": ["valve"]}
BOUNDS = {"action_low": 0, "action_high": 100}


class Process(gymnasium.Env):
    """It counts its steps, and keeps the actions and the highest level that it has had."""

    metadata = {"observation_names": NAMES, "action_names": ["valve"]}  # noqa: RUF012
    observation_space = Box(-np.inf, np.inf, (3,), float)
    action_space = Box(0, 100, (1,), float)

    def __init__(self, length=100, steps=True):
        self.length, self.has_steps, self.actions, self.highest = length, steps, [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.level, self.target, self.load, self.drift = 0, 40.0, 40.0, 0.0, 0.0
        self.pipe = deque([50.0] * DELAY)
        return self.seen(), {}

    def step(self, action):
        rng, self.t, wanted = self.np_random, self.t + 1, self.target
        self.pipe.append(float(action[0]))
        self.actions.append(float(action[0]))
        steady = GAIN * self.pipe.popleft() - 5 * self.load + self.drift
        self.level += RATE * (steady - self.level)
        self.highest = max(self.highest, self.level)
        self.drift = 0.98 * self.drift + 0.2 * rng.normal()
        self.load = 0.95 * self.load + 0.2 * rng.normal()
        if rng.random() < 1 / 40 and self.has_steps:
            self.target = rng.uniform(30, 50)
        seen = self.seen()
        return seen, -((seen[0] - wanted) ** 2), False, self.t >= self.length, {"true": self.level}

    def seen(self):
        return np.array([self.level + 0.1 * self.np_random.normal(), self.target, self.load])


class PI:
    def __init__(self, law=lambda error: 0.4 * error):
        self.law = law
        self.reset()

    def reset(self):
        self.integral = 50.0

    def __call__(self, observation):
        push = self.law(observation[1] - observation[0])
        self.integral += push / 10
        return np.clip([self.integral + push], 0, 100)


def played(controller, rows=4_000, signal=2.0, seed=0, **options):
    """Return one episode's observations [T + 1, 3], actions [T, 1] and rewards."""
    env, rng = Process(rows, **options), np.random.default_rng(seed)
    seen, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for _ in range(rows):
        actions.append(np.clip(controller(seen[-1]) + signal * rng.normal(), 0, 100))
        observation, reward, *_ = env.step(actions[-1])
        seen.append(observation)
        rewards.append(reward)
    return np.array(seen), np.array(actions), np.array(rewards)


def fitted(seen, actions, rewards):
    space = Box(-np.inf, np.inf, seen.shape[1:])
    interface = Source().interface(space, Box(0, 100, actions.shape[1:]))
    return Fit([Recording(seen, interface.bounds.encode(actions), rewards, False)], interface)


def write_log(**options):
    seen, *rest = played(PI(), **options)
    header = ",".join([*NAMES, "valve", "reward"])
    np.savetxt("log.csv", np.column_stack([seen[:-1], *rest]), "%.6g", ",", header=header)
    return {"load": Path("log.csv"), **COLUMNS}
