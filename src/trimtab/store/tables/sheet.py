"""Finds the table in lines of text: its separator, its header, and which lines are its rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from trimtab.core.errors import UsageError
from trimtab.store.tables import names
from trimtab.store.tables.numerals import MISSING, Decimal, is_number

HEADER_WITHIN, SAMPLE, LONGEST_CELL = 100, 200, 50
"""In lines: how far down a header may be, how many are inspected, and the longest quoted cell."""
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces", ",": "commas"}
"""Of two separators that fit equally well, the earlier is used."""
ONE_COLUMN = "\x1f"

_TEXT, _BLANKS = pl.col("text"), re.compile("[ \t]+")
_TOTALS = ("total", "totals", "grandtotal", "sum", "summe", "gesamt", "average", "mean")
_RANGES = ("low", "high", "min", "max", "minimum", "maximum", "zero", "span")
"""The labels of lines under the header, in which a plant historian writes each signal's range."""


class Ambiguous(UsageError):
    """Raised for a file that can be read in several ways, one for each of a setting's `choices`."""

    def __init__(self, cause: str, setting: str, choices: Sequence[Any]) -> None:
        spelled = " or ".join(str(choice).lower() for choice in choices)
        super().__init__(f"{cause} Set {setting} to {spelled}.")
        self.setting, self.choices = setting, choices


@dataclass(frozen=True)
class Hints:
    """What is known of a file before it is read."""

    landmarks: Collection[str] = ()
    """Column names that the header may have, by which it is found."""
    decimal: Decimal | None = None
    header: bool | None = None
    group: str = ""
    """The prefix of the settings `decimal` and `header`, for error messages."""


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    """The names of the columns, or [] if there is no header."""
    cells: pl.DataFrame
    lines: np.ndarray | None = None
    """The line number of each row, or None for a binary file."""
    separator: str | None = None
    restarts: Sequence[int] = ()
    """The numbers of the lines that repeat the header."""
    notes: list[str] = field(default_factory=list)
    under_header: Sequence[str] = ()
    """The cells of a line between the header and the rows, which may be units."""
    unread: dict[int, str] = field(default_factory=dict)
    """The columns that cannot be read, each with the reason."""


def find_sheet(path: Path, text: bytes, hints: Hints, separator: str | None = None) -> Sheet:
    """Find the header and the rows in UTF-8 `text`, skipping titles, units and comments."""
    lines = pl.read_lines(text, name="text", row_index_name="line", row_index_offset=1)
    lines = lines.filter(_TEXT.str.contains(r'[^\s,;|"]'))
    separator = separator or _separator(path, _sample(lines), hints)
    if separator == " ":
        lines = lines.with_columns(_TEXT.str.strip_chars().str.replace_all(_BLANKS.pattern, " "))
    width, numeric = _shape([_split(line, separator) for line in _sample(lines)])
    if has_quotes := b'"' in text:
        lines = _with_quotes_paired(lines, separator, width)
    del text
    rows = [_split(line, separator) for line in _sample(lines)]
    header, top = _headings(path, rows, separator, width, numeric, hints)
    title = next((n for n, row in enumerate(rows[:top]) if header and header[-1] in row), top)
    notes = _skipped(lines["line"][title + 1 : top], "under the header, which are no readings,")
    headings, lines = lines["text"][:top].implode(), lines[top:]
    restarts = lines.filter(_TEXT.is_in(headings))["line"].to_list()
    lines = lines.filter(~_TEXT.is_in(headings))
    width, numeric = _shape(rows[top:])

    bare = _TEXT.str.replace_all('"[^"]*"', "") if has_quotes else _TEXT
    lines = lines.with_columns(count=bare.str.count_matches(separator, literal=True) + 1)
    is_remark = _is_remark(lines, separator, width, numeric)
    notes += _skipped(lines.filter(is_remark)["line"], "of comment or totals")
    lines = lines.filter(~is_remark)
    cells = _cells(path, lines, separator, len(header) or width, width)
    between = rows[title + 1 : top]
    units = [row for row in between if names.plain(row[0]).startswith("unit")] or between or [[]]
    return Sheet(header, cells, lines["line"].to_numpy(), separator, restarts, notes, units[0])


def _sample(lines: pl.DataFrame) -> list[str]:
    return lines["text"][:SAMPLE].to_list()


