"""Writes a policy in forms that run without Python."""

from pathlib import Path

from trimtab.core.errors import UsageError
from trimtab.core.files import require_free
from trimtab.export.c_source import write_c
from trimtab.export.verification import write_checked_onnx
from trimtab.policy.loaded import AnyPolicy, TeamPolicy


def export(policy: AnyPolicy, path: Path, overwrite: bool) -> tuple[list[Path], str]:
    """Write the policy in the format of the path's suffix. Return the files and a message."""
    if isinstance(policy, TeamPolicy):
        if len(policy.agents) > 1:
            names = ", ".join(map(str, policy.agents))
            raise UsageError(f"A file holds one agent of a team. Pick with --agent: {names}.")
        (policy,) = policy.agents.values()
    kind = path.suffix.lower()
    if kind not in (".onnx", ".c"):
        raise UsageError(f"{path} should end in .onnx or .c, which chooses the format.")
    paths = [path, path.with_suffix(".h")] if kind == ".c" else [path]
    for each in () if overwrite else paths:
        require_free(each, ", or pass --force")
    note = write_c(policy, *paths) if kind == ".c" else write_checked_onnx(policy, path)
    if wrappers := policy.about.get("wrappers"):
        note += (
            f"\nWarning: it was trained inside {', '.join(wrappers)}, which no file can hold. "
            "Whatever they do to observations and actions, your program must do too."
        )
    return paths, note
