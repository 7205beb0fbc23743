"""An environment's own judgment of goals, in a form that the compiled update can call."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.references import blame
from trimtab.core.types import Array, Goals
from trimtab.envs.checks.trials import Trials
from trimtab.envs.masks import middle_action
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.device import DeviceEnv
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import show

REWARD, TERMINATED = "compute_reward", "compute_terminated"
TRIAL_STEPS = 50


class GoalTask:
    """Calls `compute_reward` and `compute_terminated` of one environment."""

    def __init__(self, env: Any, interface: Interface) -> None:
        self._env, self._interface, self._is_in_jax = env, interface, isinstance(env, DeviceEnv)
        self._spans = [_span(interface, key) for key in ("achieved_goal", "desired_goal")]
        spaces = env.observation_space["achieved_goal"], env.observation_space["desired_goal"]
        if spaces[0].shape != spaces[1].shape:
            raise UsageError("Hindsight needs achieved_goal and desired_goal of one shape.")
        self._space = spaces[0]
        self._field = next(field for field in interface.fields if field.path == ("desired_goal",))
        reward, terminated = _method(env, REWARD), _method(env, TERMINATED)
        if reward is None:
            raise UsageError(
                f"Hindsight needs {REWARD}(achieved, desired, info), as a method of the "
                "environment or as an argument of an Agent."
            )
        self.ends_on_goals = terminated is not None
        self._functions = {REWARD: reward, TERMINATED: terminated or (lambda *_: False)}
        self._whole_batches: set[str] = set()
        self._info: dict[str, tuple[int, ...]] = {}
        """The shape of each entry of `info` that rows keep."""
        self._info_keys: tuple[str, ...] = ()

    def info_needed(self) -> tuple[str, ...]:
        """List the numbers of `info` to keep: all, if the functions read any, as that may vary."""
        observation, info = self._first_step()
        spy = _Spy(info or {})
        for name, function in self._functions.items():
            for goal in "achieved_goal", "desired_goal":
                _guarded(name, function, observation["achieved_goal"], observation[goal], spy)
        numeric = {k: v for k, v in dict.items(spy) if np.asarray(v).dtype.kind in "biuf"}
        self._info = {key: np.shape(value) for key, value in numeric.items() if spy.was_read}
        return tuple(name for key, shape in self._info.items() for name in _elements(key, shape))

    def try_on(self, simulators: Simulators) -> None:
        """Check the functions against the simulators, which must log `info_needed`."""
        self._info_keys = simulators.description.info_keys
        frames, *results = _trial(simulators)
        self.check(frames, *results)
        if not (self._is_in_jax or self._info):
            achieved, desired = (frames[:, span] for span in self._spans)
            self._try_whole_batches(np.tile(achieved, (2, 1)), np.concatenate([desired, achieved]))

    def check(self, frames: Array, rewards: Array, ended: Array, info: Array) -> None:
        """Raise a UsageError unless the functions explain N steps, which led to these frames."""
        achieved, desired = (frames[:, span] for span in self._spans)
        evaluator = self._on_device if self._is_in_jax else self._on_host
        needed = np.ones_like(ended)
        computed, reached = map(np.asarray, evaluator(achieved, desired, info, needed))
        for row in np.flatnonzero(~np.isclose(computed, rewards, rtol=1e-3, atol=1e-4)):
            raise UsageError(
                f"step() gave the reward {rewards[row]:g} where {REWARD} gives {computed[row]:g}, "
                "so hindsight would learn from wrong rewards. Make them agree, in wrappers too."
            )
        if (reached & ~ended).any():
            raise UsageError(f"{TERMINATED} is true for a step that step() did not terminate.")
        others = (evaluator(achieved, achieved + away, info, needed) for away in (0, 100))
        if all((computed == other).all() for other, _ in others):
            raise UsageError(f"{REWARD} should depend on the desired goal that it is given.")

    def goals(self) -> Goals:
        size, stack = self._interface.layout.all_numbers, self._interface.stack
        is_trend = np.isin(self._interface.sources, np.r_[self._spans[1]])
        is_trend[self._spans[1]] = False
        return Goals(
            _moved(self._spans[0], (stack - 1) * size),
            tuple(_moved(self._spans[1], frame * size) for frame in range(stack)),
            self._on_device if self._is_in_jax else self._called_back,
            tuple(np.flatnonzero(np.tile(is_trend, stack)).tolist()),
        )

    def _first_step(self) -> tuple[Any, Any]:
        if self._is_in_jax:
            action = self._interface.bounds.decode(np.zeros(self._interface.bounds.sent_size))
            key = jax.random.key(0)
            result = self._env.step(self._env.reset(key)[0], jax.tree.map(jnp.asarray, action), key)
            return result[1], result[4]
        result = self._env.step(middle_action(self._env, self._interface, *self._env.reset(seed=0)))
        return result[0], result[4]

    def _try_whole_batches(self, achieved: np.ndarray, desired: np.ndarray) -> None:
        """Find which functions answer a batch correctly. Many take only one goal at a time."""
        for name, function in self._functions.items():
            singly = self._call(name, achieved, desired, np.zeros((len(achieved), 0)))
            with suppress(Exception):
                goals = self._shaped(achieved), self._shaped(desired)
                at_once = np.asarray(function(*goals, _Kept()))
                if at_once.shape == singly.shape and np.allclose(at_once, singly, atol=1e-6):
                    self._whole_batches.add(name)

    def _called_back(self, achieved: Array, desired: Array, info: Array, needed: Array) -> Any:
        size = achieved.shape[-1]

        def judge(rows: Array) -> np.ndarray:
            achieved, desired, info, flags = np.split(
                np.asarray(rows), [size, 2 * size, -1], axis=-1
            )
            return np.stack(
                self._on_host(achieved, desired, info, flags[..., 0] > 0), -1, dtype=np.float32
            )

        # One array each way, as JAX takes longer to pass one than most functions take to judge it.
        rows = jnp.concatenate([achieved, desired, info, needed[..., None]], axis=-1)
        shape = jax.ShapeDtypeStruct((*needed.shape, 2), np.float32)
        answers = jax.pure_callback(judge, shape, rows, vmap_method="broadcast_all")
        return answers[..., 0], answers[..., 1] > 0

    def _on_host(self, achieved: Array, desired: Array, info: Array, needed: Array) -> Any:
        needed = np.asarray(needed)
        arguments = [np.asarray(array)[needed] for array in (achieved, desired, info)]
        rewards, terminated = np.zeros(needed.shape, np.float32), np.zeros(needed.shape, bool)
        if needed.any():
            rewards[needed] = self._call(REWARD, *arguments)
            terminated[needed] = self._call(TERMINATED, *arguments)
        return rewards, terminated

    def _call(self, name: str, achieved: Array, desired: Array, info: Array) -> np.ndarray:
        function, goals = self._functions[name], (self._shaped(achieved), self._shaped(desired))
        if name in self._whole_batches:
            values = _guarded(name, function, *goals, _Kept())
        else:
            infos = map(self._rebuilt, info) if self._info else [_Kept()] * len(achieved)
            values = _guarded(name, lambda: list(map(function, *goals, infos)))
        numbers = _guarded(name, lambda: np.asarray(values, float).reshape(len(achieved)))
        if not np.isfinite(numbers).all():
            raise UsageError(
                f"{name} should give a finite number for each goal, got {show(values)}"
            )
        return numbers

    def _on_device(self, achieved: Array, desired: Array, info: Array, needed: Array) -> Any:
        def one(achieved: Array, desired: Array, info: Array) -> list[Array]:
            arguments = self._shaped(achieved), self._shaped(desired), self._rebuilt(info)
            return [
                jnp.asarray(_guarded(name, function, *arguments)).reshape(())
                for name, function in self._functions.items()
            ]

        rows = (x.reshape(needed.size, x.shape[-1]) for x in (achieved, desired, info))
        rewards, terminated = (x.reshape(needed.shape) for x in jax.vmap(one)(*rows))
        return rewards.astype(np.float32), terminated.astype(bool)

    def _shaped(self, goals: Array) -> Array:
        dtype = self._space.dtype
        if self._field.origin:
            goals, dtype = self._field.raw(goals), float
        dtype = dtype if isinstance(goals, np.ndarray) else jax.dtypes.canonicalize_dtype(dtype)
        return goals.reshape(goals.shape[:-1] + self._space.shape).astype(dtype)

    def _rebuilt(self, numbers: Array) -> "_Kept":
        def entry(key: str, shape: tuple[int, ...]) -> Array:
            columns = [self._info_keys.index(name) for name in _elements(key, shape)]
            return numbers[np.array(columns, int)].reshape(shape)

        return _Kept({key: entry(key, shape) for key, shape in self._info.items()})


class _Spy(dict[str, Any]):
    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return super().__contains__(key)


class _Kept(dict[str, Any]):
    """An `info` that raises for an entry that replay did not keep, rather than call it absent."""

    def __missing__(self, key: str) -> NoReturn:
        raise LookupError(f"info[{key!r}] is not kept: it must be numbers, there at every step")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]


def apart_from(env: Any, interface: Interface) -> Any:
    """Return the live instance to ask about goals, or a copy if asking would change it."""
    if not _is_moved_by(env, env, interface):
        return env
    with suppress(Exception):
        if not _is_moved_by(other := copy.deepcopy(env), env, interface):
            return other
    raise UsageError(
        f"{REWARD} or {TERMINATED} changes the goal of the running episode, so hindsight cannot "
        "call them. Have them change nothing, or pass a class or a factory."
    )


def _is_moved_by(asked: Any, env: Any, interface: Interface) -> bool:
    """Tell whether judging a goal as reached changes the goal that the next step shows."""

    def moves(seed: int, names: tuple[str, ...]) -> bool:
        action = middle_action(env, interface, *env.reset(seed=seed))
        observation, _, *ends, info = copy.deepcopy(env.step(action))
        reached = observation["achieved_goal"]
        for name in names:
            _guarded(name, _method(asked, name) or (lambda *_: None), reached, reached, info)
        action = middle_action(env, interface, observation, info)
        goal = observation["desired_goal"] if any(ends) else env.step(action)[0]["desired_goal"]
        return not np.array_equal(goal, observation["desired_goal"])

    return any(moves(seed, (REWARD, TERMINATED)) and not moves(seed, ()) for seed in range(3))


def _trial(simulators: Simulators) -> list[np.ndarray]:
    """Return the readings, rewards, terminations and info of some random steps."""
    trials, parts = Trials(simulators), list[list[np.ndarray]]()
    while (left := TRIAL_STEPS - sum(len(part[0]) for part in parts)) > 0:
        episode = trials.play(len(parts), trials.random(len(parts)), left)
        ended = episode.terminated & (np.arange(len(episode.rewards)) == len(episode.rewards) - 1)
        parts.append([episode.frames[1:], episode.rewards, ended, episode.info])
    return [np.concatenate(columns) for columns in zip(*parts, strict=True)]


def _guarded(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{name} raised {blame(error)}") from error


def _method(env: Any, name: str) -> Any:
    try:
        return getattr(env, "get_wrapper_attr", partial(getattr, env))(name)
    except AttributeError:
        return None


def _span(interface: Interface, key: str) -> slice:
    for field, span in interface.spans:
        if field.path == (key,) and not (field.choices or field.camera):
            return span
    raise UsageError(f"Hindsight needs a Dict observation with a vector named {key}.")


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _elements(key: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{key}[{index}]" for index in range(math.prod(shape))] if shape else [key]
