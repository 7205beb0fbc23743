"""Small tasks, each with one difficulty and a controller that is the best or close to it."""

import gymnasium
import numpy as np


class Small(gymnasium.Env):
    observations, actions, limit = 1, 1, 50

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self.observations,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (self.actions,))
        self.spec = gymnasium.envs.registration.EnvSpec("Small", max_episode_steps=self.limit)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.state = 0, self.np_random.uniform(-1, 1, self.observations)
        return self.state.astype(np.float32), {}

    def step(self, action):
        reward, terminated = self.move(np.asarray(action, float))
        self.steps += 1
        return self.state.astype(np.float32), reward, terminated, self.steps >= self.limit, {}


class Noisy(Small):
    """Steer a point to the origin, while it is pushed about."""

    observations = actions = 2

    def move(self, action):
        self.state = self.state + 0.5 * action + self.np_random.normal(0, 0.3, 2)
        return -self.state @ self.state, False

    @staticmethod
    def best(observation):
        return np.clip(-2 * observation, -1, 1)


class RandomEnds(Small):
    """Match a target that is drawn anew at each step. Any step may end the episode."""

    observations = actions = 4

    def move(self, action):
        reward = -np.mean((action - self.state) ** 2)
        self.state = self.np_random.uniform(-1, 1, 4)
        return reward, self.np_random.random() < 0.1

    @staticmethod
    def best(observation):
        return observation


class Distractors(Small):
    """Steer a point to the origin. A hundred more inputs are noise."""

    observations, actions = 102, 2

    def move(self, action):
        point = np.clip(self.state[:2] + 0.2 * action, -2, 2)
        self.state = np.concatenate([point, self.np_random.uniform(-1, 1, 100)])
        return -point @ point, False

    @staticmethod
    def best(observation):
        return np.clip(-5 * observation[:2], -1, 1)


class Setpoint(Small):
    """Hold a slow oven at a setpoint, under a squared cost. It observes both in °C."""

    observations, limit = 2, 200

    def reset(self, *, seed=None, options=None):
        setpoint = 120 + 40 * super().reset(seed=seed)[0][0]
        self.state = np.array([setpoint + self.np_random.uniform(-5, 5), setpoint])
        return self.state.astype(np.float32), {}

    def move(self, action):
        self.state[0] += 0.05 * (120 + 100 * action[0] - self.state[0])
        self.state[0] += self.np_random.normal(0, 0.1)
        return -((self.state[0] - self.state[1]) ** 2), False

    @staticmethod
    def best(observation):
        heat, setpoint = observation
        return np.clip([(20 * (setpoint - heat) + heat - 120) / 100], -1, 1)
