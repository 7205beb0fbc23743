"""How a run is watched and stopped from outside: callbacks and signals."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from trimtab.core.errors import Interrupted
from trimtab.training.display import Display

SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


@dataclass(frozen=True)
class Event:
    """What a callback is called with."""

    kind: Literal["step", "episode", "evaluation"]
    seed: int
    step: int
    data: dict[str, Any]
    stop: Callable[[], None] = field(repr=False)
    """Call it to end the run, which is then evaluated and saved, and can be continued."""


Callback = Callable[[Event], object]


class Interruption:
    """A signal that has come, and waits for a point where the run can be saved."""

    def __init__(self) -> None:
        self.signal: int | None = None

    def check(self) -> None:
        if self.signal is not None:
            raise Interrupted(self.signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _frame: object) -> None:
            if self.signal is not None and number == signal.SIGINT:
                raise KeyboardInterrupt  # The second Ctrl-C does not wait.
            self.signal = number

        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


@dataclass(frozen=True)
class Audience:
    """Who is told of a run, and who may stop it."""

    display: Display
    callback: Callback | None
    interruption: Interruption
    began: float
    names_seeds: bool = False
