"""A policy as C99 that needs no heap and no library but libm."""

import math
import re
from pathlib import Path

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.errors import UsageError
from trimtab.core.types import Array
from trimtab.core.version import __version__
from trimtab.export.c_check import check_source
from trimtab.export.c_program import Constants, Program
from trimtab.export.description import conditions, describe, outputs
from trimtab.export.step import decode, encode, encode_action, trace
from trimtab.export.tracing import Node, fused
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import MARGIN
from trimtab.policy.stages.correction import Correction
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Actions
from trimtab.spaces.mixed import Mixed
from trimtab.spaces.stage import State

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
{conditions}
 * Memory: {constants:,} bytes of constants, {state:,} of state, at most {stack:,} of stack.
 */
#ifndef {NAME}_H_INCLUDED
#define {NAME}_H_INCLUDED

#ifdef __cplusplus
extern "C" {{
#endif

#define {NAME}_OBSERVATION_SIZE {observations}
#define {NAME}_ACTION_SIZE {actions}
#define {NAME}_ACTION_HOLD {hold}{period}

typedef {real} {name}_real;

/* What the policy remembers. Keep one for each plant that you control. */
typedef struct {{
{members}
}} {name}_state;

/* Call it before the first action of each episode. */
void {name}_reset({name}_state *state);

/* Returns 0. If an input is not finite or not one of its choices, or the action would be NaN,
 * it returns 1 and leaves the action and the state as they were.{notes} */
{act};

/* Call it in place of {name}_act while another controller or an operator is in charge, with the
 * action that reaches the plant. Call it right after {name}_act, on the same observation, if a
 * limiter has changed that action. It runs no network, and refuses and flags what {name}_act does.
 * It also refuses an applied action that is not finite or not one of its choices. */
{track};

/* Runs the test vectors in {check}, and returns 0 if this build agrees with the trained
 * policy. Otherwise it returns the number of the first vector that fails, or -1 if the weights
 * are not those that were exported, which it tells by their checksum. */
int {name}_check(void);
unsigned long {name}_checksum(void);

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
#include <stdint.h>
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

{functions}"""

FUNCTIONS = """\
void {name}_reset({name}_state *state)
{{
    memset(state, 0, sizeof *state);
}}

{act}
{{
{acting}
    return 0;
}}

{track}
{{
{tracking}
    return 0;
}}

unsigned long {name}_checksum(void)
{{
    uint32_t sum = 0;
{sums}
    return sum;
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
 * range by more than {:.0%} of that range's width, is near a limit, or does not go with the others
 * as in training. The action is then a guess: fall back on another controller, and track it."""
REJECTED = """
 * It sets state->rejected likewise for an impossible input, which the last good one replaces."""
BASELINE = """
 *
 * baseline is your own controller's action for this observation. The policy corrects it by at most
 * {:g}% of each action's range, before any rate limit. When state->rejected turns on, your
 * controller has seen that reading too: take its step back, or its integral will wind up."""


def c_name(path: Path) -> str:
    """Return the word that the names in a file's C begin with."""
    return re.sub(r"^(?![a-zA-Z])", "policy_", re.sub(r"\W", "_", path.stem, flags=re.ASCII))


def c_files(policy: Policy, source: Path, header: Path, check: Path) -> dict[Path, bytes]:
    """Return the contents of the policy's C, its header, and the program that checks them."""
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
    real, reading = c_types(policy)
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
    constants, scalars = Constants(names), [f"state->{flag}" for flag in flags]
    acting = Program(trace(_step, policy, forms, doubles), constants, scalars)
    forms["applied"] = math.prod(actions.shape), {"float": "f", "double": "d", "long": "i8"}[real]
    tracking = Program(trace(_track, policy, forms, doubles), constants, scalars)

    name, period = c_name(source), policy.about.get("period")
    given = f"{name}_state *state, const {reading} *observation,\n    "
    given += f"const {name}_real *baseline, " * policy.is_residual
    notes = (OUTSIDE.format(MARGIN) + REJECTED * policy.has_state) * ranges.are_known
    for stage in interface.stages:
        if isinstance(stage, Correction):
            notes += BASELINE.format(100 * stage.residual_limit)
    wrappers = _inert(", ".join(policy.about.get("wrappers", ())))
    members = [f"float {k}[{size}]" for k, size in arrays.items()] + [f"int {k}" for k in flags]
    shared = {
        "version": __version__, "name": name, "NAME": name.upper(), "header": header.name,
        "act": f"int {name}_act({given}{name}_real *action)",
        "track": f"int {name}_track({given}const {name}_real *applied)",
    }  # fmt: skip
    declarations = HEADER.format(
        **shared, algorithm=_inert(policy.about["algorithm"].rpartition(":")[2]),
        step=int(policy.about["step"]), real=real, check=check.name, notes=notes,
        observation=_listing([f"{each.name}, {describe(each)}" for each in ranges.inputs]),
        action=_listing([f"{each.name}, {each.text}" for each in outputs(policy)]),
        conditions="\n".join(f" * {_inert(line)}" for line in conditions(policy)),
        period=f"\n#define {name.upper()}_PERIOD {float(period)} /* seconds */" if period else "",
        hold=int(policy.action_repeat), observations=len(ranges.inputs),
        actions=math.prod(actions.shape), members="\n".join(f"    {each};" for each in members),
        constants=constants.size, stack=max(acting.stack_bytes, tracking.stack_bytes),
        state=4 * (sum(arrays.values()) + len(flags)),
        wrapped=f" (it and the action are those of its WRAPPERS: {wrappers})" if wrappers else "",
    )  # fmt: skip
    floats = {k: array for k, array in constants.arrays.items() if array.dtype == np.float32}
    sums = "\n".join(f"    sum += sum_bits({k}, {array.size});" for k, array in floats.items())
    functions = FUNCTIONS.format(**shared, acting=acting.body, tracking=tracking.body, sums=sums)
    definitions = constants.text(functions)
    code = SOURCE.format(
        **shared, doubles=DOUBLES * doubles, definitions=definitions, functions=functions
    )
    checksum = sum(int(array.view(np.uint32).sum()) for array in floats.values()) % 2**32
    checking = check_source(policy, shared, (real, reading), ([*arrays], flags), checksum)
    return {source: code.encode(), header: declarations.encode(), check: checking.encode()}


def c_types(policy: Policy) -> tuple[str, str]:
    """Return the C types of an action's numbers, and of an observation's."""
    return _real(policy.interface.bounds), "double" if policy.interface.origins.any() else "float"


def _step(policy: Policy, given: dict[str, Array]) -> dict[str, Array]:
    """Map what the C function reads to what it writes, both under their names in C."""
    sent, state = policy.step(*_read(policy, given))
    fused(Node("refuse", 0), jnp.isnan(sent))
    return _written(policy, state) | {"action": decode(policy.interface.bounds, sent)}


def _track(policy: Policy, given: dict[str, Array]) -> dict[str, Array]:
    applied, is_valid = encode_action(policy.interface.bounds, given["applied"].astype(float))
    fused(Node("refuse", 0), ~is_valid)
    return _written(policy, policy.chain.overridden(*_read(policy, given), applied))


def _read(policy: Policy, given: dict[str, Array]) -> tuple[State, Array]:
    """Return the state and the reading, and refuse an input that is not valid."""
    fields = [field for field in policy.interface.fields if field.constant is None]
    values = jnp.split(given["observation"], np.cumsum([math.prod(f.shape) for f in fields])[:-1])
    values += [given["baseline"]] if policy.is_residual else []
    reading, is_valid = encode(policy.interface, values)
    fused(Node("refuse", 0), ~is_valid)
    return {name: given[f"state->{name}"] for name in policy.chain.sizes}, reading


def _written(policy: Policy, state: State) -> dict[str, Array]:
    # Later stages tend to read the arrays of earlier ones, so this order needs the fewest copies.
    order = dict.fromkeys([*policy.chain.flags, *reversed(policy.chain.sizes), "started"])
    state = state | {"started": np.ones(1, int)}
    return {f"state->{name}": state[name] for name in order}


def _real(actions: Actions) -> str:
    """Return the C type of an action. A float is too coarse for a narrow range far from 0."""
    if isinstance(actions, Choices) and actions.first is not None:
        return "long"
    if isinstance(actions, Mixed) and not actions.numbers:
        return "long"
    _, _, center, radius = actions.box.arrays
    return "double" if ((abs(center) > 20 * radius) & (radius > 0)).any() else "float"


def _listing(entries: list[str]) -> str:
    return "\n".join(f" *   [{n}] {_inert(entry.strip(', '))}" for n, entry in enumerate(entries))


def _inert(text: str) -> str:
    """Replace every * ? and \\, so that the text cannot end a comment or join lines."""
    return re.sub(
        r"[^\w \[\]'\",.:+()%/^<>-]",
        lambda odd: UNITS.get(odd[0], f"<U+{ord(odd[0]):04X}>"),
        text,
        flags=re.ASCII,
    )
