"""DeepMind Control's and Meta-World's tasks as Gymnasium environments."""

import difflib
import re
import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from trimtab.core.errors import UsageError, require_extra

Step = tuple[Any, float, bool, bool, dict[str, Any]]

_PREFIXES = {
    r"Panda\w+-v\d": "panda_gym:",
    r"\w+BulletEnv-v\d": "pybullet_envs_gymnasium:",
    r"(highway|merge|roundabout|parking|intersection|racetrack)(-fast)?-v\d": "highway_env:",
    r"(MiniGrid|BabyAI)-.+": "minigrid:",
    r"Mjlab-.+": "mjlab/",
    r"(Push|Pick|Pull|Stack|Poke)Cube\w*-v\d|MS-.+": "maniskill/",
    r"ALE/.+": "ale_py:",
    r"PyFlyt/.+": "PyFlyt.gym_envs:",
    r"myo\w+-v\d": "myosuite:",
    r"simple(_\w+)?-v\d": "mpe/",
    r".+-(MinAtar|bsuite|misc)": "gymnax/",
    "ant|halfcheetah|hopper|humanoid(standup)?|inverted_(double_)?pendulum|pusher|reacher|swimmer|"
    "walker2d": "brax/",
    r"(acrobot|ball.in.cup|cartpole|cheetah|dog|finger|fish|hopper|humanoid|pendulum|point.mass|"
    r"quadruped|reacher|swimmer|walker)[-_][a-z_-]{3,}\d*": "dm_control/",
    r"(Acrobot|Cartpole|Cheetah|Finger|Fish|Hopper|Humanoid|Pendulum|Reacher|Walker|Go1|G1|Leap|"
    r"Aloha|Panda)[A-Z][A-Za-z]+": "playground/",
}
"""Patterns of ids that Gymnasium does not know, and the prefix that each one needs."""


def hint_for(name: str) -> str:
    """Suggest what to write in place of an id that Gymnasium does not know."""
    for pattern, prefix in _PREFIXES.items():
        if re.fullmatch(pattern, name):
            return f"Try {prefix}{name}."
    return f"If a package registers it, name that first, as in my_package:{name}."


def usual_bounds(env: object) -> dict[str, Any]:
    """Return default action bounds, as settings, for a known task that declares none."""
    if isinstance(env, str) and env.startswith("dm_control/lqr"):
        return {"action_low": (-10.0,), "action_high": (10.0,)}  # The optimum needs about 5.5.
    return {}


def spec_of(name: str) -> EnvSpec | None:
    """Return the spec of a DeepMind Control or Meta-World task, or None for any other name."""
    suite, _, task = name.partition("/")
    if suite == "dm_control":
        tasks = {"-".join(pair).replace("_", "-"): pair for pair in _control_suite().ALL_TASKS}
        key = known_task(task.removesuffix("-v0").replace("_", "-"), tasks, suite)
        return EnvSpec(name, partial(ControlSuite, *tasks[key]), max_episode_steps=1_000)
    if suite == "MetaWorld":
        ids = require_extra("envpool", "metaworld", name).list_all_envs()
        known_task(task, [each.partition("/")[2] for each in ids if each.startswith(suite)], suite)
        return EnvSpec(name, partial(MetaWorld, name), max_episode_steps=500)
    return None


class ControlSuite(gymnasium.Env[Any, Any]):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, domain: str, task: str, render_mode: str | None = None, **options: Any):
        # Gymnasium's wrapper counts the steps, so that max_episode_steps can raise the limit.
        # The seed is fixed because LQR draws its springs when made, and all copies must be alike.
        usual = {"time_limit": np.inf, "random": 0}
        self._env = _control_suite().load(domain, task, usual | options)
        self.render_mode, self._camera = render_mode, 2 if domain == "quadruped" else 0
        self.metadata = self.metadata | {"render_fps": round(1 / self._env.control_timestep())}
        actions = self._env.action_spec()
        low, high = (np.broadcast_to(b, actions.shape) for b in (actions.minimum, actions.maximum))
        self.action_space = gymnasium.spaces.Box(low, high, dtype=np.float64)
        size = sum(int(np.prod(part.shape)) for part in self._env.observation_spec().values())
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(2**32))
        # quadruped-escape would open OpenGL for its terrain, which aborts where there is no screen.
        self._env.physics._make_rendering_contexts = lambda: None
        try:
            return _flat(self._env.reset()), {}
        finally:
            del self._env.physics._make_rendering_contexts

    def step(self, action: np.ndarray) -> Step:
        step = self._env.step(action)
        terminated = step.discount == 0
        return _flat(step), step.reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        return self._env.physics.render(camera_id=self._camera)

    def close(self) -> None:
        self._env.close()


class MetaWorld(gymnasium.Env[Any, Any]):
    def __init__(self, name: str, **options: Any) -> None:
        envpool = require_extra("envpool", "metaworld", name)
        # EnvPool hides the goal, which is meant for meta-learning. Single tasks are posed with it.
        options.setdefault("partially_observable", False)
        self._make = partial(envpool.make_gymnasium, name, num_envs=1, num_threads=1, **options)
        self._pool = self._make()
        self.action_space = self._pool.action_space
        self.observation_space = gymnasium.spaces.Box(
            -np.inf, np.inf, self._pool.observation_space.shape
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._pool = self._make(seed=int(self.np_random.integers(2**31 - 1)))  # No way to reseed.
        self._has_succeeded = False
        return self._pool.reset()[0][0].astype(np.float32), {}

    def step(self, action: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = self._pool.step(action[None])
        self._has_succeeded |= bool(info["success"][0])  # Meta-World counts success at any step.
        seen, ends = observation[0].astype(np.float32), (terminated[0], truncated[0])
        return seen, reward[0], *ends, {"is_success": self._has_succeeded}


def _control_suite() -> Any:
    with warnings.catch_warnings(action="ignore"):  # It warns needlessly of a missing screen.
        purpose = "DeepMind Control (from Python 3.13, see docs/suites.md)"
        return require_extra("dm_control.suite", "dm-control", purpose)


def known_task(task: str, tasks: Collection[str], suite: str) -> str:
    if task not in tasks:
        nearest = difflib.get_close_matches(task, tasks, 1, 0)[0]
        raise UsageError(f"There is no task {suite}/{task}. Did you mean {suite}/{nearest}?")
    return task


def _flat(step: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in step.observation.values()], dtype=np.float32)
