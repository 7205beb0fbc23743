"""Converts a column of numbers, durations, times of day or dates to seconds."""

import re
from datetime import datetime

import dateutil.parser
import numpy as np
import polars as pl

from trimtab.spaces.stated import name_and_unit
from trimtab.store.tables import names
from trimtab.store.tables.numerals import parsed
from trimtab.store.tables.table import Table

_SPELLINGS = {
    1e-9: "ns",
    1e-6: "us μs",
    1e-3: "ms millis milliseconds",
    1.0: "s sec secs seconds",
    60.0: "min minutes",
    3_600.0: "h hr hours",
    86_400.0: "d days",
}
UNITS = {name: seconds for seconds, spelled in _SPELLINGS.items() for name in spelled.split()}
_DURATION = rf"^(?<number>.*?[0-9]) ?(?<unit>{'|'.join(UNITS)})$"
_OF_DAY = (
    r"^(?<hours>[0-9]+):(?<minutes>[0-9]{1,2})(?::(?<seconds>[0-9]{1,2}))?(?<share>[.,][0-9]+)?"
    r" ?(?:(?<half>[AaPp])\.? ?[Mm]\.?)? ?(?:Z|[A-Z]{3,4})?(?<zone>[-+][0-9]{2}:?[0-9]{2})?$"
)
_BEFORE_TIME = r"[ T,_]*([0-9]+:.*)?$"
_EPOCH = datetime(1970, 1, 1)


def seconds(table: Table, column: int, date_column: int | None = None) -> np.ndarray:
    """Return a column in seconds, with NaN for a cell that is no time. Stated units are used."""
    cells = table.cells(column)
    if isinstance(cells.dtype, pl.Datetime | pl.Duration):
        return cells.dt.cast_time_unit("us").to_physical().to_numpy() / 1e6
    cells = cells.cast(pl.String).fill_null("") if cells.dtype.is_temporal() else cells
    if cells.dtype != pl.String or not np.isnan(parsed(cells[:1], table.decimal).to_numpy()).all():
        numbers = table.numbers_if_any(column)
        return numbers * (unit_of(table, column) or _unit_of_dates(numbers))
    if cells[:1].str.contains(_DURATION).all():
        parts = cells.str.extract_groups(_DURATION).struct.unnest()
        units = parts["unit"].replace_strict(UNITS, default=None, return_dtype=pl.Float64)
        return (parsed(parts["number"], table.decimal) * units).to_numpy()
    dates = cells.str.replace(_BEFORE_TIME, "")
    of_day = _times_of_day(cells.str.strip_prefix(dates).str.strip_chars_start(" T,_"))
    if date_column is not None and not dates[0]:
        dates = table.cells(date_column).cast(pl.String).str.replace(_BEFORE_TIME, "")
    return np.where((cells == "").to_numpy(), np.nan, of_day + _days(dates))


def unit_of(table: Table, column: int) -> float | None:
    """Return the seconds in the unit that a name such as `time (min)` or `time_ms` states."""
    name, unit = name_and_unit(table.name_with_unit(column))
    *_, suffix = names.words(name).split() or [""]
    found = UNITS.get(unit.casefold() or suffix)
    return None if not unit and suffix == name.casefold() and len(name) < 4 else found


def _unit_of_dates(numbers: np.ndarray) -> float:
    """Return the seconds in the unit of Unix times or a spreadsheet's day numbers, or else 1."""
    for unit in 1e-3, 1e-6, 1e-9:
        if ((numbers * unit > 1e9) & (numbers * unit < 4e9)).all():
            return unit
    # Day numbers for 1970 to 2100. Seconds in that range would move by a round number.
    if len(numbers) > 1 and ((numbers > 25_569) & (numbers < 73_051)).all():
        step = 1e4 * np.median(abs(np.diff(numbers)))
        if step < 1e4 and abs(step - round(step)) > 0.02:
            return UNITS["days"]
    return 1.0


def _times_of_day(texts: pl.Series) -> np.ndarray:
    distinct = texts.unique()  # Parse each time once, as a long log repeats them.
    parts = distinct.str.extract_groups(_OF_DAY).struct.unnest()
    hours, minutes, whole = (pl.col(k).cast(pl.Float64) for k in ("hours", "minutes", "seconds"))
    share = pl.col("share").str.replace(",", ".").cast(pl.Float64)
    is_afternoon = pl.col("half").str.to_lowercase() == "p"
    hours = pl.when(is_afternoon.is_null()).then(hours).otherwise(hours % 12 + 12 * is_afternoon)
    zone = pl.col("zone").str.replace(":", "").cast(pl.Float64).fill_null(0)
    ahead = zone.sign() * (zone.abs() // 100 * 60 + zone.abs() % 100)
    total = 60 * (60 * hours + minutes - ahead) + whole.fill_null(0) + share.fill_null(0)
    is_short = whole.is_null() & share.is_not_null()  # A spreadsheet's mm:ss.0
    total = pl.when(is_short).then(60 * hours + minutes + share).otherwise(total)
    values = parts.select(pl.when(distinct == "").then(0.0).otherwise(total)).to_series()
    return texts.replace_strict(distinct, values, return_dtype=pl.Float64).to_numpy()


def _days(dates: pl.Series) -> np.ndarray:
    """Convert dates to seconds. Day or month is read first, whichever makes the column smoother."""
    distinct = dates.unique(maintain_order=True)
    readings = [np.array([_date(text, first) for text in distinct]) for first in (False, True)]
    best = min(readings, key=lambda days: (np.isnan(days).sum(), np.nansum(abs(np.diff(days)))))
    return dates.replace_strict(distinct, best, return_dtype=pl.Float64).to_numpy()


def _date(text: str, day_first: bool) -> float:
    if not text:
        return 0.0
    try:
        date = dateutil.parser.parse(text, dayfirst=day_first and not re.match(r"\d{4}", text))
    except (ValueError, OverflowError):
        return np.nan
    # dateutil swaps day and month where the order asked for is impossible. Reject that reading.
    numeric = re.fullmatch(r"(\d\d?)\D\d\d?\D\d+", text)
    if numeric and int(numeric[1]) != (date.day if day_first else date.month):
        return np.nan
    return (date.replace(tzinfo=None) - _EPOCH).total_seconds()
