"""Noise-free episodes of a policy."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from trimtab.core.errors import EpisodeFailure, RunError, SimulatorError
from trimtab.core.randomness import Stream, episode_seed
from trimtab.envs.playing import Act, Played, Player
from trimtab.envs.simulators.base import Description, Simulators
from trimtab.monitor.traces import Trace
from trimtab.nets.kernels.routine import Routine
from trimtab.policy.chain import Chain
from trimtab.policy.loaded import NAN_ACTION
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure
from trimtab.store import secrets


class Actor(Protocol):
    @property
    def chain(self) -> Chain | None: ...
    def act_in(self, theirs: Interface, stacked: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Evaluation:
    """One entry for each episode in each list. Returns are unscaled and undiscounted."""

    returns: list[float]
    lengths: list[int]
    successes: list[bool | None]
    """Whether each episode succeeded, or None where the task did not say."""
    seeds: list[int]
    capped: list[bool]
    """Whether the episode was cut at `eval_max_steps`."""
    scores: list[float]
    """What `solve_at` goes by: for several agents their `team.score`, and else the return."""
    agents: list[dict[str | int, float]]
    """The return of each agent that took part. Empty for one agent."""
    failures: list[int]
    """1 where the simulator failed. Such an episode counts up to its last good step."""
    errors: list[str]
    """Why the simulator failed, and empty where it did not."""
    terminated: list[bool]
    last_rewards: list[float]
    breaches: list[int]
    """The steps that ended beyond a limit. Empty if there are no limits."""
    traces: list[Trace]
    """Every step of each episode, if traces were asked for."""
    rejections: list[int] = field(default_factory=list)
    """The steps at which the policy ignored a reading as impossible."""

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def score(self) -> float:
        return fmean(self.scores)

    @property
    def agent_means(self) -> dict[str | int, float]:
        names = dict.fromkeys(name for episode in self.agents for name in episode)
        return {name: fmean(each[name] for each in self.agents if name in each) for name in names}

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    @property
    def breach_rate(self) -> float | None:
        """The share of steps that ended beyond a limit, or None if there are no limits."""
        return sum(self.breaches) / max(sum(self.lengths), 1) if self.breaches else None

    @property
    def breach_bound(self) -> float | None:
        """The 95% upper bound on the share of episodes with a breach, if all kept the limits."""
        if not self.breaches or any(self.breaches) or any(self.failures):
            return None
        return 1 - 0.05 ** (1 / len(set(self.seeds)))

    @property
    def success_rate(self) -> float | None:
        """The share of successes, or None if no episode says. A silent episode counts as failed."""
        silent = all(success is None for success in self.successes)
        return None if silent else fmean(map(bool, self.successes))

    def scrubbed(self, settings: Mapping[str, Any]) -> "Evaluation":
        """Return a copy whose errors hide the credentials in these settings."""
        return replace(self, errors=[secrets.scrubbed(text, settings) for text in self.errors])

    @classmethod
    def joined(cls, parts: Sequence["Evaluation"]) -> "Evaluation":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*([item for items in column for item in items] for column in columns))

    @property
    def figure(self) -> str:
        """The mean return as text. What a failed episode would have earned is unknown."""
        failed = sum(self.failures)
        return f"failed in {failed} of {len(self.returns)}" if failed else figure(self.mean)

    @property
    def endings(self) -> str:
        failed, capped, terminated = sum(self.failures), sum(self.capped), sum(self.terminated)
        counts = {
            "terminated": terminated,
            "reached the time limit": len(self.returns) - failed - capped - terminated,
            "did not end": capped,
            "failed in the simulator": failed,
        }
        text = f"Episodes last {fmean(self.lengths):,.0f} steps on average: "
        text += ", ".join(f"{n:,} of {len(self.seeds):,} {how}" for how, n in counts.items() if n)
        if self.success_rate is not None:
            text += f", and {self.success_rate:.0%} ended in success"
        if blind := sum(self.rejections):
            text += f". At {blind:,} steps the policy ignored a reading as impossible"
        cause = next(filter(None, self.errors), "").rstrip(".")
        return f"{text}." + f" The first failure: {cause}." * bool(cause)

    def __str__(self) -> str:
        count, failed = len(self.returns), sum(self.failures)
        episodes = f"{count} episode" + "s" * (count > 1)
        text = f"return {figure(self.mean)} ± {figure(self.std)} over {episodes}"
        if failed:
            text = f"no return, as the simulator failed in {failed} of {episodes}"
        elif not math.isclose(self.score, self.mean):
            text += f", score {figure(self.score)}"
        if self.success_rate is not None:
            text += f", success {self.success_rate:.0%}"
        if any(self.breaches):
            text += f", a limit breached in {self.breach_rate:.2%} of steps"
        elif self.breach_bound:
            percent = math.ceil(100 * self.breach_bound)
            text += f", no limit breached (95% bound: a breach in up to {percent}% of episodes)"
        if any(self.capped):
            text += f" ({sum(self.capped)} did not end, and were cut at the cap of "
            text += f"eval_max_steps = {max(self.lengths):,})"
        return text


def episode_seeds(seed: int, stream: Stream, count: int, first: int = 0) -> list[int]:
    return [episode_seed(seed, stream, episode) for episode in range(first, first + count)]


def acting(policy: Actor, player: Player, each_step: Callable[[], None]) -> Act:
    """Return what gives this player the policy's output at each step."""
    routine = Routine(lambda _, x: policy.act_in(player.interface, x), player.observation)

    def act(step: int, observation: np.ndarray) -> np.ndarray:
        each_step()
        if not getattr(policy, "is_traceable", False):
            return policy.act_in(player.interface, observation)
        output: np.ndarray = routine()
        if math.isnan(np.vdot(output, output)):
            raise RunError(NAN_ACTION)
        return output

    return act


