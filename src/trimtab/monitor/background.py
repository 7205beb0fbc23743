"""Runs trackers, videos and the window in child processes, so a hang or crash spares the run."""

import itertools
import queue
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.config.settings import Watching
from trimtab.core.children import Channel, Child, Closed
from trimtab.core.errors import TrimtabError
from trimtab.core.references import blame
from trimtab.envs.source import Source
from trimtab.monitor import video
from trimtab.policy.team import AnyPolicy
from trimtab.store.trackers import TRACKERS, Mirror, Subject

PATIENCE_SECONDS = 120.0
"""How long a logger may take to finish after the run ends. After a signal it gets a tenth."""
REFRESH_SECONDS = 2.0
VIDEO_STEPS = 2_000


class BackgroundLoggers:
    def __init__(self, watching: Watching, source: Source, folder: Path) -> None:
        self._watching, self._source, self._folder = watching, source, folder.absolute()
        self._children: dict[str, Child] = {}
        self._watch_from, self._refreshed = watching.watch_from, 0.0

    def begin(self, say: Callable[[str], None]) -> None:
        """Start the loggers. Call this after metrics.csv has been cut back to the checkpoint."""
        self._say, watching, source = say, self._watching, self._source
        subject = Subject(self._folder, watching.project)
        for name in dict.fromkeys(watching.track):
            self._start(name, partial(_mirror, name, subject))
        if watching.video != "none":
            record = partial(_record, source.for_child(), subject.folder, watching.video)
            self._start("video", record)

    def logged(self, step: int, policy: Callable[[], AnyPolicy] | None) -> None:
        """Tell the loggers of a new row of metrics. Pass `policy` if it has an evaluation."""
        evaluated = policy() if policy and self._children else None
        weights = evaluated.weights if evaluated and self._watching.histograms else {}
        histograms = {f"weights/{k}": np.histogram(w.astype(float), 32) for k, w in weights.items()}
        for name, child in self._children.items():
            if name in TRACKERS:
                child.channel.send((step, histograms))
            elif name == "video" and evaluated:
                child.channel.send(evaluated)
        self._hear()

    def show(self, step: int, policy: Callable[[], AnyPolicy]) -> None:
        if self._watch_from is not None and step >= self._watch_from:
            self._watch_from = None
            self._start("window", partial(_project, self._source.for_child()))
        if "window" in self._children and time.monotonic() - self._refreshed > REFRESH_SECONDS:
            self._refreshed = time.monotonic()
            self._children["window"].channel.send(policy())

    def close(self, status: str) -> None:
        if window := self._children.pop("window", None):
            window.stop(patience=0)
        for child in self._children.values():
            child.channel.send(status)
        deadline = time.monotonic() + PATIENCE_SECONDS / (10 if status == "interrupted" else 1)
        while self._children and time.monotonic() < deadline:
            time.sleep(0.02)
            self._hear()
        for name in list(self._children):
            self._dismiss(name, "it did not finish in time")

    def abandon(self) -> None:
        while self._children:
            self._children.popitem()[1].stop(patience=0)

    def _start(self, name: str, work: Callable[[Channel], None]) -> None:
        try:
            self._children[name] = Child(partial(_guarded, work))
        except Exception as error:
            self._say(f"Warning: {name} is off, as it could not start: {blame(error)}")

    def _hear(self) -> None:
        for name, child in list(self._children.items()):
            try:
                message = child.channel.receive(timeout=0)
            except queue.Empty:
                continue
            self._dismiss(name, f"it {child.cause_of_death()}" if message is Closed else message)

    def _dismiss(self, name: str, failure: str | None) -> None:
        self._children.pop(name).stop(patience=0 if failure else 3)
        if failure:
            self._say(f"Warning: {name} is off, and the run is not affected: {failure}")


def _guarded(work: Callable[[Channel], None], channel: Channel) -> None:
    try:
        work(channel)
    except Exception as error:
        channel.send(str(error) if isinstance(error, TrimtabError) else blame(error))
    else:
        channel.send(None)


def _mirror(name: str, subject: Subject, channel: Channel) -> None:
    mirror = Mirror(name, subject)
    while isinstance(message := channel.receive(), tuple):
        step, histograms = message
        if mirror.catch_up(step) and histograms:
            mirror.tracker.log_histograms(step, histograms)
    mirror.close("interrupted" if message is Closed else message)


def _record(source: Callable[[], Source], folder: Path, kind: str, channel: Channel) -> None:
    with closing(video.VideoRecorder(source())) as recorder:
        while isinstance(policy := channel.receive(), AnyPolicy):
            path = folder / "videos" / f"step-{policy.about['step']}.{kind}"
            with recorder.screen(path) as screen:
                recorder.play(policy, [0], VIDEO_STEPS, screen)


def _project(source: Callable[[], Source], channel: Channel) -> None:
    recorder = video.VideoRecorder(source())
    policy: Any = channel.receive()
    with suppress(KeyboardInterrupt), recorder.screen(None) as screen:
        for seed in itertools.count():
            recorder.play(policy := channel.newest(policy), [seed], VIDEO_STEPS, screen)
