"""A linear system with quadratic costs, whose best controller is known exactly."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.types import Array
from trimtab.envs.tasks.drawing import BLUE, GREY, ORANGE, Stroke
from trimtab.envs.tasks.task import Task

DYNAMICS = np.array(
    [[1.0, 0.3, 0.0, 0.0], [0.1, 0.8, 0.1, 0.0], [0.0, 0.0, 1.0, 0.3], [-0.1, 0.0, 0.05, 0.8]],
    np.float32,
)
CONTROL = np.array([[0.1, 0.0], [0.5, 0.2], [0.0, 0.1], [-0.2, 0.5]], np.float32)
STATE_COST = np.diag(np.array([0.1, 0.05, 0.1, 0.05], np.float32))
ACTION_COST = np.array([[0.1, 0.03], [0.03, 0.1]], np.float32)


@dataclass(frozen=True)
class LinearQuadratic(Task):
    """x′ = A·x + B·u, with the reward -(xᵀQx + uᵀRu): two coupled masses, each tipping over."""

    max_episode_steps = 20
    frames_per_second = 5
    start_range = (1.0, 1.0, 1.0, 1.0)
    observation_size = 4
    action_limit = (4.0, 4.0)

    def advance(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        cost = state @ STATE_COST @ state + action @ ACTION_COST @ action
        return state @ DYNAMICS.T + action @ CONTROL.T, -cost, False

    def optimal_gain(self, discount: float = 0.99) -> np.ndarray:
        """Return K [2, 4] of the optimal u = -K·x, by iterating the discounted Riccati equation."""
        value = np.zeros((4, 4))
        for _ in range(1_000):
            ahead = discount * CONTROL.T @ value
            gain: np.ndarray = np.linalg.solve(ACTION_COST + ahead @ CONTROL, ahead @ DYNAMICS)
            value = STATE_COST + discount * DYNAMICS.T @ value @ (DYNAMICS - CONTROL @ gain)
        return gain

    def draw(self, state: np.ndarray) -> list[Stroke]:
        strokes = [Stroke((0, -1), (0, 1), 0.005, GREY)]
        masses = state.reshape(2, 2) / 3
        for (x, speed), y, color in zip(masses, (0.3, -0.3), (BLUE, ORANGE), strict=True):
            strokes.append(Stroke((x, y), (x + speed, y), 0.015, GREY))
            strokes.append(Stroke((x, y), (x, y), 0.08, color))
        return strokes
