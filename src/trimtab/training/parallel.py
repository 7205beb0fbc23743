"""A run in a process of its own."""

import queue
import signal
import threading
import time
from collections.abc import Callable

from trimtab.config.request import Config
from trimtab.core.children import Channel, Child, Closed
from trimtab.core.errors import Interrupted, RunError, TrimtabError, UsageError
from trimtab.core.references import blame
from trimtab.monitor.callbacks import Callbacks
from trimtab.monitor.progress import Display, Progress
from trimtab.monitor.signals import Interruption

Launcher = Callable[[Config, Callbacks], object]


def variables(threads: int, on_cpu: bool) -> dict[str, str]:
    """The environment for such a process."""
    counts = dict.fromkeys(("PJRT_NPROC", "OMP_NUM_THREADS"), str(threads))
    return counts | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})


def supervise(
    job: Callable[[Channel], None],
    environment: dict[str, str],
    display: Display,
    should_stop: Callable[[], bool],
    seed: int = 0,
) -> TrimtabError | Interrupted | None:
    """Runs a `work` to its end, or until it has saved and stopped. Returns what went wrong."""
    if should_stop():
        return Interrupted(signal.SIGTERM)
    try:
        child = Child(job, environment)
    except Exception as error:
        return UsageError(f"The job cannot be sent to another process: {blame(error)}")
    try:
        while True:
            if should_stop():
                child.channel.send("stop")
            try:
                message = child.channel.receive(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(message, str):
                display.say(message)
            elif isinstance(message, Progress):
                display.progress(seed, message)
            elif message is Closed:
                return RunError(f"A run's process {child.cause_of_death()}.")
            else:
                return message
    finally:
        child.stop()


def attempt(launch: Launcher, config: Config, callbacks: Callbacks) -> TrimtabError | None:
    try:
        launch(config, callbacks)
    except TrimtabError as error:
        return error
    return None


class _Relay(Display):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sent = 0.0

    def say(self, text: str) -> None:
        self._channel.send(text)

    def progress(self, seed: int, progress: Progress) -> None:
        if progress.share == 1 or time.monotonic() - self._sent > 0.2:
            self._sent = time.monotonic()
            self._channel.send(progress)


def work(launch: Launcher, config: Callable[[], Config], channel: Channel) -> None:
    interruption = Interruption()

    def wait_for_stop() -> None:
        channel.receive()
        interruption.signal = signal.SIGTERM

    threading.Thread(target=wait_for_stop, daemon=True).start()
    callbacks = Callbacks(
        _Relay(channel), None, interruption, time.perf_counter(), names_seeds=True
    )
    try:
        channel.send(attempt(launch, config(), callbacks))
    except Interrupted as interrupted:
        channel.send(interrupted)
