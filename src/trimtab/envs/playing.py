"""Plays whole episodes: for evaluation, for the checks of a simulator, and for reports."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import EpisodeFailure, UsageError
from trimtab.core.trees import assign
from trimtab.core.types import Array
from trimtab.envs.episodes import Ending
from trimtab.envs.simulators.base import Outcome, Simulators
from trimtab.nets.kernels.routine import WHEN_IT_PAYS, Routine
from trimtab.policy.chain import Chain, RunningChain
from trimtab.spaces.signals import Limit

Act = Callable[[int, np.ndarray], np.ndarray | None]
"""From the step's number and observations [E, D] to the network's output, or to None to stop."""


class Trajectory(NamedTuple):
    frames: np.ndarray
    """[T + 1, reading_size] the readings, without the features of stages."""
    actions: np.ndarray
    """[T, A] as they reached the simulator."""
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    info: np.ndarray
    """[T, K] the numbers chosen from `info`."""

    def equals(self, other: "Trajectory") -> bool:
        """Compare two episodes over the steps that both took, as the clock may cut a slow one."""
        steps = min(len(self.rewards), len(other.rewards))
        same_end = len(self.rewards) == len(other.rewards) or not (self.ended and other.ended)
        return (
            same_end
            and np.array_equal(self.frames[: steps + 1], other.frames[: steps + 1])
            and np.array_equal(self.rewards[:steps], other.rewards[:steps])
        )

    @property
    def ending(self) -> Ending:
        return Ending(len(self.rewards), self.terminated, self.truncated)

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class Played(NamedTuple):
    """The results of `play`, with a row for each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    unfinished: np.ndarray
    final_info: np.ndarray
    breaches: np.ndarray
    """The steps that ended beyond a limit."""
    terminated: np.ndarray
    last_rewards: np.ndarray
    last_observations: np.ndarray
    rejections: np.ndarray
    failures: dict[int, str]
    """Why the simulator failed, by the episode's row."""
    first: Trajectory
    """The first episode, with its steps if they were recorded."""


class Player:
    """Plays episodes on one set of simulators, through a policy's stages or else their own."""

    def __init__(self, simulators: Simulators, chain: Chain | None = None) -> None:
        self._simulators, count, description = simulators, simulators.count, simulators.description
        chain = chain or Chain(description.interface)
        self.interface = description.interface.staged_like(chain.interface)
        chain = replace(chain, interface=self.interface, hands_over=False)
        self._stages = RunningChain.of(chain, count)
        self.observation, self._outcome = self._stages.observation, Outcome.of(simulators)
        self._tally = _Tally.fresh(simulators, count)
        self._sent = np.zeros((count, description.interface.bounds.sent_size), np.float32)
        arrays = self._tally, self._stages, self._sent, self._outcome
        self._counting = Routine(partial(_count, description.limits), *arrays, after=WHEN_IT_PAYS)

    def play(
        self,
        seeds: Sequence[int],
        act: Act,
        most_steps: int,
        record: bool = False,
        outlast: bool = False,
    ) -> Played:
        """Play an episode for each seed, side by side on as many simulators.

        With `outlast`, a step that fails ends its own episode and raises nothing.
        """
        simulators, observation, outcome = self._simulators, self.observation, self._outcome
        interface, running = self.interface, self._tally.unfinished
        frames, actions, rewards, infos, ends = [self._begin(seeds)], [], [], [], (False, False)
        failures = dict[int, str]()
        for step in range(most_steps):
            if (output := act(step, observation)) is None:
                break
            sent = interface.obeying(wanted := self._stages.act(output), observation)
            if interface.mask and interface.takes_baseline and (sent != wanted)[running].any():
                raise UsageError(
                    "The baseline chose an option that the action mask forbids. Make it obey the "
                    "mask, which it can read if you put it in the observation as action_mask."
                )
            simulators.description.meter.steps += interface.action_repeat
            try:
                assign(outcome, simulators.step(sent, running))
            except EpisodeFailure as failure:
                if not outlast:
                    raise
                failures |= {index: str(cause) for index, cause in failure.causes.items()}
                running[list(failure.causes)] = False
                assign(outcome, simulators.step(sent, running & False))  # The others' results.
            if record and running[0]:
                frames.append(outcome.frame[0].copy())
                actions.append(sent[0].copy())
                rewards.append(float(outcome.reward[0]))
                infos.append(outcome.info[0, 1:].copy())
                ends = bool(outcome.terminated[0]), bool(outcome.truncated[0])
            self._sent[...] = sent
            if not self._counting():
                break
        steps = np.array(frames), np.array(actions), np.array(rewards)
        totals = self._tally._asdict() | {"last_observations": observation}
        own = {name: each[: len(seeds)].copy() for name, each in totals.items()}
        return Played(**own, failures=failures, first=Trajectory(*steps, *ends, np.array(infos)))

    def _begin(self, seeds: Sequence[int]) -> np.ndarray:
        """Reset the simulators and the tally, and return the first episode's first reading."""
        count, used = self._simulators.count, len(seeds)
        started = list(range(used if self._simulators.independent else count))
        padded = np.minimum(np.arange(count), used - 1)
        first = self._simulators.reset(started, [seeds[padded[index]] for index in started])
        assert first is not None
        self._stages.begin(slice(None), first[padded])
        assign(self._tally, _Tally.fresh(self._simulators, used))
        return np.array(first[0])


def play(
    simulators: Simulators, seeds: Sequence[int], act: Act, most_steps: int, record: bool = False
) -> Played:
    return Player(simulators).play(seeds, act, most_steps, record)


class _Tally(NamedTuple):
    final_info: Array
    unfinished: Array
    terminated: Array
    returns: Array
    last_rewards: Array
    lengths: Array
    breaches: Array
    rejections: Array

    @classmethod
    def fresh(cls, simulators: Simulators, used: int) -> "_Tally":
        count = simulators.count
        return cls(
            final_info=Outcome.empty(count, simulators.description).info,
            unfinished=np.arange(count) < used,
            terminated=np.zeros(count, bool),
            **{name: np.zeros(count) for name in ("returns", "last_rewards")},
            **{name: np.zeros(count, int) for name in ("lengths", "breaches", "rejections")},
        )


def _count(
    limits: Sequence[Limit],
    _: int,
    tally: _Tally,
    stages: RunningChain,
    sent: Array,
    outcome: Outcome,
) -> Array:
    """Take in a step of the unfinished episodes, and return whether any goes on."""
    running = tally.unfinished
    if "rejected" in stages.state:
        tally.rejections[...] += running & (stages.state["rejected"][:, 0] > 0)
    stages.advance(sent, outcome.frame, running)
    tally.returns[...] += np.where(running, outcome.reward, 0)
    tally.final_info[...] = np.where(running[:, None], outcome.info, tally.final_info)
    tally.last_rewards[...] = np.where(running, outcome.reward, tally.last_rewards)
    tally.terminated[...] |= running & outcome.terminated
    if breached := [limit.excess(outcome.frame, outcome.info[:, 1:]) > 0 for limit in limits]:
        tally.breaches[...] += running & reduce(np.bitwise_or, breached)
    tally.lengths[...] += running
    running &= ~(outcome.terminated | outcome.truncated)
    return running.any()
