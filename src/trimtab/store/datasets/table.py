"""A table of numbers under a header, as spreadsheets and loggers save it."""

import csv
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import SupportsIndex

import charset_normalizer
import numpy as np

from trimtab.core.errors import UsageError

MOST_BYTES = 2**28
HEADER_WITHIN = 100
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is over the limit of {MOST_BYTES >> 20} MB for a table.")
    return str(charset_normalizer.from_path(path).best() or "").splitlines(keepends=True)


def read_number(text: str, separator: str) -> float:
    """NaN for what is no number."""
    text = text.replace("−", "-")
    try:
        # Where commas do not separate cells, they are decimal commas.
        return float(text if separator == "," else text.replace(",", "."))
    except ValueError:
        return _FLAGS.get(text.lower(), math.nan)


class Table:
    def __init__(self, path: Path, landmarks: Sequence[str]) -> None:
        """The header is the first line that names one of the landmarks among other columns."""
        self.path = path
        lines = read_lines(path)
        top, self._separator, self.header = self._find_header(lines, set(map(_plain, landmarks)))
        reader = csv.reader(lines[top + 1 :], delimiter=self._separator, skipinitialspace=True)
        self._rows: list[list[str]] = []
        self._lines: list[int] = []
        width = max(place for place, name in enumerate(self.header) if name.strip()) + 1
        try:
            for cells in reader:
                if not any(map(str.strip, cells)) or cells[0].startswith("#"):
                    continue
                if not self._rows and all(math.isnan(self._number(cell.strip())) for cell in cells):
                    continue  # Units under the header.
                self._rows.append([cell.strip() for cell in cells])
                self._lines.append(top + 1 + reader.line_num)
                if len(cells) < width or any(self._rows[-1][width:]):
                    raise self.error(-1, f"it has {len(cells)} cells, and the header {width}")
        except csv.Error as error:
            raise UsageError(f"{path}, line {top + 1 + reader.line_num}: {error}.") from None

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, names: Sequence[str]) -> int | None:
        """The column with the first of these names, whatever its case, spacing or unit."""
        for spell in (str.strip, _plain, _without_unit):
            for name in names:
                wanted = name.strip() if spell is str.strip else _plain(name)
                found = [place for place, title in enumerate(self.header) if spell(title) == wanted]
                if len(found) > 1:
                    raise UsageError(f"{self.path} has {len(found)} columns that could be {name}.")
                if found:
                    return found[0]
        return None

    def texts(self, column: int) -> list[str]:
        return [cells[column] for cells in self._rows]

    def numbers(self, column: int) -> np.ndarray:
        """NaN marks an empty cell. Anything else must be a finite number, true or false."""
        numbers = np.full(len(self), np.nan)
        for row, text in enumerate(self.texts(column)):
            if text:
                numbers[row] = self._number(text)
                if not abs(numbers[row]) <= np.finfo(np.float32).max:
                    raise self.error(row, f"{self.header[column]} is {text!r}, not a finite number")
        return numbers

    def times(self, column: int) -> np.ndarray:
        """Numbers, h:mm:ss or ISO dates as seconds, and NaN for anything else."""

        def seconds(text: str) -> float:
            with suppress(ValueError):
                if "-" in text[1:] and text[:4].isdecimal():
                    return datetime.fromisoformat(text).timestamp()
            return sum(60**n * self._number(part) for n, part in enumerate(text.split(":")[::-1]))

        return np.array([seconds(text) for text in self.texts(column)])

    def error(self, row: SupportsIndex, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {self._lines[row]}: {problem}.")

    def _number(self, text: str) -> float:
        return read_number(text, self._separator)

    def _find_header(self, lines: list[str], landmarks: set[str]) -> tuple[int, str, list[str]]:
        for top, line in enumerate(lines[:HEADER_WITHIN]):
            for separator in ",;\t|":
                names = next(csv.reader([line[:100_000]], delimiter=separator), [])
                spellings = {spell(name) for name in names for spell in (_plain, _without_unit)}
                if len(names) > 2 and landmarks & spellings:
                    return top, separator, [name.strip() for name in names]
        raise LookupError


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _without_unit(name: str) -> str:
    return _plain(re.sub(r"\s*[(\[](?!\d+[)\]])[^()\[\]]*[)\]]\s*$", "", name))
