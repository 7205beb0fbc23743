"""Measures what a run costs beside learning, on the CPU, and prints Markdown rows.

python benchmarks/overheads.py [MEASURE ...]
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from uuid import uuid4

import numpy as np
from gymnasium.envs.classic_control import PendulumEnv
from runners.filled import filled_trainer

import trimtab
from trimtab.envs.source import Source

Rows = Iterator[tuple[str, list[float]]]
TRIMTAB = [sys.executable, "-m", "trimtab"]


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def with_cache(name: str) -> dict[str, str]:
    """A compilation cache of this name is empty when it is first used."""
    return os.environ | {"XDG_CACHE_HOME": str(Path("caches", name).absolute())}


def command(words: str, cache: str = "shared") -> None:
    subprocess.run(
        [*TRIMTAB, *words.split()], env=with_cache(cache), check=True, capture_output=True
    )


def helps() -> Rows:
    for words in "--help", "train --help":
        yield f"seconds for `trimtab {words}`", [seconds(command, words) for _ in range(5)]


def speed_ratios(*pair: Callable[[int], None]) -> list[float]:
    """The second's over the first's, in short turns so that the machine's drift meets both."""
    turns = np.array([[seconds(each, 20) for each in pair] for _ in range(26)])
    return np.divide(*turns[1:].reshape(5, 5, 2).sum(1).T).tolist()


def replay() -> Rows:
    standard = {"algorithm": "td3", "env": "HalfCheetah-v5"}
    plain = filled_trainer(10**6, **standard)
    variants = {
        "10³ rows": filled_trainer(10**3, **standard),
        "priorities": filled_trainer(10**6, **standard, priority={"kind": "per"}),
        "3-step returns": filled_trainer(10**6, **standard, n_step=3),
    }
    for name, train in variants.items():
        yield f"speed with {name}, over plain replay of 10⁶ rows", speed_ratios(plain, train)


def kernels() -> Rows:
    cheetah = {"env": "HalfCheetah-v5"}
    workloads = {
        "standard": {"algorithm": "td3", **cheetah},
        "small": {"algorithm": "td3", "env": "Pendulum-v1", "hidden": (64, 64)},
        "sac": {"algorithm": "sac", **cheetah},
    }
    for name, settings in workloads.items():
        pair = (filled_trainer(10**3, **settings, c_kernels=on) for on in (False, True))
        yield f"speed of {name} with the C kernels, over XLA alone", speed_ratios(*pair)


def memory() -> Rows:
    """With few updates a step, which makes saving's share larger than it is by default."""
    capacity, row_bytes = 20_000, 4 * (17 + 6 + 1 + 17 + 1) + 2
    job = f"train td3 HalfCheetah-v5 --updates-per-step 0.2 --replay.capacity {capacity}"
    command(f"{job} --priority.kind none --steps 200000 --out long")
    with open("long/metrics.csv") as file:
        used = [
            float(row["memory_mb"]) - capacity * row_bytes / 1e6 for row in csv.DictReader(file)
        ]
    yield "MB beside replay, most in the first 20,000 steps", [max(used[: len(used) // 10 + 1])]
    yield "MB beside replay, most in 200,000 steps", [max(used)]
    spent = trimtab.Run("long").record["seconds"]
    yield "% of the run's time spent saving", [100 * spent["save"] / spent["total"]]


class Busy(PendulumEnv):
    def step(self, action):
        until = time.process_time() + 1e-3
        while time.process_time() < until:
            pass
        return super().step(action)


def workers() -> Rows:
    def collecting(count: int) -> float:
        with closing(Source(Busy, workers=count).open(16)) as simulators:
            simulators.reset(list(range(16)), list(range(16)))
            return sum(seconds(simulators.step, np.zeros((16, 1), np.float32)) for _ in range(100))

    yield "speed of two workers over one", [collecting(1) / collecting(2) for _ in range(3)]


def seeds() -> Rows:
    def training(more: str) -> float:
        job = "train td3 Pendulum-v1 --preset paper --hidden 64 64 --warmup 1000 --steps 20000"
        return seconds(command, f"{job} {more} --out {uuid4()}")

    training("--seeds 2")  # Fills the compilation cache.
    training("")
    yield "time of two seeds over one", [training("--seeds 2") / training("") for _ in range(3)]


def device() -> Rows:
    def solving(seed: int) -> float:
        job = "train ppo trimtab/Pendulum-v0 --solve-at -200 --solve-episodes 100"
        spent = seconds(command, f"{job} --seed {seed} --out ppo-{seed}", f"{seed}")
        return spent if trimtab.Run(f"ppo-{seed}").record["solved"] else np.inf

    yield "seconds for device PPO to pass -200, cold", [solving(seed) for seed in range(3)]


def report_on(functions: list[Callable[[], Rows]], usage: str | None) -> None:
    measures = {each.__name__: each for each in functions}
    if set(sys.argv[1:]) - set(measures):
        sys.exit(f"{usage}\nThe measures are {', '.join(measures)}.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in sys.argv[1:] or measures:
            for label, values in measures[name]():
                style = ",.0f" if median(values) >= 100 else ".3g"
                spread = f" ({min(values):{style}}-{max(values):{style}})" * (len(values) > 1)
                print(f"| {label} | {median(values):{style}}{spread} |", flush=True)


if __name__ == "__main__":
    report_on([helps, replay, kernels, memory, workers, seeds, device], __doc__)
