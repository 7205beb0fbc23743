"""An environment that is made anew for each episode, with arguments drawn from ranges."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from trimtab.core.errors import UsageError
from trimtab.core.randomness import Stream, generator

Ranges = dict[str, tuple[float, float]]
"""A range of ints gives whole numbers."""


def read_ranges(setting: str, given: Mapping[str, Any], nominal: Mapping[str, Any]) -> Ranges:
    """A range is of whole numbers if both its ends are, and the argument's usual value too."""
    ranges: Ranges = {}
    for name, ends in given.items():
        is_pair = isinstance(ends, list | tuple) and len(ends) == 2
        are_numbers = is_pair and all(type(n) in (int, float) and math.isfinite(n) for n in ends)
        if not (are_numbers and ends[0] <= ends[1]):
            raise UsageError(
                f"{setting} needs a lower and a higher number for {name}, as in "
                f"{name}=0.8,1.2, got {ends!r}."
            )
        is_whole = all(type(n) is int for n in (*ends, nominal.get(name)))
        ranges[name] = (ends[0], ends[1]) if is_whole else (float(ends[0]), float(ends[1]))
    return ranges


def defaults_of(make: Callable[..., Any]) -> dict[str, Any]:
    """Those of the arguments that have one, as far as can be told."""
    with suppress(TypeError, ValueError, gymnasium.error.Error):
        if isinstance(make, partial) and make.func is gymnasium.make:
            named = make.args[0]
            spec = gymnasium.spec(named.rpartition(":")[2]) if isinstance(named, str) else named
            entry: Any = spec.entry_point
            return defaults_of(entry if callable(entry) else load_env_creator(entry)) | spec.kwargs
        parameters = inspect.signature(make).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}
    return {}


def middle(ends: tuple[float, float]) -> float:
    return sum(ends) // 2 if type(ends[0]) is int else sum(ends) / 2


def draw(ranges: Ranges, rng: np.random.Generator) -> dict[str, float]:
    return {
        name: int(rng.integers(low, int(high) + 1)) if type(low) is int else rng.uniform(low, high)
        for name, (low, high) in sorted(ranges.items())
    }


class Randomized:
    """The episode's seed decides the draw, so that a replayed episode meets the same plant."""

    def __init__(self, make: Callable[[dict[str, float]], Any], ranges: Ranges) -> None:
        self.env = make(draw(ranges, np.random.default_rng(0)))
        self._make, self._ranges = make, ranges

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, *, seed: int, **options: Any) -> Any:
        if hasattr(self.env, "close"):
            self.env.close()
        before, self.env = self.env, self._make(draw(self._ranges, generator(seed, Stream.PLANT)))
        if getattr(before, "action_space", None) != getattr(self.env, "action_space", None):
            raise UsageError("randomize cannot draw an argument that changes the action space")
        return self.env.reset(seed=seed, **options)
