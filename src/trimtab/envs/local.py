"""Gymnasium environments stepped in this process, with all that they return checked."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, SimulatorError, TrimtabError, UsageError
from trimtab.core.observations import show
from trimtab.core.references import blame
from trimtab.envs.simulators import SUCCESS_KEYS, Description, Outcome, look_up

LARGEST_REWARD = float(np.finfo(np.float32).max)


class LocalSimulators:
    independent = True
    gaps = False

    def __init__(
        self,
        envs: Sequence[Any],
        description: Description,
        time_limit: int | None,
        owned: bool = True,
        first_index: int = 0,
        observe: Callable[[Any, Any], Any] = lambda env, observation: observation,
    ) -> None:
        self.description = description
        self.count = len(envs)
        self._envs = envs
        self._interface = description.interface
        self._time_limit = time_limit or math.inf
        self._owned = owned
        self._first_index = first_index
        self._observe = observe
        self._elapsed = [0] * self.count
        self._outcome = Outcome.empty(self.count, description)

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray:
        frames = []
        for index, seed in zip(indices, seeds, strict=True):
            self._elapsed[index] = 0
            try:
                env = self._envs[index]
                frames.append(self._interface.encode(self._observe(env, _reset(env, seed))))
            except Exception as error:
                raise explain(error, f"environment {self._first_index + index}", "reset") from error
        return np.stack(frames)

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        actions = self._interface.bounds.decode(actions)
        for index in range(self.count) if running is None else np.flatnonzero(running).tolist():
            try:
                self._step(index, actions[index, ...])
            except Exception as error:
                raise explain(error, f"environment {self._first_index + index}", "step") from error
        return self._outcome

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            if hasattr(env, "close"):
                env.close()

    def _step(self, index: int, action: np.ndarray) -> None:
        total = 0.0
        for _ in range(self._interface.action_repeat):
            result = self._envs[index].step(action.copy())
            if not isinstance(result, tuple | list) or len(result) != 5:
                raise UsageError(
                    "it should return (observation, reward, terminated, truncated, info), with a "
                    f"time limit reported as truncated, but returned {show(result)}"
                )
            observation, reward, terminated, truncated, info = result
            total += _reward(reward)
            self._elapsed[index] += 1
            terminated = _flag(terminated, "terminated")
            truncated = _flag(truncated, "truncated") or self._elapsed[index] >= self._time_limit
            if terminated or truncated:
                break
        outcome = self._outcome
        outcome.frame[index] = self._interface.encode(self._observe(self._envs[index], observation))
        outcome.reward[index] = total
        outcome.terminated[index] = terminated
        outcome.truncated[index] = truncated
        outcome.info[index] = _numbers(info, self.description.info_keys)


def explain(error: Exception, who: str, method: str) -> TrimtabError:
    """Adds to an error whose call it came from."""
    if isinstance(error, TrimtabError):
        return type(error)(f"{method}() of {who}: {error}")
    return SimulatorError(f"{method}() of {who} raised {blame(error)}")


def _reset(env: Any, seed: int) -> Any:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise UsageError(f"define it as reset(self, *, seed=None, options=None): {error}") from None
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not isinstance(result[1], Mapping | None):
        raise UsageError(f"it should return (observation, info), but returned {show(result)}")
    return result[0]


def _number(value: Any, name: str) -> float:
    if isinstance(value, float | int):
        return value
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return float(array.item())
    except ValueError:
        pass
    raise UsageError(f"{name} should be one number, got {show(value)}")


def _reward(value: Any) -> float:
    reward = _number(value, "reward")
    if not abs(reward) <= LARGEST_REWARD:
        raise RunError(f"reward is {reward}")
    return reward


def _flag(value: Any, name: str) -> bool:
    if value is False or value is True:
        return value
    number = _number(value, name)
    if number not in (0, 1):
        raise UsageError(f"{name} should be True or False, got {show(value)}")
    return bool(number)


def _numbers(info: Any, keys: tuple[str, ...]) -> list[float] | float:
    if not isinstance(info, dict | Mapping | None):
        raise UsageError(f"info should be a dict, got {show(info)}")
    if not info:
        return math.nan
    names = (SUCCESS_KEYS[0] if SUCCESS_KEYS[0] in info else SUCCESS_KEYS[1], *keys)
    return [_number(look_up(info, name), f"info[{name!r}]") for name in names]
