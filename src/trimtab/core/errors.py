"""Errors whose message is written for the user."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class TrimtabError(Exception):
    """Base of the errors below."""


class UsageError(TrimtabError, ValueError):
    """A mistake in the call, the config or the environment."""


class RunError(TrimtabError, RuntimeError):
    """A failure while running."""


class SimulatorError(RunError):
    """A simulator raised, died or hung. What was learned until then is valid, and is saved."""


class NotFinite(RunError):
    """A simulator gave a NaN or an infinity."""


class EpisodeFailure(SimulatorError):
    """Some simulators raised or gave a NaN. The others finished the step, and all can be reset."""

    causes: dict[int, TrimtabError]
    """The error of each simulator that failed, by its index."""

    @classmethod
    def of(cls, causes: dict[int, TrimtabError]) -> "EpisodeFailure":
        failure = cls(str(first := next(iter(causes.values()))))
        failure.causes, failure.__cause__ = causes, first
        return failure


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a hint that suggests the closest known name, or else lists the first 20."""
    names = list(known)
    for nearest in difflib.get_close_matches(name, names, 1):
        return f" Did you mean {nearest}?"
    return f" There is: {', '.join(names[:20])}." * bool(names)


def require_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f'{purpose} needs the {extra} extra ({error}). In the clone: pip install ".[{extra}]"'
        ) from None
