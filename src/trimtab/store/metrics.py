"""metrics.csv: a row for each log point, with empty cells where nothing was measured."""

import csv
import math
import os
from collections.abc import Mapping
from pathlib import Path

from trimtab.store.files import writing


class MetricsFile:
    def __init__(self, path: Path, columns: list[str], keep_bytes: int) -> None:
        """Drops what follows `keep_bytes`: rows after the checkpoint are about to be made again."""
        self._path = path
        self._file = path.open("a", newline="", encoding="utf-8")
        with writing(path), path.open("rb") as file:  # A file that was cut may end in mid-row.
            self._file.truncate(file.read(keep_bytes).rfind(b"\n") + 1)
        self._writer = csv.DictWriter(self._file, columns, lineterminator="\n")
        if not path.stat().st_size:
            self._writer.writeheader()
            self._file.flush()

    def write(self, row: Mapping[str, float]) -> None:
        cells = {k: v if isinstance(v, int) else f"{v:.9g}" for k, v in row.items()}
        with writing(self._path):
            self._writer.writerow(cells)
            self._file.flush()

    def commit(self) -> int:
        """The size of the file, once it is on disk."""
        with writing(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()


def read_rows(
    path: Path, offset: int = 0, until: float = math.inf
) -> tuple[list[dict[str, float]], int]:
    """The whole rows from a byte on, up to that step, and the byte after them."""
    rows = []
    with path.open("rb") as file:
        names = next(csv.reader([file.readline().decode()]), [])
        offset = file.seek(max(offset, file.tell()))
        for line in file:
            cells = zip(names, line.decode().rstrip().split(","), strict=False)
            if not line.endswith(b"\n"):  # It is being written.
                break
            if (row := {name: float(cell) for name, cell in cells if cell})["step"] > until:
                break
            rows.append(row)
            offset += len(line)
    return rows, offset
