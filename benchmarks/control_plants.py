"""Plants for `sign_off.py`. `Rig` needs the tclab package.

Each observes its outputs and then their setpoints. With `quiet`, nothing moves after the start.
`load` is added to each action as a share of its range, and `gain` multiplies the actions.
"""

import contextlib
import io
import random
import runpy
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box

TUTORIAL = Path(__file__).resolve().parent.parent / "examples" / "tutorial"
_heater = runpy.run_path(str(TUTORIAL / "heater.py"))
HeaterPI = _heater["PID"]


class Upset(gymnasium.Env):
    load, gain = 0.0, 1.0

    def upset(self, action):
        low, high = self.action_space.low, self.action_space.high
        return np.clip(self.gain * np.asarray(action) + self.load * (high - low), low, high)


class Heater(Upset, _heater["Heater"]):
    noise = 0.05

    def __init__(self, quiet=False, power=600.0):
        super().__init__(power)
        self.quiet = quiet

    def step(self, action):
        self.time = 0 if self.quiet else self.time
        return super().step(self.upset(action))


class Column(Upset):
    """The distillation column of Wood and Berry (1973), with a measured feed and a slow drift."""

    metadata = {  # noqa: RUF012
        "observation_names": ["xD", "xB", "spD", "spB", "feed"],
        "action_names": ["reflux", "steam"],
        "dt": 60,
    }
    observation_space = Box(-np.inf, np.inf, (5,), float)
    action_space, noise = Box(-0.5, 0.5, (2,), float), 0.02
    gains = np.array([[12.8, -18.9, 3.8], [6.6, -19.4, 4.9]])
    kept = np.exp(-1 / np.array([[16.7, 21, 14.9], [10.9, 14.4, 13.2]]))
    delays = np.array([[1, 3, 8], [7, 3, 3]])

    def __init__(self, quiet=False):
        self.quiet = quiet

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.parts, self.inputs, self.drift, self.time = np.zeros((2, 3)), np.zeros((9, 3)), 0, 0
        self.setpoints = self.np_random.uniform(-0.7, 0.7, 2)
        self.feed = self.np_random.uniform(-0.2, 0.2)
        return self.measure(), {}

    def step(self, action):
        rng, self.time = self.np_random, self.time + 1
        self.inputs = np.vstack([[*self.upset(action), self.feed], self.inputs[:-1]])
        steady = self.gains * self.inputs[self.delays, range(3)]
        self.parts = steady + self.kept * (self.parts - steady)
        error = self.parts.sum(1) + self.drift - self.setpoints
        if not self.quiet:
            self.drift = 0.995 * self.drift + 0.01 * rng.normal()
            if rng.random() < 1 / 150:
                self.setpoints = rng.uniform(-0.7, 0.7, 2)
            if rng.random() < 1 / 80:
                self.feed = rng.uniform(-0.2, 0.2)
        return self.measure(), -float(error @ error), False, self.time >= 600, {}

    def measure(self):
        measured = self.parts.sum(1) + self.drift + self.noise * self.np_random.normal(size=2)
        return np.r_[measured, self.setpoints, self.feed]


