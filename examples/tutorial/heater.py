"""A steam-heated water tank, one second a step, and the PID controller that runs it today."""

from collections import deque

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Heater(gymnasium.Env):
    """Hold the water at its setpoint while the users' demand jumps about.

    Steam grows with the square of the valve's opening, and takes `delay` seconds to arrive.
    """

    metadata = {  # noqa: RUF012
        "observation_names": ["temperature (°C)", "setpoint (°C)", "flow (l/s)"],
        "action_names": ["valve (%)"],
        "dt": 1.0,
    }
    observation_space = Box(-np.inf, np.inf, (3,), float)
    action_space = Box(0, 100, (1,), float)

    def __init__(self, power=600.0, volume=40.0, delay: int = 5):
        self.power, self.volume, self.delay = power, volume, delay  # kW, l, s

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.flow = 0, 1.0
        self.inlet = self.np_random.uniform(10, 20)  # No sensor measures it.
        self.temperature = self.setpoint = self.np_random.uniform(50, 60)
        steady = 4.2 * self.flow * (self.temperature - self.inlet)
        self.pipe = deque([steady] * self.delay)
        return self.measure(), {}

    def step(self, action):
        self.pipe.append(self.power * (action[0] / 100) ** 2)
        steam = self.pipe.popleft()
        cooling = self.flow * (self.temperature - self.inlet)
        self.temperature += (steam / 4.2 - cooling) / self.volume
        error = self.temperature - self.setpoint
        self.time += 1
        if self.time % 50 == 0:
            self.flow = self.np_random.uniform(0.5, 1.5)
        if self.time == 225:
            self.setpoint += self.np_random.choice([-2, 2])
        return self.measure(), -(error**2), False, self.time >= 400, {"steam": steam}

    def measure(self):
        noise = 0.05 * self.np_random.standard_normal()
        return np.array([self.temperature + noise, self.setpoint, self.flow])


class PID:
    """The gains are those that `benchmarks/control.py --tune` finds."""

    def __init__(self, gain=4.41, integral_time=7.15, derivative_time=4.01):
        self.gain, self.integral_time, self.derivative_time = gain, integral_time, derivative_time
        self.reset()

    def reset(self):
        self.integral, self.last, self.slope = 53.0, None, 0.0

    def __call__(self, observation):
        temperature, setpoint, _ = observation
        if self.last is not None:
            self.slope += 0.5 * (temperature - self.last - self.slope)
        self.last, error = temperature, setpoint - temperature
        valve = self.integral + self.gain * (error - self.derivative_time * self.slope)
        if 0 <= valve <= 100:  # The integral rests while the valve is at a bound.
            self.integral += self.gain * error / self.integral_time
        return [min(max(valve, 0), 100)]
