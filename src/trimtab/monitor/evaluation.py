"""Noise-free episodes of a policy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from trimtab.core.errors import EpisodeFailure
from trimtab.core.randomness import Stream, episode_seed
from trimtab.envs.playing import play
from trimtab.envs.simulators.base import Simulators
from trimtab.monitor.traces import Trace
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure


class Actor(Protocol):
    def act_in(self, theirs: Interface, stacked: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Evaluation:
    """One entry for each episode in each list. Returns are unscaled and undiscounted."""

    returns: list[float]
    lengths: list[int]
    successes: list[bool | None]
    """None where the task did not report success."""
    seeds: list[int]
    capped: list[bool]
    """Whether the episode was cut at `eval_max_steps`."""
    scores: list[float]
    """What `solve_at` goes by: for several agents their `team.score`, and else the return."""
    agents: list[dict[str | int, float]]
    """The return of each agent that took part. Empty for one agent."""
    failures: list[int]
    """How many episodes, in which the simulator failed, each one stands in for."""
    breaches: list[int]
    """The steps that ended beyond a limit. Empty if there are no limits."""
    traces: list[Trace]
    """Empty unless they were asked for."""

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def score(self) -> float:
        return fmean(self.scores)

    @property
    def agent_means(self) -> dict[str | int, float]:
        names = dict.fromkeys(name for episode in self.agents for name in episode)
        return {
            name: fmean(episode[name] for episode in self.agents if name in episode)
            for name in names
        }

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    @property
    def breach_rate(self) -> float | None:
        """The share of steps."""
        return sum(self.breaches) / sum(self.lengths) if self.breaches else None

    @property
    def success_rate(self) -> float | None:
        """An episode that says nothing counts as a failure, unless none says anything."""
        silent = all(success is None for success in self.successes)
        return None if silent else fmean(map(bool, self.successes))

    @classmethod
    def joined(cls, parts: Sequence["Evaluation"]) -> "Evaluation":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*([item for items in column for item in items] for column in columns))

    def __str__(self) -> str:
        text = f"return {figure(self.mean)} ± {figure(self.std)} over {len(self.returns)} episode"
        text += "s" * (len(self.returns) > 1)
        if not math.isclose(self.score, self.mean):
            text += f", score {figure(self.score)}"
        if self.success_rate is not None:
            text += f", success {self.success_rate:.0%}"
        if self.breaches:
            text += f", a limit breached in {self.breach_rate:.2%} of steps" * any(self.breaches)
            text += ", all limits kept" * (not any(self.breaches))
        if any(self.capped):
            text += f" ({sum(self.capped)} did not end, and were cut at the cap of "
            text += f"eval_max_steps = {max(self.lengths):,})"
        if failed := sum(self.failures):
            text += f" (the simulator failed in {failed} more, which do not count)"
        return text


@dataclass
class Evaluator:
    """The simulators to evaluate on. Where they are training's own, it must lend them."""

    simulators: Simulators
    target: float | None
    play_baseline: Callable[[Sequence[int]], Evaluation] | None = None
    estimate: Callable[[Actor, Any], Any] | None = None
    """From an offline run's policy and state to an `Estimate`."""
    is_free: Callable[[], bool] = lambda: True
    give_back: Callable[[], None] = lambda: None


def episode_seeds(seed: int, stream: Stream, count: int, first: int = 0) -> list[int]:
    return [episode_seed(seed, stream, episode) for episode in range(first, first + count)]


def evaluate(
    policy: Actor,
    simulators: Simulators,
    seeds: Sequence[int],
    cap: int,
    each_step: Callable[[], None] = lambda: None,
    record: bool = False,
) -> Evaluation:
    """Plays one episode for each seed. `cap` applies where no time limit is known.

    Episodes are handed out beforehand: taking the first to finish would favor short ones. One in
    which the simulator fails is replaced, as a cut one would seem to have cost less.
    """
    count, cap = 1 if record else simulators.count, simulators.description.limit or cap
    rounds = [list(seeds[first : first + count]) for first in range(0, len(seeds), count)]
    parts, allowed = [], 3 + len(seeds) // 2
    for batch in rounds:
        failures = [0] * len(batch)
        while True:
            try:
                played = _evaluate_together(policy, simulators, batch, cap, each_step, record)
                parts.append(replace(played, failures=failures))
                break
            except EpisodeFailure as failure:
                for index in {min(index, len(batch) - 1) for index in failure.causes}:
                    batch[index] = episode_seed(batch[index], Stream.SIMULATE, 0)
                    failures[index] += 1
                    if (allowed := allowed - 1) < 0:
                        raise
    return Evaluation.joined(parts)


def _evaluate_together(
    policy: Actor,
    simulators: Simulators,
    seeds: list[int],
    cap: int,
    each_step: Callable[[], None],
    record: bool,
) -> Evaluation:
    description, interface = simulators.description, simulators.description.interface

    def act(step: int, observation: np.ndarray) -> np.ndarray:
        each_step()
        return policy.act_in(interface, observation)

    returns, lengths, capped, finals, breaches, first = play(simulators, seeds, act, cap, record)
    flags = [None if np.isnan(success) else bool(success) for success in finals[:, 0]]
    names = [member.name for member in interface.team]
    scores = finals[:, -1 - len(names)] if names else returns
    agents = [
        {name: total for name, total in zip(names, row, strict=True) if not math.isnan(total)}
        for row in finals[:, finals.shape[1] - len(names) :].tolist()
    ]
    totals, counts, cut, scored = (x.tolist() for x in (returns, lengths, capped, scores))
    kept = breaches.tolist() if description.limits else []
    traces = [Trace.of(first, seeds[0], description)] if record else []
    failed = [0] * len(seeds)
    return Evaluation(totals, counts, flags, seeds, cut, scored, agents, failed, kept, traces)
