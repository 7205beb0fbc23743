"""Small environments whose right answers are known."""

import os
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

import trimtab


def box(size, limit=1.0):
    return spaces.Box(-limit, limit, (size,))


class Toy(gymnasium.Env):
    """Pays 1 for each step, until its time is up."""

    observation_space = box(1, np.inf)
    action_space = box(1)

    def __init__(self, length=8, terminates=False):
        self.length, self.terminates = length, terminates
        self.episode = self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.episode += 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.total += 1
        reward, over = self.pay(action), self.t == self.length
        ends = over and self.terminates, over and not self.terminates
        return self.observe(), reward, *ends, self.info()

    def observe(self):
        return np.zeros(1, np.float32)

    def pay(self, action):
        return 1.0

    def info(self):
        return {}


class Spelling(Toy):
    """Its observation is (length, episode, step), in one array that it keeps changing."""

    observation_space = box(3, np.inf)
    array = None

    def observe(self):
        self.array = np.zeros(3, np.float32) if self.array is None else self.array
        self.array[:] = self.length, self.episode, self.t
        return self.array

    def pay(self, action):
        return float(self.t)


class Doors(Toy):
    """One step from a room to a hall, where time runs out. Only a start in the hall pays, and ends.

    So the hall is worth 1 and the room γ, which only the true final observation can tell.
    """

    def observe(self):
        if self.t == 0:
            self.in_hall = self.np_random.random() < 0.5
        return np.array([1 if self.in_hall or self.t else -1], np.float32)

    def step(self, action):
        self.t += 1
        return self.observe(), float(self.in_hall), self.in_hall, not self.in_hall, {}


class Aim(Toy):
    """The best action is half the observation, in [-1, 1] units."""

    def __init__(self, low=(-1,), high=(1,), center=0.0, spread=1.0, length=1):
        super().__init__(length, terminates=True)
        self.action_space = spaces.Box(np.array(low, float), np.array(high, float), dtype=float)
        self.center, self.spread = center, spread

    def observe(self):
        self.cue = self.np_random.uniform(-1, 1)
        return np.array([self.center + self.spread * self.cue])

    def pay(self, action):
        assert self.action_space.contains(action)
        low, high = self.action_space.low, self.action_space.high
        free = high > low
        unit = 2 * (action - low)[free] / (high - low)[free] - 1
        return -float(((unit - self.cue / 2) ** 2).sum())


class Faulty(Toy):
    """Goes wrong on its step number `at`."""

    def __init__(self, fault, at=100):
        super().__init__()
        self.fault, self.at = fault, at

    def step(self, action):
        assert np.isfinite(action).all()
        observation, reward, *rest = super().step(action)
        if self.total == self.at:
            match self.fault:
                case "raises":
                    raise ZeroDivisionError("the solver broke")
                case "exits":
                    os._exit(7)
                case "hangs":
                    time.sleep(600)
                case "observation":
                    observation += np.nan
                case "reward":
                    reward = np.inf
                case "shape":
                    observation = np.zeros(2)
        return observation, reward, *rest


class Telling(Toy):
    """Prints, reports through `info`, and succeeds in every second episode."""

    def info(self):
        print("chatter")
        return {"t": self.t, "jax": "jax" in sys.modules, "is_success": self.episode % 2 == 0}


class Unrepeatable(Toy):
    def observe(self):
        return np.random.default_rng().random(1)


class Reach(Toy):
    """Moves a point to a goal, and ends there."""

    observation_space = spaces.Dict(
        {key: box(2, np.inf) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = box(2)

    def __init__(self):
        super().__init__(length=10)

    def observe(self):
        if self.t == 0:
            self.point, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return {"observation": self.point, "achieved_goal": self.point, "desired_goal": self.goal}

    def step(self, action):
        self.t += 1
        self.point = self.point + 0.3 * action
        info = {"is_success": self.compute_terminated(self.point, self.goal, {}), **self.info()}
        reward = self.compute_reward(self.point, self.goal, info)
        return self.observe(), reward, info["is_success"], self.t == self.length, info

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.1


class DeviceToy(trimtab.DeviceEnv):
    """Pays 1 for ever. Its observation is (a random number of the episode's, step)."""

    observation_space = box(2, np.inf)
    action_space = box(1)
    max_episode_steps = 8

    def __init__(self, nan_below=0.0):
        self.nan_below = nan_below

    def reset(self, key):
        import jax

        state = jax.random.uniform(key, (2,)).at[1].set(0)
        return state, state

    def step(self, state, action, key):
        state = state.at[1].add(1)
        reward = 1 + 0 * (state[0] - self.nan_below) ** 0.5
        return state, state, reward, False, {"t": state[1]}


class Cart(trimtab.DeviceEnv):
    """Has no randomness at all."""

    observation_space = box(2, np.inf)
    action_space = box(1, 2.0)
    max_episode_steps = 7

    def reset(self, key):
        state = np.array([1, 0], np.float32)
        return state, state

    def step(self, state, action, key):
        state = state.at[0].add(0.1 * state[1]).at[1].add(0.3 * action[0])
        return state, state, -(state**2).sum(), abs(state[1]) > 1, {}


class DeviceReach(trimtab.DeviceEnv):
    observation_space, action_space = Reach.observation_space, Reach.action_space
    max_episode_steps = 10

    def reset(self, key):
        import jax

        point, goal = jax.random.uniform(key, (2, 2), minval=-1)
        state = {"observation": point, "achieved_goal": point, "desired_goal": goal}
        return state, state

    def step(self, state, action, key):
        point, goal = state["observation"] + 0.3 * action, state["desired_goal"]
        state = state | {"observation": point, "achieved_goal": point}
        there = self.compute_terminated(point, goal, {})
        return state, state, self.compute_reward(point, goal, {}), there, {"is_success": there}

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return ((achieved - desired) ** 2).sum() < 0.01


class Spot(Aim):
    """`Aim`, with the cue shown only as the column of a bright bar. `secret` holds it too."""

    observation_space = spaces.Dict(
        {"camera": spaces.Box(0, 255, (3, 16, 24), np.uint8), "clock": box(1, 99), "secret": box(1)}
    )

    def observe(self):
        super().observe()
        return {"camera": self.render().transpose(2, 0, 1), "clock": [self.t], "secret": [self.cue]}

    def render(self):
        picture, column = np.zeros((16, 24, 3), np.uint8), round(10 + 10 * self.cue)
        picture[:, column : column + 4] = 255, 200, 100
        return picture


class Slide(gymnasium.Env):
    """Slides to a goal. The best return is about -1.6, and that of random actions -18."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = box(1)

    def __init__(self, scale=1.0, offset=0.0):
        self.scale, self.offset, self.total = scale, offset, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = self.np_random.uniform(-1, 1, 2)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.total += 1
        self.x = float(np.clip(self.x + 0.2 * float(action[0]), -2, 2))
        return self.observe(), self.scale * self.pay() + self.offset, False, self.t >= 25, {}

    def observe(self):
        return np.array([self.x, self.goal])

    def pay(self):
        return -abs(self.x - self.goal)
