"""Handles signals, and saves a run whose simulator or callback hangs.

The main thread holds a lock except while it is in the user's code. The run's state is consistent
there, so a watchdog thread that gets the lock may save it.
"""

import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from trimtab.core.children import SIGNALS, ignore
from trimtab.core.errors import Interrupted

T = TypeVar("T")

PATIENCE_SECONDS = 5.0
"""How long the user's code may take to return after a signal, and again after being interrupted."""
STUCK_SECONDS = 60.0
"""After this long in one call to the user's code, the run is saved in case it has to be killed."""
_ALWAYS = (signal.SIGINT, signal.SIGTERM)


def _block_signals() -> None:
    _masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS))


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop())


def _disown_signals() -> None:
    """Reset the signals in a simulator's forked child, so that its own do not stop the run."""
    handlers = {number: getattr(signal.getsignal(number), "__self__", None) for number in SIGNALS}
    for number in (n for n, owner in handlers.items() if isinstance(owner, Interruption)):
        signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    _unblock_signals()


_masks: list[Any] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_disown_signals
    )


class Interruption:
    """Holds back a signal until the run reaches a point where it can be saved."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.is_sound = False
        """Whether the exception in flight left the run in a state that can be saved."""
        self.rescue: Callable[[bool], None] | None = None
        """The watchdog calls this to save the run. Passing True also closes the run."""
        self._lock, self._calls, self._noted = threading.Lock(), 0, 0
        self._lock.acquire()
        self._is_listening = False

    def check(self) -> None:
        if self.signal is not None:
            self.is_sound = True
            raise Interrupted(self.signal)

    def outside(self, call: Callable[..., T], *arguments: Any) -> T:
        """Call the user's code with the lock released, so the watchdog can save if it hangs."""
        self._calls += 1
        self.is_sound = True
        self._lock.release()
        try:
            result = call(*arguments)
        finally:
            self._lock.acquire()
        self.is_sound = False
        return result

    @contextmanager
    def listening(self) -> Iterator[None]:
        if self._is_listening:
            yield
            return
        with ExitStack() as stack:
            ear, mouth = map(stack.enter_context, socket.socketpair())
            mouth.setblocking(False)
            if threading.current_thread() is threading.main_thread():
                for number in SIGNALS:
                    # Other signals may be handled by the host, or ignored as under nohup.
                    if number in _ALWAYS or signal.getsignal(number) in (signal.SIG_DFL, ignore):
                        before = signal.signal(number, self._note)
                        stack.callback(signal.signal, number, before or signal.SIG_DFL)
                # Python's handlers wait while C code runs, but this socket is written at once.
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(mouth.fileno()))
            watchdog = threading.Thread(target=self._watch, args=(ear,), daemon=True)
            watchdog.start()
            stack.callback(watchdog.join)
            stack.callback(mouth.shutdown, socket.SHUT_WR)
            self._is_listening = True
            stack.callback(setattr, self, "_is_listening", False)
            yield

    def _note(self, number: int, _frame: object) -> None:
        self._noted += 1
        self.signal = self.signal or number
        # A second signal breaks into the user's code. Only a third breaks into a save.
        if self._noted > (2 if self._lock.locked() else 1):
            raise Interrupted(self.signal)

    def _watch(self, ear: socket.socket) -> None:
        heard, calls, since = 0, -1, time.monotonic()
        asked = forced = saved = None
        while True:
            if select.select([ear], [], [], 0.2)[0]:
                if not (numbers := ear.recv(64)):
                    return
                for number in (n for n in numbers if signal.getsignal(n) == self._note):
                    heard, self.signal = heard + 1, self.signal or number
            now = time.monotonic()
            if self._calls != calls or self._lock.locked():
                calls, since, forced = self._calls, now, None
            asked = asked or (now if self.signal else None)
            patience = 0.5 if heard > 1 else PATIENCE_SECONDS
            if asked and not forced and now - max(asked, since) > patience:
                forced, heard = now, heard - 1
                self._break_in()
            elif forced and now - forced > PATIENCE_SECONDS:
                # A single Ctrl-C only saves, as exiting would kill a notebook's kernel.
                is_final = self.signal != signal.SIGINT or heard > 1
                if is_final or saved != calls:
                    saved = self._save(is_final)
            elif now - since > STUCK_SECONDS and saved != calls:
                saved = self._save(False)
            if heard > 2 and asked and now - asked > 3 * PATIENCE_SECONDS:  # An update is hanging.
                os._exit(128 + (self.signal or 0))

    def _break_in(self) -> None:
        self._noted = 1
        number = self.signal if signal.getsignal(self.signal or 0) == self._note else None
        if number and hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        elif number:
            signal.raise_signal(number)

    def _save(self, is_final: bool) -> int | None:
        """Save the run if it is in the user's code. Return that call's number, else None."""
        if not self._lock.acquire(blocking=False):
            return None
        with suppress(Exception):  # The main thread will meet the same failure and report it.
            if self.rescue:
                self.rescue(is_final)
        if is_final:
            os._exit(128 + (self.signal or 0))
        calls = self._calls
        self._lock.release()
        return calls
