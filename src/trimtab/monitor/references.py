"""The controllers that a policy is compared with: the user's own, random actions and fixed ones."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.types import Array
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Simulators
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import Actor, Evaluation, evaluate
from trimtab.policy.stages.correction import Correction
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.interface import Actions, Interface
from trimtab.spaces.stage import State


class Blind(NamedTuple):
    """An actor that ignores its observations."""

    action: Callable[[], np.ndarray]
    """Gives the action [A] to send."""
    chain: None = None

    def act_in(self, theirs: Interface, stacked: np.ndarray) -> np.ndarray:
        return np.array([self.action() for _ in stacked], np.float32)


class _Uncorrected(Correction):
    """A stage that sends the baseline's action as it is, and so suits discrete actions too."""

    def check(self) -> None:
        pass

    def act(self, state: State, action: Array) -> Array:
        return state["baseline"]


def blind_actors(simulators: Simulators, seed: int) -> dict[str, Actor]:
    """Return actors that send random actions, the action nearest to 0, and a Box's middle."""
    trials = Trials(simulators, math.inf)
    draw, spaces = trials.random(seed), [agent.bounds for agent in trials.interface.each]
    nothing = np.concatenate([_nearest_to_zero(space) for space in spaces])
    actors: dict[str, Actor] = {
        "random": Blind(lambda: trials.sent(draw(0))[0]),
        "nothing": Blind(lambda: nothing),
    }
    if all(isinstance(space, Bounds) for space in spaces) and nothing.any():
        actors["midpoint"] = Blind(lambda: 0 * nothing)
    return actors


def _nearest_to_zero(space: Actions) -> np.ndarray:
    if isinstance(space, Choices):  # A choice is sent by its number.
        return np.array([abs(space.table).sum(1).argmin()])
    low, high, *_ = space.box.arrays
    return space.encode(np.clip(0, low, high))


def for_baseline(source: Source) -> Source:
    """Return the source whose simulators send the baseline's action at every step."""
    if source.baseline is None:
        raise UsageError("The run has no baseline. Name one: --baseline file.py:name")
    return replace(source, stages=(_Uncorrected(residual=True),), action_repeat=1, stack=1)


def no_correction(simulators: Simulators) -> Actor:
    nothing = np.zeros(simulators.description.interface.action_size)
    return Blind(lambda: nothing)


def evaluate_baseline(
    source: Source,
    seeds: Sequence[int],
    cap: int,
    each_step: Callable[[], None] = lambda: None,
    record: bool = False,
    most_steps: float = math.inf,
) -> Evaluation:
    """Play the user's controller, free of the policy's action repeat and rate limit."""
    with closing(for_baseline(source).open(1)) as simulators:
        actor, repeat = no_correction(simulators), source.action_repeat
        cap, most_steps = cap * repeat, most_steps * repeat
        return evaluate(actor, simulators, seeds, cap, each_step, record, most_steps)
