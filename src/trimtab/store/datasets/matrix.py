"""A file with one vector in each row: `.npy`, or text as spreadsheets and scripts save it."""

import csv
import math
from pathlib import Path

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.store.datasets.table import HEADER_WITHIN, read_lines, read_number

MOST_ROWS = 2**24
"""A row's number travels as a float32."""
MOST_NUMBERS = 2**28
_ID_NAMES = ("", "unnamed: 0", "id", "index", "item", "item id", "action id")
_MISSING = {"nan", "na", "n/a", "#n/a", "null", "none"}


def read_matrix(path: Path) -> np.ndarray:
    """[N, A] of finite numbers."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    matrix = _from_npy(path) if path.suffix.lower() == ".npy" else _from_text(path)
    if not matrix.size:
        raise UsageError(f"{path} has no rows of numbers.")
    if len(matrix) > MOST_ROWS or matrix.size > MOST_NUMBERS:
        raise UsageError(
            f"{path} is over the limit of {MOST_ROWS:,} rows or {MOST_NUMBERS:,} numbers."
        )
    for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
        raise UsageError(f"{path}, row {row} (from 0): number {column} is {matrix[row, column]}.")
    return np.array(matrix, float)


def _from_npy(path: Path) -> np.ndarray:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise UsageError(
            f"{path} is no array of numbers with rows of one length ({error})."
        ) from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UsageError(f"{path} should hold rows of numbers, not {array.dtype} {array.shape}.")
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _from_text(path: Path) -> np.ndarray:
    numbered = enumerate(read_lines(path), 1)
    lines = {n: text.strip("\r\n ") for n, text in numbered if text.strip(',;|" \t\r\n')}
    last = next((text for text in reversed(lines.values()) if not text.startswith("#")), "")
    separator = next((mark for mark in ";\t|," if mark in last), " ")
    header: list[str] = []
    rows: list[list[float]] = []
    for line, text in lines.items():
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        while len(cells) > 1 and not cells[-1].strip():
            cells.pop()
        if cells[0].startswith("#") and cells[0].casefold() not in _MISSING:
            # NumPy writes its header as a comment.
            header = header if rows else _as_header(header, text.lstrip("# ").split(separator))
            continue
        numbers = [read_number(cell.strip(), separator) for cell in cells]
        if not rows and line <= HEADER_WITHIN and _is_heading(cells, numbers):
            header = _as_header(header, cells)
            continue
        place = f"{path}, line {line} (row {len(rows)}, from 0)"
        if rows and len(cells) != (width := len(rows[0])):
            raise UsageError(f"{place}: it has {len(cells)} cells, and the first row {width}.")
        if not math.isfinite(sum(numbers)):
            cell = next(c for c, n in zip(cells, numbers, strict=True) if not math.isfinite(n))
            raise UsageError(f"{place}: {cell!r} is not a finite number.")
        may_be_header = not rows and len(cells) > 1 and "." in last
        if may_be_header and cells == list(map(str, range(len(cells)))):
            raise UsageError(
                f"{place}: this may be a header, as pandas writes it, or a row. "
                "Delete the line, or write its numbers with decimal points."
            )
        rows.append(numbers)
    matrix = np.array(rows).reshape(len(rows), len(rows[0]) if rows else 0)
    if (separator, len(header), matrix.shape[1]) == (",", 1, 2) and not (matrix % 1).any():
        raise UsageError(
            f"{path} has one name above rows such as {last}, which may be one number or two. "
            "Write decimal points, or name both columns."
        )
    names = [name.strip().casefold().replace("_", " ") for name in header[: matrix.shape[1]]]
    # A header is longer than its rows where last columns are empty, and a title's words may be too.
    may_be_title = separator == " " and len(header) != len(names)
    is_header = len(names) == matrix.shape[1] > 1 and not may_be_title
    ids = [n for n, name in enumerate(names) if name in _ID_NAMES and (name or not n)]
    return _by_id(path, matrix, ids) if is_header and ids else matrix


def _as_header(before: list[str], cells: list[str]) -> list[str]:
    return cells if len(cells) >= len(before) else before


def _is_heading(cells: list[str], numbers: list[float]) -> bool:
    """A title, names or units. pandas names columns 0, 1, … after a blank for its index."""
    if cells == ["", *map(str, range(len(cells) - 1))]:
        return True
    return all(map(math.isnan, numbers)) and _MISSING.isdisjoint(map(str.casefold, cells))


def _by_id(path: Path, matrix: np.ndarray, ids: list[int]) -> np.ndarray:
    """The last of several id columns counts, as those before it are row numbers of pandas."""
    ordered = matrix[matrix[:, ids[-1]].argsort()]
    for row in np.flatnonzero(np.diff(ordered[:, ids[-1]]) != 1)[:1]:
        before, after = ordered[row : row + 2, ids[-1]]
        raise UsageError(
            f"{path} should have each id once, in a row, but {after:g} follows {before:g}."
        )
    return np.delete(ordered, ids, axis=1)
