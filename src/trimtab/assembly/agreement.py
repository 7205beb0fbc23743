"""Compares the names, units and period that a run's sources state with those of its simulator."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.config.request import Config
from trimtab.config.settings import RunSettings
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.envs.simulators.base import Description
from trimtab.envs.source import Source
from trimtab.policy.file import LATEST, is_whole, load_policy, stored_about
from trimtab.spaces.stated import Stated, same_period
from trimtab.store.datasets.recordings import archive_about

_OTHER_UNITS = 60, 1e3, 3_600, 86_400, 1e6, 1e9
_TIMES = "Times are read as seconds, unless their column has a name such as 'time (min)'."
_CONFIRM = "If the two only count time in other units, confirm demonstrations.steps_per_row."
_ALL_THE_SAME = "To play it there all the same, pass --accept-changed-env."
_RENAME = "If the run's names or units are the wrong ones, give observation_names or action_names."


def require_agreement(
    name: str, stated: Stated, ours: Stated, earlier: Mapping[str, Stated], config: Config
) -> Stated:
    """Refuse a source that contradicts the simulator or an earlier source.

    Return what the source states, with its period in the simulator's unit of time.
    """
    steps = config.given.get("demonstrations.steps_per_row")
    if steps and ours.period and stated.period:
        ratio = max(ours.period / stated.period, stated.period / ours.period)
        counts_steps = stated.period == steps
        if counts_steps or any(same_period(ratio, each) for each in _OTHER_UNITS):
            stated = replace(stated, period=ours.period)
    whose = "the simulator" if config.given.get("env") else "the run"
    replace(stated, period=None).require_same(ours, name, whose, _RENAME)
    stated.require_same(ours, name, whose, f"{_TIMES} {_CONFIRM}")
    for other, theirs in earlier.items():
        replace(stated, period=None).require_same(theirs, name, other)
        stated.require_same(theirs, name, other, _TIMES)
    return stated


def require_fit(
    about: Mapping[str, Any], source: Source, description: Description, is_another: bool
) -> None:
    """Refuse to play a policy in an environment of other names, units, period or wrappers."""
    if is_another:
        require_wrappers(about, [*source.wrappers, *description.wrappers])
    # The names among a run's settings are for the environment that it was trained on.
    theirs = description.stated if is_another else description.told
    Stated.from_about(about).require_same(theirs, "The policy", "the environment", _ALL_THE_SAME)


def require_wrappers(about: Mapping[str, Any], present: Collection[object]) -> None:
    """Refuse an environment that lacks wrappers which the policy was trained behind."""
    names = [references.name_of(each).rpartition(":")[2] for each in present]
    missing = [each for each in about.get("wrappers", ()) if each.rpartition(":")[2] not in names]
    # A function's name leaves no trace in a factory, but the classes that it applies do.
    if missing := [each for each in missing if not (present and ":" in each)]:
        raise UsageError(
            f"The policy was trained behind {', '.join(missing)}, which this environment lacks, so "
            "it may see and do the wrong things. Name a factory that applies them. If they make "
            "no difference here, pass --accept-changed-env."
        )


def check_new_run(
    run: RunSettings, wrappers: Collection[str], training: Description, evaluation: Description
) -> None:
    """Refuse an `init_from` file that lacks its wrappers, and an `eval_env` that disagrees."""
    if run.init_from and Path(run.init_from).is_file():
        require_wrappers(load_policy(run.init_from).about, wrappers)
    if run.eval_env is not None or run.eval_env_kwargs:
        ours = training.stated.completed(training.told)
        ours.require_same(evaluation.stated, "env", "eval_env", _ALL_THE_SAME)


def check_start(path: Path, ours: Stated, accepts_changes: bool) -> list[str]:
    """Refuse `init_from` a policy that disagrees with the run, or warn if the user accepts it."""
    text = Stated.from_about(stored_about(path)).disagreement(ours, str(path), "this run")
    if text and not accepts_changes:
        raise UsageError(f"{text} To start from it all the same, pass --accept-changed-env.")
    return [text] * bool(text)


def stated_by_run(path: Path) -> Stated:
    """Read what an archive states, or the policy of a run folder or of its first seed."""
    if path.is_file():
        return Stated.from_about(archive_about(path))
    policies = filter(is_whole, [path / LATEST, *sorted(path.glob(f"seed-*/{LATEST}"))])
    return next((Stated.from_about(stored_about(file)) for file in policies), Stated())
