"""Finds out whether a controller that cannot be reset remembers its earlier calls."""

import copy
import gc
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import numpy as np

MOST_KEPT, MOST_SEARCHED = 200, 5_000


class RepeatCheck:
    """Asks a controller about old observations again, with its random generators held fixed.

    A call counter or a cache changes no answer, so only a state that affects actions shows.
    """

    def __init__(self, fresh: Callable[[], Any], ask: Callable[[Any, Any], Any]) -> None:
        """Take a function that makes a new controller, and one that asks it for an action."""
        self._fresh, self._ask = fresh, ask
        self._answers: list[tuple[Any, Any]] = []
        self._generators: dict[Any, Any] = {}
        self._picker = random.Random(0)

    @property
    def is_full(self) -> bool:
        return len(self._answers) == MOST_KEPT

    def repeats(self, observation: Any) -> bool:
        """Note the answer to this observation, and say whether an earlier answer repeats."""
        if not self._answers:
            self._find_generators()
        if not self.is_full:
            self._answers.append((copy.deepcopy(observation), self._answer(observation)))
        earlier, then = self._picker.choice(self._answers)
        if np.allclose(self._answer(earlier), then, rtol=1e-9, atol=0):
            return True
        self._answers.clear()
        return self._find_generators()  # A generator that was made since may explain it.

    def _answer(self, observation: Any) -> Any:
        with _held_at(self._generators):
            return self._ask(self._fresh(), copy.deepcopy(observation))

    def _find_generators(self) -> bool:
        """Note the state of each random generator in reach, and say whether any is new."""
        found = _generators_in([self._fresh(), np.random.random, random.random])
        before, self._generators = self._generators, {each: _state(each) for each in found}
        return not self._generators.keys() <= before.keys()


@contextmanager
def _held_at(states: dict[Any, Any]) -> Iterator[None]:
    present = {generator: _state(generator) for generator in states}
    _restore(states)
    try:
        yield
    finally:
        _restore(present)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.__getstate__()


def _restore(states: dict[Any, Any]) -> None:
    for generator, state in states.items():
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.__setstate__(state)


def _generators_in(reached: list[Any]) -> Iterator[Any]:
    """Yield the random generators among attributes, closures and named globals, nearest first."""
    seen = set(map(id, reached))
    for each in reached:
        kind = type(each)
        if issubclass(kind, np.random.Generator | np.random.RandomState) or kind is random.Random:
            yield each
        elif len(reached) < MOST_SEARCHED and not inspect.ismodule(each):
            new = {id(part): part for part in _parts(each) if id(part) not in seen}
            seen.update(new)
            reached += new.values()


def _parts(value: Any) -> list[Any]:
    if not inspect.isfunction(value):
        return gc.get_referents(value)
    named = [value.__globals__.get(name) for name in _names(value.__code__)]
    return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
