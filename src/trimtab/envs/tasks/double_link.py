"""Swing up a two-link pendulum with motors too weak to lift it, and hold it there."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.types import Array, clip, namespace
from trimtab.envs.tasks.drawing import BLUE, GREY, ORANGE, Stroke
from trimtab.envs.tasks.task import Task

DT, SUBSTEPS, GRAVITY, MAX_SPEED = 0.05, 4, 9.81, 20.0
LENGTH, MASS = 0.5, 0.5
SUCCESS_HEIGHT, SUCCESS_STEPS = 0.9, 100


@dataclass(frozen=True)
class DoubleLink(Task):
    """Two rods with a point mass at the end of each, and a motor at each joint.

    The state is both angles from hanging down, their rates, and the steps that the tip has been
    up. Holding the arm level takes 7.4 N·m at the shoulder, or 2.5 folded; the motors have 1.5.
    """

    damping: float = 0.05

    max_episode_steps = 300
    frames_per_second = 20
    start_range = (0.1, 0.1, 0.1, 0.1, 0.0)
    observation_size = 6
    action_limit = (1.5, 1.5)

    def advance(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        xp = namespace(state)
        angles, rates = state[:2], state[2:4]
        for _ in range(SUBSTEPS):
            rates = clip(rates + DT / SUBSTEPS * self._pull(angles, rates, action), MAX_SPEED)
            angles = angles + DT / SUBSTEPS * rates
        height = -xp.sum(xp.cos(angles)) / 2
        steps_up = xp.where(height > SUCCESS_HEIGHT, state[4:] + 1, 0)
        reward = height - 0.002 * xp.sum(rates**2) - 0.001 * xp.sum(action**2)
        return xp.concat([angles, rates, steps_up]), reward, False

    def observe(self, state: Array) -> Array:
        xp = namespace(state)
        return xp.concat([xp.cos(state[:2]), xp.sin(state[:2]), state[2:4]])

    def info(self, state: Array) -> dict[str, Array]:
        return {"is_success": state[4] >= SUCCESS_STEPS}

    def draw(self, state: np.ndarray) -> list[Stroke]:
        x, y = 0.45 * np.cumsum(np.sin(state[:2])), -0.45 * np.cumsum(np.cos(state[:2]))
        line = 0.9 * SUCCESS_HEIGHT
        return [
            Stroke((-1, line), (1, line), 0.005, GREY),
            Stroke((0, 0), (x[0], y[0]), 0.04, BLUE),
            Stroke((x[0], y[0]), (x[1], y[1]), 0.04, ORANGE),
        ]

    def _pull(self, angles: Array, rates: Array, torques: Array) -> Array:
        """Return the angular accelerations, from Lagrange's equations divided by m·l²."""
        xp = namespace(angles)
        shoulder = (torques[0] - self.damping * rates[0]) / (MASS * LENGTH**2)
        elbow = (torques[1] - self.damping * (rates[1] - rates[0])) / (MASS * LENGTH**2)
        sin, cos = xp.sin(angles[0] - angles[1]), xp.cos(angles[0] - angles[1])
        weight = GRAVITY / LENGTH * xp.sin(angles)
        upper = shoulder - elbow - sin * rates[1] ** 2 - 2 * weight[0]
        lower = elbow + sin * rates[0] ** 2 - weight[1]
        return xp.asarray([upper - cos * lower, 2 * lower - cos * upper]) / (2 - cos**2)