def _split(line: str, separator: str) -> list[str]:
    line = _BLANKS.sub(" ", line).strip() if separator == " " else line
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    line = line[: csv.field_size_limit()]
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _separator(path: Path, lines: list[str], hints: Hints) -> str:
    """Return the separator that leaves the most digits in cells that are numbers."""
    lines = [line for line in lines if not line.startswith("# ")]

    def digits(separator: str) -> int:
        rows = [_split(line, separator) for line in lines]
        if separator == " ":  # Spaces would also split numbers out of a title.
            width = _shape(rows)[0]
            rows = [row for row in rows if len(row) == width]
        cells = (cell for row in rows if len(row) > 1 or separator == ONE_COLUMN for cell in row)
        return sum(sum(map(str.isdigit, cell)) for cell in cells if is_number(cell))

    found = max([*SEPARATORS, ONE_COLUMN], key=digits)
    if not digits(found):
        return max(",;\t|", key="".join(lines).count)
    titles = (_split(line, ",") for line in lines if not is_number(line.strip()))
    if found != "," or digits(ONE_COLUMN) < digits(",") or any(len(row) > 1 for row in titles):
        return found
    # Fractions either never end in 0 or are all equally long. Otherwise these are two columns.
    ends = [line.strip().partition(",")[2] for line in lines if is_number(line.strip())]
    are_pairs = len(set(map(len, ends))) > 1 and any(end.endswith("0") for end in ends)
    if hints.decimal is None and all(ends) and are_pairs:
        return ","
    if hints.decimal is None:
        cause = f"{path} has rows such as {lines[-1]}, which may be one number or two."
        raise Ambiguous(cause, f"{hints.group}decimal", ("comma", "point"))
    return ONE_COLUMN if hints.decimal == "comma" else ","


def _shape(rows: list[list[str]]) -> tuple[int, list[int]]:
    """Return the usual number of cells in a row, and the columns that hold numbers."""
    rows = [row for row in rows if any(map(is_number, row))]
    width = (Counter(map(len, reversed(rows))).most_common(1) or [(1, 0)])[0][0]
    rows = [row for row in rows if len(row) == width]
    counts = (sum(is_number(row[place]) for row in rows) for place in range(width))
    return width, [place for place, count in enumerate(counts) if count >= len(rows) / 3]


def _with_quotes_paired(lines: pl.DataFrame, separator: str, width: int) -> pl.DataFrame:
    """Join the lines of a quoted cell, and drop stray quotes, which would swallow rows."""
    texts, mark = lines["text"], re.escape(separator) if separator in "|" else separator
    odd = (texts.str.count_matches('"', literal=True) % 2 == 1).arg_true().to_list()
    mended: dict[int, str | None] = {}
    for place, closing in zip(odd, [*odd[1:], len(texts) + LONGEST_CELL], strict=False):
        if place in mended:
            continue
        are_rows = all(line.count(separator) + 1 >= width for line in texts[place : place + 2])
        if are_rows or closing - place > LONGEST_CELL:
            mended[place] = "".join(texts[place].rsplit('"', 1))
        else:
            mended |= dict.fromkeys(range(place, closing + 1))
            mended[place] = " ".join(texts[place : closing + 1])
    if mended:
        texts = texts.clone().scatter(list(mended), list(mended.values()))
    texts = texts.str.replace_all(f'{mark} +"', f'{separator}"')
    texts = texts.str.replace_all(f'([^{mark}"])"([^{mark}"])', "${1}'${2}")  # Inches.
    return lines.with_columns(texts).drop_nulls()


def _headings(
    path: Path, rows: list[list[str]], separator: str, width: int, numeric: list[int], hints: Hints
) -> tuple[list[str], int]:
    """Return the header, and how many lines come before the first row."""

    def is_heading(row: list[str]) -> bool:
        cells = [row[place] for place in numeric if place < len(row)]
        numbers = sum(map(is_number, cells))
        words = sum(cell.casefold() not in MISSING for cell in cells) - numbers
        is_title = not numbers and not any(c.strip("-") and c.casefold() in MISSING for c in cells)
        return words > numbers or is_title or row[0] == "#"

    def is_unit(row: list[str]) -> bool:
        return is_heading(row) or names.plain(row[0]) in _RANGES

    def named(row: list[str]) -> list[str]:
        row = row[1:] if separator == " " and row[0] in "#%" else [row[0].lstrip("#% "), *row[1:]]
        return row[: max((place + 1 for place, name in enumerate(row) if name), default=0)]

    def is_header(row: list[str]) -> bool:
        # Spaces split any title into many cells, so there the count must match exactly.
        fits = len(row) == width if separator == " " else len(row) > max(numeric, default=0)
        return fits and not any(map(is_number, (row[place] for place in numeric if not place)))

    top = rows[:HEADER_WITHIN]
    if hints.landmarks:
        wanted = {names.plain(name) for name in hints.landmarks if not name.isdecimal()}
        scores = [
            (len(wanted & {*map(names.plain, row), *map(names.without_unit, row)}), len(row) > 1)
            for row in top
        ]
        if max(scores, default=(0,))[0]:
            best = scores.index(max(scores))
            units = len(list(takewhile(is_unit, rows[best + 1 :])))
            return named(rows[best]), best + 1 + units

    def is_whole(row: list[str]) -> bool:
        return all(place < len(row) and is_number(row[place]) for place in numeric)

    # Lines before the header are titles, even if they hold numbers.
    first = next((n for n, row in enumerate(top) if is_whole(row) and len(row) >= width), len(top))
    headers = [n for n in range(first) if is_heading(top[n]) and is_header(named(top[n]))]
    start = max(headers, key=lambda n: sum(map(bool, top[n])), default=None)
    below = 0 if start is None else start + 1
    while below < first and (is_heading(top[below]) or len(top[below]) == 1 < width):
        below += 1
    if start is not None:
        return named(top[start]), below
    if below < len(rows) and _is_numbered_header(path, rows[below:], hints):
        return rows[below], below + 1
    return [], below


