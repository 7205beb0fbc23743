"""Child processes that exchange messages with this one over pipes.

Unlike `multiprocessing`, this does not import the user's main script again. So a script needs no
main guard, a notebook's classes travel by value, and a child imports JAX only if it asks to.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import IO, Any

import cloudpickle
import psutil

GRACE_SECONDS = 3.0
SIGNALS = [
    getattr(signal, f"SIG{name}")
    for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM", "BREAK")
    if hasattr(signal, f"SIG{name}")
]
"""The signals that ask a program to end."""


class Closed:
    """The message that says that the other side has gone."""


class Channel:
    def __init__(
        self,
        source: IO[bytes],
        sink: IO[bytes],
        deliver: Callable[[Any], None] | None = None,
        codec: ModuleType = pickle,
    ) -> None:
        self.sink, self._codec = sink, codec
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._deliver = deliver or self._inbox.put
        # Read in a thread, the only portable way to wait on a pipe with a timeout.
        self.listener = threading.Thread(target=self._listen, args=(source,), daemon=True)
        self.listener.start()

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # If the other side has died, `receive` reports it.
            self._codec.dump(message, self.sink)
            self.sink.flush()

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or `Closed`. Raise `queue.Empty` after the timeout."""
        return self._inbox.get(timeout=timeout)

    def newest(self, otherwise: Any) -> Any:
        """Empty the inbox and return its last message, or `otherwise` if there is none."""
        while not self._inbox.empty():
            otherwise = self._inbox.get()
        return otherwise

    def _listen(self, source: IO[bytes]) -> None:
        with source, contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
            while True:
                self._deliver(self._codec.load(source))
        self._deliver(Closed)


class Piped:
    """A subprocess that exchanges messages over its standard input and output."""

    def __init__(
        self,
        command: list[str],
        environment: Mapping[str, str] | None = None,
        deliver: Callable[[Any], None] | None = None,
        codec: ModuleType = pickle,
    ) -> None:
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(environment or {})},
            start_new_session=True,  # Only the parent should receive Ctrl-C.
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # On Windows too.
        )
        assert self.process.stdout is not None
        assert self.process.stdin is not None
        self.channel = Channel(self.process.stdout, self.process.stdin, deliver, codec)

    def cause_of_death(self) -> str:
        self.stop()
        code = self.process.returncode
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    def stop(self, patience: float = GRACE_SECONDS) -> None:
        """Give the child `patience` seconds to finish, then kill it and its descendants."""
        family: list[psutil.Process] = []
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(self.process.pid).children(recursive=True)
        with contextlib.suppress(OSError):
            self.channel.sink.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self.process.kill()
        self.process.wait()


class Child(Piped):
    """A new interpreter that runs `work(channel)`, and exits soon after this process does."""

    def __init__(
        self,
        work: Callable[[Channel], None],
        environment: Mapping[str, str] | None = None,
        deliver: Callable[[Any], None] | None = None,
    ) -> None:
        payload = cloudpickle.dumps(work)
        start = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        super().__init__([sys.executable, "-c", start, *map(str, sys.path)], environment, deliver)
        self.channel.send(payload)


def ignore(*_: object) -> None:
    """Ignore a signal. Unlike SIG_IGN, this handler is not inherited by subprocesses."""


def serve() -> None:
    """Receive a function from the parent and run it. This is the child's entry point."""
    for number in SIGNALS:  # A scheduler signals the whole job; stay up while the parent saves.
        signal.signal(number, ignore)
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # On Windows, importing NumPy hangs while a thread waits on the standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    channel = Channel(source, sink)
    os.dup2(2, 1)  # What the user's code prints must not reach the pipe.

    def leave_with_parent() -> None:
        channel.listener.join()
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    pickle.loads(channel.receive())(channel)
