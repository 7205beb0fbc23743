"""Plays a controller in a loop that has been tampered with, where that is safe and quick enough."""

import math
import time
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import TrimtabError
from trimtab.core.randomness import Stream
from trimtab.envs.playing import Player
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.simulators.tampered import Tampered, Tampering
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import Actor, acting, as_evaluation, episode_seeds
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


class Probe:
    def __init__(
        self, actor: Actor, opened: Simulators, source: Source, seed: int, cap: int, seconds: float
    ) -> None:
        """Take a controller and its simulators. `seconds` is infinite if the user has asked."""
        self.description, self._is_instance = opened.description, source.is_instance
        self._seed, self._cap, self._seconds = seed, self.description.limit or cap, seconds
        self._loop = Tampered(opened, source.baselines_for(self.description))
        self._player = Player(self._loop, actor.chain)
        self._act = acting(actor, self._player, self.require_time)
        self._deadline, self._pace = math.inf, 0.0

    def begin(self) -> None:
        """Start the time that is allowed, and refuse a plant that may be real."""
        self._deadline = time.perf_counter() + self._seconds
        if self._is_instance:
            raise Refused("An instance may be a real plant, so it is never upset.")
        if self._seconds < math.inf and not self.repeats:
            raise Refused(
                "A seed does not repeat an episode, so this may be a real plant. If it is a "
                "simulator, --margins tries it."
            )

    @cached_property
    def repeats(self) -> bool:
        one, other = (self.play(0, FIRST_STEPS).commands for _ in range(2))
        return one.shape == other.shape and np.allclose(one, other, 0, ROUNDING)

    def require_time(self, steps: int = 0) -> None:
        """Refuse to go on if the time is up, or if it would be after this many steps."""
        if time.perf_counter() + steps * self._pace > self._deadline:
            raise Refused(SLOW)

    def play(self, number: int, steps: int = 0, tampering: Tampering | None = None) -> Episode:
        """Play one of an evaluation's episodes, or its first steps."""
        loop, began = self._loop, time.perf_counter()
        loop.tampering = tampering or Tampering()
        seeds = episode_seeds(self._seed, Stream.TEST_EPISODES, 1, number)
        try:
            with np.errstate(all="ignore"):
                played = self._player.play(seeds, self._act, steps or self._cap, outlast=True)
            found = as_evaluation(played, seeds, self.description, False)
            is_lost = Standing.of(found).ends_badly
            ending = found.mean, found.terminated[0], any(found.failures), is_lost
        except TrimtabError:  # A loop that runs away may also overflow in its controller.
            ending = math.nan, False, True, False
        self._pace = (time.perf_counter() - began) / max(len(loop.commands), 1)
        return Episode(np.array(loop.commands), np.array(loop.followed), *ending)
