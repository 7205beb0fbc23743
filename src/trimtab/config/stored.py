"""Compares a request with a stored run: what it keeps of that run, and what may change."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.config.auto import as_learner
from trimtab.config.request import BUDGETS, Config, SetBy, as_written
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.store.folder import earlier_arguments
from trimtab.store.secrets import masked


def read_stored(config: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Read every setting of a stored run of the same algorithm."""
    rest = {key: value for key, value in stored.items() if key not in ("algorithm", "format")}
    return config.schema.defaults() | config.schema.read(rest)


def changes_from(config: Config, stored: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Map each setting that differs from a stored run's to [there, here], credentials aside."""
    before = read_stored(config, stored)
    pairs = {k: [masked(as_written(x)) for x in (before[k], v)] for k, v in config.given.items()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def with_stored(asked: Config, stored: Mapping[str, Any], record: Mapping[str, Any]) -> Config:
    """Put a stored run's values in place of defaults, which may have changed since it began.

    A setting that the user named then and leaves out now goes back to its default, and so may
    differ. Code is never taken from the folder.
    """
    asked = as_learner(asked, stored.get("algorithm"))
    named_before = record.get("named", ())
    if asked.complete:
        theirs = {*named_before, *(name for change in record.get("changes", ()) for name in change)}
        return replace(asked, set_by=asked.set_by | dict.fromkeys(theirs, SetBy.USER))
    if stored.get("algorithm") != references.name_of(asked.algorithm):
        return asked
    for name, earlier in earlier_arguments(asked.given, 2).items():
        # The run's own command lacks the argument that the upgrade of its config has added.
        if earlier == stored.get(name) and (stored["format"] < 3 or name not in named_before):
            asked = asked.changed(SetBy.STORED, **{name: earlier})
    left_out = {*named_before, *BUDGETS, "seed", "seeds", "preset"}
    left_out |= {name for name, entry in asked.schema.entries.items() if entry.is_code}
    before = read_stored(asked, stored).items()
    return asked.under(SetBy.STORED, {k: v for k, v in before if k not in left_out})


def continuing(config: Config, stored: Mapping[str, Any], folder: Path, resuming: bool) -> Config:
    """Return the settings for continuing a stored run, or refuse and list the differences."""
    theirs, ours = stored.get("algorithm"), references.name_of(config.algorithm)
    if theirs != ours:
        raise UsageError(f"{folder} holds a {theirs} run, not {ours}. Choose another folder.")
    differences = ""
    for name, (there, now) in changes_from(config, stored).items():
        rules = config.schema.entries[name].rules
        # Seeds can be added to a folder of seeds, but a single run cannot become one.
        changes_layout = name == "seeds" and "none" in (there, now)
        if changes_layout or not (rules.adjustable or (rules.tunable and resuming)):
            differences += f"  {name}: {there!r} there, {now!r} now\n"
    if differences:
        raise UsageError(
            f"{folder} holds a run with other settings:\n{differences}"
            f"Choose another folder, or continue it as it is: trimtab resume {folder}"
        )
    before = read_stored(config, stored)
    shorter = [k for k in (*BUDGETS, "seeds") if 0 < (config[k] or 0) < (before[k] or 0)]
    return config if resuming else config.changed(SetBy.STORED, **{k: before[k] for k in shorter})
