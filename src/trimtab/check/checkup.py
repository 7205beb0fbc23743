"""Puts an environment through the trials, and gathers the findings."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.check import faults
from trimtab.check.faults import Finding
from trimtab.check.trials import Episode, Trials
from trimtab.core.errors import TrimtabError
from trimtab.core.interface import Interface
from trimtab.envs.local import LocalSimulators
from trimtab.envs.results import read_reset
from trimtab.envs.source import Source
from trimtab.envs.spaces import ActionTable

# What a message of training's own is about, by words in it. The first match counts.
_SUBJECTS = {
    "NaN": (" is nan", " is inf", " is -inf", "not finite"),
    "bounds": ("bounds", "action_low"),
    "outside space": ("should be in range", "should range"),
    "shape or type": ("should be numbers of shape", "should have shape", "is missing"),
    "type": ("should be", "should return"),
    "crash": (" raised ", "reset()", "step()"),
}


@dataclass
class Checkup:
    findings: list[Finding] = field(default_factory=list)
    steps_per_second: float | None = None
    random_return: float | None = None
    midpoint_return: float | None = None
    """The returns are None where no episode ended in the time."""


def check(source: Source, seconds: float) -> Checkup:
    """Plays random actions for that long, and midpoint actions too."""
    result = Checkup()
    source = replace(source, workers=0, loop="host")
    env = source.make()
    try:
        space = getattr(env, "action_space", None)
        rows = np.arange(space.n)[:, None] if isinstance(space, spaces.Discrete) else None
        source = replace(source, action_table=ActionTable(rows, ""))
        with closing(source.around(env)) as simulators:
            trials, limit = Trials(simulators, seconds), simulators.description.limit
            found, interface = result.findings, trials.interface
            found += faults.in_bounds(interface)
            trials.play(0, trials.random(0), steps=2)  # A first step may compile or load.
            random = trials.several(trials.random)
            steps = sum(len(episode.rewards) for episode in random)
            result.steps_per_second = steps / sum(episode.seconds for episode in random)
            result.random_return = _mean_return(random)
            midpoint = trials.several(lambda seed: trials.constant(0))
            result.midpoint_return = _mean_return(midpoint)
            extremes = [trials.play(0, trials.constant(bound), steps=200) for bound in (-1, 1)]
            played = random + midpoint + extremes
            found += _in_observations(interface, source.observation_spaces(env), played)
            if isinstance(simulators, LocalSimulators):
                found += _in_types(source, env, interface)
            found += faults.in_rewards(random + midpoint)
            found += faults.in_endings(random + midpoint, limit, bool(interface.team))
            found += faults.in_seeding_and_effects(trials)
    except TrimtabError as error:
        text = str(error).replace("() of environment 0", "()")
        name = next((k for k, words in _SUBJECTS.items() if any(w in text for w in words)), "space")
        fix = "Guard divisions, roots and logarithms, and end the episode before it diverges."
        result.findings.append(
            Finding(name, f"{text.rstrip('.')}.", fix * (name == "NaN"), "error")
        )
    except SystemExit as error:
        problem = f"The environment ended the program, with {error!r}."
        result.findings.append(Finding("crash", problem, "Return terminated instead.", "error"))
    return result


def _mean_return(episodes: Sequence[Episode]) -> float | None:
    returns = [episode.rewards.sum() for episode in episodes if episode.ended]
    return fmean(returns) if returns else None


def _in_observations(
    interface: Interface, declared: dict[Any, Any], episodes: Sequence[Episode]
) -> Iterator[Finding]:
    frames = np.concatenate([episode.frames for episode in episodes])
    seen = [("", interface, declared[None], frames)] if not interface.team else []
    for (name, group, own), seat in zip(interface.team, interface.seat_numbers, strict=True):
        seats = interface.roster.seats(frames)[group]
        values = seats.successor[seats.moved[:, seat] > 0, seat, -own.frame_size :]
        seen.append((f"{name}: ", own, declared[name], values))
    for label, own, space, values in seen:
        start = 0
        for part in own.fields:
            columns = values[:, start : (start := start + part.size)]
            if len(columns) and isinstance(part.find(space), spaces.Box) and not part.camera:
                yield from faults.in_observations(label, part, part.find(space), columns)


def _in_types(source: Source, env: Any, interface: Interface) -> Iterator[Finding]:
    space, observation = source.pixels.space(env), source.pixels.observe(env, read_reset(env, 0))
    for part in interface.fields:
        if isinstance(part.find(space), spaces.Box):
            yield from faults.in_types(part, part.find(space), part.find(observation))
