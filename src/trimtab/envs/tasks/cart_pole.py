"""The cart-pole of Barto, Sutton and Anderson (1983), pushed by a continuous force."""

import math
from dataclasses import dataclass

import numpy as np

from trimtab.core.types import Array, namespace
from trimtab.envs.tasks.drawing import BLUE, GREY, ORANGE, Stroke
from trimtab.envs.tasks.task import Task

DT, GRAVITY = 0.02, 9.8
TRACK, LARGEST_ANGLE = 2.4, math.radians(12)


@dataclass(frozen=True)
class CartPole(Task):
    """The state is the cart's position and speed, then the pole's angle and its rate."""

    cart_mass: float = 1.0
    pole_mass: float = 0.1
    half_length: float = 0.5

    max_episode_steps = 200
    reward_threshold = 200.0
    frames_per_second = 50
    start_range = (0.05, 0.05, 0.05, 0.05)
    observation_size = 4
    action_limit = (10.0,)

    def advance(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        xp = namespace(state)
        speed, angle, spin = state[1], state[2], state[3]
        sin, cos = xp.sin(angle), xp.cos(angle)
        mass, moment = self.cart_mass + self.pole_mass, self.pole_mass * self.half_length
        push = (action[0] + moment * spin**2 * sin) / mass
        inertia = self.half_length * (4 / 3 - self.pole_mass * cos**2 / mass)
        tipping = (GRAVITY * sin - cos * push) / inertia
        acceleration = push - moment * tipping * cos / mass
        state = state + DT * xp.asarray([speed, acceleration, spin, tipping])
        return state, 1.0, (xp.abs(state[0]) > TRACK) | (xp.abs(state[2]) > LARGEST_ANGLE)

    def draw(self, state: np.ndarray) -> list[Stroke]:
        x, floor = 0.85 * state[0] / TRACK, -0.3
        tip = (x + 0.7 * math.sin(state[2]), floor + 0.7 * math.cos(state[2]))
        return [
            Stroke((-1, floor), (1, floor), 0.01, GREY),
            Stroke((x - 0.08, floor), (x + 0.08, floor), 0.07, BLUE),
            Stroke((x, floor), tip, 0.025, ORANGE),
        ]
