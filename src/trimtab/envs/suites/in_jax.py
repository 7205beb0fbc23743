"""The tasks of gymnax, Brax and MuJoCo Playground as device environments.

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
from trimtab.envs.swapping import swapped

MODELS = 4096
"""How many models a randomizer of Playground draws. Each episode gets one of them."""


class GymnaxEnv(DeviceEnv):
    def __init__(self, name: str, **options: Any) -> None:
        """Make the task. Each option sets a field of its parameters, or else is passed to it."""
        gymnax = require_extra("gymnax", "gymnax", f"gymnax/{name}")
        known_task(name, gymnax.registered_envs, "gymnax")
        names = {field.name for field in fields(gymnax.make(name)[1])}
        self._task, usual = gymnax.make(name, **{k: options[k] for k in options.keys() - names})
        self._parameters = usual.replace(**{k: options[k] for k in options.keys() & names})
        self.max_episode_steps = int(self._parameters.max_steps_in_episode)
        self.observation_space = _observed(self)  # Several tasks declare the wrong shape.
        actions = self._task.action_space(self._parameters)
        self.action_space = gymnax.environments.spaces.gymnax_space_to_gym_space(actions)

    def reset(self, key: Array) -> tuple[Tree, Array]:
        observation, state = self._task.reset_env(key, self._parameters)
        return jax.tree.map(jnp.asarray, state), observation

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, Array, Array, Array, Any]:
        observation, after, *results = self._task.step_env(key, state, action, self._parameters)
        after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state)
        return after, observation, *results


class _BraxStyleEnv(DeviceEnv):
    """A task whose state holds its observation, its reward and whether it is done."""

    def __init__(self, task: Any, privileged_state: bool = False) -> None:
        self._task, self._critic_groups = task, ("privileged_state",) * privileged_state
        self.observation_space = _observed(self)
        if isinstance(self.observation_space, spaces.Box):
            self._critic_groups = ()
        self.action_space = spaces.Box(-1, 1, (task.action_size,))

    def reset(self, key: Array) -> tuple[Tree, Array]:
        state = self._task.reset(key)
        return state, self._seen(state.obs)

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, Array, Array, Array, Any]:
        # Tasks write into these dicts, which must not change the state that was passed in.
        state = state.replace(info=dict(state.info), metrics=dict(state.metrics))
        state = self._task.step(state, action)
        return state, self._seen(state.obs), state.reward, state.done > 0, state.metrics

    def _seen(self, groups: Any) -> Any:
        """Return what a robot could measure, beside any group that the critic is to get."""
        if not isinstance(groups, dict):
            return groups
        hidden = {name: groups[name] for name in self._critic_groups if name in groups}
        return {"state": groups["state"], **hidden} if hidden else groups["state"]


class BraxEnv(_BraxStyleEnv):
    max_episode_steps = 1_000

    def __init__(self, name: str, **options: Any) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            envs = require_extra("brax.envs", "brax", f"brax/{name}")
        super().__init__(envs.get_environment(known_task(name, envs._envs, "brax"), **options))


class PlaygroundEnv(_BraxStyleEnv):
    def __init__(
        self,
        name: str,
        privileged_state: bool = True,
        domain_randomization: bool = True,
        **overrides: Any,
    ) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            suite = require_extra("mujoco_playground", "playground", f"playground/{name}").registry
        config = suite.get_default_config(known_task(name, suite.ALL_ENVS, "playground"))
        on_gpu = any(device.platform == "gpu" for device in jnp.zeros(()).devices())
        overrides = {"impl": "warp" if on_gpu else "jax", **overrides}
        self._models: Tree = None
        super().__init__(suite.load(name, config, overrides), privileged_state)
        # Only by its observation can a stored run be told from one that began with no randomizer.
        if domain_randomization and self._critic_groups:
            with contextlib.redirect_stdout(None):  # It prints a notice if there is none.
                randomizer = suite.get_domain_randomizer(name)
            if randomizer:
                keys = jax.random.split(jax.random.PRNGKey(0), MODELS)
                self._models, self._axes = randomizer(self._task.mjx_model, keys)
        self._shares_buffers = overrides["impl"] == "warp"
        # Playground repeats actions only in its training wrapper, which is not used here.
        self._action_repeat = int(overrides.get("action_repeat", config.get("action_repeat", 1)))
        self.max_episode_steps = int(overrides.get("episode_length", config.episode_length))

    def reset(self, key: Array) -> tuple[Tree, Array]:
        # Tasks keep the key in their state, and expect JAX's default kind of key.
        own = jax.random.bits(key, (2,))
        if self._models is None:
            return super().reset(own)
        number = jax.random.randint(jax.random.fold_in(key, 1), (), 0, MODELS)
        with self._on_model(number):
            state, observation = super().reset(own)
        return (number, state), observation

    def step(self, state: Tree, action: Array, key: Array) -> Any:
        if self._models is None:
            return super().step(state, action, key)
        number, inner = state
        with self._on_model(number):
            inner, *results = super().step(inner, action, key)
        return (number, inner), *results

    def _on_model(self, number: Array) -> contextlib.AbstractContextManager[None]:
        """Give the task one of the drawn models, in the way of Playground's own wrapper."""

        def pick(axis: int | None, values: Any) -> Any:
            return values if axis is None else jnp.take(values, number, axis)

        model = jax.tree.map(pick, self._axes, self._models, is_leaf=lambda axis: axis is None)
        return swapped(self._task.unwrapped, "_mjx_model", model)

    def _where(self, chosen: Array, new: Tree, old: Tree) -> Tree:
        """Select `new` where chosen. MJX selects its own data, as Warp shares some buffers."""
        from mujoco import mjx

        def pick(new: Any, old: Any) -> Any:
            if isinstance(old, mjx.Data):
                return new.where(~chosen, old)
            return jnp.where(chosen, new, old)

        return jax.tree.map(pick, new, old, is_leaf=lambda node: isinstance(node, mjx.Data))


def _observed(env: DeviceEnv) -> spaces.Space[Any]:
    """Return an unbounded space for the observations that `reset` gives."""
    shapes = jax.eval_shape(env.reset, jax.random.key(0))[1]
    boxes = jax.tree.map(lambda each: spaces.Box(-np.inf, np.inf, each.shape), shapes)
    return spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
