"""Trains several runs at once in child processes, for a job's seeds or for a sweep."""

import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from trimtab.config.request import Config
from trimtab.core.children import Channel, Child, Closed
from trimtab.core.errors import Interrupted, RunError, TrimtabError, UsageError
from trimtab.core.references import blame
from trimtab.monitor.callbacks import Callbacks
from trimtab.monitor.interruption import Interruption
from trimtab.monitor.progress import Display, Progress

Launcher = Callable[[Config, Callbacks], object]
T = TypeVar("T")


class RunPool(ThreadPoolExecutor):
    """Threads that each supervise one run at a time. Setting `stop` has the runs save and end."""

    def __init__(self, slots: int, interruption: Interruption) -> None:
        super().__init__(slots)
        self.stop, self._interruption = threading.Event(), interruption

    def first_done(self, futures: Iterable[Future[T]]) -> set[Future[T]]:
        while True:
            done = wait(futures, 0.1, FIRST_COMPLETED).done
            self._interruption.check()
            if done:
                return done

    def results(self, futures: list[Future[T]]) -> list[T]:
        waiting = set(futures)
        while waiting:
            waiting -= self.first_done(waiting)
        return [future.result() for future in futures]

    def close(self) -> None:
        self.stop.set()
        self.shutdown(cancel_futures=True)


def variables(threads: int, on_cpu: bool) -> dict[str, str]:
    """Return the environment variables that set a child's thread count and platform."""
    counts = dict.fromkeys(("PJRT_NPROC", "OMP_NUM_THREADS"), str(threads))
    return counts | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})


def supervise(
    launch: Launcher,
    config: Callable[[], Config],
    environment: dict[str, str],
    display: Display,
    should_stop: Callable[[], bool],
    seed: int = 0,
) -> TrimtabError | Interrupted | None:
    """Train in a child process until it ends, or has saved and stopped. Return any error."""
    if should_stop():
        return Interrupted(signal.SIGTERM)
    try:
        child = Child(partial(_work, launch, config), environment)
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


def _work(launch: Launcher, config: Callable[[], Config], channel: Channel) -> None:
    interruption = Interruption()

    def wait_for_stop() -> None:
        channel.receive()
        interruption.signal = signal.SIGTERM

    threading.Thread(target=wait_for_stop, daemon=True).start()
    began = time.perf_counter()
    callbacks = Callbacks(_Relay(channel), None, interruption, began, names_seeds=True)
    try:
        channel.send(attempt(launch, config(), callbacks))
    except Interrupted as interrupted:
        channel.send(interrupted)
