"""Opens a run's teacher, and finds its inputs in the student's observation."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.agent.teaching import Teaching
from trimtab.assembly.datasets import own_copy
from trimtab.config.request import Config
from trimtab.core.errors import UsageError
from trimtab.envs.simulators.base import Description
from trimtab.policy.file import load_policy, save_policy
from trimtab.policy.loaded import Policy
from trimtab.spaces.stated import Stated


def open_teacher(config: Config, description: Description, folder: Path | None) -> Teaching:
    """A continued run has its own copy, as the teacher's run may have gone on or moved."""
    name, student = config["teacher"], description.interface
    is_kept = folder and own_copy(folder, "teacher").exists()
    policy = load_policy(own_copy(folder, "teacher") if folder and is_kept else name)
    if not isinstance(policy, Policy) or policy.chooser or policy.is_residual:
        raise UsageError("A teacher cannot be a team, a residual or a policy of Wolpertinger.")
    theirs, mine = policy.interface, f"The teacher {name}"
    if theirs.layout.pictures:
        raise UsageError(f"{mine} takes pictures. Only a student may.")
    if not theirs.bounds.matches(student.bounds):
        raise UsageError(f"{mine} gives actions in {theirs.bounds}, not in {student.bounds}.")
    if theirs.action_repeat != student.action_repeat:
        raise UsageError(f"{mine} needs action_repeat = {theirs.action_repeat}.")
    stated = Stated.from_about(policy.about)
    is_in_order = [f.path for f in theirs.fields] == [f.path for f in student.fields]
    stated = stated if is_in_order else replace(stated, observation_names=())
    stated.require_same(description.told, mine, "the environment")
    spans = {replace(field, privileged=False, origin=()): span for field, span in student.spans}
    columns: list[int] = []
    for field in theirs.fields:
        if not (span := spans.get(replace(field, origin=()))):
            raise UsageError(
                f"{mine} takes {field}, but there is only {student.describe_fields()}."
            )
        columns += range(span.start, span.stop)
    shifts = (student.origins[columns] - theirs.origins[: len(columns)]).astype(np.float32)
    found = {"columns": np.array(columns), "shifts": shifts}
    return config.build(Teaching, policy=policy, student=student, **found)


def keep_teacher(teaching: Teaching | None, folder: Path) -> None:
    if teaching and not (copy := own_copy(folder, "teacher")).exists():
        save_policy(copy, teaching.policy)
