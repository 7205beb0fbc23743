"""A policy as C99 that needs no heap and no library but libm."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.files import write_atomically
from trimtab.core.version import __version__
from trimtab.export import c_control
from trimtab.export.c_program import Program, Vector, literal
from trimtab.nets.chooser import Chooser, critic_weights
from trimtab.nets.search import GridSearch
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import MARGIN, Input
from trimtab.spaces.actions import Bounds, Choices
from trimtab.spaces.interface import Actions, Interface
from trimtab.spaces.mixed import Mixed

MOST_NUMBERS = 20_000_000
UNITS = {"°": "deg ", "µ": "u", "²": "^2", "³": "^3", "·": " ", "Ω": "ohm"}

HEADER = """\
/* A policy trained by trimtab {version} ({algorithm}, step {step}). C99 or C++; needs -lm.
 *
 * Observation, in the environment's own units{wrapped}:
{observation}
 * Action:
{action}
 * Hold each action for {hold} step(s) of the environment.
 * Memory: {constants:,} bytes of constants, {state:,} of state, at most {stack:,} of stack.
 */
#ifndef {NAME}_H_INCLUDED
#define {NAME}_H_INCLUDED

#ifdef __cplusplus
extern "C" {{
#endif

#define {NAME}_OBSERVATION_SIZE {observations}
#define {NAME}_ACTION_SIZE {actions}
#define {NAME}_ACTION_HOLD {hold}

typedef {real} {name}_real;

/* What the policy remembers. Keep one for each plant that you control. */
typedef struct {{
{arrays}
    int started;
    int outside;
}} {name}_state;

/* Call it before the first action of each episode. */
void {name}_reset({name}_state *state);

/* Returns 0. If an input is not finite or not one of its choices, or the action would be NaN,
 * it returns 1 and leaves the action as it was.{notes} */
{signature};

#ifdef __cplusplus
}}
#endif

#endif
"""

SOURCE = """\
/* Written by trimtab {version}. The header says how to use it. */
#include "{header}"

#include <float.h>
#include <math.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "-ffast-math would remove the checks for NaN. Add -fno-finite-math-only for this file."
#endif
{doubles}
#ifdef __cplusplus
#define RESTRICT __restrict
#else
#define RESTRICT restrict
#endif

{definitions}

void {name}_reset({name}_state *state)
{{
    state->started = state->outside = 0;
}}

{signature}
{{
{body}
    return 0;
}}
"""

DOUBLES = """
#if DBL_MANT_DIG < 53
#error "This policy needs a double of 64 bits. Ask the compiler for one, as with -mdouble=64."
#endif
"""

OUTSIDE = """
 *
 * It sets state->outside to 0, or to 1 + the index of the first input that is beyond its trained
 * range by more than {:.0%} of that range's width. The action is then a guess: fall back on another
 * controller, and call the reset function before you hand back."""
BASELINE = """
 *
 * baseline is your own controller's action for this observation. The policy corrects it by at most
 * {:g}% of each action's range{}."""


