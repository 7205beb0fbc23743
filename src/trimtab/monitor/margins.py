"""The gains and the added delay at which a controller stops holding its plant."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from trimtab.envs.simulators.tampered import Actuator, Tampering
from trimtab.monitor.linear import LinearLoop
from trimtab.monitor.probing import Episode, Probe, Refused
from trimtab.monitor.stability import Twin
from trimtab.monitor.traces import duration
from trimtab.spaces.actions import Bounds, Choices

GAINS = 1.3, 1.7, 2.3, 3, 4.5, 7, 10, 14, 20
LOWER_GAINS = 0.7, 0.5, 0.3, 0.2, 0.1
TWINS, EPISODES = 3, 6
"""The episodes that must each be stable, and those whose mean return is judged."""
USUAL_TRIES = 20
"""The gains and delays that a search tries, at a guess."""
PRECISION, MOST_LEFT = 0.02, 0.3
"""How closely an edge is found, and the share of an upset that the unaltered loop may leave."""

Holds = Callable[..., bool]
"""Whether the plant is held with this `gain` or this `delay`."""


@dataclass(frozen=True)
class Tolerance:
    """The furthest that the plant was still held. Gains are None for discrete actions."""

    gain: float | None
    lower_gain: float | None
    delay_steps: float
    """In the simulator's steps, whatever the `action_repeat`."""
    delay_seconds: float | None
    beyond: tuple[str, ...]
    """Those of gain, lower_gain and delay that held up to the end of the search."""

    @property
    def cells(self) -> list[str]:
        gain, lower, delay = (name in self.beyond for name in ("gain", "lower_gain", "delay"))
        lag = "over " * delay + duration(self.delay_steps, self.delay_seconds)
        if self.gain is None or self.lower_gain is None:
            return ["discrete actions", "discrete actions", lag]
        upper = "over " * gain + f"{self.gain:.3g} ({20 * np.log10(self.gain):.1f} dB)"
        return [upper, "under " * lower + f"{self.lower_gain:.2g}", lag]


@dataclass(frozen=True)
class Margins:
    stability: Tolerance | None = None
    """How far a small upset still dies out."""
    by_return: Tolerance | None = None
    """Where stability cannot be judged: how far half of what feedback earns is kept."""
    note: str = ""
    """Why there are no margins of stability."""


