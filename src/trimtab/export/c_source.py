"""A policy as C99 that needs no heap and no library but libm."""

import math
import re
from pathlib import Path

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.errors import UsageError
from trimtab.core.files import write_atomically
from trimtab.core.types import Array
from trimtab.core.version import __version__
from trimtab.export.c_program import Program
from trimtab.export.step import decode, encode, trace
from trimtab.export.tracing import Node, fused
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import MARGIN, Input
from trimtab.policy.stages.correction import Correction
from trimtab.policy.stages.rate_limit import RateLimit
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Actions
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
{members}
}} {name}_state;

/* Call it before the first action of each episode. */
void {name}_reset({name}_state *state);

/* Returns 0. If an input is not finite or not one of its choices, or the action would be NaN,
 * it returns 1 and leaves the action and the state as they were.{notes} */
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
#include <string.h>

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
    memset(state, 0, sizeof *state);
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
REJECTED = """
 * It sets state->rejected likewise for an impossible input, which the last good one replaces."""
BASELINE = """
 *
 * baseline is your own controller's action for this observation. The policy corrects it by at most
 * {:g}% of each action's range, before any rate limit. When state->rejected turns on, your
 * controller has seen that reading too: take its step back, or its integral will wind up."""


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
    real, reading = _real(actions), "double" if interface.origins.any() else "float"
    # Whole actions are computed as floats, which count only to 2^24.
    is_large = isinstance(actions, Mixed) and np.abs(actions.box.arrays[:2]).max() > 2**24
    doubles, ranges = "double" in (real, reading) or bool(is_large), policy.ranges
    arrays = {name: size for name, size in policy.chain.sizes.items() if name != "started"}
    flags = ["started", *(flag for flag in policy.chain.flags if flag != "outside"), "outside"]
    forms = {f"state->{k}": (size, "f") for k, size in (arrays | {"started": 1}).items()}
    forms["observation"] = len(ranges.inputs), reading[0]
    if policy.is_residual:
        forms["baseline"] = actions.size, "f" if real == "float" else "d"
    names = {"typical": ranges.typical, "input": ranges.owners} | policy.weights
    for kind, ends in ("usual", ranges.usual), ("possible", ranges.possible):
        names |= {f"{kind} low": ends[0], f"{kind} high": ends[1]}
    program = Program(trace(_step, policy, forms, doubles), names, [f"state->{n}" for n in flags])

    name = re.sub(r"^(?![a-zA-Z])", "policy_", re.sub(r"\W", "_", source.stem))
    inputs, outputs = list(map(_describe, ranges.inputs)), _describe_actions(policy)
    given = f"const {reading} *observation"
    given += f",\n    const {name}_real *baseline" * policy.is_residual
    signature = f"int {name}_act({name}_state *state, {given}, {name}_real *action)"
    notes = (OUTSIDE.format(MARGIN) + REJECTED * bool(arrays)) * ranges.are_known
    for stage in interface.stages:
        if isinstance(stage, Correction):
            notes += BASELINE.format(100 * stage.residual_limit)
    wrappers = _inert(", ".join(policy.about.get("wrappers", ())))
    members = [f"float {k}[{size}]" for k, size in arrays.items()] + [f"int {k}" for k in flags]
    text = HEADER.format(
        version=__version__, algorithm=_inert(policy.about["algorithm"].rpartition(":")[2]),
        step=int(policy.about["step"]), name=name, NAME=name.upper(), real=real,
        observation=_listing(inputs), action=_listing(outputs), hold=int(policy.action_repeat),
        observations=len(inputs), actions=len(outputs), signature=signature, notes=notes,
        members="\n".join(f"    {member};" for member in members),
        constants=program.constant_bytes, stack=program.stack_bytes,
        state=4 * (sum(arrays.values()) + len(flags)),
        wrapped=f" (it and the action are those of its WRAPPERS: {wrappers})" if wrappers else "",
    )  # fmt: skip
    write_atomically(header, text.encode())
    text = SOURCE.format(
        version=__version__, header=header.name, name=name, signature=signature,
        doubles=DOUBLES * doubles, definitions="\n\n".join(program.definitions), body=program.body,
    )  # fmt: skip
    write_atomically(source, text.encode())
    return f"Call {name}_reset, then {name}_act. {header.name} gives the order and the bounds."


def _step(policy: Policy, given: dict[str, Array]) -> dict[str, Array]:
    """Map what the C function reads to what it writes, both under their names in C."""
    chain, fields = policy.chain, [f for f in policy.interface.fields if f.constant is None]
    values = jnp.split(given["observation"], np.cumsum([math.prod(f.shape) for f in fields])[:-1])
    values += [given["baseline"]] if policy.is_residual else []
    reading, is_valid = encode(policy.interface, values)
    fused(Node("refuse", 0), ~is_valid)
    sent, state = policy.step({name: given[f"state->{name}"] for name in chain.sizes}, reading)
    fused(Node("refuse", 0), jnp.isnan(sent))
    # Later stages tend to read the arrays of earlier ones, so this order needs the fewest copies.
    state |= {"started": np.ones(1, int)}
    order = dict.fromkeys([*chain.flags, *reversed(chain.sizes), "started"])
    action = decode(policy.interface.bounds, sent)
    return {f"state->{name}": state[name] for name in order} | {"action": action}


def _real(actions: Actions) -> str:
    """Return the C type of an action. A float is too coarse for a narrow range far from 0."""
    if isinstance(actions, Choices) and actions.first is not None:
        return "long"
    if isinstance(actions, Mixed) and not actions.numbers:
        return "long"
    _, _, center, radius = actions.box.arrays
    return "double" if ((abs(center) > 20 * radius) & (radius > 0)).any() else "float"


def _describe_actions(policy: Policy) -> list[str]:
    bounds = policy.interface.bounds
    parts = bounds.parts if isinstance(bounds, Mixed) else ()
    usual = [
        p.name + "".join(f"[{n}]" for n in at) for p in parts for at in np.ndindex(p.bounds.shape)
    ]
    names = iter(policy.about.get("action_names") or usual)
    ranges = list(map(bounds.describe_range, range(math.prod(bounds.shape))))
    for stage in policy.interface.stages:
        if isinstance(stage, RateLimit):
            moves = zip(ranges, stage.most_change * bounds.box.arrays[3], strict=True)
            ranges = [f"{text}, moving by at most {move:g}" for text, move in moves]
    return [", ".join(filter(None, [next(names, None), text])) for text in ranges]


def _describe(given: Input) -> str:
    text, field, element, trained, _ = given
    if field.mask:
        return f"{text}, 1 if that option is allowed and 0 if not"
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


def _listing(entries: list[str]) -> str:
    return "\n".join(f" *   [{index}] {_inert(entry)}" for index, entry in enumerate(entries))


def _inert(text: str) -> str:
    """Replace every * ? and \\, so that the text cannot end a comment or join lines."""
    return re.sub(
        r"[^\w \[\]'\",.:+()%/^-]",
        lambda odd: UNITS.get(odd[0], f"<U+{ord(odd[0]):04X}>"),
        text,
        flags=re.ASCII,
    )