def _is_numbered_header(path: Path, rows: list[list[str]], hints: Hints) -> bool:
    """Return whether a first row of 0, 1, … is a header, as pandas writes for unnamed columns."""
    first, *others = rows
    if hints.header is not None:
        return hints.header
    if first == ["", *map(str, range(len(first) - 1))]:
        return True
    if not others or first != list(map(str, range(len(first)))):
        return False
    if any(re.search("[.,]0$", cell) for row in others for cell in row):
        return True  # As data, the first row would have been written 0.0, 1.0, …
    if "0" in hints.landmarks:
        return True  # Positions count from 1, so the user's "0" is a column's name.
    column = [row[0].replace(",", ".") for row in rows]
    if all(re.fullmatch(r"-?\d+\.?\d*", cell) for cell in column):
        steps = np.diff(list(map(float, column)))
        if len(first) == 1 and np.allclose(steps, steps[0], 0.01):
            return False
    cause = f"{path} begins with {', '.join(first)}, which may be a header, as pandas writes it."
    if hints.landmarks:
        raise UsageError(f"{cause} Give the file a line of names.")
    raise Ambiguous(cause, f"{hints.group}header", (True, False))


def _is_remark(lines: pl.DataFrame, separator: str, width: int, numeric: list[int]) -> pl.Series:
    """Mark the comments, and any words or totals at the end. #1 and #N/A are not comments."""
    texts = lines["text"]
    is_comment = texts.str.starts_with("#") & ~texts.str.contains("^#(N/A|NV|#|[A-Z/0]+[!?])")
    if 0 not in numeric:
        is_comment &= lines["count"] < width
    footer: list[int] = []
    for place in range(len(texts) - 1, max(len(texts) - HEADER_WITHIN, 0), -1):
        cells = list(filter(None, _split(texts[place], separator)))
        is_prose = separator == " " and not any(map(is_number, cells))
        is_prose = is_prose or (bool(cells) and names.plain(cells[0]) in _TOTALS)
        if not cells or not (is_comment[place] or is_prose or (len(cells) == 1 < len(numeric))):
            break
        if is_number(cells[0]) or cells[0].casefold() in MISSING:
            break
        footer.append(place)
    return is_comment.scatter(footer[::-1], True) if footer else is_comment


def _skipped(numbers: pl.Series, kind: str) -> list[str]:
    shown = ", ".join(map(str, numbers[:5])) + ", …" * (len(numbers) > 5)
    return [f"{len(numbers):,} line(s) {kind} skipped ({shown})"] * bool(len(numbers))


def _cells(path: Path, lines: pl.DataFrame, separator: str, width: int, usual: int) -> pl.DataFrame:
    """Split lines into cells. Rows may all lack a last column, or end with empty cells."""
    count, least = pl.col("count"), width if separator == " " else min(width, usual)
    unused = _TEXT.str.len_bytes() - _TEXT.str.strip_chars_end(f"{separator} ").str.len_bytes()
    ragged = lines.filter(count != width).filter((count < least) | (count - unused > width))
    for line, _, cells in ragged.head(1).iter_rows():
        raise UsageError(
            f"{path}, line {line}: it has {cells} cells between "
            f"{SEPARATORS.get(separator, 'line ends')}, and the table {width} columns."
        )
    schema = dict.fromkeys(map(str, range(width)), pl.String)
    if lines.is_empty():
        return pl.DataFrame(schema=schema)
    body = io.BytesIO(f"{separator.join(schema)}\n".encode())
    body.seek(0, io.SEEK_END)
    lines.select(_TEXT).write_csv(body, include_header=False, quote_style="never")
    body.seek(0)
    cells = pl.read_csv(body, separator=separator, schema=schema, truncate_ragged_lines=True)
    if len(cells) != len(lines):
        raise UsageError(f"{path} has quotes that do not enclose cells. Remove them.")
    return cells.select(pl.all().str.strip_chars().fill_null(""))
