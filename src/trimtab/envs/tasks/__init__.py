"""The built-in tasks."""

import gymnasium

from trimtab.envs.tasks.cart_pole import CartPole
from trimtab.envs.tasks.double_link import DoubleLink
from trimtab.envs.tasks.linear_quadratic import LinearQuadratic
from trimtab.envs.tasks.pendulum import Pendulum
from trimtab.envs.tasks.task import GymTask, Task

TASKS: dict[str, type[Task]] = {
    "trimtab/CartPoleContinuous-v0": CartPole,
    "trimtab/DoubleLink-v0": DoubleLink,
    "trimtab/LinearQuadratic-v0": LinearQuadratic,
    "trimtab/Pendulum-v0": Pendulum,
}


def register() -> None:
    for name, task in TASKS.items():
        gymnasium.register(
            name,
            f"{GymTask.__module__}:{GymTask.__name__}",
            reward_threshold=task.reward_threshold,
            max_episode_steps=task.max_episode_steps,
            kwargs={"task": task},
        )
