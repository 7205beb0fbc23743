"""The tasks of gymnax and Brax as device environments.

The suites' auto-reset is not used: it loses an episode's final observation, or repeats its start.
"""

import contextlib
import sys
from dataclasses import fields
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import require_extra
from trimtab.core.types import Array, Tree
from trimtab.envs.simulators.device import DeviceEnv
from trimtab.envs.suites.catalog import known_task


class GymnaxEnv(DeviceEnv):
    def __init__(self, name: str, **options: Any) -> None:
        """Make the task. Each option sets a field of its parameters, or else is passed to it."""
        gymnax = require_extra("gymnax", "gymnax", f"gymnax/{name}")
        known_task(name, gymnax.registered_envs, "gymnax")
        names = {field.name for field in fields(gymnax.make(name)[1])}
        self._task, usual = gymnax.make(name, **{k: options[k] for k in options.keys() - names})
        self._parameters = usual.replace(**{k: options[k] for k in options.keys() & names})
        self.max_episode_steps = int(self._parameters.max_steps_in_episode)
        # Several tasks declare the wrong observation shape, so take it from `reset`.
        observation = jax.eval_shape(self.reset, jax.random.key(0))[1]
        self.observation_space = spaces.Box(-np.inf, np.inf, observation.shape)
        actions = self._task.action_space(self._parameters)
        self.action_space = gymnax.environments.spaces.gymnax_space_to_gym_space(actions)

    def reset(self, key: Array) -> tuple[Tree, Array]:
        observation, state = self._task.reset_env(key, self._parameters)
        return jax.tree.map(jnp.asarray, state), observation

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, Array, Array, Array, Any]:
        observation, after, *results = self._task.step_env(key, state, action, self._parameters)
        after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state)
        return after, observation, *results


class BraxEnv(DeviceEnv):
    max_episode_steps = 1_000

    def __init__(self, name: str, **options: Any) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            envs = require_extra("brax.envs", "brax", f"brax/{name}")
        self._task = envs.get_environment(known_task(name, envs._envs, "brax"), **options)
        observation = jax.eval_shape(self.reset, jax.random.key(0))[1]
        self.observation_space = spaces.Box(-np.inf, np.inf, observation.shape)
        self.action_space = spaces.Box(-1, 1, (self._task.action_size,))

    def reset(self, key: Array) -> tuple[Tree, Array]:
        state = self._task.reset(key)
        return state, state.obs

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, Array, Array, Array, Any]:
        # Tasks write into these dicts, which must not change the state that was passed in.
        state = state.replace(info=dict(state.info), metrics=dict(state.metrics))
        state = self._task.step(state, action)
        return state, state.obs, state.reward, state.done > 0, state.metrics
