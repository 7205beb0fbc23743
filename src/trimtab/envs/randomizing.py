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

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.randomness import Stream, generator
from trimtab.core.references import blame
from trimtab.core.types import Array, Tree
from trimtab.envs import masks
from trimtab.envs.simulators.device import DeviceEnv, call_pure

Ranges = dict[str, tuple[float, float]]
"""A range of ints gives whole numbers."""
_INHERITED = "max_episode_steps", "reward_threshold", "_action_repeat", "_shares_buffers", "_where"
"""Attributes that a wrapper must copy: `DeviceEnv` defines them, so `__getattr__` is not asked."""


class Argument(NamedTuple):
    default: Any = inspect.Parameter.empty
    is_whole: bool = False
    """Whether its declared type is an integer. A default written as 1 does not say so."""

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty


def read_ranges(setting: str, given: Mapping[str, Any], whole: Collection[str]) -> Ranges:
    """Check the ranges. One is of whole numbers if `whole` names it and its ends are ints."""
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
    """Return the keyword arguments of what makes an environment, as far as can be told."""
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
    """Judge an annotation by its text, since it may be a string that names nothing imported."""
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
    """An environment that each reset makes anew. The seed decides the draw, so episodes replay."""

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
        """Make a call. If it fails and may have needed whole numbers, say how to ask for them."""
        try:
            return call(*args, **kwargs)
        except (UsageError, TypeError, IndexError) as error:
            ranges = self._ranges.items()
            names = [k for k, (a, b) in ranges if type(a) is float and a % 1 == b % 1 == 0]
            is_making = call is self._make and error.__cause__ and "keyword" not in str(error)
            if not (names and (is_making or re.search(r"\bint(eger)?s?\b", str(error)))):
                raise
            raise UsageError(
                f"{error if isinstance(error, UsageError) else blame(error)}\nrandomize draws real "
                f"numbers for {', '.join(names)}. If one must be whole, name it in "
                "randomize_whole, or annotate it as int."
            ) from error


class RandomizedOnDevice(DeviceEnv):
    """An environment in JAX whose state holds the episode's draw, from which each call makes it."""

    def __init__(self, first: Randomized) -> None:
        self.env, self._make, self._ranges = first.env, first._make, first._ranges
        for name in _INHERITED:
            setattr(self, name, getattr(self.env, name))
        if masks.has_method(self.env):
            self.action_masks = lambda state: masks.from_method(self._made(state[0]), state[1])
        for name in self._ranges:
            first._hinting(self._require_traced, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, key: Array) -> Any:
        key, *keys = jax.random.split(key, 1 + len(self._ranges))
        drawn = {
            name: jax.random.randint(own, (), low, high + 1)
            if type(low) is int
            else jax.random.uniform(own, minval=low, maxval=high)
            for own, (name, (low, high)) in zip(keys, sorted(self._ranges.items()), strict=True)
        }
        state, *results = call_pure(self._made(drawn), "reset", key)
        return (drawn, state), *results

    def step(self, state: Tree, action: Array, key: Array) -> Any:
        drawn, inner = state
        inner, *results = call_pure(self._made(drawn), "step", inner, action, key)
        return (drawn, inner), *results

    def _made(self, drawn: dict[str, Any]) -> Any:
        with jax.ensure_compile_time_eval():  # What does not depend on the draw stays a constant.
            return self._make(drawn)

    def _require_traced(self, name: str) -> None:
        """Raise a UsageError unless the argument can be traced, and reaches the results."""
        from jax.interpreters.partial_eval import dce_jaxpr

        drawn = draw(self._ranges, np.random.default_rng(0))

        def first_step(value: Array, key: Array, action: Array) -> Tree:
            env = self._made(drawn | {name: value})
            int(env.max_episode_steps or 0)  # All episodes have one time limit.
            start = env.reset(key)
            return start, env.step(jax.tree.map(jnp.asarray, start[0]), action, key)

        arguments = drawn[name], jax.random.key(0), self.action_space.sample()
        try:
            program = jax.make_jaxpr(first_step)(*arguments).jaxpr
        except Exception as error:
            try:  # The draw is to blame only if a plain number works.
                jax.eval_shape(partial(first_step, drawn[name]), *arguments[1:])
            except Exception as other:
                raise UsageError(f"The device environment failed: {blame(other)}") from other
            cause = blame(error.__cause__ or error).partition("\n")[0]  # JAX's own text is long.
            raise UsageError(
                f"randomize makes an environment in JAX with {name} as a traced array, which "
                f"failed: {cause}\nCompute with {name} in jax.numpy, and let it decide no shape, "
                "space, time limit, `if` or cache. Or fix it in env_kwargs, or write the "
                "environment for Gymnasium."
            ) from error
        if not dce_jaxpr(program, [True] * len(program.outvars))[1][0]:
            raise UsageError(
                f"randomize draws {name}, but neither reset() nor step() depends on it. Have each "
                f"call of the class or factory use the {name} that it gets, and cache nothing."
            )
