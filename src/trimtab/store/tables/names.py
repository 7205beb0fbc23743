"""Names of columns, whatever their case, accents, spacing or unit."""

import re
import unicodedata


def words(name: str) -> str:
    """`movieId` and `Movie_ID (#)` are both `movie id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _less_unit(name))
    return " ".join(re.findall(r"[^\W_]+", _folded(spaced)))


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", _folded(name))


def without_unit(name: str) -> str:
    return plain(_less_unit(name))


def _less_unit(name: str) -> str:
    return re.sub(r"\s*[(\[](?!\d+[)\]])[^()\[\]]*[)\]]\s*$", "", name)


def _folded(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
