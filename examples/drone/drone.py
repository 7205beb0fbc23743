"""A drone in a vertical plane, in SI units, and the PID controller that flies it today.

python drone.py pid.csv    # logs forty flights of the PID controller
"""

import csv
import math
import sys

import gymnasium
import numpy as np
from gymnasium.spaces import Box

MASS, INERTIA, GRAVITY, DT = 1.2, 0.02, 9.81, 0.04  # kg, kg·m², m/s², s
ROOM = 3.0  # m from the hover point to each wall


class Drone(gymnasium.Env):
    """Fly to the middle of the room and hover. Touching a wall or tipping over ends the flight."""

    # x (m), z (m), roll (rad), and their rates
    observation_space = Box(-50, 50, (6,), float)
    # thrust (N) and torque (N·m): the left motor is the weaker one
    action_space = Box(np.array([0, -0.3]), np.array([30, 0.5]), dtype=float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 6) * [2, 2, 0.3, 0.5, 0.5, 0.5]
        return self.state.copy(), {}

    def step(self, action):
        thrust, torque = action
        roll = self.state[2]
        push = [-thrust * math.sin(roll) / MASS, thrust * math.cos(roll) / MASS - GRAVITY]
        self.state[3:] += DT * np.array([*push, torque / INERTIA])
        self.state[:3] += DT * self.state[3:]
        x, z, roll = self.state[:3]
        crashed = bool(max(abs(x), abs(z)) > ROOM or abs(roll) > 1)
        reward = math.exp(-math.hypot(x, z))
        return self.state.copy(), reward, crashed, False, {}


def pid(observation, integral):
    """Cautious gains: position sets the wanted roll, and roll the torque."""
    x, z, roll, x_rate, z_rate, roll_rate = observation
    thrust = MASS * (GRAVITY - 1.5 * z - 2.5 * z_rate - 0.1 * integral) / math.cos(roll)
    wanted_roll = np.clip(0.1 * x + 0.2 * x_rate, -0.4, 0.4)
    return np.array([thrust, 0.6 * (wanted_roll - roll) - 0.18 * roll_rate])


def log_flights(path, flights=40):
    env, rng = Drone(), np.random.default_rng(0)
    low, high = env.action_space.low, env.action_space.high
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        names = ["x (m)", "z (m)", "roll (rad)", "vx (m/s)", "vz (m/s)", "roll rate (rad/s)"]
        writer.writerow(["time (s)", *names, "thrust (N)", "torque (Nm)", "reward", "terminated"])
        for flight in range(flights):
            observation, integral = env.reset(seed=flight)[0], 0.0
            for step in range(150):
                integral += DT * observation[1]
                # Dither, as in system identification: it shows what other actions would do.
                dither = 0.1 * (high - low) * rng.standard_normal(2)
                action = np.clip(pid(observation, integral) + dither, low, high)
                before = [step * DT, *observation]
                observation, reward, crashed, _, _ = env.step(action)
                writer.writerow([*np.round([*before, *action, reward], 5), int(crashed)])
                if crashed:
                    break


if __name__ == "__main__":
    log_flights(sys.argv[1])
