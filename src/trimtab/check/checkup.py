"""Runs `trimtab check`: puts an environment through trials, and gathers the findings."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.errors import TrimtabError
from trimtab.envs.checks import faults, reading
from trimtab.envs.checks.faults import Finding
from trimtab.envs.checks.preflight import Preflight
from trimtab.envs.checks.trials import Trials
from trimtab.envs.playing import Trajectory
from trimtab.envs.simulators.local import LocalSimulators
from trimtab.envs.simulators.results import read_start
from trimtab.envs.source import Source
from trimtab.envs.spaces import ActionTable
from trimtab.envs.suites.catalog import usual_bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.mixed import MOST_OPTIONS

# What a message of training's own is about, by words in it. The first match counts.
_SUBJECTS = {
    "NaN": (" is nan", " is inf", " is -inf", "not finite"),
    "wrapper": ("NormalizeObservation",),
    "shared state": ("drive one simulator",),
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
    """Either return is None if no episode ended in the time allowed."""


def check(source: Source, seconds: float) -> Checkup:
    """Play random actions for that long, and midpoint actions too, and report what is wrong."""
    result = Checkup()
    bounds = {name: getattr(source, name) or to for name, to in usual_bounds(source.env).items()}
    source = replace(source, workers=0, loop="host", refuses_masks=True, **bounds)
    preflight = Preflight(source)
    try:
        space = getattr(preflight.env, "action_space", None)
        if isinstance(space, spaces.Discrete) and space.n > MOST_OPTIONS:
            table = ActionTable(np.arange(space.n)[:, None], "")
            preflight.source = replace(source, action_table=table)
        preflight.require_plain_observations()
        preflight.find_masks()
        preflight.tell_tables_from_pictures()
        preflight.find_origins()
        env, source = preflight.finish(), preflight.source
        result.findings += preflight.findings
        with closing(source.around(env)) as simulators:
            trials, limit = Trials(simulators, seconds), simulators.description.limit
            found, interface = result.findings, trials.interface
            found += faults.in_bounds(interface)
            trials.play(0, trials.random(0), steps=2)  # A first step may compile or load.
            began = time.perf_counter()
            random = trials.several(trials.random)
            steps = sum(len(episode.rewards) for episode in random)
            result.steps_per_second = steps / (time.perf_counter() - began)
            result.random_return = _mean_return(random)
            midpoint = trials.several(lambda seed: trials.constant(0))
            result.midpoint_return = _mean_return(midpoint)
            extremes = [trials.play(0, trials.constant(bound), steps=200) for bound in (-1, 1)]
            played = random + midpoint + extremes
            found += _in_observations(interface, source.observation_spaces(env), played)
            if isinstance(simulators, LocalSimulators):
                found += _in_types(source, env, interface)
            found += _in_episodes(random + midpoint, limit, bool(interface.team))
            found += faults.in_seeding_and_effects(trials)
    except TrimtabError as error:
        text = str(error).replace("() of environment 0", "()")
        name = next((k for k, words in _SUBJECTS.items() if any(w in text for w in words)), "space")
        fix = "Guard divisions, roots and logarithms, and end the episode before it diverges."
        problem = f"{text.rstrip('.')}."
        result.findings.append(Finding(name, problem, fix * (name == "NaN"), "error"))
    return result


def _mean_return(episodes: Sequence[Trajectory]) -> float | None:
    returns = [episode.rewards.sum() for episode in episodes if episode.ended]
    return fmean(returns) if returns else None


def _in_observations(
    interface: Interface, declared: dict[Any, Any], episodes: Sequence[Trajectory]
) -> Iterator[Finding]:
    frames = np.concatenate([episode.frames for episode in episodes])
    for name, _, part, values in reading.columns(interface, frames):
        if isinstance(space := part.find(declared[name]), spaces.Box) and not part.camera:
            yield from faults.in_observations(f"{name}: " * (name is not None), part, space, values)


def _in_episodes(
    episodes: Sequence[Trajectory], limit: int | None, is_team: bool
) -> Iterator[Finding]:
    if (steps := sum(len(each.rewards) for each in episodes)) < faults.ENOUGH_STEPS:
        yield Finding(
            "too little",
            f"There was time for only {steps} steps: too few to judge rewards and ends.",
            "Raise --seconds.",
        )
        return
    endings = [each.ending for each in episodes]
    yield from faults.in_rewards(episodes)
    yield from faults.in_limits(endings, limit)
    yield from faults.in_resets([each.ending for each in episodes if each.ended])
    if not (is_team or faults.has_clock(episodes)):
        yield from faults.in_terminations(endings, limit)


def _in_types(source: Source, env: Any, interface: Interface) -> Iterator[Finding]:
    space = source.pixels.space(env)
    observation = source.pixels.observe(env, read_start(env, 0)[0])
    for part in interface.fields:
        if isinstance(part.find(space), spaces.Box):
            yield from faults.in_types(part, part.find(space), part.find(observation))
