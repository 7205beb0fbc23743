"""Simulators that step a batch of tensors, as Gymnasium vector environments of NumPy arrays."""

from collections import UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from trimtab.core.errors import UsageError
from trimtab.envs.swapping import swapped
from trimtab.envs.tensors import library_of, like, to_numpy

FOR_CRITICS = "critic", "privileged", "privileged_state"
"""The usual names of the observation groups that a policy must not see."""
Step = tuple[Any, Any, Any, Any, dict[str, Any]]


def as_vector(env: Any) -> Any:
    """Return a batched simulator behind its adapter, and any other environment as it is."""
    inner = getattr(env, "unwrapped", env)
    if isinstance(env, Batched) or not _is_batched(env, inner):
        return env
    if _is_from(inner, "mani_skill"):
        return ManiSkill(env)
    if _is_from(inner, "mjlab"):
        return Mjlab(env)
    return IsaacLab(env) if _is_from(inner, "isaaclab") else Batched(env)


class Batched(VectorEnv[Any, Any, Any]):
    """A simulator that says when it resets, and gives each episode's final observation."""

    def __init__(self, env: Any, mode: AutoresetMode | None = None) -> None:
        self.env, self._inner = env, getattr(env, "unwrapped", env)
        self.allows_copies = isinstance(env, VectorEnv)
        """Whether a process is known to be able to hold several."""
        self.num_envs = int(_found(env, "num_envs"))
        self.single_observation_space = _space(_found(env, "single_observation_space"))
        self.single_action_space = _space(_found(env, "single_action_space"))
        self.metadata = dict(_found(env, "metadata") or {})
        self.metadata |= {"autoreset_mode": mode} if mode else {}
        if period := _found(env, "step_dt") or _found(env, "control_timestep"):
            self.metadata["dt"] = period
        self.time_limit = _found(env, "max_episode_length") or _found(env, "_max_episode_steps")
        groups = getattr(self.single_observation_space, "spaces", ())
        self._critic_groups = tuple(name for name in FOR_CRITICS if name in groups)
        if masks := _found(env, "action_masks"):
            self.action_masks = lambda: to_numpy(masks())
        self._example: Any = None
        """A tensor that the simulator has given."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            observation, info = self._reset_some(seed, options["reset_mask"])
        else:
            observation, info = self._reset_all(seed)
        self._example = _first_tensor(observation)
        return to_numpy(observation), _info(info)

    def step(self, actions: Any) -> Step:
        *results, info = self._step(like(self._example, actions))
        if _first_tensor(info.get("final_obs")) is _first_tensor(results[0]):
            raise UsageError("info['final_obs'] is the buffer that the reset overwrites. Copy it")
        observation, reward, terminated, truncated = map(to_numpy, results)
        if getattr(getattr(self._inner, "cfg", None), "is_finite_horizon", False):
            terminated = terminated | truncated
        return observation, reward, terminated, truncated, _info(info)

    def render(self) -> Any:
        """Draw the first environment."""
        picture = to_numpy(self.env.render())
        return picture[0] if np.ndim(picture) == 4 else picture

    def __del__(self) -> None:
        """Leave the simulator open. Gymnasium 1.2 would close it here."""

    def close_extras(self, **_: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _reset_all(self, seed: int | None) -> tuple[Any, Any]:
        return self.env.reset(seed=seed)

    def _reset_some(self, seed: int | None, chosen: np.ndarray) -> tuple[Any, Any]:
        options = _Options(reset_mask=like(self._example, chosen))
        start = self.env.reset(seed=seed, options=options)
        if not (options.was_read or chosen.all()):
            raise UsageError("reset() ignores options['reset_mask'], and so resets every episode")
        return start

    def _step(self, actions: Any) -> Step:
        return self.env.step(actions)

    def _seeded_indices(self, seed: int | None, chosen: np.ndarray) -> Any:
        """Seed torch's generator, which evaluations share, and return the chosen rows' numbers.

        A simulator's own seeding is too slow, or too talkative, to be done at every step.
        """
        if seed is not None:
            library_of(self._example).manual_seed(seed)
        return like(self._example, np.flatnonzero(chosen))


class _Options(UserDict[str, Any]):
    """The options of a reset. Noisy readings cannot tell whether a simulator has obeyed them."""

    was_read = False

    def __getitem__(self, name: str) -> Any:
        self.was_read = True
        return super().__getitem__(name)

    def __deepcopy__(self, _: Any) -> dict[str, Any]:
        return dict(self)


class ManiSkill(Batched):
    """ManiSkill resets only when asked, unless its own vector wrapper does it."""

    def __init__(self, env: Any) -> None:
        # Its metadata is no guide: that wrapper writes SAME_STEP into a dict that all tasks share.
        resets = _found(env, "auto_reset")
        super().__init__(env, AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED)
        self.allows_copies = True

    def _reset_some(self, seed: int | None, chosen: np.ndarray) -> tuple[Any, Any]:
        return self.env.reset(options={"env_idx": self._seeded_indices(seed, chosen)})


class Mjlab(Batched):
    """mjlab gives the final observation if it is told to leave resets to its caller."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, AutoresetMode.DISABLED)
        self.allows_copies = True
        if not hasattr(self._inner.cfg, "auto_reset"):
            raise UsageError("This mjlab loses each episode's last observation. Upgrade it.")

    def _reset_some(self, seed: int | None, chosen: np.ndarray) -> tuple[Any, Any]:
        return self.env.reset(env_ids=self._seeded_indices(seed, chosen))

    def _step(self, actions: Any) -> Step:
        with swapped(self._inner.cfg, "auto_reset", False):
            return self.env.step(actions)


class IsaacLab(Batched):
    """Isaac Lab resets within a step, so each reset is held back until the next one.

    Its own `final_obs` is made before commands and histories are updated, and to observe twice in
    a step would disturb tasks that keep a state there.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env, AutoresetMode.NEXT_STEP)
        self._due = np.zeros(self.num_envs, bool)

    def step(self, actions: Any) -> Step:
        inner, due, asked = self._inner, self._due, np.zeros(self.num_envs, bool)
        reset = inner._reset_idx

        def reset_if_due(indices: Any) -> None:
            asked[rows := to_numpy(indices)] = True
            if due[rows].any():
                reset(indices[like(indices, due[rows])])

        if due.any():  # Their time runs out in this step, so the task asks for them again.
            inner.episode_length_buf[like(self._example, due)] = inner.max_episode_length - 1
        with swapped(inner, "_reset_idx", reset_if_due):
            observation, reward, terminated, truncated, info = super().step(actions)
        if ((due | terminated | truncated) & ~asked).any():
            raise UsageError(
                "an episode's last observation is lost. An Isaac Lab task needs a time-out at "
                "max_episode_length, and must reset through _reset_idx"
            )
        self._due = (terminated | truncated) & ~due
        return observation, np.where(due, 0, reward), terminated & ~due, truncated & ~due, info

    def _reset_all(self, seed: int | None) -> tuple[Any, Any]:
        start = self.env.reset(seed=seed)
        # Many tasks start their clocks at random here, which would cut evaluations short.
        self._inner.episode_length_buf[:] = 0
        self._due[:] = False
        return start


def _is_batched(env: Any, inner: Any) -> bool:
    if isinstance(env, VectorEnv):
        return _found(env, "device") is not None and not hasattr(inner, "env_fns")
    if not (getattr(inner, "is_vector_env", False) or _is_from(inner, "mani_skill")):
        return False

    def is_batch(space: Any, single: Any) -> bool:
        if isinstance(parts := getattr(single, "spaces", None), Mapping):
            theirs = getattr(space, "spaces", {})
            return any(is_batch(theirs[key], parts[key]) for key in parts if key in theirs)
        shape = getattr(single, "shape", None)
        count = _found(env, "num_envs")
        return shape is not None and getattr(space, "shape", None) == (count, *shape)

    # A wrapper may have made a batch of one into a single environment.
    names = "action_space", "observation_space"
    pairs = [(_found(env, name), _found(env, f"single_{name}")) for name in names]
    return any(is_batch(*pair) for pair in pairs) or all(space is None for space, _ in pairs)


def _first_tensor(observation: Any) -> Any:
    while isinstance(observation, Mapping):
        observation = next(iter(observation.values()))
    return observation


def _is_from(env: Any, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(env).__mro__)


def _found(env: Any, name: str) -> Any:
    """Return an attribute of the outermost wrapper that has it, or None."""
    while env is not None and not hasattr(env, name):
        env = getattr(env, "env", getattr(env, "_env", None))
    return getattr(env, name, None)


def _space(space: Any) -> Any:
    """Return a space as Gymnasium's, as mjlab has classes of its own."""
    if space is None or isinstance(space, spaces.Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _space(part) for key, part in space.spaces.items()})
    low, high = (np.full(space.shape, end, space.dtype) for end in (space.low, space.high))
    return spaces.Box(low, high, dtype=space.dtype)


def _info(info: Mapping[str, Any]) -> dict[str, Any]:
    """Copy an info, without the batch's averages under `log`: each would wait for the GPU."""
    return to_numpy({key: value for key, value in info.items() if key != "log"})