def write_c(policy: Policy, source: Path, header: Path) -> str:
    interface, actions = policy.interface, policy.interface.bounds
    for field in interface.fields:
        if field.camera:
            raise UsageError(f"C cannot hold the picture {field.name}. Export to .onnx.")
    if not re.fullmatch(r"[\w .+-]+", header.name, re.ASCII):
        raise UsageError(f"{header.name!r} cannot stand in an #include. Use letters and digits.")
    listed = 2 * actions.table.size if isinstance(actions, Choices) else 0
    if listed + sum(array.size for array in policy.weights.values()) > MOST_NUMBERS:
        raise UsageError(
            f"C is limited to {MOST_NUMBERS:,} weights and embeddings. Export to .onnx."
        )
    program, real = Program(), _real(actions)
    reading = "double" if interface.origins.any() else "float"
    control, ranges = interface.control, policy.ranges
    frame = _frame(program, interface)
    c_control.check_ranges(program, ranges, frame)
    if control:
        c_control.observe(program, control, actions.box, frame, real)
    else:
        _push(program, frame, interface.observation_size)
    stacked = Vector("state->frames", interface.observation_size)
    seen = program.through(policy.preprocessor, policy.weights, stacked)
    sent = program.through(policy.actor, policy.weights, seen)
    program.each(sent.size, f"if (isnan({sent.name}[i])) return 1")
    sent = c_control.act(program, control, sent) if control else sent
    if policy.chooser:
        sent = _chosen(program, policy.chooser, policy, seen, sent)
    _decoded(program, actions, sent, real)

    name = re.sub(r"^(?![a-zA-Z])", "policy_", re.sub(r"\W", "_", source.stem))
    inputs, outputs = list(map(_describe, ranges.inputs)), _describe_actions(policy)
    arrays = {"frames": stacked.size} | (c_control.members(control) if control else {})
    given = (
        f"const {reading} *observation" + f",\n    const {name}_real *baseline" * policy.is_residual
    )
    signature = f"int {name}_act({name}_state *state, {given}, {name}_real *action)"
    notes = OUTSIDE.format(MARGIN) * ranges.are_known
    if control and control.residual:
        but = ", before the rate limit" * bool(control.rate_limit)
        notes += BASELINE.format(50 * control.residual, but)
    text = HEADER.format(
        version=__version__, algorithm=_inert(policy.about["algorithm"].rpartition(":")[2]),
        step=int(policy.about["step"]), name=name, NAME=name.upper(), real=real,
        observation=_listing(inputs), action=_listing(outputs), hold=int(policy.action_repeat),
        observations=len(inputs), actions=len(outputs), signature=signature, notes=notes,
        arrays="\n".join(f"    float {member}[{size}];" for member, size in arrays.items()),
        constants=program.constant_bytes, stack=program.stack_bytes,
        state=4 * sum(arrays.values()) + 8,
        wrapped=_wrapped(policy.about.get("wrappers", ())),
    )  # fmt: skip
    write_atomically(header, text.encode())
    text = SOURCE.format(
        version=__version__, header=header.name, name=name, signature=signature,
        doubles=DOUBLES * _needs_doubles(actions, real, reading),
        definitions="\n\n".join(program.definitions + program.routines),
        body="\n".join(f"    {line}" for line in program.lines),
    )  # fmt: skip
    write_atomically(source, text.encode())
    return f"Call {name}_reset, then {name}_act. {header.name} gives the order and the bounds."


def _frame(program: Program, interface: Interface) -> Vector:
    count = sum(math.prod(field.shape) for field in interface.fields if field.constant is None)
    program.each(count, "if (!isfinite(observation[i])) return 1")
    (frame, size), source, place = program.vector(interface.frame_size - interface.added), 0, 0
    for field in interface.fields:
        if not field.choices:
            value = f"observation[{source} + i]"
            if field.origin:
                value = f"{value} - {program.constant(field.origin, 'double')}[i]"
            program.each(field.size, f"{frame}[{place} + i] = (float)({value})")
            source, place = source + field.size, place + field.size
        for choices, first in zip(field.choices, field.starts, strict=True):
            value = f"observation[{source}]" if field.constant is None else literal(field.constant)
            if field.constant is None:
                inside = f"{value} >= {literal(first)} && {value} < {literal(first + choices)}"
                program.lines.append(f"if (!({inside}) || {value} != floorf({value})) return 1;")
            program.each(choices, f"{frame}[{place} + i] = {value} == (float)({first:d} + i)")
            source, place = source + (field.constant is None), place + choices
    return Vector(frame, size)


def _push(program: Program, newest: Vector, total: int) -> None:
    frame, size = newest
    kept = f"state->started && i < {total - size} ? state->frames[i + {size}]" * (total > size)
    program.each(total, f"state->frames[i] = {kept}{' : ' * bool(kept)}{frame}[i % {size}]")
    program.lines.append("state->started = 1;")


def _chosen(
    program: Program, chooser: Chooser, policy: Policy, seen: Vector, point: Vector
) -> Vector:
    search, actions = chooser.search, policy.interface.bounds
    critic = critic_weights(policy.weights)
    width = point.size + isinstance(actions, Choices)
    program.definitions.append(f"enum {{ K = {search.k:d}, WIDTH = {width} }};")
    program.lines.append("float rows[K][WIDTH] = {{0}}, highest = -INFINITY;")
    program.stack_bytes += 8 * search.k * (width + 1)
    arguments: tuple[Any, ...]
    if isinstance(actions, Choices):
        arguments = "nearest_listed", program.constant(actions.units), actions.count
    else:
        assert isinstance(search, GridSearch)
        arguments = "nearest_on_grid", program.constant(search.counts)
    program.call(*arguments, point.name, "rows", also=["offer"])
    observed = program.through(chooser.critic.observation, critic, seen)
    program.lines += ["int best = 0;", "for (int n = 0; n < K; n++) {"]
    first = len(program.lines)
    embedded = program.through(chooser.critic.action, critic, Vector("rows[n]", point.size))
    joint = program.vector(observed.size + embedded.size)
    program.each(observed.size, f"{joint.name}[i] = {observed.name}[i]")
    program.each(embedded.size, f"{joint.name}[{observed.size} + i] = {embedded.name}[i]")
    value = program.through(chooser.critic.joint, critic, joint).name
    program.lines.append(f"if ({value}[0] > highest) highest = {value}[0], best = n;")
    program.lines[first:] = [*(f"    {line}" for line in program.lines[first:]), "}"]
    return Vector("rows[best]", width)


