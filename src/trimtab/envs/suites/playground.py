"""MuJoCo Playground's tasks as device environments."""

import contextlib
import difflib
import sys
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.backend import jax
from trimtab.core.errors import UsageError
from trimtab.core.types import Array, Tree
from trimtab.envs.simulators.device import DeviceEnv


class PlaygroundEnv(DeviceEnv):
    """A task without its training wrapper, which loses final observations and repeats starts."""

    def __init__(self, name: str, **overrides: Any) -> None:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                from mujoco_playground import registry
        except ImportError as error:
            raise UsageError(f"playground/{name} needs the playground extra ({error}).") from None
        if name not in registry.ALL_ENVS:
            nearest = difflib.get_close_matches(name, registry.ALL_ENVS, 1, 0)[0]
            raise UsageError(f"Playground has no task {name!r}. Did you mean {nearest}?")
        config = registry.get_default_config(name)
        on_gpu = any(device.platform == "gpu" for device in jax.numpy.zeros(()).devices())
        overrides = {"impl": "warp" if on_gpu else "jax", **overrides}
        self._task = registry.load(name, config, overrides)
        self._shares_buffers = overrides["impl"] == "warp"
        # Playground repeats actions only in its training wrapper, which is not used here.
        self._action_repeat = int(overrides.get("action_repeat", config.get("action_repeat", 1)))
        self.max_episode_steps = int(overrides.get("episode_length", config.episode_length))
        observation = jax.eval_shape(self.reset, jax.random.key(0))[1]
        self.observation_space = spaces.Box(-np.inf, np.inf, observation.shape)
        self.action_space = spaces.Box(-1, 1, (self._task.action_size,))

    def reset(self, key: Array) -> tuple[Tree, Array]:
        # Tasks keep the key in their state, and expect JAX's default kind of key.
        state = self._task.reset(jax.random.bits(key, (2,)))
        return state, _sensors(state)

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, Array, Array, Array, Any]:
        # Tasks write into these dicts, which must not change the state that was passed in.
        state = state.replace(info=dict(state.info), metrics=dict(state.metrics))
        state = self._task.step(state, action)
        return state, _sensors(state), state.reward, state.done > 0, state.metrics

    def _where(self, chosen: Array, new: Tree, old: Tree) -> Tree:
        """Select `new` where chosen. MJX selects its own data, as Warp shares some buffers."""
        from mujoco import mjx

        def pick(new: Any, old: Any) -> Any:
            if isinstance(old, mjx.Data):
                return new.where(~chosen, old)
            return jax.numpy.where(chosen, new, old)

        return jax.tree.map(pick, new, old, is_leaf=lambda node: isinstance(node, mjx.Data))


def _sensors(state: Tree) -> Array:
    """Return what a robot could measure, without the privileged state that some tasks add."""
    return state.obs["state"] if isinstance(state.obs, dict) else state.obs
