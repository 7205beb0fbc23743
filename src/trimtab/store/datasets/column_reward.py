"""Computes rewards for a log that has none, with the user's function of its columns."""

from collections.abc import Iterator, Mapping

import numpy as np

from trimtab.core import references
from trimtab.core.errors import TrimtabError, UsageError, did_you_mean
from trimtab.replay.demonstrations import Demonstrations
from trimtab.spaces.observations import show
from trimtab.store.datasets.plausibility import require_plausible
from trimtab.store.tables.table import Table


def computed_rewards(
    table: Table,
    settings: Demonstrations,
    order: np.ndarray,
    is_step: np.ndarray,
    is_last: np.ndarray,
) -> tuple[np.ndarray, list[str]]:
    """Return rewards [N] and notes for the user. The masks [N] follow the rows in `order`."""
    rows = np.flatnonzero(is_step)
    now = LoggedColumns(table, order[rows], np.zeros(len(rows), bool), settings.check_range)
    after = LoggedColumns(table, order[rows + ~is_last[rows]], is_last[rows], settings.check_range)
    function, rewards = references.load(settings.reward), np.zeros(len(is_step))
    try:
        given = np.asarray(function(now, after), float)
    except TrimtabError:
        raise
    except Exception as error:
        raise UsageError(
            f"demonstrations.reward raised {references.blame(error)}. It is called as "
            "reward(now, after), and each column is a NumPy array of all steps."
        ) from error
    if given.shape != rows.shape:
        raise UsageError(f"demonstrations.reward should give one a step, got {show(given)}.")
    rewards[rows] = given
    note = "in {:,} last step(s) with no row after, the reward takes {} to be unchanged"
    return rewards, [note.format(is_last[rows].sum(), name) for name in after.unchanged]


class LoggedColumns(Mapping[str, np.ndarray]):
    """The `now` or `after` that a reward function is given: chosen rows, by column name.

    Where the next row was not logged, a row `stands_in` for it, with any `next_` columns it has.
    """

    def __init__(self, table: Table, rows: np.ndarray, stands_in: np.ndarray, checks: bool) -> None:
        self._table, self._rows, self._stands_in, self._checks = table, rows, stands_in, checks
        self.unchanged: dict[str, None] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if (column := self._table.find([str(name)])) is None:
            hint = did_you_mean(name, self)
            raise UsageError(f"demonstrations.reward reads {name}, which the log lacks.{hint}")
        values = self._values(column)
        if not self._stands_in.any():
            return values
        if (later := self._table.find([f"next {name}"])) is None:
            self.unchanged[name] = None
            return values
        return np.where(self._stands_in, self._values(later), values)

    def _values(self, column: int) -> np.ndarray:
        table = self._table
        if np.isnan(table.numbers_if_any(column)).all():
            return table.cells(column).to_numpy()[self._rows]
        values = table.numbers(column)[self._rows]
        if self._checks and len(known := values[~np.isnan(values), None]):
            require_plausible(str(table.path), [table.name(column)], known, None, None)
        return values

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.header)

    def __len__(self) -> int:
        return len(self._table.header)
