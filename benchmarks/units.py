"""Trains on the pendulum with its rewards in other units, and prints Markdown rows.

    python benchmarks/units.py [ALGORITHM ...] [--out runs/units]

Returns are in the plain task's units. A run that was stopped is continued.
"""

import argparse
from pathlib import Path

import gymnasium

import trimtab

UNITS = {"×10⁻⁶": (1e-6, 0), "×10⁶": (1e6, 0), "+1,000": (1, 1e3), "−1,000": (1, -1e3)}
BUDGETS = {"td3": {"steps": 10_000}, "sac": {"steps": 10_000}, "ppo": {}}
SEEDS, EPISODES = 3, 50


def pendulum(scale: float, offset: float) -> gymnasium.Env:
    env = gymnasium.make("Pendulum-v1")
    return gymnasium.wrappers.TransformReward(env, lambda reward: scale * reward + offset)


def score(algorithm: str, scale: float, offset: float, seed: int, out: Path) -> float:
    run = trimtab.train(
        algorithm,
        f"{__file__}:pendulum",
        env_kwargs={"scale": scale, "offset": offset},
        seed=seed,
        out=out / f"{algorithm}-{scale:g}-{offset:g}-{seed}",
        quiet=True,
        **BUDGETS[algorithm],
    )
    return run.evaluate(EPISODES, env="Pendulum-v1").mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("algorithms", nargs="*", metavar="ALGORITHM", default=list(BUDGETS))
    parser.add_argument("--out", type=Path, default=Path("runs/units"))
    arguments = parser.parse_args()
    print("| |", " | ".join(UNITS), "|")
    for algorithm in arguments.algorithms:
        cells = (
            ", ".join(
                f"{score(algorithm, *units, seed, arguments.out):.0f}" for seed in range(SEEDS)
            )
            for units in UNITS.values()
        )
        print(f"| `{algorithm}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
