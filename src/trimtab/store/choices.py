"""The choices that `auto` has made in a run, as its checkpoint and run.json list them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from trimtab.store.folder import RunFolder, toml_value


class Choice(TypedDict):
    step: int
    remedy: str
    reason: str
    settings: dict[str, Any]
    outcome: Literal["on trial", "kept", "dropped"]


def in_force(choices: Sequence[Choice], with_trial: bool = False) -> dict[str, Any]:
    """Return the settings of the run's policy that differ from its config, or a challenger's."""
    outcomes = ("kept", "on trial") if with_trial else ("kept",)
    kept = (choice["settings"] for choice in choices if choice["outcome"] in outcomes)
    return {name: value for settings in kept for name, value in settings.items()}


def chosen_in(run: Path) -> dict[str, Any]:
    return in_force(RunFolder(run).record().get("choices", ()))


def shown(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {toml_value(value)}" for name, value in settings.items())
