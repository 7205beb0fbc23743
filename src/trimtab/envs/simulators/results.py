"""Reads what a simulator written by hand returns, and says what is wrong with it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trimtab.core.errors import EpisodeFailure, NotFinite, SimulatorError, TrimtabError, UsageError
from trimtab.core.references import blame
from trimtab.envs.simulators.base import look_up, success_key
from trimtab.spaces.observations import as_numbers, show

LARGEST_REWARD = float(np.finfo(np.float32).max)


def explain(error: BaseException, who: str, method: str) -> TrimtabError:
    """Return the error with the name of the call that raised it."""
    if isinstance(error, TrimtabError):
        return type(error)(f"{method}() of {who}: {error}")
    if isinstance(error, SystemExit):
        return SimulatorError(f"{method}() of {who} ended the program, with {error!r}")
    return SimulatorError(f"{method}() of {who} raised {blame(error)}")


def for_each(indices: Iterable[int], first: int, method: str, call: Any, given: Any) -> list[Any]:
    """Run `call(index, given)` for each, even after a failure. `first` is the user's index of 0."""
    results = []
    causes: dict[int, TrimtabError] = {}
    for index in indices:
        try:
            results.append(call(index, given))
        except (Exception, SystemExit) as error:
            cause = explain(error, f"environment {first + index}", method)
            cause.__cause__, is_gone = error, isinstance(error, SystemExit | SimulatorError)
            if is_gone or not isinstance(cause, SimulatorError | NotFinite):
                raise cause from error
            causes[index] = cause
    if causes:
        raise EpisodeFailure.of(causes)
    return results


def read_start(env: Any, seed: int) -> tuple[Any, Mapping[Any, Any] | None]:
    """Reset the environment, and return its observation and info."""
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise UsageError(f"define it as reset(self, *, seed=None, options=None): {error}") from None
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not isinstance(result[1], Mapping | None):
        raise UsageError(f"it should return (observation, info), but returned {show(result)}")
    return result[0], result[1]


def _number(value: Any, name: str) -> float:
    if isinstance(value, (float, int)):
        return value
    try:
        array = as_numbers(value)
        if array.dtype.kind in "biuf":
            return float(array.item())
    except (ValueError, TypeError):
        pass
    raise UsageError(f"{name} should be one number, got {show(value)}")


def read_reward(value: Any) -> float:
    reward = _number(value, "reward")
    if not abs(reward) <= LARGEST_REWARD:
        raise NotFinite(f"reward is {reward}")
    return reward


def read_flag(value: Any, name: str) -> bool:
    if value is False or value is True:
        return value
    number = _number(value, name)
    if number not in (0, 1):
        raise UsageError(f"{name} should be True or False, got {show(value)}")
    return bool(number)


def read_info(info: Any, keys: tuple[str, ...]) -> list[float]:
    if type(info) is dict and not (keys or success_key(info) in info):
        return [math.nan]
    if not isinstance(info, dict | Mapping | None):
        raise UsageError(f"info should be a dict, got {show(info)}")
    if not info:
        return [math.nan] * (1 + len(keys))
    names = (success_key(info), *keys)
    return [_number(look_up(info, name), f"info[{name!r}]") for name in names]
