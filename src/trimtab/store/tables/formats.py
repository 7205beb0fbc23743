"""Opens a table in whichever kind of file it is: text, a workbook, Parquet or NumPy's arrays."""

import re
import zipfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import charset_normalizer
import polars as pl
import python_calamine

from trimtab.core.errors import UsageError
from trimtab.core.files import reading
from trimtab.store.tables.arrays import npz_sheet, parquet_sheet
from trimtab.store.tables.sheet import Hints, Sheet, find_sheet

MOST_BYTES = 2**32
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""The first encoding that fits is used. Nearly any bytes fit the last."""
_OTHER_KINDS = {
    b"\x1f\x8b": "compressed",
    b"MATLAB ": "a MATLAB file",
    b"\x89HDF": "an HDF5 file",
    b"TDSm": "a TDMS file",
    b"\x93NUMPY": "one array, with no names for its columns",
}
_WAY_OUT = "Save it as CSV, .xlsx or Parquet."


def open_sheet(path: Path, hints: Hints) -> Sheet:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is over the limit of {MOST_BYTES >> 30} GB for a table.")
    with reading(path), path.open("rb") as file:
        start = file.read(8)
    for kind in (kind for sign, kind in _OTHER_KINDS.items() if start.startswith(sign)):
        raise UsageError(f"{path} is {kind}. {_WAY_OUT}")
    try:
        if start.startswith(b"PAR1"):
            return parquet_sheet(path)
        if start.startswith(b"PK\x03") and path.suffix.lower() == ".npz":
            return npz_sheet(path, hints)
        if start.startswith((b"PK\x03", b"\xd0\xcf\x11\xe0")):
            return _from_workbook(path, hints)
        return find_sheet(path, _as_utf8(path), hints)
    except (pl.exceptions.PolarsError, python_calamine.CalamineError, zipfile.BadZipFile) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"{path} does not read as a table ({cause}). {_WAY_OUT}") from None


def _as_utf8(path: Path) -> bytes:
    fitting = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=100)
    text = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if text is None:
        raise UsageError(f"{path} is no text in UTF-8, UTF-16 or Windows-1252. {_WAY_OUT}")
    return str(text).replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").encode()


def _from_workbook(path: Path, hints: Hints) -> Sheet:
    with path.open("rb") as file:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    opened = map(book.get_sheet_by_name, book.sheet_names)
    sheets = {each.name: each.to_python(skip_empty_area=False) for each in opened}
    tables = {
        name: rows
        for name, rows in sheets.items()
        if sum(any(isinstance(cell, float | int) for cell in row) for row in rows) > 1
    } or {name: rows for name, rows in sheets.items() if rows}
    if not tables:
        raise UsageError(f"{path} is empty.")
    if len(tables) > 1:
        raise UsageError(
            f"{path} has {len(tables)} sheets with a table ({', '.join(tables)}). "
            "Save each that you need in a file of its own."
        )
    ((name, rows),) = tables.items()
    margin = min(next((n for n, cell in enumerate(row) if cell != ""), len(row)) for row in rows)
    text = "\n".join("\t".join(map(_as_cell, row[margin:])) for row in rows)
    sheet = find_sheet(path, text.encode(), hints, "\t")
    has_points = any(isinstance(cell, float) and cell % 1 for row in rows for cell in row)
    notes = [f"sheet {name}", *sheet.notes]
    return replace(sheet, separator=None if has_points else "\t", notes=notes)


def _as_cell(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, timedelta):  # str() would write "1 day, 2:00:00".
        return f"{value // timedelta(milliseconds=1)} ms"
    return re.sub(r'[\t\r\n"]', " ", str(value))
