"""Times the default settings from the command to a good policy, and prints Markdown rows.

    python benchmarks/targets.py [TASK ...] [--contenders NAME ...]

Each run is a fresh process that has the machine to itself, and stops once fresh noise-free episodes
confirm the target. A seed that has not got there within the task's steps counts as infinitely slow.
"""

import argparse
import math
import os
import time
import tomllib
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median

from overheads import command
from runners.launch import BENCHMARKS, ask, interpreter, launch
from runners.protocol import Job

import trimtab

REFERENCE_FLOPS = 125e9


@dataclass(frozen=True)
class Target:
    env: str
    score: float
    steps: int
    seconds: float
    """The aim, on a machine of REFERENCE_FLOPS."""
    episodes: int = 20


TARGETS = {
    "pendulum": Target("Pendulum-v1", -200, 20_000, 8, episodes=100),
    "cheetah": Target("HalfCheetah-v5", 6_000, 1_000_000, 90),
    "hopper": Target("Hopper-v5", 2_500, 1_000_000, 240),
    "walker": Target("BipedalWalker-v3", 300, 1_000_000, 480),
}
CONTENDERS = ("auto", "td3", "sac", "sbx-published", "sbx-nearest")


def race_trimtab(
    algorithm: str, target: Target, seed: int, out: str, flags: str = ""
) -> tuple[float, float]:
    """Seconds and steps."""
    job = f"train {algorithm} {target.env} --steps {target.steps} --seed {seed} --out {out} --quiet"
    began = time.perf_counter()
    command(f"{job} --solve-at {target.score} --solve-episodes {target.episodes} {flags}")
    seconds, solved = time.perf_counter() - began, trimtab.Run(out).record["solved"]
    return (seconds, solved["steps"]) if solved else (math.inf, math.inf)


def race_sbx(settings: dict, target: Target, seed: int, python: Path) -> tuple[float, float]:
    order = {"settings": settings, "seed": seed, **asdict(target)}
    began = time.perf_counter()
    result = ask(python, "race_sbx", order, f"sbx on {target.env}")
    seconds = time.perf_counter() - began - result["excused_seconds"]
    return (seconds, result["steps"]) if result["solved"] else (math.inf, math.inf)


@cache
def rehearse(algorithm: str, target: Target) -> dict:
    """Fill the compilation cache with a run that one episode solves, and return its settings."""
    out = f"{target.env}/{algorithm}/rehearsal"
    # An evaluation would solve it at step 0, before the program that learns is stored.
    flags = "--eval-every 0 --solve-window 1"
    race_trimtab(algorithm, replace(target, score=-100_000), 0, out, flags)
    return tomllib.loads(Path(out, "config.toml").read_text())


def race(contender: str, target: Target, seeds: range, peers: Path) -> list[tuple[float, float]]:
    if contender.startswith("sbx"):
        ours = rehearse("td3", target) if contender == "sbx-nearest" else {}
        return [race_sbx(ours, target, seed, interpreter("sbx", peers)) for seed in seeds]
    rehearse(contender, target)
    out = f"{target.env}/{contender}/seed"
    return [race_trimtab(contender, target, seed, f"{out}-{seed}") for seed in seeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["td3"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/targets"), help="a new folder")
    parser.add_argument("--peers-dir", type=Path, default=BENCHMARKS.parent / ".peers")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists, and a continued run cannot be timed")
    peers = arguments.peers_dir.absolute()
    arguments.out.mkdir(parents=True)
    os.chdir(arguments.out)
    os.environ["JAX_PLATFORMS"] = "cpu"
    flops = launch(Job("matmul", "square matrices"), peers).rate
    print(f"{flops / 1e9:.0f} GFLOP/s in float32.\n")
    print("| task | aim here, s | contender | median, s | each seed, s | each seed, steps |")
    print("| --- | ---: | --- | ---: | --- | --- |")
    for name in arguments.tasks or TARGETS:
        target = TARGETS[name]
        for contender in arguments.contenders:
            results = race(contender, target, range(arguments.seeds), peers)
            seconds, steps = zip(*results, strict=True)
            cells = [name, f"{target.seconds * REFERENCE_FLOPS / flops:.1f}", contender]
            cells += [f"{median(seconds):.1f}", ", ".join(f"{each:.1f}" for each in seconds)]
            print("|", " | ".join([*cells, ", ".join(map(str, steps))]), "|", flush=True)


if __name__ == "__main__":
    main()
