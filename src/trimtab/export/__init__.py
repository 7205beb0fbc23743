"""Writes a policy in forms that run without Python."""

import copy
from pathlib import Path

from trimtab.core.errors import UsageError
from trimtab.core.files import require_free, write_atomically
from trimtab.export.c_source import c_files, c_name
from trimtab.export.fmu import fmu_file
from trimtab.export.onnx_model import OnnxOptions
from trimtab.export.verification import onnx_files
from trimtab.policy.loaded import Policy
from trimtab.policy.team import AnyPolicy, TeamPolicy
from trimtab.spaces.stated import Stated, same_period

COMPANIONS = {".onnx": ("_check.py", "_check.npz"), ".c": (".h", "_check.c"), ".fmu": ()}
"""For each format, how the names end of the files that come with it."""


def export(
    policy: AnyPolicy,
    path: Path,
    overwrite: bool,
    period: float | None = None,
    options: OnnxOptions = OnnxOptions(),  # noqa: B008, as it is frozen.
) -> tuple[list[Path], str]:
    """Write the policy in the format of the path's suffix. Return the files and a message."""
    if isinstance(policy, TeamPolicy):
        if len(policy.agents) > 1:
            names = ", ".join(map(str, policy.agents))
            raise UsageError(f"A file holds one agent of a team. Pick with --agent: {names}.")
        (policy,) = policy.agents.values()
    kind, policy = path.suffix.lower(), _with_period(policy, period)
    if kind not in COMPANIONS:
        raise UsageError(f"{path} should end in .onnx, .c or .fmu, which chooses the format.")
    if kind != ".onnx" and options != OnnxOptions():
        raise UsageError("--flags and --applied are for ONNX. C and an FMU always have both.")
    others = [path.with_name(path.stem + ending) for ending in COMPANIONS[kind]]
    for each in () if overwrite else [path, *others]:
        require_free(each, ", or pass --force")
    if kind == ".onnx":
        files, note = onnx_files(policy, path, others[0], others[1], options)
    elif kind == ".c":
        files, name = c_files(policy, path, *others), c_name(path)
        note = f"Call {name}_reset, then {name}_act. {others[0].name} gives the order and the "
        note += f"bounds, and {name}_check tests the build on your target."
    else:
        files, note = fmu_file(policy, path)
    for each, content in files.items():
        write_atomically(each, content)
    if not policy.about.get("period"):
        note += "\nThe policy does not know its sampling period. --period SECONDS states it."
    if wrappers := policy.about.get("wrappers"):
        note += (
            f"\nWarning: it was trained inside {', '.join(wrappers)}, which no file can hold. "
            "Whatever they do to observations and actions, your program must do too."
        )
    return list(files), note


def _with_period(policy: Policy, period: float | None) -> Policy:
    """Return a copy with this period, which must not contradict that of training."""
    trained = Stated.from_about(policy.about).period
    for seconds in {period, trained} - {None}:
        if not 1e-12 < (seconds or 0) < 1e12:
            raise UsageError(f"A sampling period of {seconds} seconds is impossible.")
    if period and trained and not same_period(period, trained):
        raise UsageError(
            f"--period is {period:g} s, but the policy was trained at {trained:g} s. "
            "A policy holds only for the period that it was learned at."
        )
    stated = copy.copy(policy)
    stated.about = policy.about | Stated(period=period).as_about()
    return stated