def evaluate(
    policy: Actor,
    simulators: Simulators,
    seeds: Sequence[int],
    cap: int,
    each_step: Callable[[], None] = lambda: None,
    record: bool = False,
    most_steps: float = math.inf,
) -> Evaluation:
    """Plays one episode for each seed. `cap` applies where no time limit is known.

    Episodes are handed out beforehand: taking the first to finish would favor short ones. None
    takes more than `most_steps`, even within a time limit.
    """
    description = simulators.description
    count, cap = 1 if record else simulators.count, int(min(description.limit or cap, most_steps))
    parts, retries = [], 3 + len(seeds) // 2

    player = Player(simulators, policy.chain)
    act = acting(policy, player, each_step)
    for first in range(0, len(seeds), count):
        batch = list(seeds[first : first + count])
        while True:
            try:
                played = player.play(batch, act, cap, record, outlast=True)
                break
            except EpisodeFailure as failure:  # A reset failed, so the policy has not acted yet.
                for index in {min(index, len(batch) - 1) for index in failure.causes}:
                    batch[index] = episode_seed(batch[index], Stream.SIMULATE, 0)
                    if (retries := retries - 1) < 0:
                        raise
        parts.append(as_evaluation(played, batch, description, record))
    result = Evaluation.joined(parts)
    if not any(result.lengths) and (record or len(seeds) > 3):  # The simulator is down.
        raise SimulatorError(result.errors[0])
    return result


def as_evaluation(
    played: Played, seeds: list[int], description: Description, record: bool
) -> Evaluation:
    finals, names = played.final_info, [member.name for member in description.interface.team]
    errors = [played.failures.get(index, "") for index in range(len(seeds))]
    terminated = played.terminated
    if names:  # A team's row is always truncated, and its agents' seats tell how they ended.
        seats = description.interface.roster.seats(played.last_observations)
        terminated = np.hstack([group.terminated for group in seats]).sum(1) > 0
        terminated &= ~played.unfinished & [not error for error in errors]
    has_trace = record and len(played.first.rewards) > 0
    return Evaluation(
        returns=played.returns.tolist(),
        lengths=played.lengths.tolist(),
        successes=[
            None if np.isnan(success) else bool(success) and not error
            for success, error in zip(finals[:, 0], errors, strict=True)
        ],
        seeds=seeds,
        capped=played.unfinished.tolist(),
        scores=np.nan_to_num(finals[:, -1 - len(names)] if names else played.returns).tolist(),
        agents=[
            {name: total for name, total in zip(names, row, strict=True) if not math.isnan(total)}
            for row in finals[:, finals.shape[1] - len(names) :].tolist()
        ],
        failures=[int(bool(error)) for error in errors],
        errors=errors,
        rejections=played.rejections.tolist(),
        terminated=terminated.tolist(),
        last_rewards=played.last_rewards.tolist(),
        breaches=played.breaches.tolist() if description.limits else [],
        traces=[Trace.of(played.first, seeds[0], description)] if has_trace else [],
    )
