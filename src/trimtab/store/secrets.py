"""Keeps credentials in a run's config out of everything else that is written."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trimtab.core.errors import UsageError
from trimtab.store.trees import map_strings

MASK = "***"
_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|token(?![a-z])"
    r"|(api|access|account|private|licen[cs]e|ssh|auth|subscription|app|signing|encryption)_?key"
    r"|(^|_)(pwd|auth|authorization|bearer|cookies?|signature|jwt)(?![a-z])"
    r"|(^|_)(pass|pw|pin|sig)\d*$|^key$"
)
_IN_TEXT = re.compile(
    r"(?<=://)(?:[^\s/:@]*:(?!\d+/)(?P<password>\S*)|(?P<user>[^\s/:@]+))@"
    r"|\b(?:Bearer|Basic) (?P<header>[\w.~+/=-]{8,})"
    r"""|(?P<name>[\w-]{1,64})(?: ?= ?|['"]: ?)(?:(['"])(?P<quoted>.*?)\5|(?P<value>[^\s&;'"]+))"""
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+@")
_NUMBERED = re.compile(r"\*\*\*(\d+)\*\*\*")


def masked(settings: Any) -> Any:
    """Return the settings, nested or dotted, with each credential masked."""
    return _replaced(settings, lambda secret: MASK)


def scrubbed(text: str, settings: Mapping[str, Any]) -> str:
    """Mask the settings' credentials and any URL's password in free text, such as an error."""
    found = {form for x in map(str, secrets_in(settings)) for form in (x, repr(x)[1:-1])}
    for secret in sorted(found, key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) > 3 else text
    return _URL_PASSWORD.sub(rf"\1{MASK}@", text)


def secrets_in(settings: Any) -> list[str | int]:
    """Return the credentials in the settings, in order and with repeats."""
    found: list[str | int] = []

    def note(secret: str | int) -> str:
        found.append(secret)
        return MASK

    _replaced(settings, note)
    return found


def numbered(settings: Any, known: Sequence[str | int]) -> Any:
    """Replace each credential in the settings by its index in `known`."""
    return _replaced(settings, lambda secret: f"{MASK}{known.index(secret)}{MASK}")


def unnumbered(value: Any, known: Sequence[str | int]) -> Any:
    """Put back the credentials that `numbered` replaced."""

    def secret(match: re.Match[str]) -> str | int:
        if int(match[1]) >= len(known):
            raise UsageError("config.toml lacks the credentials of set_env. Put that line back.")
        return known[int(match[1])]

    def restored(text: str) -> str | int:
        whole = _NUMBERED.fullmatch(text)  # A whole value keeps its type, as a PIN is an int.
        return secret(whole) if whole else _NUMBERED.sub(lambda match: str(secret(match)), text)

    return map_strings(value, restored)


def _replaced(value: Any, replace: Callable[[str | int], str], is_secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {k: _replaced(v, replace, is_secret or _is_secret(k)) for k, v in value.items()}
    if isinstance(value, list | tuple):  # In a command line, a secret may follow its flag.
        is_flag = [False, *(str(item).startswith("-") and _is_secret(item) for item in value)]
        return [_replaced(item, replace, is_secret or is_flag[n]) for n, item in enumerate(value)]
    # A small number is a parameter, such as the pin of a board.
    if is_secret and (isinstance(value, str) or (type(value) is int and value > 999)):
        return replace(value)

    def within(match: re.Match[str]) -> str:
        if not (part := match["password"] or match["user"] or match["header"]):
            part = match["quoted"] or match["value"] or ""
            if not _is_secret(match["name"] or ""):  # Its value may be a URL in turn.
                return _replaced(part, replace).join(match[0].rsplit(part, 1)) if part else match[0]
        return replace(part).join(match[0].rsplit(part, 1)) if part else match[0]

    return _IN_TEXT.sub(within, value) if isinstance(value, str) else value


def _is_secret(name: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(name)).lower().split(".")
    return any(map(_NAME.search, words))
