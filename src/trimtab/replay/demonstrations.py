"""Demonstrations: a store that is filled before the run, and never changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.fields import Needs, setting
from trimtab.core.types import Transition


@dataclass(frozen=True)
class Demonstrations:
    loaded: Sequence[Transition]
    """Episodes [T, ...]."""
    load: tuple[str, ...] = setting(
        (),
        "CSV logs, Minari datasets (ids or folders) or archives.",
        is_switch=True,
        is_path=True,
        needs=Needs.ONE_AGENT,
    )
    share: float | None = setting(
        None, "Their share of each batch. If none, they join replay for good.", above=0, most=1
    )
    observation_columns: tuple[str, ...] = setting((), "A log's names for the observation.")
    action_columns: tuple[str, ...] = setting((), "A log's names for the action.")
    reward_column: str = setting("reward", "A log's name for the reward.")

    def rows(self) -> Transition:
        """[N, 1, ...] one episode after another."""
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:, None], *self.loaded)
