"""Measures the goals for a GPU, and prints Markdown rows. It needs the cuda and all extras."""

import argparse
import csv
import tempfile
from pathlib import Path
from typing import Any

import trimtab

STANDARD = {"algorithm": "td3", "preset": "paper", "warmup": 1_000, "eval_episodes": 1}
RATES: dict[str, tuple[str, dict[str, Any]]] = {
    "TD3 steps/s, HalfCheetah on the host": ("step", {"env": "HalfCheetah-v5"}),
    "TD3 updates/s, device Pendulum": ("updates", {"env": "trimtab/Pendulum-v0"}),
    "the same, in all over 32 seeds": ("updates", {"env": "trimtab/Pendulum-v0", "seeds": 32}),
}


def rate(run: trimtab.Run, column: str) -> float:
    """Between the first row after the warm-up and the last before the final evaluation."""
    with (run.path / "metrics.csv").open() as file:
        _, first, *_, last, _ = csv.DictReader(file)
    gained, seconds = (float(last[name]) - float(first[name]) for name in (column, "seconds"))
    return gained / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu", help="cpu only tries the script out")
    parser.add_argument("--steps", type=int, default=30_000, help="for each rate; 4,000 or more")
    arguments = parser.parse_args()
    common = {"device": arguments.device, "checkpoint_every": 0}
    with tempfile.TemporaryDirectory() as folder:
        for label, (column, task) in RATES.items():
            settings = STANDARD | task | common | {"steps": arguments.steps, "eval_every": 0}
            runs = trimtab.train(out=Path(folder, label), quiet=True, **settings).seeds
            print(f"| {label} | {sum(rate(run, column) for run in runs):,.0f} |", flush=True)
        for algorithm in "ppo", "td3":
            run = trimtab.train(
                algorithm,
                "playground/CheetahRun",
                out=Path(folder, algorithm),
                preset="large",
                mixed_precision=True,
                solve_at=800,
                **common,
            )
            solved, spent = run.record["solved"], run.record["seconds"]
            outcome = "reached" if solved else f"not reached ({run.record['eval_return']:.0f})"
            print(
                f"| {algorithm} on playground/CheetahRun to 800 | {outcome} after "
                f"{spent['learn']:.0f} s of training, {spent['total']:.0f} s in all |"
            )


if __name__ == "__main__":
    main()
