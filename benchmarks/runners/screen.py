"""An environment whose pictures cost nothing to draw, so that only the libraries are timed."""

import gymnasium
import numpy as np


class Screen(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, side=84):
        self.observation_space = gymnasium.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.pictures = np.random.default_rng(0).integers(0, 256, (99, side, side, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step([0])[0], {}

    def step(self, action):
        return self.np_random.choice(self.pictures), -abs(float(action[0])), False, False, {}


gymnasium.register("Screen-v0", Screen, max_episode_steps=200)
