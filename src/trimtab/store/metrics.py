"""Writes and reads metrics.csv, which has empty cells where nothing was measured.

A callback's own columns are added to the header when they first appear. Byte offsets into the file
leave out those names, so that an offset stored in a checkpoint stays right.
"""

import csv
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from trimtab.core.errors import RunError
from trimtab.core.files import write_atomically, writing

OWN = "own."


class MetricsFile:
    def __init__(self, path: Path, columns: list[str], keep_bytes: int) -> None:
        """Open the file and cut it to `keep_bytes`, as rows after the checkpoint are made again."""
        self._path = path
        self._file = self._opened()
        with writing(path), path.open("rb") as file:  # A file that was cut may end in mid-row.
            self._own = _own_part(file.readline()) if keep_bytes else b""
            file.seek(0)
            self._file.truncate(file.read(keep_bytes + len(self._own)).rfind(b"\n") + 1)
        self._columns = columns + self._own.decode().split(",")[1:]
        if not path.stat().st_size:
            self._own, self._columns = b"", columns
            csv.writer(self._file, lineterminator="\n").writerow(columns)
            self._file.flush()

    def write(self, row: Mapping[str, float]) -> None:
        if new := [name for name in row if name.startswith(OWN) and name not in self._columns]:
            self._widen(new)
        cells = {k: v if isinstance(v, int) else f"{v:.9g}" for k, v in row.items()}
        with writing(self._path):
            csv.DictWriter(self._file, self._columns, lineterminator="\n").writerow(cells)
            self._file.flush()

    def commit(self) -> int:
        """Flush the file to disk, and return its size as an offset for `keep_bytes`."""
        with writing(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size - len(self._own)

    def close(self) -> None:
        self._file.close()

    def _opened(self) -> TextIO:
        """Open the file. It stays open, so that on Windows no other program can lock it."""
        with writing(self._path):
            return self._path.open("a", newline="", encoding="utf-8")

    def _widen(self, names: list[str]) -> None:
        added = "".join(f",{name}" for name in names).encode()
        self._file.close()
        content = self._path.read_bytes().replace(b"\n", added + b"\n", 1)
        try:
            write_atomically(self._path, content)
        except RunError as error:
            # On Windows, a file that Excel has open for reading can be written but not replaced.
            if not isinstance(error.__cause__, PermissionError):
                raise
            with writing(self._path), self._path.open("r+b") as file:
                file.write(content)
        self._file = self._opened()
        self._own, self._columns = self._own + added, self._columns + names


def _own_part(header: bytes) -> bytes:
    _, mark, rest = header.rstrip().partition(f",{OWN}".encode())
    return mark + rest


def read_rows(
    path: Path, offset: int = 0, until: float = math.inf
) -> tuple[list[dict[str, float]], int]:
    """Return the complete rows from byte `offset` up to step `until`, and the next offset."""
    rows = []
    with path.open("rb") as file:
        header = file.readline()
        names, own = next(csv.reader([header.decode()]), []), len(_own_part(header))
        offset = file.seek(max(offset + own, file.tell())) - own
        for line in file:
            cells = zip(names, line.decode().rstrip().split(","), strict=False)
            if not line.endswith(b"\n"):  # The run is still writing this row.
                break
            if (row := {name: float(cell) for name, cell in cells if cell})["step"] > until:
                break
            rows.append(row)
            offset += len(line)
    return rows, offset
