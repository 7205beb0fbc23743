"""Trains on the pendulum with its rewards in other units.

    python benchmarks/units.py [ALGORITHM ...] [--seeds 0 1 2] [--out FOLDER]

Returns are in the plain task's units.
"""

from pathlib import Path

import gymnasium
import stored

import trimtab

UNITS = {"×10⁻⁶": (1e-6, 0), "×10⁶": (1e6, 0), "+1,000": (1, 1e3), "−1,000": (1, -1e3)}
BUDGETS = {"td3": {"steps": 10_000}, "sac": {"steps": 10_000}, "ppo": {}}
EPISODES = 50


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


def measure(algorithm: str, seed: int, out: Path) -> stored.Figures:
    return {name: score(algorithm, *units, seed, out) for name, units in UNITS.items()}


if __name__ == "__main__":
    arguments = stored.parser(__doc__, BUDGETS, "units").parse_args()
    stored.measure_each(arguments, measure, {"units": BUDGETS})
