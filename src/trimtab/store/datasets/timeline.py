"""Puts a log's rows in the order in which they happened, and finds where that order breaks."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.spaces.stated import name_and_unit
from trimtab.store.datasets.labels import label_columns, labels_in
from trimtab.store.tables import clock
from trimtab.store.tables.table import Table

AUTO = "auto"
MOST_EARLY, MOST_LATE = 0.02, 0.2
"""The largest shares of rows that may come under half a period apart, or after missed samples."""
STRETCH, MOST_DRIFT = 50, 1.25
"""The fewest rows in a stretch of the log, and the largest ratio of two stretches' periods."""

_UNIT = f"( ?({'|'.join(clock.UNITS)}|utc|local))?"
_TIME = f"((unix |epoch |posix )?(time|time ?stamp)|unixtime|date ?time){_UNIT}"
_RARER = (
    "((sim|elapsed) ?time|elapsed|zeit|uhrzeit|zeitstempel|heure|horodatage|tiempo|hora|tijd|"
    f"seconds|secs|millis|milliseconds){_UNIT}"
)
_MAYBE = f"(x value|t|ts|temps|tempo){_UNIT}"
"""Names that may be a time, but also a temperature or a position."""
_STEP = "(time ?|episode ?)?step|frame index"
_DATE = "date|datum|fecha|data"
_CLOCK = r"\d:\d\d|^\d+[-./]\w+[-./]\d+$"
_WAY_OUT = "Name the demonstrations.time_column, or set it to none if rows are in order and even"


@dataclass(frozen=True)
class Timeline:
    order: np.ndarray
    """[N] the indices of the table's rows, one episode after another."""
    breaks: np.ndarray
    """[N − 1] True between two rows of `order` where the second does not follow from the first."""
    notes: list[str] = field(default_factory=list)
    period: float | None = None
    """The seconds between rows. Times that state no unit are taken for seconds."""
    stride: float | None = None
    """The steps between rows, if the clock is a column that counts steps."""
    is_reversed: bool = False


def find_timeline(
    table: Table, used: Collection[int], time_column: str | None, episode_column: str | None
) -> Timeline:
    """Order rows by the time and episode columns. Each is a name, "auto", or None for none."""
    clocks = _named(table, time_column, "time_column")
    clocks = _named_like_clocks(table, used) if time_column == AUTO else clocks
    columns = _named(table, episode_column, "episode_column")
    columns = label_columns(table, used, clocks) if episode_column == AUTO else columns
    labels = labels_in(table, columns)
    notes = [f"episodes by {table.name(column)}" for column in columns]
    if time_column == AUTO and not clocks:
        others = table.readable([*used, *columns])
        clocks = [column for column in others if _holds_times(table, column)]
        clocks = clocks or [column for column in others if _counts_evenly(table, column)]
    for column in clocks:
        is_told = time_column != AUTO or column in table.matching(f"{_TIME}|{_RARER}|{_STEP}")
        if is_told or _holds_times(table, column) or clock.unit_of(table, column):
            return _by_clock(table, column, labels, notes)
        if timeline := _by_doubtful_clock(table, column, labels, notes):
            return timeline
    order = np.arange(len(table))
    if np.count_nonzero(np.diff(labels)) > len(table) / 2:  # The episodes are interleaved.
        order = labels.argsort(kind="stable")
    breaks = (np.diff(labels[order]) != 0) | np.isin(order[1:], table.restarts)
    return Timeline(order, breaks, [*notes, "no times, so rows are taken to be in order"])


def _named(table: Table, name: str | None, setting: str) -> list[int]:
    return [] if name in (None, "", AUTO) else [table.require([str(name)], setting)]


def _named_like_clocks(table: Table, used: Collection[int]) -> list[int]:
    """Return the columns whose names suggest a time, the likeliest first."""
    readable = set(table.readable(used))
    # A spreadsheet's dates may all end in 00:00, beside a column for the time of day.
    dates = [n for n in table.matching(_DATE) if n in readable and _shows(table, n, r"\d:\d\d")]
    stamps = [n for n in dates if 2 * table.cells(n).n_unique() > len(table)]
    maybe = [n for n in table.matching(_MAYBE) if n in readable and not _has_other_unit(table, n)]
    timed = [n for n in maybe if not table.name(n).startswith("T") or clock.unit_of(table, n)]
    found = [*stamps, *table.matching(_TIME), *table.matching(_RARER, used), *timed]
    return list(dict.fromkeys([*found, *table.matching(_STEP), *maybe]))


def _has_other_unit(table: Table, column: int) -> bool:
    has_unit = name_and_unit(table.name_with_unit(column))[1]
    return bool(has_unit) and not (clock.unit_of(table, column) or _holds_times(table, column))


