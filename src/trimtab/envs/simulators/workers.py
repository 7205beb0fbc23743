"""Simulators stepped in other processes."""

import queue
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from trimtab.core.children import Channel, Child, Closed
from trimtab.core.errors import EpisodeFailure, SimulatorError, TrimtabError, UsageError
from trimtab.core.references import blame
from trimtab.envs.simulators.base import Description, Outcome, Simulators

Opener = Callable[[int, int], Simulators]
"""Takes a count and the first simulator's number, and opens those simulators."""


class WorkerSimulators:
    independent = True
    gaps = False

    def __init__(
        self, opener: Opener, count: int, workers: int, timeout: float, in_turn: bool = False
    ) -> None:
        """Start the workers. With `in_turn` one runs at a time, as copies may share a file."""
        self.count = count
        self._timeout, self._in_turn = timeout, in_turn
        shares = np.array_split(np.arange(count), min(workers, count))
        self._shares = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
        self._children: list[Child] = []
        try:
            descriptions = self._replies(self._started(opener))
        except BaseException:
            self.close()
            raise
        self.description: Description = descriptions[0]

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray:
        requests = {}
        for worker, share in enumerate(self._shares):
            if places := [at for at, i in enumerate(indices) if share.start <= i < share.stop]:
                local = [indices[at] - share.start for at in places]
                requests[worker] = "reset", local, [seeds[at] for at in places]
        return np.concatenate(self._replies(self._asked(requests)))

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        requests = {
            worker: ("step", actions[share], None if running is None else running[share])
            for worker, share in enumerate(self._shares)
        }
        parts = self._replies(self._asked(requests))
        return Outcome(*map(np.concatenate, zip(*parts, strict=True)))

    def remake(self, indices: list[int], changes: dict[str, Any]) -> None:
        for worker, share in enumerate(self._shares):
            if local := [i - share.start for i in indices if share.start <= i < share.stop]:
                self._children[worker].channel.send(("remake", local, changes))
                self._reply(worker)

    def close(self) -> None:
        for child in self._children:
            child.stop()

    def _started(self, opener: Opener) -> Iterator[int]:
        for worker, share in enumerate(self._shares):
            self._children.append(_start(opener, share))
            yield worker

    def _asked(self, requests: dict[int, Any]) -> Iterator[int]:
        for worker, request in requests.items():
            self._children[worker].channel.send(request)
            yield worker

    def _replies(self, workers: Iterator[int]) -> list[Any]:
        """Gather the workers' replies. Iterating over `workers` sends each one its request."""
        replies, causes = [], dict[int, TrimtabError]()
        for worker in workers if self._in_turn else list(workers):
            try:
                replies.append(self._reply(worker))
            except EpisodeFailure as failure:
                causes |= failure.causes
        if causes:
            raise EpisodeFailure.of(causes)
        return replies

    def _reply(self, worker: int) -> Any:
        child, share = self._children[worker], self._shares[worker]
        try:
            reply = child.channel.receive(self._timeout)
        except queue.Empty:
            child.stop(patience=0)
            reply = SimulatorError(f"hung: no answer in worker_timeout = {self._timeout:g} seconds")
        if reply is Closed:
            reply = SimulatorError(f"died: it {child.cause_of_death()}")
        if isinstance(reply, TrimtabError):
            name = f"worker {worker} (environments {share.start} to {share.stop - 1})"
            if isinstance(reply, EpisodeFailure):
                causes = reply.causes.items()
                raise EpisodeFailure.of({share.start + n: _named(name, e) for n, e in causes})
            raise _named(name, reply)
        return reply


def _named(name: str, error: TrimtabError) -> TrimtabError:
    named = type(error)(f"{name}: {error}")
    named.__cause__ = error
    return named


def _start(opener: Opener, share: slice) -> Child:
    try:
        return Child(partial(_work, partial(opener, share.stop - share.start, share.start)))
    except Exception as error:
        raise UsageError(
            f"The environment cannot be sent to a worker ({blame(error)}). "
            "Put it in a file and name it as file.py:name, or set workers = 0."
        ) from error


def _work(opener: Callable[[], Simulators], channel: Channel) -> None:
    simulators = None
    try:
        simulators = opener()
        channel.send(simulators.description)
        with threadpool_limits(1, "blas"):  # As in the main process, so that results are the same.
            while (request := channel.receive()) is not Closed:
                method, *arguments = request
                try:
                    channel.send(getattr(simulators, method)(*arguments))
                except EpisodeFailure as failure:
                    for cause in failure.causes.values():
                        cause.add_note("".join(traceback.format_exception(cause)))
                    channel.send(failure)
    except TrimtabError as error:
        error.add_note(traceback.format_exc())
        channel.send(error)
    finally:
        if simulators is not None:
            simulators.close()
