"""A task's dynamics are written once, against the array API, and run in NumPy or in JAX."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from trimtab.core.backend import jax
from trimtab.core.types import Array, Tree
from trimtab.envs.simulators.device import DeviceEnv
from trimtab.envs.tasks.drawing import PictureWindow, Stroke, paint


class Task(ABC):
    """States and actions are float32 vectors. A subclass's fields are its `env_kwargs`."""

    max_episode_steps: ClassVar[int]
    reward_threshold: ClassVar[float | None] = None
    frames_per_second: ClassVar[int]
    start_range: ClassVar[tuple[float, ...]]
    """Each element of the first state is uniform within ± this."""
    observation_size: ClassVar[int]
    action_limit: ClassVar[tuple[float, ...]]

    @abstractmethod
    def advance(self, state: Array, action: Array) -> tuple[Array, Array, Array]:
        """Return the next state, the reward, and whether the episode has terminated."""

    @abstractmethod
    def draw(self, state: np.ndarray) -> list[Stroke]:
        """Return a picture within [-1, 1]², with y upward."""

    def observe(self, state: Array) -> Array:
        return state

    def info(self, state: Array) -> dict[str, Array]:
        return {}

    def start(self, uniform: Array) -> Array:
        """Return the first state, from numbers uniform in [0, 1)."""
        return (2 * uniform - 1) * np.array(self.start_range, np.float32)

    def spaces(self) -> tuple[spaces.Box, spaces.Box]:
        limit = np.array(self.action_limit, np.float32)
        largest = float(np.finfo(np.float32).max)
        return spaces.Box(-largest, largest, (self.observation_size,)), spaces.Box(-limit, limit)


class GymTask(gymnasium.Env[np.ndarray, np.ndarray]):
    metadata: dict[str, Any] = {"render_modes": ["rgb_array", "human"]}  # noqa: RUF012

    def __init__(self, task: type[Task], render_mode: str | None = None, **options: Any) -> None:
        self.task = task(**options)
        self.observation_space, self.action_space = self.task.spaces()
        self.metadata = {**self.metadata, "render_fps": task.frames_per_second}
        self.render_mode = render_mode
        self._limit = np.array(task.action_limit, np.float32)
        self._window = PictureWindow(task.frames_per_second) if render_mode == "human" else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.state = self.task.start(self.np_random.random(len(self.task.start_range), np.float32))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.minimum(np.maximum(np.asarray(action, np.float32), -self._limit), self._limit)
        self.state, reward, terminated = self.task.advance(self.state, action)
        return self._observe(), float(reward), bool(terminated), False, self.task.info(self.state)

    def render(self) -> Any:
        return paint(self.task.draw(self.state)) if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        if self._window is not None:
            self._window.close()

    def _observe(self) -> np.ndarray:
        if self._window is not None:
            self._window.show(paint(self.task.draw(self.state)))
        return np.array(self.task.observe(self.state))


class DeviceTask(DeviceEnv):
    def __init__(self, task: type[Task], **options: Any) -> None:
        self.task = task(**options)
        self.observation_space, self.action_space = self.task.spaces()
        self.max_episode_steps = task.max_episode_steps
        self.reward_threshold = task.reward_threshold

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = self.task.start(jax.random.uniform(key, (len(self.task.start_range),)))
        return state, self.task.observe(state)

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, Array, Array, Array, Any]:
        state, reward, terminated = self.task.advance(state, action)
        return state, self.task.observe(state), reward, terminated, self.task.info(state)