def _shows(table: Table, column: int, pattern: str) -> bool:
    """Return whether most of the first cells match. Not all need to: midnight may be a date."""
    found = [bool(re.search(pattern, str(cell))) for cell in table.cells(column)[:9]]
    return 2 * sum(found) > len(found)


def _holds_times(table: Table, column: int) -> bool:
    """Return whether a column holds dates or times of day that are not all the same."""
    cells = table.cells(column)
    return (cells.dtype.is_temporal() or _shows(table, column, _CLOCK)) and cells.n_unique() > 1


def _counts_evenly(table: Table, column: int) -> bool:
    """Return whether a column counts down evenly, or counts up evenly but for some jumps."""
    steps = np.diff(table.numbers_if_any(column))
    if len(steps) < 3 or not (abs(steps) > 0).all() or _has_other_unit(table, column):
        return False
    usual = np.quantile(steps, 0.5, method="lower")
    is_even = np.isclose(steps, usual, 0.01, 0)
    return bool(is_even.mean() > 0.6 and (usual < 0 or not is_even.all()))


def _by_doubtful_clock(
    table: Table, column: int, labels: np.ndarray, notes: list[str]
) -> Timeline | None:
    """Order the rows by a column that may be a time. Return None if it is a temperature."""
    try:
        timeline = _by_clock(table, column, labels, notes)
    except UsageError:
        order = labels.argsort(kind="stable")
        steps = np.diff(table.numbers_if_any(column)[order])[np.diff(labels[order]) == 0]
        only_rises = (steps > 0).sum() > 10 * (steps < 0).sum()
        if table.name(column).startswith("T") and not only_rises:
            return None
        raise
    if timeline.is_reversed:
        raise UsageError(
            f"In {table.path}, {table.name(column)} falls evenly. It may be the time with the "
            f"newest row first, or something that was measured. {_WAY_OUT}."
        )
    # A bare T may be a temperature that rises evenly.
    is_time = column in table.matching(_MAYBE) and not table.name(column).startswith("T")
    return timeline if is_time else replace(timeline, period=None)


def _by_clock(table: Table, column: int, labels: np.ndarray, notes: list[str]) -> Timeline:
    name, dates = table.name(column), set(table.matching(_DATE)) & set(table.readable([column]))
    times = clock.seconds(table, column, min(dates, default=None))
    for row in np.flatnonzero(~np.isfinite(times))[:1]:
        raise table.error(row, f"{name} is {table.cells(column)[int(row)]!r}, no time. {_WAY_OUT}")

    order = labels.argsort(kind="stable")
    steps = np.where(np.diff(labels[order]), np.nan, np.diff(times[order]))
    if is_reversed := bool((steps < 0).sum() > (steps > 0).sum()):
        order, steps, notes = order[::-1], -steps[::-1], [*notes, "newest first"]
    forward = steps[steps > 0]
    usual = float(np.quantile(forward, 0.5, method="lower")) if len(forward) else np.nan
    early, late = (steps == 0) | ((steps > 0) & (steps < 0.45 * usual)), steps > 1.55 * usual
    breaks = early | late | ~(steps > 0)
    # A single long gap separates two trials. Several in a row mean slower sampling.
    missed = late & ((steps < 10 * usual) | np.append(late[1:], False))
    faults = [(early, MOST_EARLY), (missed, MOST_LATE), (_drifting(steps, ~breaks), 0)]
    for uneven, most in faults:
        if uneven.sum() > most * len(steps):
            place = uneven.argmax()
            raise table.error(
                order[place + 1],
                f"{name} moves by {steps[place]:g}, but as a rule by {usual:g}, so the rows are "
                "unevenly sampled. Resample them, or if trials take turns, name their "
                f"demonstrations.episode_column. {_WAY_OUT}",
            )
    # Times may be rounded, so the mean is truer than any one step.
    period = None if breaks.all() else float(f"{steps[~breaks].mean():.6g}")
    notes = [*notes, *[f"{name} moves by {period or 0:g} a row"] * bool(period)]
    notes += [f"{np.count_nonzero(early | late):,} gap(s) in time"] * bool((early | late).any())
    if column in table.matching(_STEP):
        return Timeline(order, breaks, notes, stride=period, is_reversed=is_reversed)
    return Timeline(order, breaks, notes, period, is_reversed=is_reversed)


def _drifting(steps: np.ndarray, is_regular: np.ndarray) -> np.ndarray:
    """Mark the most unusual step of any stretch that was sampled at another rate than the rest."""
    marked, places = np.zeros(len(steps), bool), np.flatnonzero(is_regular)
    if (count := min(len(places) // STRETCH, 20)) > 1:
        stretches = np.array_split(places, count)
        means = np.array([steps[each].mean() for each in stretches])
        if means.max() > MOST_DRIFT * means.min():
            odd = stretches[abs(means - np.median(means)).argmax()]
            marked[odd[abs(steps[odd] - np.median(means)).argmax()]] = True
    return marked
