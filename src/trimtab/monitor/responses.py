"""The answer to a step of a target, with noise and disturbances taken out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from trimtab.envs.simulators.tampered import Tampering
from trimtab.monitor.probing import ROUNDING, Probe, Refused
from trimtab.monitor.traces import BAND, SHORTEST, TAIL, Trace, duration, windows
from trimtab.spaces.signals import Signal, Signals

TWINS, USUAL, RISE_TIMES = 15, 400, 40
"""The pairs of episodes for a clean step, and their length: in steps, or more for a slow loop."""
WIDEST_BAND = 0.25
Kind = Literal["target", "measurement", "episodes"]
KINDS = {
    "target": "a clean step of {size:.3g} in the target",
    "measurement": "a clean step of {size:.3g} in the measurement",
    "episodes": "the episodes' own steps, with their disturbances",
}


@dataclass(frozen=True)
class StepResponse:
    """The figures of the median of several responses, each as a share of its step."""

    kind: Kind
    """What was stepped in a twin episode, or else that the steps are the episodes' own."""
    size: float
    final: float
    """The share of the step that is reached in the end."""
    overshoot: float
    band: float
    """The share of the step within which it counts as settled: `BAND`, unless noise is larger."""
    settling_steps: int | None
    """None if it has not settled by the last fifth of the time."""
    settling_seconds: float | None
    steps: np.ndarray = field(repr=False, compare=False)
    curve: np.ndarray = field(repr=False, compare=False)

    @classmethod
    def of(
        cls, kind: Kind, size: float, curves: Sequence[np.ndarray], trace: Trace
    ) -> "StepResponse":
        length = int(np.median(list(map(len, curves))))
        each = np.array([curve[:length] for curve in curves if len(curve) >= length])
        curve = np.median(each, axis=0)
        final = float(curve[-round(TAIL * length) :].mean())
        # Noise shows in the spread of the responses, or in one's roughness, where a swing does not.
        # Both are 3.5 standard deviations of the median.
        spread = 6.5 * np.median(abs(each - curve)[:, length // 2 :]) / len(each) ** 0.5
        noise = float(max(spread, 2.1 * np.median(abs(np.diff(curve[length // 2 :], 2)))))
        band = min(max(BAND, round(noise, 2)), WIDEST_BAND)
        # A signal that ends near its target is measured against that, and else against its end.
        left = curve / (1 if abs(final - 1) < BAND or final < BAND else final) - 1
        last = _settled(abs(left) - band, 4 * each.std(0) / len(each) ** 0.5)
        settling = int(trace.steps[last]) if last < 0.8 * length else None
        seconds = trace.seconds(settling)
        overshoot = float(left.max()) if left.max() > (band > BAND) * band else 0.0
        figures = final, overshoot, band, settling, seconds
        return cls(kind, size, *figures, trace.steps[:length], curve)

    def as_dict(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if not isinstance(x, np.ndarray)}


def _settled(excess: np.ndarray, doubt: np.ndarray) -> int:
    """Count the samples until there is no more excess, but for late ones that are within doubt."""
    count = 1 + int(np.flatnonzero(excess > doubt).max(initial=0))
    for place in np.flatnonzero(excess > 0).tolist():
        if count <= place < 1.5 * count + SHORTEST:
            count = place + 1
    return count


def step_responses(
    traces: Sequence[Trace], probe: Probe | None, like: Sequence[Trace]
) -> dict[str, StepResponse]:
    """Find a controller's response for each signal of `follow` that has one.

    The size of a clean step is taken from the traces `like`, so that rivals meet the same.
    """
    found, longest = {}, max(traces, key=lambda trace: len(trace.steps))
    for signal, target in longest.follows:
        own = [errors for _, errors, is_step in windows(traces, signal, target) if is_step]
        if own:
            size = float(np.median([abs(errors[0]) for errors in own]))
            curves = [1 - errors / errors[0] for errors in own]
            found[signal] = StepResponse.of("episodes", size, curves, longest)
    with suppress(Refused):
        if probe:
            probe.begin()
            for place, (signal, _) in enumerate(longest.follows):
                if clean := _clean(probe, place, like, longest):
                    found[signal] = clean
    return found


def _clean(probe: Probe, place: int, like: Sequence[Trace], own: Trace) -> StepResponse | None:
    """Step what the controller sees in one of two twins, and take their difference."""
    names, description = own.follows[place], probe.description
    actual, wanted = (np.concatenate([trace.signal(name) for trace in like]) for name in names)
    observed = Signals(description.interface, description.observation_names).observed
    signal, target = description.follows[place]
    seen = {each.name: each for each in observed if not each.choices}
    # A policy has not learned to answer a target that never moves.
    is_target = isinstance(target, Signal) and target.name in seen and np.ptp(wanted) > 0
    moved = seen.get(str(names[1]) if is_target else signal.sensor or signal.name)
    is_plain = not (description.interface.layout.pixels or description.interface.mask)
    if not (moved and is_plain and probe.repeats and (size := _size(like, *names))):
        return None
    shift = np.zeros(description.interface.fields_size)
    for each in seen.values():
        values = np.concatenate([trace.signal(each.name) for trace in like])
        shift[each.column] = _slope(values, wanted - actual)  # An observed error moves too.
    shift[moved.column] = 1 if is_target else -1
    length, curves = len(own.steps), []
    for number in range(TWINS):
        # The times are spread, so that a disturbance on a schedule falls out of the median.
        start = 1 + int(length * (0.1 + 0.2 * number / TWINS))
        theirs = like[number % len(like)]
        now = theirs.signal(names[1])[theirs.steps <= own.steps[start - 1]][-1]
        step = size if now <= np.mean(wanted) else -size  # It stays among the usual targets.
        plain, stepped = (
            probe.play(number, length, Tampering(shift=partial(_from, start, by * shift)))
            for by in (0, step)
        )
        if len(stepped.followed) < len(plain.followed) and not plain.terminated:
            return None  # The step lost the plant, which a median would hide.
        if (count := min(len(plain.followed), len(stepped.followed))) >= start + SHORTEST:
            change = stepped.followed[:count, place] - plain.followed[:count, place]
            curves.append(change[start - 1 :] / step)
            if not number:
                if abs(stepped.commands[:count] - plain.commands[:count]).max() < 100 * ROUNDING:
                    return None  # The answer would be lost in rounding.
                rise = int(np.argmax(curves[0] >= curves[0].max() / 2))
                length = min(length, max(USUAL, RISE_TIMES * rise))
        probe.require_time(length * (TWINS - 1 - number))
    # A controller may take its target from elsewhere, and then does not answer.
    if not curves or not np.median([each.max() for each in curves]) > 2 * BAND:
        return None
    return StepResponse.of("target" if is_target else "measurement", size, curves, own)


def _from(start: int, shift: np.ndarray, step: int) -> np.ndarray:
    return shift * (step >= start)


def _size(traces: Sequence[Trace], signal: str, target: str | float) -> float:
    """Return the target's usual step, or else its spread, or else the signal's. It may be 0."""
    jumps = np.concatenate([abs(np.diff(trace.signal(target))) for trace in traces])
    if 0 < np.count_nonzero(jumps) < len(jumps) / SHORTEST:
        return float(np.median(jumps[jumps > 0]))
    actual, wanted = (np.concatenate([t.signal(x) for t in traces]) for x in (signal, target))
    spread = np.std(wanted if np.ptp(wanted) else actual)
    return float(np.nan_to_num(max(spread, 1e-3 * abs(wanted.mean()))))


def _slope(values: np.ndarray, errors: np.ndarray) -> float:
    """Return how much these values move with the errors, or 0 if anything else moves them."""
    values, errors = values - values.mean(), errors - errors.mean()
    slope = values @ errors / (errors @ errors) if errors.any() else 0
    return float(slope) if np.std(values - slope * errors) < 1e-3 * np.std(values) else 0


def response_rows(
    responses: Mapping[str, Mapping[str, StepResponse]], traces: Mapping[str, Sequence[Trace]]
) -> list[list[str]]:
    """Make a table row for each figure of each signal, with a cell for each controller."""
    rows = []
    for signal, _ in next(iter(traces.values()))[0].follows:
        columns = [_cells(each.get(signal), traces[name][0]) for name, each in responses.items()]
        names = (f"{kind} of {signal}" for kind in ("overshoot", "settling time", "step reached"))
        rows += [list(row) for row in zip(names, *columns, strict=True)]
    return rows


def _cells(response: StepResponse | None, trace: Trace) -> list[str]:
    if response is None:
        return ["no step"] * 3
    watched = int(response.steps[-1])
    settling = f"not within {duration(watched, trace.seconds(watched))}"
    if response.settling_steps is not None:
        settling = duration(response.settling_steps, response.settling_seconds)
        settling += f" (to {response.band:.0%})" * (response.band > BAND)
    return [f"{response.overshoot:.1%}", settling, f"{response.final:.0%}"]


def response_notes(responses: Mapping[str, Mapping[str, StepResponse]]) -> list[str]:
    """Say which kind of step each response is to, and whose it is if the controllers differ."""
    whose: dict[tuple[str, str], list[str]] = {}
    for name, each in responses.items():
        for signal, found in each.items():
            whose.setdefault((signal, KINDS[found.kind].format(size=found.size)), []).append(name)
    notes = []
    for (signal, kind), names in whose.items():
        under = f" under {' and '.join(names)}" * (len(names) < len(responses))
        notes.append(f"The response of {signal}{under} is to {kind}.")
    return notes
