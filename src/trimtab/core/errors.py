"""Errors whose message is written for the user."""


class TrimtabError(Exception):
    """Base of the errors below."""


class UsageError(TrimtabError, ValueError):
    """A mistake in the call, the config or the environment."""


class RunError(TrimtabError, RuntimeError):
    """A failure while running."""


class SimulatorError(RunError):
    """A simulator raised, died or hung. What was learned before is sound, and is saved."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal
