"""Environments written in JAX, which run inside the compiled loop."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import NotFinite, TrimtabError, UsageError
from trimtab.core.randomness import as_key
from trimtab.core.references import blame
from trimtab.core.types import Array, Tree
from trimtab.envs import masks
from trimtab.envs.simulators.base import Description, Outcome, Simulators, look_up, success_key
from trimtab.envs.simulators.device_baselines import DeviceBaselines
from trimtab.policy.baseline import Baseline
from trimtab.spaces.observations import flat_mask

MOST_AT_ONCE = 1024


class DeviceEnv(ABC):
    """One environment as two pure JAX functions. trimtab batches, limits and resets it."""

    observation_space: Any
    action_space: Any
    max_episode_steps: int | None = None
    reward_threshold: float | None = None
    _action_repeat = 1
    """The default of the setting `action_repeat`."""
    _shares_buffers = False
    """Whether parts of its state belong to a whole batch, so that batches cannot be nested."""

    @abstractmethod
    def reset(self, key: Array) -> tuple[Tree, Any]:
        """Return (state, observation), and then an info if that holds an action mask."""

    @abstractmethod
    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, Any, Array, Array, Any]:
        """Return (state, observation, reward, terminated, info)."""

    def _where(self, chosen: Array, new: Tree, old: Tree) -> Tree:
        """Return `new` if chosen, or else `old`. Both are trees with one environment's state."""
        return jax.tree.map(lambda new, old: jnp.where(chosen, new, old), new, old)


class EpisodeState(NamedTuple):
    state: Tree
    key: Array
    """The data of a JAX key."""
    elapsed: Array
    raw: Array | None
    """The latest observation, flattened, if a baseline needs it."""


@dataclass(frozen=True)
class DeviceBatch:
    """Pure functions over E environments, in flat observations and [-1, 1] actions."""

    env: DeviceEnv
    description: Description
    time_limit: int | None
    make_baselines: Callable[[int], list[Baseline]] | None = None
    """Makes copies of the baseline, if readings must bring its action. Frames here lack that."""

    def baselines(self, count: int) -> DeviceBaselines | None:
        return self.make_baselines and DeviceBaselines(self.make_baselines(count), self.description)

    def reset(self, keys: Array) -> tuple[EpisodeState, Array]:
        """Start episodes from key data [E, 2], and return them with their first frames [E, F]."""
        return self._traced("reset", self._reset, keys)

    def step(self, episodes: EpisodeState, actions: Array) -> tuple[EpisodeState, Outcome]:
        return self._traced("step", self._step, episodes, actions)

    def select(self, chosen: Array, new: Tree, old: Tree) -> Tree:
        """Return `new` for the environments that are chosen [E], and `old` for the rest."""
        return jax.vmap(self.env._where)(chosen, new, old)

    def _traced(self, name: str, function: Any, *arguments: Any) -> Any:
        try:
            return jax.vmap(function)(*arguments)
        except Exception as error:
            cause = error if isinstance(error, TrimtabError) else blame(error)
            raise UsageError(f"{name}() of the device environment failed: {cause}") from error

    def _reset(self, data: Array) -> tuple[EpisodeState, Array]:
        key = jax.random.fold_in(as_key(data), 0)
        state, observation, *info = call_pure(self.env, "reset", key)
        frame, raw = self._encode(observation, state, *info)
        return EpisodeState(_firm(state), data, jnp.zeros((), jnp.int32), raw), frame

    def _step(self, episode: EpisodeState, unit: Array) -> tuple[EpisodeState, Outcome]:
        action = self.description.interface.bounds.decode(unit)

        def repeat(_: Array, before: tuple[EpisodeState, Outcome]) -> Tree:
            episode, outcome = self._physical_step(before[0], action)
            after = episode, outcome._replace(reward=before[1].reward + outcome.reward)
            ended = before[1].terminated | before[1].truncated
            return self.env._where(~ended, after, before)

        result = self._physical_step(episode, action)
        if (repeats := self.description.interface.action_repeat) > 1:
            result = jax.lax.fori_loop(1, repeats, repeat, result)
        return result

    def _physical_step(self, episode: EpisodeState, action: Array) -> tuple[EpisodeState, Outcome]:
        elapsed = episode.elapsed + 1
        key = jax.random.fold_in(as_key(episode.key), elapsed)
        result = call_pure(self.env, "step", episode.state, action, key)
        state, observation, reward, terminated, info = result
        state = _firm(state)
        if (kept := _layout(episode.state)) != (changed := _layout(state)):
            raise UsageError(f"the state must keep its form, but went from {kept} to {changed}")
        if jnp.result_type(reward) == np.bool and jnp.result_type(terminated).kind == "f":
            raise UsageError("it should return (state, observation, reward, terminated, info)")
        info = info or {}
        if self.description.refuses_masks:
            masks.require_none_in_info(info)
        numbers = [look_up(info, key) for key in (success_key(info), *self.description.info_keys)]
        frame, raw = self._encode(observation, state, info)
        outcome = Outcome(
            frame,
            _scalar(reward, np.float32),
            _scalar(terminated, bool),
            _scalar(self.time_limit is not None and elapsed >= self.time_limit, bool),
            jnp.stack([_scalar(number, np.float32) for number in numbers]),
        )
        return EpisodeState(state, episode.key, elapsed, raw), outcome

    def _encode(
        self, observation: Any, state: Tree, info: Any = None
    ) -> tuple[Array, Array | None]:
        """Return an observation's frame [F], and its `EpisodeState.raw`."""
        parts, raw = [], []
        for field in self.description.interface.fields:
            is_beside = field.mask == "beside"
            value = masks.beside(self.env, info, state) if is_beside else field.find(observation)
            if field.mask and (value := flat_mask(value)).size == field.size:
                value = value.reshape(field.shape)
            value = jnp.asarray(value)
            if value.squeeze().shape != tuple(length for length in field.shape if length != 1):
                raise UsageError(f"{field.name} should have shape {field.shape}, got {value.shape}")
            raw += [] if is_beside else [value.ravel().astype(np.float32)]
            if field.camera:
                value = field.camera(value.reshape(field.shape))
            flat = value.ravel()
            parts.append(field.one_hot(flat) if field.choices else field.from_origin(flat))
        frame = jnp.concatenate(parts, dtype=np.float32)
        return frame, jnp.concatenate(raw) if self.make_baselines else None


class DeviceSimulators:
    """A `DeviceBatch` stepped from the host, for evaluation and for the host loop."""

    independent = True
    gaps = False

    def __init__(self, batch: DeviceBatch, count: int) -> None:
        self.batch = batch
        self.description = batch.description
        self.count = count
        self._episodes: Tree = None
        self._baselines = batch.baselines(count)
        self._reset = jax.jit(batch.reset)
        self._step = jax.jit(batch.step)
        self._select = jax.jit(batch.select)

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray:
        keys = np.zeros((self.count, 2), np.uint32)
        keys[indices, 0] = seeds
        episodes, frames = self._reset(keys)
        chosen = np.isin(range(self.count), indices)
        if self._episodes is not None and len(indices) < self.count:
            episodes = self._select(chosen, episodes, self._episodes)
        self._episodes = episodes
        self.description.interface.require_options(np.asarray(frames)[indices])
        return self._readings(np.asarray(frames), chosen)[indices]

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        episodes, outcome = self._step(self._episodes, actions)
        running = np.ones(self.count, bool) if running is None else running
        if not running.all():
            episodes = self._select(running, episodes, self._episodes)
        self._episodes = episodes
        on_host = Outcome(*map(np.asarray, outcome))
        for name, values in ("observation", on_host.frame), ("reward", on_host.reward[:, None]):
            for index in np.flatnonzero(running & ~np.isfinite(values).all(1)):
                raise NotFinite(f"step() of environment {index}: {name} is not finite")
        if (interface := self.description.interface).mask:
            goes_on = running & ~(on_host.terminated | on_host.truncated)
            interface.require_options(on_host.frame[goes_on])
        return on_host._replace(frame=self._readings(on_host.frame, running))

    def close(self) -> None:
        self._episodes = None

    def _readings(self, frames: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        if not self._baselines:
            return frames
        actions = self._baselines.actions(chosen, self._episodes.elapsed, self._episodes.raw)
        return np.hstack([frames, actions])


class Hosted:
    """An environment in JAX behind Gymnasium's calls, for a policy with stages in the host loop.

    Its keys are not those of `DeviceSimulators`. Stored runs need them to replay their episodes.
    """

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


def call_pure(env: DeviceEnv, method: str, *arguments: Any) -> Any:
    """Call `reset` or `step`, and raise a UsageError if that has a side effect."""
    before, result = _hidden_state(env), getattr(env, method)(*arguments)
    for key, value in _hidden_state(env).items():
        if before.get(key, value) != value:
            raise UsageError(
                f"it changes {key}, but runs only once, to be compiled. Keep what changes in the "
                "state, and draw random numbers from the key."
            )
    return result


def _hidden_state(env: DeviceEnv) -> dict[str, Any]:
    """Return what a function that is not pure most often changes."""
    counters = {f"self.{k}": v for k, v in vars(env).items() if isinstance(v, int)}
    return counters | {"numpy.random": pickle.dumps(np.random.get_state())}


def _scalar(value: Any, dtype: type) -> Array:
    return jnp.asarray(value).reshape(()).astype(dtype)


def _firm(state: Tree) -> Tree:
    """Turn Python numbers into arrays of a fixed type, so that every step has one signature."""
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda x: jnp.array(x, x.dtype) if jax.typeof(x).weak_type else x, arrays)


def _layout(state: Tree) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(state)]


def widened(simulators: Simulators, episodes: int) -> Simulators:
    """Return simulators that play these episodes at once if they are in JAX, or else the same."""
    if isinstance(simulators, DeviceSimulators):
        return DeviceSimulators(simulators.batch, min(episodes, MOST_AT_ONCE))
    return simulators
