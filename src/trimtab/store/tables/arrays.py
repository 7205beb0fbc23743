"""Reads tables in Parquet and `.npz`. An unreadable column is an error only if it is used."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from trimtab.core.errors import UsageError
from trimtab.core.files import reading
from trimtab.store.tables import names
from trimtab.store.tables.sheet import Hints, Sheet

MOST_NUMBERS = 10_000
"""The most numbers in a row of an array with several axes. Larger rows are taken for pictures."""


class Unread(NamedTuple):
    name: str
    reason: str


Column = pl.Series | Unread


def parquet_sheet(path: Path) -> Sheet:
    scan, columns = pl.scan_parquet(path, glob=False), list[Column]()
    for index, (name, kind) in enumerate(scan.collect_schema().items()):
        inner = kind
        while isinstance(inner, pl.Array) or (inner is kind and isinstance(inner, pl.List)):
            inner = inner.inner  # type: ignore[assignment]
        is_number = inner.is_numeric() or inner == pl.Boolean
        is_text = isinstance(kind, pl.String | pl.Categorical | pl.Enum | pl.Null)
        if is_number or is_text or kind.is_temporal():
            column = scan.select(pl.nth(index)).collect().to_series()
            columns += _unpacked(column) if kind.is_nested() else [column]
        else:
            columns.append(Unread(name, f"holds {kind}"))
    return _sheet(columns, scan.select(pl.len()).collect().item())


def npz_sheet(path: Path, hints: Hints) -> Sheet:
    columns = list[Column]()
    with reading(path), np.load(path) as arrays:
        for name in arrays:
            try:
                columns += _columns(name, np.asarray(arrays[name]))
            except ValueError as error:  # It holds Python objects, and loading them could run code.
                columns.append(Unread(name, f"is no plain array ({error})"))
    read = [column for column in columns if isinstance(column, pl.Series)]
    wanted = set(map(names.plain, hints.landmarks))
    used = [column for column in read if names.plain(column.name) in wanted]
    if not (lengths := Counter(map(len, used or read))):
        raise UsageError(f"{path} has no arrays with rows.")
    return _sheet(columns, lengths.most_common(1)[0][0])


def _unpacked(column: pl.Series) -> list[Column]:
    """Split a column of lists into a column for each element. Null or empty lists give NaN."""
    if isinstance(column.dtype, pl.Array):
        return _columns(column.name, column.to_numpy())
    lengths = column.list.len().fill_null(0).to_numpy()
    width = int(lengths.max(initial=0))
    if not width or not np.isin(lengths, (0, width)).all():
        return [Unread(column.name, "holds lists of unequal length, or none")]
    numbers = np.full((len(column), width), np.nan)
    full = column.filter(lengths > 0).cast(pl.List(pl.Float64))
    numbers[lengths > 0] = full.list.to_array(width).to_numpy()
    return _columns(column.name, numbers)


def _columns(name: str, array: np.ndarray) -> list[Column]:
    kind, width = array.dtype.kind, math.prod(array.shape[1:])
    if not array.ndim:
        return []
    if kind not in "biufmMSU" or (array.ndim > 2 and width > MOST_NUMBERS):
        return [Unread(name, f"holds {array.dtype} of shape {array.shape}")]
    # Polars takes only some of NumPy's types.
    plain = {"f": "f4" if array.itemsize <= 4 else "f8", "m": "m8[us]", "M": "M8[us]"}
    array = np.char.decode(array, "utf-8", "replace") if kind == "S" else array
    array = array.astype(plain.get(kind, array.dtype.newbyteorder("=")), copy=False)
    if array.ndim == 1:
        return [pl.Series(name, array)]
    flat = array.reshape(len(array), width)
    return [pl.Series(f"{name}_{index}", column) for index, column in enumerate(flat.T)]


def _sheet(columns: list[Column], rows: int) -> Sheet:
    cells, unread, blank = {}, {}, pl.repeat(None, rows, dtype=pl.Float32, eager=True)
    for place, column in enumerate(columns):
        if isinstance(column, Unread):
            unread[place] = column.reason
        elif len(column) != rows:
            unread[place] = f"has {len(column):,} rows, and the other arrays {rows:,}"
        is_blank = place in unread or getattr(column, "dtype", None) == pl.Null
        cells[str(place)] = blank if is_blank else column
    texts = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String).str.strip_chars()
    table = pl.DataFrame(cells).with_columns(texts.fill_null(""))
    return Sheet([column.name for column in columns], table, unread=unread)
