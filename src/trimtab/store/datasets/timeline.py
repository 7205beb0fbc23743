"""Puts a log's rows in the order in which they happened, and finds where that order breaks."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from trimtab.core.errors import UsageError
from trimtab.store.tables import clock, names
from trimtab.store.tables.table import Table

AUTO = "auto"
MOST_EARLY, MOST_LATE = 0.02, 0.2
"""The shares of rows that may come under half a period after the last, or miss a few samples."""

_NUMBERED = "( ?(id|no|nr|num|number|index|idx))?"
_EPISODE = f"(episode|episodio|episodes){_NUMBERED}"
_LABEL = (
    "id|(ep|trial|run|batch|lot|traj|trajectory|rollout|experiment|test|cycle|env|environment|"
    f"worker|unit|versuch|lauf|essai|ensayo){_NUMBERED}"
)
_UNIT = "( ?(s|ms|us|ns|sec|secs|seconds|min|minutes|h|hours|utc|local))?"
_TIMES = (
    f"((unix |epoch |posix )?(time|time ?stamp)|unixtime|date ?time){_UNIT}",
    f"((sim|elapsed) ?time|elapsed|x value|t|ts|zeit|uhrzeit|zeitstempel|temps|heure|horodatage|"
    f"tiempo|hora|tempo|tijd|seconds|secs|millis|milliseconds){_UNIT}",
    "(time ?|episode ?)?step",
)
_DATE = "date|datum|fecha|data"
_CLOCK = r"\d:\d\d|^\d+[-./]\w+[-./]\d+$"


@dataclass(frozen=True)
class Timeline:
    order: np.ndarray
    """[N] the table's rows, one episode after another."""
    breaks: np.ndarray
    """[N − 1] whether the row after each, in that order, does not follow from it."""
    stride: float | None = None
    """From row to row, in a column that counts steps."""
    notes: list[str] = field(default_factory=list)


def find_timeline(
    table: Table, used: Collection[int], time_column: str | None, episode_column: str | None
) -> Timeline:
    """`used` columns hold observations, actions and rewards. A setting of None means no column."""
    label_columns = _label_columns(table, used, episode_column)
    labels = _labels(table, label_columns)
    notes = [f"episodes by {table.name(column)}" for column in label_columns]
    refusals = []
    for column in _time_columns(table, [*used, *label_columns], time_column):
        try:
            return _by_clock(table, column, labels, notes)
        except UsageError as error:
            refusals.append(error)
            notes = [*notes, f"{table.name(column)} is no even clock, and is not used"]
    if refusals:
        raise refusals[0]
    order = np.arange(len(table))
    if np.count_nonzero(np.diff(labels)) > len(table) / 2:  # They take turns.
        order = labels.argsort(kind="stable")
    breaks = (np.diff(labels[order]) != 0) | np.isin(order[1:], table.restarts)
    return Timeline(order, breaks, None, [*notes, "no times, so rows are taken to be in order"])


def _named(table: Table, name: str, setting: str) -> int:
    if (column := table.find([name])) is None:
        raise UsageError(
            f"demonstrations.{setting} is {name}, but {table.path} has only "
            f"{', '.join(table.header)}."
        )
    return column


def _matching(table: Table, pattern: str, but: Collection[int] = ()) -> list[int]:
    titles = enumerate(map(names.words, table.header))
    return [place for place, title in titles if place not in but and re.fullmatch(pattern, title)]


def _label_columns(table: Table, used: Collection[int], named: str | None) -> list[int]:
    if named != AUTO:
        return [_named(table, named, "episode_column")] if named else []
    found = _matching(table, _EPISODE)
    found += [
        n for n in _matching(table, _LABEL, used) if 2 * table.cells(n).n_unique() <= len(table)
    ]
    others = (column for column in range(table.width) if column not in used)
    return found or [column for column in others if _counts_episodes(table, column)][:1]


