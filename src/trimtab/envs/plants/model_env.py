"""Runs a fitted plant as an environment, inside the compiled loop."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array
from trimtab.envs.plants.model import PlantModel, windows
from trimtab.envs.simulators.device import DeviceEnv
from trimtab.spaces.observations import nested


class ModelState(NamedTuple):
    window: Array
    """[L, C] whose newest row still waits for its action."""
    member: Array
    at: Array
    """[2] the logged rows that the replayed signals and the noise have reached."""
    shift: Array
    """[S] what is added to the replayed signals."""
    flaws: Array
    """[2, A] the errors of each action's gain and offset."""


class ModelEnv(DeviceEnv):
    """An episode starts at a logged row, and is played by one member.

    Setpoints and measured disturbances go on as they did in the log. The noise is a stretch of the
    fit's own errors, so it holds the disturbances that nothing measures.
    """

    def __init__(self, model: PlantModel, doubt: float = 0.0, is_wary: bool = False) -> None:
        """With `doubt`, each episode's actions are off by up to that share in gain and offset.

        If it `is_wary`, a network's model charges for leaving the data, where it only guesses.
        """
        self._is_wary = is_wary and "support" in model.arrays
        self.model, self._doubt, interface, stated = model, doubt, model.interface, model.stated
        bounds = interface.bounds.box
        boxes = {f.path: spaces.Box(-np.inf, np.inf, f.shape) for f in interface.fields}
        self.observation_space = _space(nested(boxes))
        low, high = (np.reshape(x, bounds.shape).astype(bounds.dtype) for x in bounds.arrays[:2])
        self.action_space = spaces.Box(low, high, dtype=np.dtype(bounds.dtype).type)
        self.max_episode_steps = model.about["episode_steps"]
        names = {"observation_names": stated.observation_names, "action_names": stated.action_names}
        self.metadata = names | {"dt": stated.period}
        self._signals, self._actions = slice(model.signals), slice(model.signals, None)

    def reset(self, key: Array) -> tuple[ModelState, Any]:
        arrays, model = jax.tree.map(jnp.asarray, self.model.arrays), self.model
        counts = [len(arrays[name]) for name in ("starts", "rows", "linear", "shifts")]
        start, noise, member, shift = jax.random.randint(key, (4,), 0, jnp.array(counts))
        start, shift = arrays["starts"][start], arrays["shifts"][shift]
        window = windows(arrays["rows"], arrays["position"], start, model.lags)
        window = window.at[0, self._signals].set(
            model.bounded(self._shifted(window[0, self._signals], shift))
        )
        shape, doubt = (2, model.interface.action_size), self._doubt
        flaws = jax.random.uniform(jax.random.fold_in(key, 1), shape, minval=-doubt, maxval=doubt)
        state = ModelState(window, member, jnp.stack([start, noise]), shift, flaws)
        return state, self._seen(window)[0]

    def step(self, state: ModelState, action: Array, key: Array) -> Any:
        arrays, model = jax.tree.map(jnp.asarray, self.model.arrays), self.model
        action = model.standard(self._switched(action.ravel(), key), self._actions)
        window = state.window.at[0, self._actions].set(action)
        at = (state.at + 1) % len(arrays["rows"])
        outside = self._shifted(arrays["rows"][at[0], self._signals], state.shift)
        outside = jnp.where(arrays["held"], window[0, self._signals], outside)
        gain, offset = state.flaws * ~arrays["switches"]
        felt = window.at[:, self._actions].add(gain * window[:, self._actions] + offset)
        after = model.advance(felt[None], outside[None], state.member)
        after = model.bounded(after + arrays["noise"][at[1]])
        reward, row = model.reward(window[None], after), jnp.append(after, action)
        reward -= model.strangeness(window) if self._is_wary else 0
        window = jnp.vstack([row, window[:-1]])
        observation, info = self._seen(window)
        terminated = model.terminates(after)
        return state._replace(window=window, at=at), observation, reward, terminated, info

    def _shifted(self, signals: Array, shift: Array) -> Array:
        """Move setpoints to other levels within their logged range, as a log may have few."""
        return jnp.where(
            shift != 0, jnp.clip(signals + shift, *self.model.arrays["range"]), signals
        )

    def _switched(self, action: Array, key: Array) -> Array:
        """Send an action that was only ever logged at its bounds to one of them.

        The log cannot tell a switch from a valve. Drawing the bound is right on average for a
        valve, and its noise leads a policy to the bounds, which is right for both.
        """
        if not (switches := self.model.arrays["switches"]).any():
            return action
        low, high = self.model.interface.bounds.box.arrays[:2]
        drawn = jax.random.uniform(key, action.shape, minval=low, maxval=high)
        return jnp.where(switches, jnp.where(drawn < action, high, low), action)

    def _seen(self, window: Array) -> tuple[Any, dict[str, Array]]:
        model, interface = self.model, self.model.interface
        signals = model.raw(window[0, self._signals], self._signals)
        parts = {f.path: signals[span].reshape(f.shape) for f, span in interface.spans}
        return nested(parts), dict(zip(model.hidden, signals[interface.fields_size :], strict=True))


def _space(tree: Any) -> spaces.Space[Any]:
    if isinstance(tree, dict):
        return spaces.Dict([(key, _space(part)) for key, part in tree.items()])
    return spaces.Tuple(map(_space, tree)) if isinstance(tree, tuple) else tree
