"""Normalizes the names of columns, to match them whatever their case, accents, spacing or unit."""

import re
import unicodedata

from trimtab.spaces.stated import name_and_unit


def words(name: str) -> str:
    """Spell a name as lowercase words: `movieId` and `Movie_ID (#)` both give `movie id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name_and_unit(name)[0])
    return " ".join(re.findall(r"[^\W_]+", _folded(spaced)))


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", _folded(name))


def without_unit(name: str) -> str:
    return plain(name_and_unit(name)[0])


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names if len(names) <= most else [*names[: most - 2], "…", names[-1]])


def _folded(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
