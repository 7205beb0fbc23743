"""The C program that holds an export's test vectors, and checks them on the target."""

from collections.abc import Iterable

import numpy as np

from trimtab.export.c_program import literal, wrapped
from trimtab.export.trials import STATE_TOLERANCE, STEPS, allowed_errors, play
from trimtab.policy.loaded import Policy

FEWEST, MOST, NUMBERS = STEPS, 8 * STEPS, 3_000
"""The bounds on the count of vectors, and the numbers that they should fit in."""
DTYPES = {"float": np.float32, "double": np.float64, "long": np.int64}

CHECK = """\
/* Test vectors for {header}, from the trained policy. Written by trimtab {version}.
 *
 * On the target, call {name}_check(). It needs no heap and no I/O. To make a program of this
 * file, compile it and the policy with -D{NAME}_CHECK_MAIN.
 */
#include "{header}"

#include <math.h>
#include <string.h>

/* Each vector begins from a state of its own, so that rounding cannot grow from step to step. */
static const struct vector {{
    int is_applied; /* Whether the action is another controller's, to be tracked. */
    {reading} observation[{NAME}_OBSERVATION_SIZE];
    {name}_real {baseline}action[{NAME}_ACTION_SIZE];
    {name}_state before, after;
}} vectors[{count}] = {{
{vectors}
}};

static const float allowed[{NAME}_ACTION_SIZE] = {allowed};

static inline int agree(const float *found, const float *wanted, long size)
{{
    for (long i = 0; i < size; i++)
        if (!(fabsf(found[i] - wanted[i]) <= {tolerance}f * (1.0f + fabsf(wanted[i])))) return 0;
    return 1;
}}

static int passes(const struct vector *v)
{{
    {name}_state state = v->before;
    {name}_real action[{NAME}_ACTION_SIZE];
    {reading} broken[{NAME}_OBSERVATION_SIZE];

    memcpy(broken, v->observation, sizeof broken);
    broken[0] = NAN;
    if (!{name}_act(&state, broken, {given}action)) return 0;
    if (v->is_applied) {{
        if ({name}_track(&state, v->observation, {given}v->action)) return 0;
    }} else {{
        if ({name}_act(&state, v->observation, {given}action)) return 0;
        for (int i = 0; i < {NAME}_ACTION_SIZE; i++)
            if (!(fabsf((float)(action[i] - v->action[i])) <= allowed[i])) return 0;
    }}
    return {comparisons};
}}

int {name}_check(void)
{{
    for (int n = 0; n < {count}; n++)
        if (!passes(&vectors[n])) return n + 1;
    /* No few vectors depend on every weight. */
    return {name}_checksum() == {checksum}UL ? 0 : -1;
}}

#ifdef {NAME}_CHECK_MAIN
#include <stdio.h>

int main(void)
{{
    const int result = {name}_check();
    if (result > 0) printf("FAILED: vector %d of {count} disagrees.\\n", result);
    else puts(result ? "FAILED: the weights have changed." : "All {count} vectors agree.");
    return result != 0;
}}
#endif
"""


def check_source(
    policy: Policy,
    names: dict[str, str],
    types: tuple[str, str],
    members: tuple[list[str], list[str]],
    checksum: int,
) -> str:
    """Return the program, given the types of actions and readings, and the state's members."""
    (real, reading), (arrays, flags) = (DTYPES[each] for each in types), members
    trials = play(policy, 2 * MOST // STEPS, tracks=True)
    size = 2 * sum(policy.chain.sizes.values()) + policy.interface.reading_size

    def state(whole: dict[str, np.ndarray], at: tuple[int, ...], started: bool) -> str:
        own = {name: x[at] for name, x in whole.items()} | {"started": np.array([started])}
        parts = [_numbers(own[name], np.float32) for name in arrays]
        return _braced(parts + [str(int(own.get(name, [0])[0])) for name in flags])

    rows = []
    for at in map(tuple, np.argwhere(trials.is_clear)[: np.clip(NUMBERS // size, FEWEST, MOST)]):
        given = {name: x[at].ravel() for name, x in trials.inputs.items()}
        is_applied = not np.isnan(trials.applied[at]).all()
        actions = [given.pop("baseline")] if policy.is_residual else []
        actions.append((trials.applied if is_applied else trials.action)[at])
        parts = [str(int(is_applied)), _numbers(np.concatenate([*given.values()]), reading)]
        parts += [_numbers(each, real) for each in actions]
        parts += state(trials.before, at, at[1] > 0), state(trials.after, at, True)
        rows.append(wrapped(_braced(parts), "    ", " "))
    tests = [f"agree(state.{k}, v->after.{k}, {policy.chain.sizes[k]})" for k in arrays]
    tests += [f"state.{name} == v->after.{name}" for name in flags]
    return CHECK.format(
        **names, reading=types[1], count=len(rows), vectors=",\n".join(rows), checksum=checksum,
        allowed=_numbers(allowed_errors(policy), np.float32), tolerance=STATE_TOLERANCE,
        baseline=f"baseline[{names['NAME']}_ACTION_SIZE], " * policy.is_residual,
        given="v->baseline, " * policy.is_residual, comparisons="\n        && ".join(tests),
    )  # fmt: skip


def _numbers(values: np.ndarray, dtype: type) -> str:
    return _braced(map(literal, np.asarray(values, dtype)))


def _braced(parts: Iterable[str]) -> str:
    return f"{{{', '.join(parts)}}}"
