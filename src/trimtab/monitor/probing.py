"""Plays a controller in a loop that has been tampered with, where that is safe and quick enough."""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.errors import TrimtabError
from trimtab.core.randomness import Stream
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.tampered import Tampered
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import Actor, episode_seeds, evaluate
from trimtab.monitor.standing import Standing

FIRST_STEPS, ROUNDING = 50, 1e-6
"""The steps over which an episode must repeat, and how closely, in [-1, 1] units of actions."""
SLOW = "It would take too long. --margins takes the time."


class Refused(Exception):
    """The reason why a loop is not probed, or no further."""


class Episode(NamedTuple):
    commands: np.ndarray
    """[T, A] what the controller asked for."""
    followed: np.ndarray
    """[T, N] the signals of `follow` after each step, if readings were shifted."""
    total: float
    terminated: bool
    failed: bool
    is_lost: bool
    """Whether it terminated in a way that the task marks as bad."""


@dataclass
class Probe:
    actor: Actor
    simulators: Simulators
    source: Source
    seed: int
    cap: int
    seconds: float
    """The time allowed. It is infinite if the user has asked for the probes."""

    def __post_init__(self) -> None:
        self.description = self.simulators.description
        self._deadline = time.perf_counter() + self.seconds

    def require_simulator(self) -> None:
        """Refuse what may be a real plant: an instance, or unless asked, one that never repeats."""
        if self.source.is_instance:
            raise Refused("An instance may be a real plant, so it is never upset.")
        if self.seconds < math.inf and not self.repeats:
            raise Refused(
                "A seed does not repeat an episode, so this may be a real plant. If it is a "
                "simulator, --margins tries it."
            )

    @cached_property
    def repeats(self) -> bool:
        one, other = (self.play(0, FIRST_STEPS).commands for _ in range(2))
        return one.shape == other.shape and np.allclose(one, other, 0, ROUNDING)

    def require_time(self, seconds: float = 0) -> None:
        if time.perf_counter() + seconds > self._deadline:
            raise Refused(SLOW)

    def play(self, number: int, steps: float = math.inf, **changes: Any) -> Episode:
        """Play one of an evaluation's episodes, with these arguments of `Tampered`."""
        if "shift" in changes:
            own = self.source.baselines_for(self.description)(1)
            changes["baseline"] = own[0] if own else None
        loop = Tampered(self.simulators, **changes)
        seeds = episode_seeds(self.seed, Stream.TEST_EPISODES, 1, number)
        try:
            with np.errstate(all="ignore"):
                found = evaluate(self.actor, loop, seeds, self.cap, self.require_time, False, steps)
            ending = found.returns[0], found.terminated[0], bool(found.failures[0])
            is_lost = Standing.of(found).ends_badly
        except TrimtabError:  # A loop that runs away may also overflow in the controller.
            ending, is_lost = (math.nan, False, True), False
        return Episode(np.array(loop.commands), np.array(loop.followed), *ending, is_lost)