def find_margins(probe: Probe) -> Margins:
    note = ""
    try:
        if probe.description.interface.team:
            raise Refused("Margins are for one agent.")
        probe.begin()
        plain = _plain_episodes(probe, range(TWINS))
        if not isinstance(loops := stable_loops(probe, plain), str):
            probe.require_time(USUAL_TRIES * sum(x.stop for x in loops[:1] if isinstance(x, Twin)))
            longest = min(each.longest for each in loops)
            return Margins(_search(probe, [each.holds for each in loops], longest, False))
        note, longest = loops, max(len(each.commands) for each in plain)
        probe.require_time(USUAL_TRIES * EPISODES * longest // 2)
        plain += _plain_episodes(probe, range(TWINS, EPISODES))
        return Margins(None, _search(probe, [_by_return(probe, plain)], longest // 3, True), note)
    except Refused as reason:
        return Margins(note=f"{note} By return: {reason}" if note else str(reason))


def _plain_episodes(probe: Probe, numbers: range) -> list[Episode]:
    plain = [probe.play(number) for number in numbers]
    if any(each.failed for each in plain):
        raise Refused("The simulator fails even in the unaltered loop.")
    if fmean(each.is_lost for each in plain) > 0.5:
        raise Refused("It does not hold the plant as it is: most episodes end in a failure.")
    return plain


def _is_continuous(probe: Probe) -> bool:
    bounds = probe.description.interface.bounds
    return isinstance(bounds, Bounds) and not bounds.is_whole


def stable_loops(probe: Probe, plain: Sequence[Episode]) -> Sequence[Twin | LinearLoop] | str:
    """Return the loop of each episode that shows it stable, or why stability has no margins."""
    if not _is_continuous(probe):
        return "Discrete actions have no gain, and cannot be upset a little."
    if not probe.repeats:
        return "A seed does not repeat an episode, so a small upset cannot be traced."
    twins = [Twin.unsaturated(probe, *each) for each in enumerate(plain)]
    pairs = [(twin, twin.as_linear()) for twin in twins]
    # A bound opens the loop, so saturated episodes count only if there are no better ones.
    pairs = [(twin, model) for twin, model in pairs if model or twin.is_long]
    best = max((twin.length for twin, model in pairs if model), default=0)
    if not (pairs := [(twin, model) for twin, model in pairs if twin.length >= 0.8 * best]):
        pairs = [(replace(twin, start=0, stop=len(twin.plain.commands)), None) for twin in twins]
    if any(twin.swings for twin, _ in pairs):
        return _unstable(probe, "an action swings to a bound and back, as in an unstable loop")
    found: list[Twin | LinearLoop] = [model for _, model in pairs if model]
    for kicked in filter(None, (twin.kicked() for twin, model in pairs if not model)):
        if not (kicked.leftover < MOST_LEFT and kicked.holds()):
            return _unstable(probe, "an upset outlasts an episode: it is unstable, chaotic or slow")
        found.append(kicked)
    return found or "No upset gets an answer: episodes are too short, or actions stay as they are."


def _unstable(probe: Probe, sign: str) -> str:
    """Return the reason for a task such as a gait. A regulator gets no other figure instead."""
    if probe.description.follows:
        raise Refused(f"It does not hold the plant even unaltered, as {sign}.")
    return f"Even unaltered, {sign}."


def _by_return(probe: Probe, plain: Sequence[Episode]) -> Holds:
    """Return a test of keeping half of what the controller earns over its own mean action."""
    center = np.concatenate([each.commands for each in plain]).mean(0, keepdims=True)
    center = center.round() if isinstance(probe.description.interface.bounds, Choices) else center

    def played(gain: float, delay: float) -> list[Episode]:
        return [probe.play(n, 0, Tampering(Actuator(center, gain, delay))) for n in range(EPISODES)]

    def ends_sooner(episodes: Sequence[Episode]) -> bool:
        ours, theirs = (sum(e.terminated or e.failed for e in x) for x in (episodes, plain))
        return ours > theirs or any(each.failed for each in episodes)

    still = played(0, 0)
    gains = [ours.total - theirs.total for ours, theirs in zip(plain, still, strict=True)]
    if not (ends_sooner(still) or (fmean(gains) > 0 and sum(x <= 0 for x in gains) < 2)):
        raise Refused("A constant action does as well, so it does not hold the plant by feedback.")
    # Where the constant action gains by ending early, only the endings count.
    least = fmean(each.total for each in plain) - (fmean(gains) / 2 if fmean(gains) > 0 else np.inf)

    def holds(gain: float = 1.0, delay: float = 0.0) -> bool:
        episodes = played(gain, delay)
        return not ends_sooner(episodes) and fmean(each.total for each in episodes) >= least

    return holds


def _search(probe: Probe, tests: Sequence[Holds], longest: int, is_coarse: bool) -> Tolerance:
    delays = sorted({min(round(1.5**n), max(longest, 1)) for n in range(30)})
    ladders: dict[str, Sequence[float]] = {"delay": [0, *delays]}
    if _is_continuous(probe):
        ladders = {"gain": [1, *GAINS], "lower_gain": [1, *LOWER_GAINS]} | ladders
    edges, repeat = {}, probe.description.interface.action_repeat
    for name, ladder in ladders.items():
        held, is_whole = list(ladder), is_coarse and name == "delay"
        for number, test in enumerate(tests):
            holds = partial(_with, test, name.removeprefix("lower_"))
            if not (number and holds(held[-1])):
                held = _held(holds, held, PRECISION * (1 + 2 * is_coarse), is_whole)
        edges[name] = float(held[-1])
    beyond = tuple(name for name, edge in edges.items() if edge == ladders[name][-1])
    delay, period = edges["delay"], probe.description.stated.period
    gains = edges.get("gain"), edges.get("lower_gain")
    return Tolerance(*gains, delay * repeat, period and delay * period, beyond)


def _with(test: Holds, name: str, value: float) -> bool:
    return test(**{name: value})


def _held(
    holds: Callable[[float], bool], ladder: list[float], precision: float, is_whole: bool
) -> list[float]:
    """Return the rungs that hold, from the unaltered first, and then the edge between two."""
    count = next((n for n in range(1, len(ladder)) if not holds(ladder[n])), len(ladder))
    if count == len(ladder):
        return ladder
    good, bad = ladder[count - 1 : count + 1]
    while abs(bad - good) > (1 if is_whole else precision * max(good, 0.2)):
        middle = (good + bad) // 2 if is_whole else (good + bad) / 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return list(dict.fromkeys([*ladder[:count], good]))


def margin_rows(margins: Mapping[str, Margins]) -> list[list[str]]:
    """Make the table rows of each kind of margin that any controller has."""
    rows = []
    for kind, label in ("stability", "{} margin"), ("by_return", "{} limit, by return"):
        if any(found := [getattr(each, kind) for each in margins.values()]):
            columns = [each.cells if each else ["-"] * 3 for each in found]
            names = map(label.format, ("gain", "lower gain", "delay"))
            rows += [list(row) for row in zip(names, *columns, strict=True)]
    return rows


def margin_notes(margins: Mapping[str, Margins]) -> list[str]:
    """Say what the rows mean, and why any are missing."""
    notes = []
    if any(each.stability for each in margins.values()):
        notes.append(
            "Margins are the factor on all actions, and the added delay, up to which a small upset "
            "still dies out."
        )
    for note in dict.fromkeys(each.note for each in margins.values() if each.note):
        names = " or ".join(name for name, each in margins.items() if each.note == note)
        notes.append(f"No margins of stability for {names}. {note}")
    if any(each.by_return for each in margins.values()):
        notes.append(
            "Within a limit by return, no more episodes terminate, and half of what the controller "
            "earns over a constant action is kept."
        )
    return notes
