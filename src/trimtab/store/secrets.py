"""Keeps credentials in a run's config out of everything else that is written."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "***"
_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|(api|access|private|licen[cs]e|auth)key|token$"
    r"|(^|_)(pass|pwd|pw|pin|token|auth|authorization|bearer|cookies?|signature|sig|jwt)(_|$)"
    r"|(^|(api|access|account|private|licen[cs]e|ssh|auth|subscription|app|signing|encryption)_)key$"
)
_IN_TEXT = re.compile(
    r"(?<=://)(?:[^\s/:@]*:(?P<password>[^\s]*)|(?P<user>[^\s/:@]+))@"
    r"|\b(?:Bearer|Basic) (?P<header>[\w.~+/=-]{8,})"
    r"|(?P<name>[\w-]{1,64})=(?P<value>[^\s&;'\"]+)"
)


def masked(value: Any, is_secret: bool = False) -> Any:
    """Settings, nested or dotted, with each credential replaced."""
    if isinstance(value, Mapping):
        return {k: masked(v, is_secret or _is_secret(str(k))) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, is_secret) for item in value]
    if is_secret and not isinstance(value, bool | float):
        return MASK
    return _IN_TEXT.sub(_without_secret, value) if isinstance(value, str) else value


def scrubbed(text: str, settings: Mapping[str, Any]) -> str:
    """Free text, such as a simulator's error, without the credentials of these settings."""
    for secret in sorted(set(_secrets(settings)), key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) > 3 else text
    return _IN_TEXT.sub(_without_secret, text)


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, is_secret or _is_secret(str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, is_secret)
    elif is_secret and not isinstance(value, bool | float):
        yield str(value)
    elif isinstance(value, str):
        yield from filter(None, map(_secret_in, _IN_TEXT.finditer(value)))


def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower().split(".")
    return any(map(_NAME.search, words))


def _secret_in(match: re.Match[str]) -> str | None:
    if match["name"]:
        # The value may be a URL in turn.
        inner = _IN_TEXT.search(match["value"])
        return match["value"] if _is_secret(match["name"]) else inner and _secret_in(inner)
    return match["password"] or match["user"] or match["header"]


def _without_secret(match: re.Match[str]) -> str:
    secret = _secret_in(match)
    return MASK.join(match[0].rsplit(secret, 1)) if secret else match[0]
