"""Plants and controllers whose numbers can be worked out by hand."""

import numpy as np
from gymnasium import spaces
from toys import Toy


class Tank(Toy):
    """Its level moves toward `gain` times the first action. The second does nothing."""

    metadata = {  # noqa: RUF012
        "observation_names": ["level (m)", "target (m)"],
        "action_names": ["inflow (l/s)", "=stirrer */"],
    }
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(np.float32([0, -1]), np.float32([10, 3]))

    def __init__(self, gain=1.0, length=30):
        super().__init__(length)
        self.gain = gain

    def observe(self):
        if not self.t:
            self.level, self.target = 0.0, self.np_random.uniform(3, 6)
        return np.float32([self.level, self.target])

    def pay(self, action):
        self.level += 0.3 * (self.gain * float(action[0]) - self.level)
        return -((self.level - self.target) ** 2)

    def info(self):
        return {"spill": self.level - 4, "gain": self.gain}


class Stepping(Tank):
    """Every 25 steps its target jumps, and so does a load. It may also show a clock."""

    metadata = {}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def __init__(self, has_clock=False):
        super().__init__(length=100)
        self.has_clock = has_clock

    def observe(self):
        level = super().observe()[0]
        if self.t % 25 == 0:
            self.target, self.gain = self.np_random.uniform([3, 0.8], [6, 1.2])
        return np.float32([level, self.target, self.gain, self.t * self.has_clock])


class PI:
    def reset(self):
        self.integral = 0.0

    def __call__(self, observation):
        error = float(observation[1] - observation[0])
        self.integral += 0.4 * error
        return [0.5 * error + self.integral, 1.0]


def shut(observation):
    return [0, 0]


def episode(env, controller, seed):
    """Observations, actions as the plant got them, and rewards."""
    observation, rows, is_over = env.reset(seed=seed)[0], [], False
    getattr(controller, "reset", list)()
    while not is_over:
        action = np.clip(controller(observation), env.action_space.low, env.action_space.high)
        after, reward, _, is_over, _ = env.step(action)
        rows.append((observation, action, reward))
        observation = after
    return tuple(map(np.array, zip(*rows, strict=True)))
