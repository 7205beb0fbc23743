"""The thread in which a `trimtab.Agent` learns and saves, beside a control loop."""

import gc
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

SWITCH_SECONDS, IDLE_SECONDS = 1e-4, 0.005


@contextmanager
def yielding() -> Iterator[None]:
    """Have Python change threads soon. It would let this one hold up another for 5 ms at a time."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, SWITCH_SECONDS))
    try:
        yield
    finally:
        if before > 2 * SWITCH_SECONDS:
            sys.setswitchinterval(before)


class Background:
    """Calls `learn` again and again, and does the jobs that it is given in between."""

    def __init__(self, learn: Callable[[float], object]) -> None:
        self._learn = weakref.WeakMethod(learn)  # The thread ends with its agent.
        self._jobs: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="trimtab learning", daemon=True)
        # A collection that goes through all of JAX's objects holds every thread up for 0.1 s.
        gc.freeze()
        self._thread.start()
        # A daemon is killed at exit, in the middle of a save or of XLA's work.
        self._finalizer = weakref.finalize(learn.__self__, self._stop)  # type: ignore[attr-defined]

    def submit(self, job: Callable[[], None]) -> Future[None]:
        self._jobs.put((job, future := Future[None]()))
        return future

    def close(self) -> None:
        """Finish the jobs, end the thread, and raise the first error that it met."""
        self._finalizer()
        if self._error:
            raise self._error

    def _stop(self) -> None:
        self._jobs.put(None)
        gc.unfreeze()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        is_learning = True
        with yielding():
            while True:
                with suppress(Empty):
                    if (job := self._jobs.get(timeout=IDLE_SECONDS)) is None:
                        return
                    self._do(*job)
                    continue
                try:
                    if is_learning and (learn := self._learn()):
                        learn(0.05)
                except Exception as error:
                    is_learning = False
                    self._note(error, "has stopped learning, and acts as it last did")
                learn = None

    def _do(self, job: Callable[[], None], future: Future[None]) -> None:
        try:
            job()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)
            self._note(error, "was not saved")

    def _note(self, error: Exception, outcome: str) -> None:
        self._error = self._error or error
        warnings.warn(f"The agent {outcome}: {error}", stacklevel=1)
