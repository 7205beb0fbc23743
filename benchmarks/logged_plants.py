"""Five process plants, each under a PI controller, and the logs that a historian would keep."""

import csv
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Process(gymnasium.Env):
    """It observes its outputs, their setpoints and a measured load. Actions are from 0 to 100%.

    With `steps` the setpoints move now and then, and with `drift` something unmeasured wanders.
    """

    outputs: tuple[str, ...]
    valves: tuple[str, ...]
    usual: tuple[float, ...]
    """The outputs at rest, with every valve at 50%."""
    span: float
    """How far setpoints move from there."""
    delay, noise = 1, 0.02
    gains: tuple[float, ...]
    reset_time: float

    def __init__(self, steps=True, drift=True, length=500):
        self.has_steps, self.has_drift, self.length = steps, drift, length
        self.observation_space = Box(-np.inf, np.inf, (2 * len(self.outputs) + 1,), float)
        self.action_space = Box(0, 100, (len(self.valves),), float)
        names = [*self.outputs, *(f"{name}_sp" for name in self.outputs), "load"]
        self.metadata = {"observation_names": names, "action_names": list(self.valves)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.drift, self.load, self.inner = 0, 0.0, 0.0, np.zeros(2)
        self.y, self.setpoints = np.array(self.usual), np.array(self.usual)
        self.pipe = deque([np.full(len(self.valves), 50.0)] * self.delay)
        return self.measure(), {}

    def step(self, action):
        rng, self.time = self.np_random, self.time + 1
        self.pipe.append(np.clip(action, 0, 100))
        self.move(self.pipe.popleft() / 50)
        wanted = self.setpoints
        self.drift = 0.995 * self.drift + 0.03 * rng.normal() * self.has_drift
        self.load = self.next_load(rng)
        if rng.random() < 1 / 120 and self.has_steps:
            self.setpoints = self.usual + self.span * rng.uniform(-1, 1, len(self.usual))
        measured = self.measure()
        return measured, self.reward(measured[: len(wanted)] - wanted), False, self.is_over, {}

    @property
    def is_over(self):
        return self.time >= self.length

    def next_load(self, rng):
        return rng.uniform(-1, 1) if rng.random() < 1 / 70 else self.load

    def reward(self, error):
        return -float(error @ error)

    def measure(self):
        noisy = self.y + self.noise * self.span * self.np_random.normal(size=len(self.y))
        return np.r_[noisy, self.setpoints, self.load]

    @classmethod
    def controller(cls):
        return PI(np.array(cls.gains), cls.reset_time)


class PI:
    def __init__(self, gains, reset_time):
        self.gains, self.reset_time = gains, reset_time
        self.reset()

    def reset(self):
        self.integral = np.full(len(self.gains), 50.0)

    def __call__(self, observation):
        count = len(self.gains)
        push = self.gains * (np.asarray(observation[count:-1]) - observation[:count])
        action = self.integral + push
        self.integral = np.clip(self.integral + push / self.reset_time, 0, 100)
        return np.clip(action, 0, 100)


class Kiln(Process):
    """A lag of 40 steps behind a dead time of 12."""

    outputs, valves, usual, span = ("temperature",), ("gas",), (600.0,), 20.0
    delay, gains, reset_time = 12, (0.7,), 40.0

    def move(self, opening):
        steady = 600 + 120 * (opening - 1) - 25 * self.load + 30 * self.drift
        self.y = self.y + (steady - self.y) / 40


class Basin(Process):
    """Its outflow goes by the root of its level, and its pump by the square of its speed."""

    outputs, valves, usual, span = ("level",), ("pump",), (2.0,), 0.6
    delay, gains, reset_time = 2, (35.0,), 25.0

    def move(self, opening):
        outflow = np.sqrt(self.y / 2) * (1 + 0.2 * self.load + 0.2 * self.drift)
        self.y = np.maximum(self.y + 0.06 * (opening**2 - outflow), 0.01)

    def reward(self, error):
        return -float(abs(error).sum())


class Blender(Process):
    """Water and syrup set a flow and its strength, and each valve upsets the other's loop."""

    outputs, valves, usual, span = ("flow", "strength"), ("water", "syrup"), (10.0, 10.0), 1.2
    delay, gains, reset_time = 3, (4.0, 6.0), 8.0

    def move(self, opening):
        flow = 7 * opening[0] * (1 + 0.08 * self.load) + 3 * opening[1]
        strength = 100 * opening[1] * (1 + 0.1 * self.drift) / max(flow, 1)
        self.y = self.y + (np.array([flow, strength]) - self.y) / [4, 12]


class Winder(Process):
    """A web's tension rings at a period of 20 steps."""

    outputs, valves, usual, span = ("tension",), ("torque",), (80.0,), 10.0
    gains, reset_time = (0.1,), 1.6

    def move(self, opening):
        steady = 80 + 40 * (opening[0] - 1) + 6 * self.load + 8 * self.drift
        self.inner[0] += 0.1 * (steady - self.y[0]) - 0.2 * self.inner[0]
        self.y = self.y + self.inner[0]


class Drum(Process):
    """A boiler's level integrates its feed, and first moves the wrong way. The load is smooth."""

    outputs, valves, usual, span = ("level",), ("feed",), (0.0,), 30.0
    gains, reset_time = (0.45,), 70.0

    def move(self, opening):
        surplus = opening[0] - 1 - 0.2 * self.load - 0.15 * self.drift
        self.inner += np.array([4 * surplus, (-30 * surplus - self.inner[1]) / 5])
        self.y = self.inner.sum(keepdims=True)

    def next_load(self, rng):
        return 0.98 * self.load + 0.1 * rng.normal()


PLANTS = Kiln, Basin, Blender, Winder, Drum


class Shaken:
    """A controller with white noise, whose size is a share of each action's range."""

    def __init__(self, controller, space: Box, share: float, seed: int = 0) -> None:
        self.controller, self.space, self.share = controller, space, share
        self.rng = np.random.default_rng(seed)

    def reset(self) -> None:
        self.controller.reset()

    def __call__(self, observation):
        low, high = self.space.low, self.space.high
        shake = self.share * (high - low) * self.rng.normal(size=low.shape)
        return np.clip(self.controller(observation) + shake, low, high).astype(low.dtype)


def write_log(path: Path, env, controller, rows: int, seed: int = 1_000) -> None:
    """Log whole episodes."""
    table, episode = [], 0
    while len(table) < rows:
        observation, is_over = env.reset(seed=seed + episode)[0], False
        controller.reset()
        while not is_over:
            action = controller(observation)
            after, reward, _, is_over, _ = env.step(action)
            table.append([episode, *(f"{x:.6g}" for x in (*observation, *action, reward))])
            observation = after
        episode += 1
    header = ["episode", *(n for names in names_of(env) for n in names), "reward"]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *table])


def names_of(env) -> list[list[str]]:
    spaces = {"observation": env.observation_space, "action": env.action_space}
    usual = {kind: [f"{kind}_{n}" for n in range(x.shape[0])] for kind, x in spaces.items()}
    return [env.metadata.get(f"{kind}_names", names) for kind, names in usual.items()]