def _decoded(program: Program, actions: Actions, sent: Vector, real: str) -> None:
    if isinstance(actions, Mixed):
        scores = f"{sent.name} + {actions.numbers}"
        picks = program.picks(actions.groups, scores).name if actions.groups.size else ""
        each = zip(actions.order, actions.is_discrete, *actions.box.arrays, strict=True)
        for index, (place, is_discrete, low, high, center, radius) in enumerate(each):
            value = f"fmin(fmax({center} + {radius} * {sent.name}[{place}], {low}), {high})"
            value = f"rint({value})" if actions.is_rounded[index] else value
            value = f"({low} + {picks}[{place - actions.numbers}])" if is_discrete else value
            program.lines.append(f"action[{index}] = ({real}){value};")
        return
    if isinstance(actions, Bounds):
        low, high, center, radius = (program.constant(each, real) for each in actions.arrays)
        least, most = ("fminf", "fmaxf") if real == "float" else ("fmin", "fmax")
        scaled = f"{center}[i] + {radius}[i] * {sent.name}[i]"
        if actions.is_whole:
            scaled = f"{'rintf' if real == 'float' else 'rint'}({scaled})"
        program.each(sent.size, f"action[i] = {least}({most}({scaled}, {low}[i]), {high}[i])")
        return
    number = f"(long){sent.name}[WIDTH - 1]"
    if actions.first is None:
        table = program.constant(actions.table, real)
        program.each(actions.size, f"action[i] = {table}[{number} * {actions.size} + i]")
    else:
        program.lines.append(f"action[0] = {actions.first:d}L + {number};")


def _real(actions: Actions) -> str:
    """The C type of an action: float, unless that is too coarse for a narrow range far from 0."""
    if isinstance(actions, Choices) and actions.first is not None:
        return "long"
    if isinstance(actions, Mixed) and not actions.numbers:
        return "long"
    _, _, center, radius = actions.box.arrays
    return "double" if ((abs(center) > 20 * radius) & (radius > 0)).any() else "float"


def _needs_doubles(actions: Actions, *types: str) -> bool:
    """Whole actions pass through a double too, and a float counts only to 2^24."""
    is_large = isinstance(actions, Mixed) and np.abs(actions.box.arrays[:2]).max() > 2**24
    return "double" in types or bool(is_large)


def _describe_actions(policy: Policy) -> list[str]:
    bounds, control = policy.interface.bounds, policy.interface.control
    parts = bounds.parts if isinstance(bounds, Mixed) else ()
    usual = [
        p.name + "".join(f"[{n}]" for n in at) for p in parts for at in np.ndindex(p.bounds.shape)
    ]
    names, lines = iter(policy.about.get("action_names") or usual), []
    for index in range(math.prod(bounds.shape)):
        line = ", ".join(filter(None, [next(names, None), bounds.describe_range(index)]))
        if control and control.rate_limit:
            line += (
                f", moving by at most {control.rate_limit[index] * bounds.box.arrays[3][index]:g}"
            )
        lines.append(line)
    return lines


def _describe(given: Input) -> str:
    text, field, element, trained = given
    if field.choices:
        first = field.starts[element]
        text += f", a whole number from {first} to {first + field.choices[element] - 1}"
    elif field.origin and field.origin[element]:
        text += ", which needs all the digits of a double"
    if given.constant:
        return f"{text}, trained only on {given.constant}"
    if trained and not field.choices:
        return f"{text}, trained on {' to '.join(map(given.shown, trained))}"
    return text


def _wrapped(names: list[str]) -> str:
    """Whatever the wrappers did, the caller has to do."""
    note = f" (it and the action are those of its WRAPPERS: {_inert(', '.join(names))})"
    return note if names else ""


def _listing(entries: list[str]) -> str:
    return "\n".join(f" *   [{index}] {_inert(entry)}" for index, entry in enumerate(entries))


def _inert(text: str) -> str:
    """Nothing in it can end a comment, join lines or form a trigraph, as no * ? or \\ is left."""
    return re.sub(
        r"[^\w \[\]'\",.:+()%/^-]",
        lambda odd: UNITS.get(odd[0], f"<U+{ord(odd[0]):04X}>"),
        text,
        flags=re.ASCII,
    )
