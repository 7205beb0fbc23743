"""What the benchmark and a runner tell each other, and how a runner keeps time.

Every peer's interpreter imports this module, so it needs the standard library alone.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from workloads import WORKLOADS, Workload

STEADY_SECONDS = 4.5


@dataclass(frozen=True)
class Job:
    library: str
    workload_name: str
    threads: int | None = None  # None leaves the library's default.
    block: int | None = None  # trimtab only: steps between learning calls, if not the preset's.
    expected_rate: float = 0.0  # trimtab only: steps a second, to size the run.

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]


def serve(measure: Callable[[Job], float], *packages: str) -> None:
    """Run the job on the command line, and write its rate to the file named after it.

    `measure` imports its library itself: thread pools take their size when they start.
    """
    job = Job(**json.loads(sys.argv[1]))
    if job.threads is not None:
        _limit_threads(job.threads)
    result = {"rate": measure(job), "versions": {name: version(name) for name in packages}}
    Path(sys.argv[2]).write_text(json.dumps(result))


def steady_rate(train_one_chunk: Callable[[], object], workload: Workload) -> float:
    """Steps a second, once warm-up and compilation are over."""
    for _ in range(0, workload.untimed_steps, workload.chunk):
        train_one_chunk()
    return workload.chunk * calls_per_second(train_one_chunk, STEADY_SECONDS)


def calls_per_second(call: Callable[[], object], seconds: float) -> float:
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        call()
        calls += 1
        elapsed = time.perf_counter() - start
    return calls / elapsed


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _limit_threads(threads: int) -> None:
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(threads)
    # XLA reads none of those: it starts a thread for each core that it may run on.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
