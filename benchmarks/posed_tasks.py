"""Small tasks whose difficulty is in how they are posed, each with a good controller."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete
from small_tasks import Small


class Posed(Small):
    """A task that states no time limit, as a user's own class seldom does."""

    def __init__(self) -> None:
        super().__init__()
        self.spec = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start()
        return self.state.astype(np.float32), {}

    def start(self) -> None:
        pass


class Orchard(Posed):
    """Sell saplings now, or plant them for twice as much from step 300 on. It sees the date."""

    observations, limit = 2, 360

    def start(self):
        self.state = np.zeros(2)

    def move(self, action):
        planted = (1 + action[0]) / 2 * (self.steps < 60)
        self.state = self.state + np.array([1, planted])
        if self.steps < 60:
            return 1 - planted, False
        return self.state[1] / 30 * (self.steps >= 300), False

    @staticmethod
    def best(observation):
        return [1.0]


class SlowTanks(Posed):
    """Hold the lower of two tanks at a level. A step is a five-hundredth of their time constant."""

    observations, limit = 3, 2_000

    def move(self, action):
        upper, lower, wanted = self.state
        rates = np.array([3 * action[0] - upper, upper - lower, 0])
        self.state = self.state + 0.002 * rates
        return -abs(lower - wanted), False

    @staticmethod
    def best(observation):
        upper, lower, wanted = observation
        return np.clip([wanted / 3 + 30 * (wanted - lower) - 6 * (upper - lower)], -1, 1)


class Dosing(Posed):
    """Dose two baths to their levels. The pumps go up to 500, where about 1 is needed."""

    observations, actions, limit = 4, 2, 40

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Box(0, 500, (2,))

    def start(self):
        self.state = 1.5 + self.state

    def move(self, action):
        self.state[:2] = np.minimum(0.7 * self.state[:2] + 0.3 * action, 6)
        return 1 / (1 + 4 * np.sum((self.state[:2] - self.state[2:]) ** 2)), False

    @staticmethod
    def best(observation):
        return np.maximum((observation[2:] - 0.7 * observation[:2]) / 0.3, 0)


class Puck(Posed):
    """Bring a puck to rest at the origin, with no friction and no sight of its speed."""

    limit = 100

    def start(self):
        self.speed = self.np_random.uniform(-1, 1)

    def move(self, action):
        self.speed += 0.3 * action[0]
        self.state = self.state + 0.1 * self.speed
        return math.exp(-4 * abs(self.state[0])), False

    def best(self, observation):
        return np.clip([-12 * observation[0] - 3.5 * self.speed], -1, 1)


class Cue(Posed):
    """A sign shows at the first step which of three doors will pay, ten steps later."""

    observations, limit = 2, 11

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Discrete(3)

    def start(self):
        self.door = self.np_random.integers(3)
        self.state = np.array([self.door - 1.0, 0])

    def move(self, action):
        self.state = np.array([0, self.steps + 1.0])
        is_last = self.steps == self.limit - 1
        return float(is_last and action == self.door), is_last

    def best(self, observation):
        return self.door


class Oven(Posed):
    """An oven has to be hot at step 80, which nothing shows, and heating costs until then."""

    limit = 80

    def move(self, action):
        power = (1 + action[0]) / 2
        self.state = 0.92 * self.state + 0.3 * power
        is_last = self.steps == self.limit - 1
        return -power - 10 * max(2.5 - self.state[0], 0) * is_last, False

    def best(self, observation):
        return [1.0 if self.steps >= self.limit - 13 else -1.0]


class Solar(Posed):
    """Surplus power sells for 0.4 in the first 48 steps, or is stored for 1 in the last 48."""

    observations, limit = 2, 288

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Box(0, 1, (1,))

    def start(self):
        self.state = np.zeros(2)

    def move(self, action):
        kept = action[0] * (self.steps < 48)
        used = self.state[1] / (self.limit - self.steps) * (self.steps >= 240)
        self.state = np.array([(self.steps + 1) % self.limit / 12, self.state[1] + kept - used])
        return used + 0.4 * (1 - kept) * (self.steps < 48), False

    @staticmethod
    def best(observation):
        return [1.0]


class FineStep(Posed):
    """Push a mass to the origin in three seconds, which are 1,500 steps."""

    observations, limit = 2, 1_500

    def start(self):
        self.state[1] = 0

    def move(self, action):
        self.state[1] += 0.004 * action[0]
        self.state[0] += 0.002 * self.state[1]
        return -0.002 * abs(self.state[0]), False

    @staticmethod
    def best(observation):
        place, speed = observation
        stops_at = place + speed * abs(speed) / 4
        return np.clip([-50 * stops_at - 3 * speed], -1, 1)


class WideBounds(Posed):
    """Three joints lag behind their commands. Their goals are within ±1, and the bounds ±100."""

    observations, actions, limit = 6, 3, 25

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Box(-100, 100, (3,))

    def move(self, action):
        self.state[:3] = np.clip(0.7 * self.state[:3] + 0.3 * action, -2, 2)
        return math.exp(-np.sum((self.state[:3] - self.state[3:]) ** 2)), False

    @staticmethod
    def best(observation):
        return (observation[3:] - 0.7 * observation[:3]) / 0.3


class Ratchet(Posed):
    """A lever earns 1 each time that it changes sides. Nothing shows which side it is on."""

    limit = 40

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Discrete(2)

    def start(self):
        self.side, self.state = self.np_random.integers(2), 20 + 5 * self.state

    def move(self, action):
        before, self.side = self.side, int(action)
        return float(before != self.side), False

    def best(self, observation):
        return self.steps % 2


class Deadline(Posed):
    """A leaking tank has to be full when the episode terminates at step 30, which nothing shows."""

    limit = 30

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Box(0, 1, (1,))

    def start(self):
        self.state = abs(self.state)

    def move(self, action):
        self.state = 0.9 * self.state + 0.3 * action
        is_last = self.steps == self.limit - 1
        return -action[0] - 15 * max(1 - self.state[0], 0) * is_last, is_last

    def best(self, observation):
        kept = 0.9 ** (self.limit - 1 - self.steps)
        wanted = 3 - 2 / kept  # From this level, a full flow just fills it in time.
        return np.clip((wanted - 0.9 * observation) / 0.3, 0, 1)


class Dispatch(Posed):
    """Give each job to one of the three free machines among twelve. Later ones pay more."""

    limit = 20

    def __init__(self) -> None:
        super().__init__()
        self.action_space = Discrete(12)

    def start(self):
        self.state = self.np_random.uniform(0.5, 1.5, 1)
        self.free = self.np_random.permutation(12) < 3

    def action_masks(self):
        return self.free

    def move(self, action):
        if not self.free[int(action)]:
            raise ValueError("That machine is busy.")
        reward = self.state[0] * (action + 1) / 12
        self.start()
        return reward, False

    def best(self, observation):
        return np.flatnonzero(self.free)[-1]


TASKS = (
    *(Solar, FineStep, WideBounds, Ratchet, Deadline, Dispatch),
    *(Orchard, SlowTanks, Dosing, Puck, Cue, Oven),
)
