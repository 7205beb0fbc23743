"""Gymnasium's Pendulum-v1, in a form that JAX can run."""

import math
from dataclasses import dataclass

import numpy as np

from trimtab.core.types import Array, clip, namespace
from trimtab.envs.tasks.drawing import BLUE, GREY, Stroke
from trimtab.envs.tasks.task import Task

DT, MAX_SPEED = 0.05, 8.0


@dataclass(frozen=True)
class Pendulum(Task):
    """The state is the angle from upright and its rate. The rod has unit mass and length."""

    g: float = 10.0

    max_episode_steps = 200
    frames_per_second = 20
    start_range = (math.pi, 1.0)
    observation_size = 3
    action_limit = (2.0,)

    def advance(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        xp = namespace(state)
        angle, speed, torque = state[0], state[1], action[0]
        error = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = error**2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = clip(speed + (1.5 * self.g * xp.sin(angle) + 3 * torque) * DT, MAX_SPEED)
        return xp.asarray([angle + speed * DT, speed]), -cost, False

    def observe(self, state: Array) -> Array:
        xp = namespace(state)
        return xp.asarray([xp.cos(state[0]), xp.sin(state[0]), state[1]])

    def draw(self, state: np.ndarray) -> list[Stroke]:
        tip = (-0.8 * math.sin(state[0]), 0.8 * math.cos(state[0]))
        return [Stroke((0, 0), tip, 0.07, BLUE), Stroke((0, 0), (0, 0), 0.03, GREY)]
