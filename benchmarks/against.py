"""Times `trimtab train` in turns with another version of it, and prints Markdown rows.

    python benchmarks/against.py PYTHON [MEASURE ...]

PYTHON is an interpreter that has the other version installed.
"""

import csv
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from uuid import uuid4

from overheads import Rows, report_on, with_cache

ROUNDS = 5


def timed(python: str, job: str, cache: str, steps: int) -> tuple[float, list[dict[str, str]]]:
    """Train until metrics.csv shows an update and that many steps. Return the seconds and rows."""
    out, began = Path(str(uuid4())), time.perf_counter()
    words = [python, "-m", "trimtab", "train", *job.split(), "--out", out]
    with subprocess.Popen(words, env=with_cache(cache), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            time.sleep(0.005 if not steps else 0.5)
            text = (out / "metrics.csv").read_text() if (out / "metrics.csv").exists() else ""
            rows = list(csv.DictReader(text.split("\n")[:-1]))
            if rows and float(rows[-1]["updates"]) and float(rows[-1]["step"]) >= steps:
                process.kill()
                return time.perf_counter() - began, rows
    raise RuntimeError(f"{python} ended early, on train {job}")


def in_turns(label: str, measure: Callable[[str], float]) -> Rows:
    pairs = [(measure(sys.executable), measure(OTHER)) for _ in range(ROUNDS + 1)][1:]
    yield label, [ours for ours, _ in pairs]
    yield "the same, over the other version", [ours / theirs for ours, theirs in pairs]


def start() -> Rows:
    def seconds(job: str, is_cold: bool, python: str) -> float:
        cache = str(uuid4()) if is_cold else "shared"
        return timed(python, f"{job} --warmup 64 --log-every 128", cache, 0)[0]

    for job in "td3 Pendulum-v1", "auto HalfCheetah-v5":
        for kind in "warm", "cold":
            yield from in_turns(f"`{job}`, {kind}: seconds", partial(seconds, job, kind == "cold"))


def auto() -> Rows:
    def rate(env: str, steps: int, python: str) -> float:
        job = f"auto {env} --envs 4 --warmup 1000 --eval-every 0 --log-every 2048"
        _, first, *_, last = timed(python, job, "shared", steps)[1]
        taken, spent = (float(last[k]) - float(first[k]) for k in ("step", "seconds"))
        return taken / spent

    for env, steps in ("HalfCheetah-v5", 18_000), ("Pendulum-v1", 36_000):
        yield from in_turns(f"`auto {env}`: steps/s", partial(rate, env, steps))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    OTHER = str(Path(sys.argv.pop(1)).absolute())
    report_on([start, auto], __doc__)
