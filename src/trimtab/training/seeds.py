"""Several seeds of one job. Each is a whole run in its own folder."""

import math
import queue
import signal
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from trimtab.core.children import Channel, Child, Closed
from trimtab.core.cores import allocated_cores
from trimtab.core.errors import Interrupted, RunError, TrimtabError, UsageError
from trimtab.core.references import blame
from trimtab.store.folder import RunFolder
from trimtab.training.config import Config
from trimtab.training.display import Display, Standing
from trimtab.training.events import Audience, Interruption

Launcher = Callable[[Config, Audience], object]


def each(config: Config, folder: RunFolder) -> list[tuple[RunFolder, Config]]:
    """Every seed's folder and settings."""
    run = config.run
    seeds = []
    for seed in range(run.seed, run.seed + (run.seeds or 1)):
        place = RunFolder(folder.path / f"seed-{seed}")
        seeds.append((place, replace(config.changed(seed=seed, seeds=None), out=str(place.path))))
    return seeds


def unfinished(config: Config, folder: RunFolder, resuming: bool) -> list[tuple[RunFolder, Config]]:
    """The seeds to train together, each checked against what its folder holds."""
    seeds = []
    for place, own in each(config, folder):
        if stored := place.stored_config():
            own = own.continuing(stored, place.path, resuming)
            reached = min(place.record().get("steps", 0), stored.get("steps", math.inf))
            if reached > (config.run.steps or math.inf):
                continue  # It was taken further by itself.
        seeds.append((place, own))
    return seeds


def train_apart(
    launch: Launcher, config: Config, folder: RunFolder, audience: Audience, platform: str
) -> list[TrimtabError]:
    """Trains each seed in a process of its own, as many at once as there are cores."""
    waiting = [own for _, own in each(config, folder)]
    audience.display.expect(len(waiting))
    if audience.callback is not None:  # It belongs to this process, so the seeds take turns here.
        mine = replace(audience, names_seeds=True)
        outcomes = [
            _attempt(launch, own, replace(mine, began=time.perf_counter())) for own in waiting
        ]
        return [failure for failure in outcomes if failure is not None]

    cores = allocated_cores()
    at_once = min(len(waiting), max(cores // max(config.given["workers"], 1), 1))
    threads = dict.fromkeys(("PJRT_NPROC", "OMP_NUM_THREADS"), str(cores // at_once))
    environment = threads | ({"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {})
    inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    children: dict[int, Child] = {}
    failures: list[TrimtabError] = []

    def start(own: Config) -> None:
        seed = own.run.seed
        work = partial(_work, launch, own.for_child())
        try:
            children[seed] = Child(work, environment, lambda message: inbox.put((seed, message)))
        except Exception as error:
            raise UsageError(
                f"The job cannot be sent to another process: {blame(error)}"
            ) from error

    try:
        while children or (waiting and audience.interruption.signal is None):
            if audience.interruption.signal is not None:
                for child in children.values():
                    child.channel.send("stop")
            elif waiting and len(children) < at_once:
                start(waiting.pop(0))
                continue
            try:
                seed, message = inbox.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(message, str):
                audience.display.say(message)
            elif isinstance(message, Standing):
                audience.display.progress(seed, message)
            elif seed in children:
                child = children.pop(seed)
                if message is Closed:
                    message = RunError(f"The process of seed {seed} {child.cause_of_death()}.")
                child.stop()
                if isinstance(message, Interrupted):
                    audience.interruption.signal = audience.interruption.signal or message.signal
                elif message is not None:
                    failures.append(message)
    finally:
        for child in children.values():
            child.stop()
    audience.interruption.check()
    return failures


def summarize(
    config: Config, folder: RunFolder, audience: Audience, failures: list[TrimtabError]
) -> None:
    """Records the mean of the seeds' last evaluations. Raises if any seed failed."""
    records = {own.run.seed: place.record() for place, own in each(config, folder)}
    ended = ("finished", "solved", "stopped")
    scores = {k: r["eval_return"] for k, r in records.items() if r.get("status") in ended}
    failed = [seed for seed in records if seed not in scores]
    mean = statistics.fmean(scores.values()) if scores else None
    interval = _interval(list(scores.values()))
    stopped = any(record.get("status") == "stopped" for record in records.values())
    folder.update_record(
        status="failed" if failed else "stopped" if stopped else "finished",
        steps=min(record.get("steps", 0) for record in records.values()),
        eval_return=mean,
        interval=interval,
        seeds={str(seed): scores.get(seed) for seed in records},
        seconds={"total": round(time.perf_counter() - audience.began, 3)},
    )
    if mean is not None:
        text = f"Mean return of {len(scores)} of {len(records)} seeds: {mean:,.2f}"
        text += f" (95% interval {interval[0]:,.2f} to {interval[1]:,.2f})." if interval else "."
        steps = {records[seed]["steps"] for seed in scores}
        if len(steps) > 1:
            text += f" They ran for {min(steps):,} to {max(steps):,} steps."
        folder.log(text)
        audience.display.say(text)
    if failed:
        mistaken = not scores and all(isinstance(failure, UsageError) for failure in failures)
        causes = "\n".join(dict.fromkeys(map(str, failures)))
        kind = UsageError if mistaken else RunError
        raise kind(f"Failed seeds: {', '.join(map(str, failed))}.\n{causes}")


def _interval(scores: list[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. A bootstrap is too narrow on a few seeds."""
    from scipy.special import stdtrit

    if len(scores) < 2:
        return None
    error = statistics.stdev(scores) / len(scores) ** 0.5
    mean, radius = statistics.fmean(scores), float(stdtrit(len(scores) - 1, 0.975)) * error
    return mean - radius, mean + radius


def _attempt(launch: Launcher, config: Config, audience: Audience) -> TrimtabError | None:
    try:
        launch(config, audience)
    except TrimtabError as error:
        return error
    return None


class _Relay(Display):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sent = 0.0

    def say(self, text: str) -> None:
        self._channel.send(text)

    def progress(self, seed: int, standing: Standing) -> None:
        if standing.share == 1 or time.monotonic() - self._sent > 0.2:
            self._sent = time.monotonic()
            self._channel.send(standing)


def _work(launch: Launcher, config: Callable[[], Config], channel: Channel) -> None:
    interruption = Interruption()

    def wait_for_stop() -> None:
        channel.receive()
        interruption.signal = signal.SIGTERM

    threading.Thread(target=wait_for_stop, daemon=True).start()
    audience = Audience(_Relay(channel), None, interruption, time.perf_counter(), names_seeds=True)
    try:
        channel.send(_attempt(launch, config(), audience))
    except Interrupted as interrupted:
        channel.send(interrupted)
