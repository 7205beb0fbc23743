"""Plays whole episodes: for evaluation, for the checks of a simulator, and for reports."""

from collections.abc import Callable, Sequence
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
from trimtab.policy.ranges import TrainedRanges
from trimtab.spaces.signals import Limit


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


def play(
    simulators: Simulators,
    seeds: Sequence[int],
    act: Callable[[int, np.ndarray], np.ndarray | None],
    most_steps: int,
    record: bool = False,
    outlast: bool = False,
    ranges: TrainedRanges | None = None,
) -> Played:
    """Plays an episode for each seed, side by side on as many simulators.

    `act` gets the step's number and observations [E, D], and gives the network's output, or
    None to stop. The policy's stages lie around it, and screen readings by any `ranges`.
    With `outlast`, a step that fails ends its own episode and raises nothing.
    """
    count, used, interface = simulators.count, len(seeds), simulators.description.interface
    started = list(range(used if simulators.independent else count))
    padded = np.minimum(np.arange(count), used - 1)
    first = simulators.reset(started, [seeds[padded[index]] for index in started])
    assert first is not None
    stages, running = RunningChain.of(Chain(interface, ranges), count), np.arange(count) < used
    stages.begin(slice(None), first[padded])
    observation, outcome = stages.observation, Outcome.of(simulators)
    finals, terminated = Outcome.empty(count, simulators.description).info, np.zeros(count, bool)
    tally = _Tally(running, terminated, finals, *np.zeros((2, count)), *np.zeros((3, count), int))
    frames, actions, rewards, infos, ends = [first[0].copy()], [], [], [], (False, False)
    failures, is_on, applied = dict[int, str](), True, None
    for step in range(most_steps):
        if not is_on or (output := act(step, observation)) is None:
            break
        sent = interface.obeying(wanted := stages.act(output), observation)
        if interface.takes_baseline and interface.mask and (sent != wanted)[running].any():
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
            assign(outcome, simulators.step(sent, np.zeros(count, bool)))  # The others' results.
        if record and running[0]:
            frames.append(outcome.frame[0].copy())
            actions.append(sent[0].copy())
            rewards.append(float(outcome.reward[0]))
            infos.append(outcome.info[0, 1:].copy())
            ends = bool(outcome.terminated[0]), bool(outcome.truncated[0])
        if applied is None:
            count_step = partial(_count, simulators.description.limits)
            applied = np.array(sent)
            counting = Routine(count_step, tally, stages, applied, outcome, after=WHEN_IT_PAYS)
        applied[...] = sent
        is_on = counting()
    steps = np.array(frames), np.array(actions), np.array(rewards)
    episode = Trajectory(*steps, *ends, np.array(infos))
    totals = tally._asdict() | {"last_observations": observation}
    return Played(
        **{k: each[:used] for k, each in totals.items()}, failures=failures, first=episode
    )


class _Tally(NamedTuple):
    unfinished: Array
    terminated: Array
    final_info: Array
    returns: Array
    last_rewards: Array
    lengths: Array
    breaches: Array
    rejections: Array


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
