"""An environment that is made anew for each episode, with arguments drawn from ranges."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from trimtab.core.errors import UsageError
from trimtab.core.randomness import Stream, generator
from trimtab.core.references import blame

Ranges = dict[str, tuple[float, float]]
"""A range of ints gives whole numbers."""


class Argument(NamedTuple):
    default: Any = inspect.Parameter.empty
    is_whole: bool = False
    """Whether its declared type is an integer. A default written as 1 does not say so."""

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty


def read_ranges(setting: str, given: Mapping[str, Any], whole: Collection[str]) -> Ranges:
    """A range is of whole numbers if `whole` has its name, and its ends are written as such."""
    ranges: Ranges = {}
    for name, ends in given.items():
        is_pair = isinstance(ends, list | tuple) and len(ends) == 2
        are_numbers = is_pair and all(type(n) in (int, float) and math.isfinite(n) for n in ends)
        if not (are_numbers and ends[0] <= ends[1]):
            raise UsageError(
                f"{setting} needs a lower and a higher number for {name}, as in "
                f"{name}=0.8,1.2, got {ends!r}."
            )
        is_whole = name in whole and all(type(n) is int for n in ends)
        ranges[name] = (ends[0], ends[1]) if is_whole else (float(ends[0]), float(ends[1]))
    return ranges


def arguments_of(make: Callable[..., Any]) -> dict[str, Argument]:
    """The keyword arguments of what makes an environment, as far as can be told."""
    with suppress(TypeError, ValueError, gymnasium.error.Error):
        if isinstance(make, partial) and make.func is gymnasium.make:
            named = make.args[0]
            spec = gymnasium.spec(named.rpartition(":")[2]) if isinstance(named, str) else named
            entry: Any = spec.entry_point
            found = arguments_of(entry if callable(entry) else load_env_creator(entry))
            for name, value in spec.kwargs.items():
                found[name] = found.get(name, Argument())._replace(default=value)
            return found
        parameters = inspect.signature(make).parameters.items()
        return {name: Argument(p.default, _is_integer(p.annotation)) for name, p in parameters}
    return {}


def _is_integer(annotation: Any) -> bool:
    """Read as text, since an annotation may be a string that names what is not imported."""
    words = set(re.findall(r"\w+", inspect.formatannotation(annotation)))
    return words - {"typing", "Optional", "Union", "None"} in ({"int"}, {"bool"})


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
        self._make, self._ranges = make, ranges
        self.env = self._hinting(make, draw(ranges, np.random.default_rng(0)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, *, seed: int, **options: Any) -> Any:
        if hasattr(self.env, "close"):
            self.env.close()
        drawn = draw(self._ranges, generator(seed, Stream.PLANT))
        before, self.env = self.env, self._hinting(self._make, drawn)
        if getattr(before, "action_space", None) != getattr(self.env, "action_space", None):
            raise UsageError("randomize cannot draw an argument that changes the action space")
        return self._hinting(self.env.reset, seed=seed, **options)

    def step(self, action: Any) -> Any:
        return self._hinting(self.env.step, action)

    def _hinting(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Says how to ask for whole numbers, if a call fails that may have needed them."""
        try:
            return call(*args, **kwargs)
        except (UsageError, TypeError, IndexError) as error:
            ranges = self._ranges.items()
            names = [k for k, (a, b) in ranges if type(a) is float and a % 1 == b % 1 == 0]
            is_making = call is self._make and error.__cause__
            if not (names and (is_making or re.search(r"\bint(eger)?s?\b", str(error)))):
                raise
            raise UsageError(
                f"{error if isinstance(error, UsageError) else blame(error)}\nrandomize draws real "
                f"numbers for {', '.join(names)}. If one must be whole, name it in "
                "randomize_whole, or annotate it as int."
            ) from error
