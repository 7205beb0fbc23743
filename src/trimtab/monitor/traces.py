"""Every step of an episode under the user's names, and the figures of a step response."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trimtab.envs.playing import Trajectory
from trimtab.envs.simulators.base import Description
from trimtab.spaces.observations import figure
from trimtab.spaces.signals import Limit, Signal, Signals, action_names

BAND, TAIL, SHORTEST = 0.05, 0.1, 10
"""The settling band and the offset's window, as shares of a step, and its fewest samples."""
LEAST_START = 0.25
"""An episode begins with no step if its first error is below this share of the peak."""
MOST_LISTED = 24


@dataclass(frozen=True)
class Trace:
    """Arrays [T] by name: an observation, the action taken on it, and what followed."""

    seed: int
    steps: np.ndarray
    """The simulator's step numbers, which differ from decisions under `action_repeat`."""
    observations: dict[str, np.ndarray]
    actions: dict[str, np.ndarray]
    rewards: np.ndarray
    info: dict[str, np.ndarray]
    terminated: bool
    follows: tuple[tuple[str, str | float], ...]
    limits: tuple[Limit, ...]
    period: float | None = None
    """The seconds of one of the simulator's steps, if it states them."""

    @classmethod
    def of(cls, episode: Trajectory, seed: int, description: Description) -> "Trace":
        interface, frames, sent = description.interface, episode.frames, episode.actions
        observed = Signals(interface, description.observation_names).observed
        actions = interface.bounds.flat(interface.bounds.decode(sent), (len(sent),)).T
        return cls(
            seed,
            interface.action_repeat * np.arange(len(sent)),
            {signal.name: signal.values(frames[:-1], episode.info) for signal in observed},
            dict(zip(action_names(interface, description.action_names), actions, strict=True)),
            episode.rewards,
            {f"info.{key}": episode.info[:, n] for n, key in enumerate(description.info_keys)},
            episode.terminated,
            tuple((a.name, b.name if isinstance(b, Signal) else b) for a, b in description.follows),
            description.limits,
            description.stated.period and description.stated.period / interface.action_repeat,
        )

    def signal(self, name: str | float) -> np.ndarray:
        known = self.actions | self.observations | self.info
        return known[name] if isinstance(name, str) else np.full(len(self.steps), name)

    def seconds(self, steps: float | None) -> float | None:
        return None if steps is None or self.period is None else steps * self.period


def duration(steps: float, seconds: float | None) -> str:
    """Format a time in seconds where those are known, and else in steps."""
    value = steps if seconds is None else seconds
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number} s" if seconds is not None else f"{number} step" + "s" * (number != "1")


def windows(
    traces: Sequence[Trace], signal: str, target: str | float
) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Yield the steps and errors of each time that a target holds, and if it began with a step."""
    for trace in traces:
        actual, wanted = trace.signal(signal), trace.signal(target)
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(wanted)) + 1, len(wanted)]):
            errors = (actual - wanted)[start:stop]
            if len(errors) >= SHORTEST and np.isfinite(errors).all():
                least = 0 if start else LEAST_START * abs(errors).max()
                yield trace.steps[: len(errors)], errors, abs(errors[0]) > least


class Response(NamedTuple):
    """Median figures over the steps of a target. Each is None if the target never held still."""

    overshoot: float | None
    """How far the signal passes its target, as a share of the step."""
    settling_time: float | None
    """Steps until the error stays within `BAND` of the step. None if it mostly never does."""
    offset: float | None
    """The size of the mean error over the `TAIL`."""

    @classmethod
    def of(cls, traces: Sequence[Trace], signal: str, target: str | float) -> "Response":
        overshoots, times, offsets = [], [], []
        for steps, errors, is_step in windows(traces, signal, target):
            offsets.append(abs(errors[-round(TAIL * len(errors)) :].mean()))
            if is_step:
                left = errors / errors[0]
                last = np.flatnonzero(abs(left) > BAND)[-1] + 1
                overshoots.append(max(-left.min(), 0))
                times.append(steps[last] if last < len(steps) else np.inf)
        medians = [float(np.median(each or [np.inf])) for each in (overshoots, times, offsets)]
        return cls(*(each if np.isfinite(each) else None for each in medians))


def responses(traces: Sequence[Trace]) -> dict[tuple[str, str | float], Response]:
    return {pair: Response.of(traces, *pair) for pair in traces[0].follows}


def travel(traces: Sequence[Trace]) -> dict[str, float]:
    """Return how far each action moves in an episode, in its own units."""
    return {
        name: float(np.mean([abs(np.diff(t.actions[name].astype(float))).sum() for t in traces]))
        for name in traces[0].actions
    }


def figure_rows(traces: Mapping[str, Sequence[Trace]]) -> list[list[str]]:
    """Make a table row for each figure: its name, and then its value for each controller."""
    rows = defaultdict(list)
    for episodes in traces.values():
        for (name, _), (*_, offset) in responses(episodes).items():
            cell = "no steady target" if offset is None else f"{offset:.3g}"
            rows[f"offset of {name}"].append(cell)
        for name, distance in list(travel(episodes).items())[:MOST_LISTED]:
            rows[f"travel of {name}"].append(figure(distance))
    return [[name, *cells] for name, cells in rows.items()]


def step_rows(traces: Mapping[str, Sequence[Trace]]) -> Iterator[Sequence[object]]:
    """Yield a header, and then a row for each step of each named controller."""
    header: list[str] = []
    for controller, episodes in traces.items():
        for number, trace in enumerate(episodes):
            ends = trace.terminated & (trace.steps == trace.steps[-1])
            named = [*trace.observations.items(), *trace.actions.items()]
            named += [("reward", trace.rewards), ("terminated", ends), *trace.info.items()]
            named += [("seconds", trace.steps * trace.period)] if trace.period else []
            if not header:  # A spreadsheet would run a name that begins like a formula.
                names = [f"'{n}" if n.lstrip()[:1] in "=+-@" else n for n, _ in named]
                yield (header := ["controller", "episode", "seed", "step", *names])
            columns = [np.asarray(values, float).tolist() for _, values in named]
            for step, *row in zip(trace.steps.tolist(), *columns, strict=True):
                cells = (f"{value:.15g}" if value == value else "" for value in row)
                yield [controller, number, trace.seed, step, *cells]
