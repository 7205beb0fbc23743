"""The faults that let training run, and make it learn badly. Each function looks for one kind."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trimtab.check.trials import Episode, Trials
from trimtab.core.actions import Choices
from trimtab.core.interface import Interface
from trimtab.core.observations import Field
from trimtab.envs.rewards import scale_advice

PROBE_STEPS = 30


class Finding(NamedTuple):
    name: str
    problem: str
    fix: str = ""
    level: str = "warning"
    """An error would stop training."""


def in_bounds(interface: Interface) -> Iterator[Finding]:
    for actions in dict.fromkeys(own.bounds for own in interface.each):
        if isinstance(actions, Choices):
            yield Finding("bounds", "The actions are discrete.", "Only wolpertinger takes those.")
            continue
        ranges = np.subtract(actions.high, actions.low)
        for index in np.flatnonzero(ranges == 0)[:1]:
            yield Finding("bounds", f"action[{index}] has equal bounds.", "It will never vary.")
        for index in np.flatnonzero(ranges > 1e5)[:1]:
            yield Finding(
                "bounds",
                f"action[{index}] is {actions.describe_range(index)}, and exploration uses it all.",
                "If that stands for no limit, give real ones with action_low and action_high.",
            )


def in_observations(label: str, field: Field, space: Any, values: np.ndarray) -> Iterator[Finding]:
    """`values` [N, size] are those of one Box."""

    def named(index: Any) -> str:
        return f"{label}{field.name}[{index}]"

    low, high = (np.ravel(bound).astype(float) for bound in (space.low, space.high))
    least, most = values.min(0), values.max(0)
    for index in np.flatnonzero((least < low - 1e-6 * abs(low)) | (most > high + 1e-6 * abs(high)))[
        :1
    ]:
        yield Finding(
            "outside space",
            f"{named(index)} ranged from {least[index]:.4g} to {most[index]:.4g}, outside its "
            f"space of [{low[index]:.4g}, {high[index]:.4g}].",
            "Check its units, or widen the space.",
        )
    size, spread = abs(values).max(0), values.astype(float).std(0)
    for index in np.flatnonzero((size > 1e6) & (spread < 1e-5 * size))[:1]:
        yield Finding(
            "scale",
            f"{named(index)} is near {size[index]:.4g}, where float32 loses its small changes.",
            "Subtract a typical value from it.",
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
    if not np.can_cast(dtype, space.dtype) or (dtype.kind in "iu" and space.dtype.kind == "f"):
        yield Finding(
            "type",
            f"{field.name} is {dtype}, and its space says {space.dtype}.",
            "It is converted to float32. Make sure that nothing was rounded on the way.",
        )


def in_rewards(episodes: Sequence[Episode]) -> Iterator[Finding]:
    rewards = np.concatenate([episode.rewards for episode in episodes])
    lengths = {len(each.rewards) for each in episodes if each.ended}
    if not np.ptp(rewards) and (len(lengths) < 2 or not rewards.any()):
        yield Finding(
            "reward",
            f"The reward was {rewards[0]:g} at every step, so there is nothing to learn from yet.",
            "If it is sparse, shape it, or give demonstrations or goals.",
        )
    elif advice := scale_advice(rewards):
        yield Finding("scale", *advice)


def in_endings(episodes: Sequence[Episode], limit: int | None, is_team: bool) -> Iterator[Finding]:
    ended = [episode for episode in episodes if episode.ended]
    longest = max(len(episode.rewards) for episode in episodes)
    if limit is None and not any(episode.truncated for episode in ended):
        fixed = len(ended) > 2 and {len(episode.rewards) for episode in ended} == {longest}
        if not fixed:
            yield Finding(
                "no time limit",
                f"No episode was cut by a time limit, in up to {longest:,} steps.",
                "Set max_episode_steps, so that a policy that never fails still sees new starts."
                + " If it has a later limit, raise --seconds." * (not ended),
            )
    if len(ended) > 3 and len(ended[0].rewards) > 1 == max(len(e.rewards) for e in ended[1:]):
        yield Finding(
            "reset",
            f"The first episode took {len(ended[0].rewards):,} steps, and every later one only 1.",
            "Have reset() set back all that ends an episode, such as a count of steps.",
        )
    at_last = [episode for episode in ended if len(episode.rewards) == longest]
    by_the_clock = len(at_last) > 2 or any(episode.truncated for episode in at_last)
    mostly = 2 * len(at_last) >= len(ended) or limit == longest
    if (
        not is_team
        and longest > 1
        and by_the_clock
        and mostly
        and all(e.terminated for e in at_last)
    ):
        yield Finding(
            "time limit as termination",
            f"Episodes reported terminated at step {longest:,}, whatever happened in them.",
            "Report a time limit as truncated. Terminated teaches that nothing follows that state.",
        )


def in_seeding_and_effects(trials: Trials) -> Iterator[Finding]:
    def probe(seed: int, index: int | None = None, value: float = 0) -> Episode:
        rule, chosen = trials.random(0), np.arange(trials.size) == index
        return trials.play(seed, lambda step: np.where(chosen, value, rule(step)), PROBE_STEPS)

    first, other, again = probe(1), probe(2), probe(1)
    if not first.equals(again):
        yield Finding(
            "seeding",
            "The same seed and actions gave different episodes, so runs cannot repeat or resume "
            "exactly, and the actions' effect was not checked.",
            "Call super().reset(seed=seed), draw from self.np_random, and reset all state.",
        )
        return
    if first.equals(other) and first.equals(probe(3)):
        yield Finding(
            "seeding",
            "Different seeds gave the same episode, so an evaluation repeats one case.",
            "Draw the start from self.np_random, if it varies in reality.",
        )
    sets = (own.bounds for own in trials.interface.each)
    free = np.concatenate(
        [[True] if isinstance(s, Choices) else np.less(s.low, s.high) for s in sets]
    )
    # A slow simulator gets as many dimensions as fit in the time.
    affordable = max(int(trials.seconds / first.seconds), 2)
    # An effect may be delayed, so a probe that the clock cut short proves nothing.
    is_whole = first.ended or len(first.rewards) == PROBE_STEPS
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
