"""Linear plants under PID controllers, and the margins that their transfer functions give."""

import math
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from scipy import signal

from trimtab.envs.source import Source
from trimtab.monitor.probing import Probe
from trimtab.monitor.references import for_baseline, no_correction


@dataclass(frozen=True)
class Loop:
    """y' = pole y + slope u, `dead` steps late, under a PID whose gains are per step."""

    pole: float
    slope: float
    dead: int
    p: float
    i: float = 0.0
    d: float = 0.0

    @property
    def open_loop(self):
        """The numerator and the denominator, in falling powers of z."""
        top, bottom = np.array([self.p + self.d, -self.d]), np.array([1.0, 0])
        if self.i:
            top, bottom = np.convolve(top, [1, -1]) + np.r_[self.i, 0, 0], np.array([1.0, -1, 0])
        return self.slope * top, np.convolve(bottom, [1, -self.pole] + [0] * self.dead)

    def is_stable(self, gain=1.0):
        top, bottom = self.open_loop
        return abs(np.roots(np.polyadd(gain * top, bottom))).max() < 1

    def edge(self, end):
        """The last stable gain on the way from 1 to `end`, to 0.3%."""
        gains = np.geomspace(1, end, 1000)
        first = next((n for n in range(0, 1000, 20) if not self.is_stable(gains[n])), 999)
        return next((g for g in gains[max(first - 20, 0) :] if not self.is_stable(g)), end)

    @property
    def delay_margin(self):
        """The least phase margin over its frequency, in steps."""
        speeds = np.geomspace(1e-4, np.pi, 20_000)
        response = np.divide(*(np.polyval(x, np.exp(1j * speeds)) for x in self.open_loop))
        crossings = np.flatnonzero(np.diff(abs(response) > 1))
        phases = np.angle(-response[crossings]) % (2 * np.pi)
        return min(phases / speeds[crossings], default=math.inf)

    def step_response(self, steps):
        top, bottom = self.open_loop
        top = np.r_[np.zeros(len(bottom) - len(top)), top]
        return signal.lfilter(top, top + bottom, np.ones(steps))


class Plant(gymnasium.Env):
    """It observes each loop's output, and then the setpoints. Actions are from 0 to 100.

    The plant is at rest at an action of `rest`. `steps` and `load` are in units of action, too.
    """

    def __init__(self, loops, length=300, rest=30.0, noise=0.0, steps=0.0, load=0.0, dt=None):
        self.loops, self.length, self.rest = loops, length, rest
        self.poles, self.slopes, gains = np.array([[x.pole, x.slope, x.p + x.d] for x in loops]).T
        self.noise, self.steps, self.load = noise / gains, steps / gains, load
        self.observation_space = Box(-np.inf, np.inf, (2 * len(loops),), float)
        self.action_space = Box(0, 100, (len(loops),), float)
        self.metadata = {"dt": dt}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.y, self.upset = 0, np.zeros(len(self.loops)), 0.0
        self.target = self.steps * self.np_random.uniform(-1, 1)
        self.pipes = [deque([0.0] * each.dead) for each in self.loops]
        return self.measure(), {}

    def step(self, action):
        for pipe, value in zip(self.pipes, action, strict=True):
            pipe.append(value - self.rest)
        arriving = np.array([pipe.popleft() for pipe in self.pipes])
        self.y, self.time = (
            self.poles * self.y + self.slopes * (arriving + self.upset),
            self.time + 1,
        )
        if self.time % 23 == 0:
            self.upset = self.load * self.np_random.uniform(-1, 1)
        if self.time % 110 == 0:
            self.target = self.steps * self.np_random.uniform(-1, 1)
        cost = float(abs(self.y - self.target).sum())
        return self.measure(), -min(cost, 1e6), False, self.time >= self.length, {}

    def measure(self):
        measured = self.y + self.noise * self.np_random.standard_normal()
        return np.concatenate([measured, self.target])


class PID:
    def __init__(self, loops, rest=30.0):
        self.p, self.i, self.d = np.array([[x.p, x.i, x.d] for x in loops]).T
        self.rest = rest

    def reset(self):
        self.integral, self.last = self.rest, 0.0

    def __call__(self, observation):
        error = observation[len(self.p) : 2 * len(self.p)] - observation[: len(self.p)]
        self.integral = np.minimum(np.maximum(self.integral + self.i * error, 0), 100)
        change, self.last = error - self.last, error
        return self.integral + self.p * error + self.d * change


@contextmanager
def probe_of(env, controller, seconds=math.inf, **settings):
    source = for_baseline(Source(env=env, baseline=controller, **settings))
    with closing(source.open(1)) as opened:
        yield Probe(no_correction(opened), opened, source, 0, 10_000, seconds)


def probe_of_loops(loops, rest=30.0, **plant):
    return probe_of(partial(Plant, loops, rest=rest, **plant), PID(loops, rest))