class Rig(Upset):
    """The emulator of the TCLab's two heaters. Each episode starts warm."""

    metadata = {  # noqa: RUF012
        "observation_names": ["T1 (°C)", "T2 (°C)", "r1 (°C)", "r2 (°C)"],
        "action_names": ["Q1 (%)", "Q2 (%)"],
        "dt": 10,
    }
    observation_space = Box(-np.inf, np.inf, (4,), float)
    action_space, noise = Box(0, 100, (2,), float), 0.043

    def __init__(self, quiet=False):
        self.quiet = quiet

    def reset(self, *, seed=None, options=None):
        import tclab

        super().reset(seed=seed)
        with contextlib.redirect_stdout(io.StringIO()):
            self.lab = tclab.TCLabModel(synced=False)
        self.lab._H1, self.lab._T1, self.lab._H2, self.lab._T2 = 45, 45, 40, 40
        self.lab.maxstep, self.lab.tlast, self.time = 1.0, 0, 0
        # Some pairs cannot be held, as neither heater can cool.
        self.setpoints = self.np_random.uniform((44, 39), (49, 43)) if self.quiet else self.drawn()
        return self.measure(), {}

    def step(self, action):
        self.lab._Q1, self.lab._Q2 = self.upset(action).tolist()
        self.time += 1
        self.lab.update(10.0 * self.time)
        reading = self.measure()
        error = reading[:2] - self.setpoints
        if self.time % 80 == 0 and not self.quiet:
            reading[2:] = self.setpoints = self.drawn()
        return reading, -float(error @ error), False, self.time >= 240, {}

    def measure(self):
        random.seed(int(self.np_random.integers(2**31)))  # The emulator draws its noise there.
        return np.r_[
            [self.lab.measurement(x) for x in (self.lab._T1, self.lab._T2)], self.setpoints
        ]

    def drawn(self):
        return self.np_random.uniform((40, 34), (56, 46))


class Tanks(gymnasium.Env):
    """The four tanks of Johansson (2000). Each pump also fills the tank above the other's.

    Setpoints are drawn within `apart` of each other. Far apart, they overfill an upper tank,
    whose level is observed unless it is `hidden`.
    """

    action_space = Box(0, 10, (2,), float)
    areas, holes = np.array([28, 32, 28, 32]), np.array([0.071, 0.057, 0.071, 0.057])

    def __init__(self, apart=4.0, hidden=False):
        self.apart, self.seen = apart, 4 if hidden else 6
        names = ["h1", "h2", "r1", "r2", "h3", "h4"][: self.seen]
        self.metadata = {"observation_names": names, "dt": 5}
        self.observation_space = Box(-np.inf, np.inf, (self.seen,), float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.levels, self.time = np.array([12.4, 12.7, 1.8, 1.4]), 0
        self.setpoints = self.levels[:2].copy()
        return self.measure(), {}

    def step(self, action):
        pumped, self.time = np.array([3.33, 3.35]) * action, self.time + 1
        for _ in range(5):
            out = self.holes * np.sqrt(2 * 981 * self.levels)
            into = np.r_[np.array([0.7, 0.6]) * pumped + out[2:], 0.4 * pumped[1], 0.3 * pumped[0]]
            self.levels = np.maximum(self.levels + (into - out) / self.areas, 0)
        error = self.levels[:2] - self.setpoints
        if self.time % 80 == 10:
            first = self.np_random.uniform(6, 18)
            ends = max(first - self.apart, 6), min(first + self.apart, 18)
            self.setpoints = np.array([first, self.np_random.uniform(*ends)])
        info = {"h3": self.levels[2], "h4": self.levels[3]}
        return self.measure(), -float(error @ error), False, self.time >= 250, info

    def measure(self):
        levels = self.levels + 0.03 * self.np_random.normal(size=4)
        return np.r_[levels[:2], self.setpoints, levels[2:]][: self.seen]


class PI:
    """A loop for each output, whose integral is clamped to the action's bounds."""

    def __init__(self, gains, reset_times, start, low, high):
        self.gains, self.reset_times = np.array(gains), np.array(reset_times)
        self.start, self.bounds = start, (low, high)
        self.reset()

    def reset(self):
        self.integral = np.full(2, float(self.start))

    def __call__(self, observation):
        push = self.gains * (observation[2:4] - observation[:2])
        action = np.clip(self.integral + push, *self.bounds)
        self.integral = np.clip(self.integral + push / self.reset_times, *self.bounds)
        return action


def ColumnPI():
    """Luyben's BLT tuning."""
    return PI([0.375, -0.075], [8.29, 23.6], 0, -0.5, 0.5)


def RigPI():
    return PI([6.0, 11.0], [15, 15], 40, 0, 100)
