"""Reads how a log's episodes end, and refuses a log in which an ending may have gone unread."""

from collections.abc import Collection

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.store.datasets.timeline import AUTO, Timeline
from trimtab.store.tables.table import Table

_TERMINATED = ["terminated", "terminal", "terminals", "termination", "terminations", "is_terminal"]
_TRUNCATED = ["truncated", "truncation", "truncations", "timeout", "timeouts"]
_DONE = ["done", "dones", "is_done", "is_last"]
_SUCCESS = ["success", "is_success", "next.success"]
_WAY_OUT = (
    "If nothing can follow such a row, name its flag in demonstrations.terminated_column. "
    "If time ran out, rename it truncated."
)


class Flags:
    def __init__(self, table: Table, named: str | None) -> None:
        self._table, self._is_settled = table, named != AUTO
        self._truncated = table.find([*_TRUNCATED, "next.truncated"])
        self._done = table.find([*_DONE, "next.done"])
        self._terminated: int | None = None
        if named == AUTO:
            self._terminated = table.find([*_TERMINATED, "next.terminated"])
        elif named:
            self._terminated = table.require([named], "terminated_column")
        elif self._done is None:  # Such a flag still splits episodes.
            self._done = table.find(_TERMINATED)
        # LeRobot sets `done` at every end. Its success flag and the reward show which terminated.
        self._is_lerobot = table.find(_DONE) is None and None not in (
            self._done,
            table.find(["episode_index"]),
        )
        self._is_told = self._is_settled or self._terminated is not None
        self._is_told |= None not in (self._done, self._truncated)
        if self._done is not None and not (self._is_told or self._is_lerobot):
            name = table.name(self._done)
            raise UsageError(
                f"{table.path} has a column {name}, which could mean two things. {_WAY_OUT}"
            )
        self.columns = [n for n in (self._terminated, self._truncated, self._done) if n is not None]

    def read(self, timeline: Timeline, rewards: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return terminated [N] and truncated [N]. They and `rewards` are in order of time."""
        columns, order = (self._terminated, self._truncated, self._done), timeline.order
        terminated, truncated, done = (self._values(column, order) for column in columns)
        if self._is_lerobot:  # Some LeRobot datasets flag the last two rows.
            is_last = np.append(timeline.breaks, True)
            done &= is_last
            terminated &= is_last | (self._terminated != self._done)
            if not self._is_told:
                terminated = done & self._values(self._table.find(_SUCCESS), order)
                terminated |= done & (rewards is not None and _stands_out(rewards, is_last))
                return terminated, done
        if self._terminated == self._done or not (self._is_settled or self._terminated is not None):
            terminated = done & ~truncated
        return terminated, truncated | done

    def require_no_other_flag(
        self, used: Collection[int], order: np.ndarray, is_final: np.ndarray, goes_on: np.ndarray
    ) -> None:
        """Refuse an unused column that is set where `is_final` [N], and never where `goes_on`."""
        if self._is_told or self._is_lerobot or not goes_on.any():
            return
        table, success = self._table, self._table.find(_SUCCESS)
        for column in table.readable(used):
            if column != success and not (table.numbers_if_any(column, order[is_final]) == 1).any():
                continue
            values = np.nan_to_num(table.numbers_if_any(column)[order])
            is_set = values == 1
            is_alone = column == success and not (is_set[1:] & is_set[:-1]).any()
            is_flag = is_set.any() and not values[~is_set].any()
            if is_flag and (is_alone or not is_set[goes_on].any()):
                name = table.name(column)
                raise UsageError(
                    f"In {table.path}, {name} seems to flag an episode's end. {_WAY_OUT} "
                    "If it ends none, set terminated_column to none."
                )

    def require_no_lost_reward(
        self, order: np.ndarray, rewards: np.ndarray, is_last: np.ndarray, is_lost: np.ndarray
    ) -> None:
        """Refuse to drop a bonus or a fine in a last row that has no next observation."""
        if self._is_settled:
            return
        for row in np.flatnonzero(is_lost & _stands_out(rewards, is_last))[:1]:
            name = "none" if self._terminated is None else self._table.name(self._terminated)
            raise self._table.error(
                order[row],
                f"an episode's last row has the unusual reward {rewards[row]:g}, which would be "
                "lost, as no observation follows it. Add a row with that observation, or flag the "
                "row in a column named terminated or in demonstrations.terminated_column. To "
                f"drop the reward, set that setting to {name}",
            )

    def _values(self, column: int | None, order: np.ndarray) -> np.ndarray:
        table = self._table
        if column is None:
            return np.zeros(len(table), bool)
        values = np.nan_to_num(table.numbers(column))
        for row in np.flatnonzero((values != 0) & (values != 1))[:1]:
            raise table.error(row, f"{table.name(column)} is {values[row]:g}, not 0 or 1")
        return values[order] == 1


def _stands_out(rewards: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    """Mark [N] the rewards beyond the usual range that jump further than usual ones ever do."""
    inner = np.where(is_last, np.nan, rewards)
    if np.count_nonzero(~np.isnan(inner)) < 2:
        return np.zeros(len(rewards), bool)
    changes = abs(np.diff(inner))
    largest = np.nanmax(inner) - np.nanmin(inner) if np.isnan(changes).all() else np.nanmax(changes)
    jumps = abs(rewards - np.append(np.nan, inner[:-1]))
    is_beyond = (rewards < np.nanmin(inner)) | (rewards > np.nanmax(inner))
    found: np.ndarray = is_beyond & (jumps > 2 * largest)
    # A sparse bonus may also come within an episode, but far more seldom than on last rows.
    is_odd = rewards != np.nanmedian(inner)
    if is_odd[~is_last].mean() < 0.1 * is_odd[is_last].mean():
        found |= is_odd & is_last
    return found
