"""Times the default settings from the command to a good policy, and prints Markdown rows.

    python benchmarks/targets.py [TASK ...] [--contenders NAME ...]

Each run is a fresh process that has the machine to itself, and stops once fresh noise-free episodes
confirm the target. A seed that has not got there within the task's steps counts as infinitely slow.
"""

import argparse
import json
import math
import subprocess
import sys
import time
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from runners.launch import BENCHMARKS, interpreter, launch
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
CONTENDERS = ("td3", "sac", "sbx-published", "sbx-nearest")


def train(algorithm: str, target: Target, seed: int, out: Path, *more: str) -> None:
    words = f"train {algorithm} {target.env} --steps {target.steps} --seed {seed} --quiet"
    words += f" --solve-at {target.score} --solve-episodes {target.episodes}"
    subprocess.run(
        [sys.executable, "-m", "trimtab", *words.split(), *more, "--out", out], check=True
    )


def race_trimtab(algorithm: str, target: Target, seed: int, out: Path) -> tuple[float, float]:
    """Seconds and steps."""
    began = time.perf_counter()
    train(algorithm, target, seed, out)
    seconds, solved = time.perf_counter() - began, trimtab.Run(out).record["solved"]
    return (seconds, solved["steps"]) if solved else (math.inf, math.inf)


def race_sbx(settings: dict, target: Target, seed: int, peers_dir: Path) -> tuple[float, float]:
    order = json.dumps({"settings": settings, "seed": seed, **asdict(target)})
    command = [interpreter("sbx", peers_dir), BENCHMARKS / "runners" / "race_sbx.py", order]
    began = time.perf_counter()
    result = json.loads(subprocess.check_output(command).splitlines()[-1])
    seconds = time.perf_counter() - began - result["excused_seconds"]
    return (seconds, result["steps"]) if result["solved"] else (math.inf, math.inf)


def rehearse(algorithm: str, target: Target, out: Path) -> dict:
    """Fills the compilation cache with a run that any return solves, and gives its settings."""
    train(algorithm, target, 0, out, "--solve-at=-1e9", "--solve-episodes", "1")
    return tomllib.loads((out / "config.toml").read_text())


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
    flops = launch(Job("matmul", "square matrices"), arguments.peers_dir).rate
    print(f"{flops / 1e9:.0f} GFLOP/s in float32.\n")
    print("| task | aim here, s | contender | median, s | each seed, s | each seed, steps |")
    print("| --- | ---: | --- | ---: | --- | --- |")
    for name in arguments.tasks or TARGETS:
        target = TARGETS[name]
        for contender in arguments.contenders:
            out, seeds = arguments.out / name / contender, range(arguments.seeds)
            if contender.startswith("sbx"):
                ours = rehearse("td3", target, out) if contender == "sbx-nearest" else {}
                results = [race_sbx(ours, target, seed, arguments.peers_dir) for seed in seeds]
            else:
                rehearse(contender, target, arguments.out / "rehearsals" / f"{name}-{contender}")
                results = [race_trimtab(contender, target, n, out / f"seed-{n}") for n in seeds]
            seconds, steps = zip(*results, strict=True)
            cells = [name, f"{target.seconds * REFERENCE_FLOPS / flops:.1f}", contender]
            cells += [f"{median(seconds):.1f}", ", ".join(f"{each:.1f}" for each in seconds)]
            print("|", " | ".join([*cells, ", ".join(map(str, steps))]), "|", flush=True)


if __name__ == "__main__":
    main()
