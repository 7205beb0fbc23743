"""The spaces that the models in sb3/ were trained on. Gym can stand in for Gymnasium."""

from collections import OrderedDict

import gymnasium
import numpy as np

spaces = gymnasium.spaces


def box(low, high, dtype=np.float32):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


def space_of(kind):
    match kind:
        case "box":
            return box([-1, 0, 2], [3, 0.5, 4])
        case "far" | "far64":
            return box([-np.inf] * 3, [np.inf] * 3, np.float64 if kind == "far64" else np.float32)
        case "table":
            return box([[-1, -2, 0], [0, 1, -3]], [[1, 2, 1], [2, 2, 1]])
        case "picture":
            return spaces.Box(0, 255, (4, 4, 3), np.uint8)
        case "discrete":
            return spaces.Discrete(5)
        case "choices":
            return spaces.MultiDiscrete([3, 2, 4])
        case "dict_far":
            return spaces.Dict({"z": space_of("box"), "a": space_of("far")})
        case "switches":
            return spaces.MultiBinary(3)
    unsorted = {"z": space_of("table"), "m": space_of("discrete"), "a": box([-5, 0], [1, 4])}
    return spaces.Dict(OrderedDict(unsorted, b=space_of("switches")))


class Task(gymnasium.Env):
    def __init__(self, seen="box", acted="box"):
        self.kinds, self.steps = (seen, acted), 0
        self.observation_space, self.action_space = space_of(seen), space_of(acted)
        self.reset_randomness(0)

    def reset_randomness(self, seed):
        self.observation_space.seed(seed)
        self.rng = np.random.default_rng(seed)

    def draw(self, spread=1):
        if not self.kinds[0].startswith("far"):
            return self.observation_space.sample()
        # A pressure, a constant and a usual number: the first two test the rounding of statistics.
        drawn = [101_325.3, 0.3, 0] + self.rng.normal(size=3) * [20, 0, spread]
        return drawn.astype(self.observation_space.dtype)

    def reset(self, seed=None, options=None):
        self.steps = 0
        if seed is not None:
            self.reset_randomness(seed)
        return self.draw(), {}

    def step(self, action):
        self.steps += 1
        return self.draw(), -float(np.sum(np.square(action))), False, self.steps == 10, {}
