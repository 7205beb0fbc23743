"""What the user sees while a run trains. It all goes to standard error."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from statistics import fmean
from typing import NamedTuple

from trimtab.spaces.observations import figure


class Progress(NamedTuple):
    """How far one seed has come. `share` is the part of its budget that is spent."""

    share: float
    step: int
    latest_return: float | None


class Display:
    """The base class of progress displays. It shows nothing, as `--quiet` asks."""

    def expect(self, seeds: int) -> None:
        """Set the number of seeds that will report progress."""

    def say(self, text: str) -> None: ...

    def progress(self, seed: int, progress: Progress) -> None: ...

    def close(self) -> None: ...


class Lines(Display):
    """Prints a line of progress now and then, for a log file or a pipe."""

    seconds_apart = 10.0

    def __init__(self) -> None:
        self._seeds = 1
        self._first: dict[int, Progress] = {}
        self._latest: dict[int, Progress] = {}
        self._began = self._shown = time.monotonic()

    def expect(self, seeds: int) -> None:
        self._seeds = seeds

    def say(self, text: str) -> None:
        with _unless_gone():
            print(text, file=sys.stderr, flush=True)

    def progress(self, seed: int, progress: Progress) -> None:
        now = time.monotonic()
        if not self._latest:
            self._began = now
        self._first.setdefault(seed, progress)
        self._latest[seed] = progress
        if now - self._shown >= self.seconds_apart:
            self._shown = now
            self._show(*self._summary(now - self._began))

    def _show(self, share: float, text: str) -> None:
        self.say(f"{share:4.0%}  {text}")

    def _summary(self, elapsed: float) -> tuple[float, str]:
        first, latest = self._first.values(), self._latest.values()
        share = sum(progress.share for progress in latest) / self._seeds
        gained = share - sum(progress.share for progress in first) / self._seeds
        steps = sum(progress.step for progress in latest)
        parts = [f"step {steps:,}"]
        if returns := [s.latest_return for s in latest if s.latest_return is not None]:
            parts.append(f"return {figure(fmean(returns), 1)}")
        if gained > 0 and elapsed > 0:
            parts.append(f"{(steps - sum(s.step for s in first)) / elapsed:,.0f} steps/s")
            parts.append(f"{timedelta(seconds=round((1 - share) * elapsed / gained))} left")
        return share, "  ".join(parts)


class Bar(Lines):
    seconds_apart = 0.2

    def __init__(self) -> None:
        from rich import console, progress

        super().__init__()
        self._bar = progress.Progress(
            progress.BarColumn(24),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=1)

    def say(self, text: str) -> None:
        with _unless_gone():
            self._bar.console.out(text, highlight=False)

    def close(self) -> None:
        with _unless_gone():
            self._bar.stop()

    def _show(self, share: float, text: str) -> None:
        with _unless_gone():
            self._bar.start()
            self._bar.update(self._task, completed=share, description=text, refresh=True)


class Shared(Display):
    """Lets several threads use one display."""

    def __init__(self, display: Display) -> None:
        self._display, self._lock = display, threading.Lock()

    def say(self, text: str) -> None:
        with self._lock:
            self._display.say(text)

    def progress(self, seed: int, progress: Progress) -> None:
        with self._lock:
            self._display.progress(seed, progress)


@contextmanager
def _unless_gone() -> Iterator[None]:
    """Ignore a closed terminal or pipe, which must not keep the run from saving."""
    try:
        yield
    except OSError:
        with open(os.devnull, "w") as nowhere, suppress(OSError):
            os.dup2(nowhere.fileno(), sys.stderr.fileno())


def choose_display(quiet: bool) -> Display:
    if quiet:
        return Display()
    return Bar() if sys.stderr.isatty() else Lines()
