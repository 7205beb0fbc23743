"""The faults that let training run, and make it learn badly. Each function looks for one kind."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trimtab.envs.checks.trials import Trials
from trimtab.envs.episodes import Ending
from trimtab.envs.playing import Trajectory
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field

PROBE_STEPS, CLOCK_STEPS = 30, 7
ENOUGH_STEPS = 20
"""Fewer steps than this say nothing about rewards, ranges or endings."""


class Finding(NamedTuple):
    name: str
    problem: str
    fix: str = ""
    level: str = "warning"
    """"error" marks a fault that would stop training."""

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}".strip()


UNSEEDED = Finding(
    "seeding",
    "The same seed and actions gave different episodes, so results cannot repeat, and a run cannot "
    "resume exactly.",
    "Call super().reset(seed=seed), draw from self.np_random, and reset all state.",
)
SHARED_STATE = Finding(
    "shared state",
    "Copies of the environment in one process disturb one another, so each gets a process.",
    "That is slower, and imports your modules anew. To avoid it, keep all state, random numbers "
    "included, in the instance.",
)
NO_BOUNDS = Finding(
    "no bounds",
    "The simulator's actions have no bounds, so the policy's end at ±1.",
    "If the task needs more, set action_low and action_high.",
)
ONE_COPY = Finding(
    "shared state",
    "Copies of the environment seem to disturb one another, and separate processes are no remedy.",
    "So a single copy is used, and evaluations run on it between training episodes.",
)


def in_bounds(interface: Interface) -> Iterator[Finding]:
    for actions in dict.fromkeys(agent.bounds for agent in interface.each):
        if isinstance(actions, Choices):
            yield Finding("discrete", "The actions are discrete.", "Use wolpertinger for so many.")
            continue
        ranges = np.subtract(actions.box.high, actions.box.low)
        for index in np.flatnonzero(ranges == 0)[:1]:
            yield Finding("bounds", f"action[{index}] has equal bounds.", "It will never vary.")
        for index in np.flatnonzero(ranges > 1e5)[:1]:
            yield Finding(
                "bounds",
                f"action[{index}] is {actions.describe_range(index)}, and exploration uses it all.",
                "If that stands for no limit, give real ones with action_low and action_high.",
            )


def in_observations(label: str, field: Field, space: Any, values: np.ndarray) -> Iterator[Finding]:
    """Find readings [N, size] of one Box that leave its space or have an awkward scale."""

    def named(index: Any) -> str:
        return f"{label}{field.name}[{index}]"

    low, high = (np.ravel(bound).astype(float) for bound in (space.low, space.high))
    least, most = values.min(0), values.max(0)
    is_outside = (least < low - 1e-6 * abs(low)) | (most > high + 1e-6 * abs(high))
    for index in np.flatnonzero(is_outside)[:1]:
        yield Finding(
            "outside space",
            f"{named(index)} ranged from {least[index]:.4g} to {most[index]:.4g}, outside its "
            f"space of [{low[index]:.4g}, {high[index]:.4g}].",
            "Check its units, or widen the space.",
        )
    size, spread = abs(values).max(0), values.astype(float).std(0)
    is_kept = np.array(field.origin or [0]) != 0
    for index in np.flatnonzero((size > 1e6) & (spread < 1e-5 * size) & ~is_kept)[:1]:
        yield Finding(
            "scale",
            f"{named(index)} is near {size[index]:.4g}, where float32 loses its small changes.",
            "Give it as float64, or subtract a typical value from it.",
        )
        return
    for index in np.flatnonzero((size > 1e3) | ((size > 0) & (size < 1e-4) & (spread > 0)))[:1]:
        yield Finding(
            "scale",
            f"{named(index)} reaches {size[index]:.4g}, and networks expect about 1.",
            "Keep normalize_observations on, as the fast preset does, or rescale it.",
        )


def in_types(field: Field, space: Any, value: Any) -> Iterator[Finding]:
    dtype = getattr(value, "dtype", space.dtype)
    is_rounded = dtype.kind in "iu" and space.dtype.kind == "f"
    if not field.origin and (is_rounded or not np.can_cast(dtype, space.dtype)):
        yield Finding(
            "type",
            f"{field.name} is {dtype}, and its space says {space.dtype}.",
            "It is converted to float32. Make sure that nothing was rounded on the way.",
        )


def in_rewards(episodes: Sequence[Trajectory]) -> Iterator[Finding]:
    rewards = np.concatenate([episode.rewards for episode in episodes])
    lengths = {len(each.rewards) for each in episodes if each.ended}
    if not np.ptp(rewards) and (len(lengths) < 2 or not rewards.any()):
        yield Finding(
            "reward",
            f"The reward was {rewards[0]:g} at every step, so there is nothing to learn from yet.",
            "If it is sparse, shape it, or give demonstrations or goals.",
        )


def in_limits(episodes: Sequence[Ending], limit: int | None) -> Iterator[Finding]:
    ended = [each.length for each in episodes if each.terminated or each.truncated]
    longest = max(each.length for each in episodes)
    is_fixed = len(ended) > 2 and set(ended) == {longest}
    if limit is None and not (is_fixed or any(each.truncated for each in episodes)):
        yield Finding(
            "no time limit",
            f"No episode was cut by a time limit, in up to {longest:,} steps.",
            "Set max_episode_steps, so that a policy that never fails still sees new starts."
            + " If it has a later limit, raise --seconds." * (not ended),
        )


def in_resets(episodes: Sequence[Ending], longest: int = 0) -> Iterator[Finding]:
    """Find a reset that leaves episodes ending at once. `longest` is from earlier trials."""
    # A task that is easy to fail does this by chance, but not for long.
    if len(episodes) > 15 and (first := max(episodes[0].length, longest)) >= 5:
        later = episodes[1:]
        if all(each.length == 1 for each in later):
            yield Finding(
                "reset",
                f"The first episode took {first:,} steps or more, and every later one only 1.",
                "Have reset() set back all that ends an episode, such as a count of steps.",
                # A hard task may terminate at once, but no sound one runs out of time at once.
                "error" if all(each.truncated for each in later) else "warning",
            )


def has_clock(episodes: Sequence[Trajectory]) -> bool:
    """Tell whether the numbers that ignore the seed and the actions differ at every step."""
    longer = [each.frames for each in episodes if len(each.rewards) > 1]
    if len(longer) < 2:
        return False
    steps = min(*map(len, longer), CLOCK_STEPS)
    frames = np.stack([each[:steps] for each in longer])
    common = frames[0][:, (frames == frames[0]).all((0, 1))]
    return bool((common[1:] != common[:-1]).any(1).all())


def in_terminations(episodes: Sequence[Ending], limit: int | None) -> Iterator[Finding]:
    """Find a time limit that is reported as a termination, in a task that shows no clock."""
    ended = [each for each in episodes if each.terminated or each.truncated]
    longest = max(each.length for each in episodes)
    at_last = [each for each in ended if each.length == longest]
    # Short episodes often have the same length by chance, so more of them have to agree.
    by_the_clock = longest ** (len(at_last) - 1) > 1e5
    mostly = 2 * len(at_last) >= len(ended) or limit == longest
    if by_the_clock and mostly and all(each.terminated for each in at_last):
        yield Finding(
            "time limit as termination",
            f"Episodes reported terminated at step {longest:,}, whatever happened in them, and no "
            "clock was found in the observation.",
            "If that is a real deadline, keep terminated and add the time left to the observation. "
            "If the task would go on, report the time limit as truncated.",
        )


def in_seeding_and_effects(trials: Trials) -> Iterator[Finding]:
    def probe(seed: int, index: int | None = None, value: float = 0) -> Trajectory:
        rule, chosen = trials.random(0), np.arange(trials.size) == index
        return trials.play(seed, lambda step: np.where(chosen, value, rule(step)), PROBE_STEPS)

    began = time.perf_counter()
    first, other, again = probe(1), probe(2), probe(1)
    seconds = (time.perf_counter() - began) / 3
    if not first.equals(again):
        yield UNSEEDED._replace(problem=f"{UNSEEDED.problem} The actions' effect was not checked.")
        return
    # An effect may be delayed, so a probe that the clock cut short proves nothing.
    is_whole = first.ended or len(first.rewards) == PROBE_STEPS
    if is_whole and first.equals(other) and first.equals(probe(3)):
        yield Finding(
            "seeding",
            "Different seeds gave the same episode, so an evaluation repeats one case.",
            "Draw the start from self.np_random, if it varies in reality.",
        )
    sets = (agent.bounds for agent in trials.interface.each)
    free = np.concatenate(
        [np.less(s.low, s.high) if isinstance(s, Bounds) else [True] * s.sent_size for s in sets]
    )
    # A slow simulator gets as many dimensions as fit in the time.
    affordable = max(int(trials.seconds / seconds), 2)
    tried = np.flatnonzero(free)[: affordable * is_whole].tolist()
    if len(tried) < free.sum():
        yield Finding(
            "time",
            f"There was time to check the effect of {len(tried)} of {free.sum()} actions.",
            "Raise --seconds to check all.",
        )
    idle = [i for i in tried if all(probe(s, i, -1).equals(probe(s, i, 1)) for s in (1, 2))]
    if idle:
        yield Finding(
            "no effect",
            f"action{idle} changed neither observation nor reward in {PROBE_STEPS} steps.",
            "Check that step() uses it, and does not clip or round it away.",
        )
