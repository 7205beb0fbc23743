"""Finds the columns of a log that tell its trials apart."""

from collections.abc import Collection

import numpy as np
import polars as pl

from trimtab.core.errors import UsageError
from trimtab.store.tables.table import Table

_NUMBERED = "( ?(id|no|nr|num|number|index|idx))?"
_EPISODE = f"(episode|episodio|episodes){_NUMBERED}"
_TRIAL = f"(trial|traj|trajectory|rollout|env|worker|versuch|essai|ensayo){_NUMBERED}"
_MAYBE = f"id|(ep|run|batch|lot|experiment|test|cycle|unit|environment|lauf){_NUMBERED}"
"""Names that may be a label, but also a measurement such as a current, a switch or a phase."""


def label_columns(table: Table, used: Collection[int], clocks: Collection[int]) -> list[int]:
    """Return the columns that label episodes. Those `used` for other roles are not guessed at."""
    found = table.matching(_EPISODE)
    candidates = set(table.matching(f"{_TRIAL}|{_MAYBE}", used)) & set(table.readable())
    found += [column for column in sorted(candidates) if _is_label(table, column, found, clocks)]
    return found or [n for n in table.readable(used) if _counts_episodes(table, n)][:1]


def labels_in(table: Table, columns: list[int]) -> np.ndarray:
    """Return a label [N] for each row: the first row with the same values in these columns."""
    if not columns:
        return np.zeros(len(table), int)
    cells = pl.DataFrame([table.cells(column) for column in columns])
    # Merged cells leave a label on its first row only.
    filled = cells.with_columns(pl.col(pl.String).replace("", None)).select(pl.all().forward_fill())
    first = filled.with_row_index("row").select(pl.col("row").min().over(filled.columns))
    return first.to_series().to_numpy().astype(int)


def _is_label(table: Table, column: int, episodes: list[int], clocks: Collection[int]) -> bool:
    """Return whether a column's values behave as labels. Raise if that cannot be told."""
    labels = labels_in(table, [column])
    count, changes = len(np.unique(labels)), np.flatnonzero(np.diff(labels))
    if not 1 < count <= len(table) / 2:
        return False
    comes_back = len(changes) >= count
    if (np.nan_to_num(table.numbers_if_any(column)) % 1).any():
        takes_turns = (labels[count:] == labels[:-count]).mean() > 0.9
        if comes_back and not takes_turns:
            return False  # Fractions that recur with no pattern are a measurement.
    elif not comes_back or column in table.matching(_TRIAL):
        return True
    elif episodes and np.isin(changes, np.flatnonzero(np.diff(labels_in(table, episodes)))).all():
        return True  # It changes only where an episode does.
    # Rows that share a time belong to different trials.
    for cells in map(table.cells, clocks):
        pairs = pl.DataFrame({"time": cells, "label": labels})
        if 1.5 * cells.n_unique() < pairs.n_unique() == len(table):
            return True
    name = table.name(column)
    raise UsageError(
        f"In {table.path}, {name} may tell trials apart, or be something that was measured. "
        "Name the column that does in demonstrations.episode_column, or set that to none."
    )


def _counts_episodes(table: Table, column: int) -> bool:
    """Return whether a column goes 1, 1, 2, 2, … Splitting at its changes invents no step."""
    runs = table.cells(column).rle().struct.unnest()
    values = runs["value"].cast(pl.Float64, strict=False).to_numpy()
    is_counter = len(runs) > 1 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    return bool(is_counter and (runs["len"] > 1).all())