def _counts_episodes(table: Table, column: int) -> bool:
    """Whether it goes 1, 1, 1, 2, 2, …, under whatever name."""
    runs = table.cells(column).rle().struct.unnest()
    values = runs["value"].cast(pl.Float64, strict=False).to_numpy()
    is_counter = len(runs) > 1 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    return bool(is_counter and (runs["len"] > 1).all())


def _labels(table: Table, columns: list[int]) -> np.ndarray:
    """[N] for each row, the first row that has its labels."""
    if not columns:
        return np.zeros(len(table), int)
    cells = pl.DataFrame([table.cells(column) for column in columns])
    # Merged cells leave a label on its first row only.
    filled = cells.select(pl.all().cast(pl.String).replace("", None).forward_fill())
    first = filled.with_row_index("row").select(pl.col("row").min().over(filled.columns))
    return first.to_series().to_numpy().astype(int)


def _time_columns(table: Table, used: Collection[int], named: str | None) -> Iterator[int]:
    if named != AUTO:
        yield from [_named(table, named, "time_column")] if named else []
        return
    usual, rarer, steps = _TIMES
    stamps = [n for n in _matching(table, _DATE, used) if _shows(table, n, r"\d:\d\d")]
    found = [*_matching(table, usual), *_matching(table, rarer, used), *_matching(table, steps)]
    # A spreadsheet's dates may all end in 00:00, beside a column for the time of day.
    found = [*(n for n in stamps if 2 * table.cells(n).n_unique() > len(table)), *found]
    others = (column for column in range(table.width) if column not in used)
    yield from found or (column for column in others if _is_a_clock(table, column))


def _shows(table: Table, column: int, pattern: str) -> bool:
    """Whether most of its first cells do. Midnight is often saved as a bare date."""
    found = [bool(re.search(pattern, str(cell))) for cell in table.cells(column)[:9]]
    return 2 * sum(found) > len(found)


def _is_a_clock(table: Table, column: int) -> bool:
    """Whether it holds times of day or dates, or counts up evenly and starts again."""
    if table.cells(column).dtype.is_temporal() or _shows(table, column, _CLOCK):
        return True
    steps = np.diff(table.numbers_if_any(column))
    rises = steps[steps > 0]
    is_even = len(rises) > len(steps) / 2 and np.allclose(rises, rises[0], 0.01, 0)
    return bool(is_even and (steps < 0).any() and (abs(steps) > 0).all())


def _by_clock(table: Table, column: int, labels: np.ndarray, notes: list[str]) -> Timeline:
    name, dates = table.name(column), _matching(table, _DATE, [column])
    way_out = "Name another demonstrations.time_column, or none if the rows are in order and even"
    times = clock.seconds(table, column, min(dates, default=None))
    for row in np.flatnonzero(~np.isfinite(times))[:1]:
        raise table.error(row, f"{name} is {table.cells(column)[int(row)]!r}, no time. {way_out}")

    order = labels.argsort(kind="stable")
    steps = np.where(np.diff(labels[order]), np.nan, np.diff(times[order]))
    if (steps < 0).sum() > (steps > 0).sum():
        order, steps, notes = order[::-1], -steps[::-1], [*notes, "newest first"]
    rising = steps[steps > 0]
    period = float(np.quantile(rising, 0.5, method="lower")) if len(rising) else np.nan
    early = (steps == 0) | ((steps > 0) & (steps < 0.45 * period))
    late = steps > 1.55 * period
    for uneven, most in (early, MOST_EARLY), (late & (steps < 10 * period), MOST_LATE):
        if uneven.sum() > most * len(steps):
            place = uneven.argmax()
            raise table.error(
                order[place + 1],
                f"{name} moves by {steps[place]:g}, but as a rule by {period:g}, so the rows are "
                "unevenly sampled. Resample them, or if trials take turns, name their "
                f"demonstrations.episode_column. {way_out}",
            )
    notes = [*notes, f"{name} moves by {period:.6g} a row"] if len(rising) else notes
    if gaps := np.count_nonzero(early | late):
        notes.append(f"{gaps:,} gap(s) in time")
    stride = period if column in _matching(table, _TIMES[2]) else None
    return Timeline(order, early | late | ~(steps > 0), stride, notes)
