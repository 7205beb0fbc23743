"""Demonstrations: a store that is filled before the run, and never changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.fields import Needs, Reference, setting
from trimtab.core.types import Transition


@dataclass(frozen=True)
class Demonstrations:
    loaded: Sequence[Transition]
    """The episodes that were loaded, each [T, ...]."""
    load: tuple[str, ...] = setting(
        (),
        "Logs, Minari datasets (ids or folders), run folders or archives.",
        is_switch=True,
        is_path=True,
        needs=Needs.ONE_AGENT,
    )
    share: float | None = setting(
        None, "Their share of each batch. If none, they join replay for good.", above=0, most=1
    )
    observation_columns: tuple[str, ...] = setting(
        (), "A log's names for the observation, or positions from 1."
    )
    action_columns: tuple[str, ...] = setting((), "A log's names for the action.")
    reward_column: str = setting("reward", "A log's name for the reward.")
    reward: Reference | None = setting(
        None, "In its place, a function (now, after) of a log's columns, as file.py:name."
    )
    time_column: str | None = setting("auto", "A log's name for the time.")
    episode_column: str | None = setting("auto", "A log's name for what tells trials apart.")
    terminated_column: str | None = setting(
        "auto", "A log's name for the flag of a step that nothing can follow."
    )
    decimal: Literal["point", "comma"] | None = setting(
        None, "A log's decimal mark, where its numbers do not show it."
    )
    steps_per_row: int | None = setting(
        None, "The simulator's steps in a row of a log, which must be action_repeat.", least=1
    )
    check_range: bool = setting(True, "Refuse a log whose values the simulator could not give.")

    def rows(self) -> Transition:
        """Join the episodes, one after another, into a single column of rows [N, 1, ...]."""
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:, None], *self.loaded)
