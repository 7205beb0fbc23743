"""The steps of a `Control` in C, and the check of readings against the range of training."""

import numpy as np

from trimtab.export.c_program import Program, Vector, literal
from trimtab.policy.ranges import TrainedRanges
from trimtab.spaces.actions import Bounds
from trimtab.spaces.stage import Stage as Control
from trimtab.spaces.observations import LARGEST


def check_ranges(program: Program, ranges: TrainedRanges, frame: Vector) -> None:
    program.lines.append("state->outside = 0;")
    if ranges.are_known:
        least, most, owners = map(program.constant, (ranges.least, ranges.most, ranges.owners))
        is_far = f"{frame.name}[i] < {least}[i] || {frame.name}[i] > {most}[i]"
        flag = f"state->outside = (int){owners}[i]"
        program.each(frame.size, f"if (!state->outside && ({is_far})) {flag}")


def members(control: Control) -> dict[str, int]:
    """The arrays that it adds to the state."""
    sizes = {"last": control.actions, "filters": control.signals * len(control.filters)}
    return {name: size for name, size in sizes.items() if size}


def observe(program: Program, control: Control, bounds: Bounds, numbers: Vector, real: str) -> None:
    """Fills `state->frames`."""
    count, width = control.actions, control.signals
    last, baseline = (f"state->frames[{numbers.size + n} + i]" for n in (0, count))
    if control.residual:
        program.each(count, "if (!isfinite(baseline[i])) return 1")
        middles, radii = bounds.arrays[2:]
        center, radius = (program.constant(n, real) for n in (middles, np.where(radii, radii, 1)))
        program.each(
            count, f"{baseline} = {_clip(f'(float)((baseline[i] - {center}[i]) / {radius}[i])')}"
        )
    program.each(
        numbers.size, f"state->frames[i] = {_clip(f'{numbers.name}[i]', literal(LARGEST))}"
    )
    first = baseline if control.residual else "0.0f"
    program.each(count, f"{last} = state->started ? state->last[i] : {first}")
    if size := width * len(control.filters):
        tap, change = "state->filters[i]", f"state->frames[{width} + i]"
        program.each(size, f"if (!state->started) {tap} = state->frames[i % {width}]")
        source = f"(i < {width} ? state->frames[i] : state->filters[i - {width}])"
        program.each(size, f"{change} = {source} - {tap}")
        program.each(size, f"{tap} += {program.constant(control.filters)}[i / {width}] * {change}")


def act(program: Program, control: Control, output: Vector) -> Vector:
    count, action = control.actions, f"{output.name}[i]"
    program.each(count, f"{action} = {_clip(action)}")
    if control.residual:
        baseline = f"state->frames[{control.numbers + count} + i]"
        program.each(count, f"{action} = {baseline} + {literal(control.residual)} * {action}")
    if control.rate_limit:
        move = _clip(f"{action} - state->last[i]", f"{program.constant(control.rate_limit)}[i]")
        program.each(count, f"if (state->started) {action} = state->last[i] + {move}")
    program.each(count, f"state->last[i] = {_clip(action)}")
    program.lines.append("state->started = 1;")
    return Vector("state->last", count)


def _clip(value: str, limit: str = "1.0f") -> str:
    return f"fminf(fmaxf({value}, -{limit}), {limit})"
