"""An environment in JAX behind Gymnasium's calls, for a policy with stages in the host loop.

Its keys are not those of `DeviceSimulators`. Stored runs need them to replay their episodes.
"""

from typing import Any

from trimtab.core.backend import jax
from trimtab.envs import masks
from trimtab.envs.simulators.device import DeviceEnv


class Hosted:
    def __init__(self, env: DeviceEnv) -> None:
        def step(state: Any, key: Any, action: Any) -> Any:
            key, now = jax.random.split(key)
            return key, *env.step(state, action, now)

        self._reset, self._step = jax.jit(env.reset), jax.jit(step)
        if masks.has_method(env):
            self.action_masks = lambda: jax.device_get(masks.from_method(env, self._state))

    def reset(self, *, seed: int) -> tuple[Any, dict[str, Any]]:
        self._key, first = jax.random.split(jax.random.key(seed))
        self._state, observation, *info = self._reset(first)
        return jax.device_get(observation), jax.device_get(info[0]) if info else {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self._key, self._state, *results = self._step(self._state, self._key, action)
        observation, reward, terminated, info = jax.device_get(results)
        return observation, reward, terminated, False, info
