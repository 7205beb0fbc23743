"""Trains controllers for tasks with hidden speeds or a limit.

    python benchmarks/control.py [ROW ...] [--seeds 0 1 2] [--out FOLDER]
    python benchmarks/control.py --tune    # The gains of the heater's PID.

Finished runs are kept in FOLDER. A cost is a negated return.
"""

import argparse
import runpy
from pathlib import Path

import gymnasium
import numpy as np
from scipy import optimize

import trimtab

HEATER = Path(__file__).resolve().parent.parent / "examples" / "tutorial" / "heater.py"


def seeing(name: str, columns: slice) -> gymnasium.Env:
    env = gymnasium.make(name)
    space = gymnasium.spaces.Box(-np.inf, np.inf, env.observation_space.low[columns].shape, float)
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[columns], space)


def pendulum_angle() -> gymnasium.Env:
    return seeing("Pendulum-v1", slice(2))


def pendulum_speed() -> gymnasium.Env:
    return seeing("Pendulum-v1", slice(2, 3))


def cheetah_positions() -> gymnasium.Env:
    return seeing("HalfCheetah-v5", slice(8))


def own(function: str) -> str:
    return f"{Path(__file__).resolve()}:{function}"


ROWS = {
    "pendulum-angle": {"env": own("pendulum_angle"), "memory": True, "steps": 20_000},
    "pendulum-speed": {"env": own("pendulum_speed"), "memory": True, "steps": 50_000},
    "cheetah-positions": {"env": own("cheetah_positions"), "memory": True, "steps": 150_000},
    "cheetah-whole": {"env": "HalfCheetah-v5", "steps": 150_000},
    "pendulum-limit": {"env": "Pendulum-v1", "limits": ["-6 < obs[2] < 6"], "steps": 20_000},
}


def tune() -> None:
    module = runpy.run_path(str(HEATER))

    def cost(logs: np.ndarray) -> float:
        env, total = module["Heater"](), 0.0
        for seed in range(100, 120):
            pid, (observation, _), is_over = module["PID"](*np.exp(logs)), env.reset(seed=seed), 0
            while not is_over:
                observation, reward, _, is_over, _ = env.step(pid(observation))
                total -= reward / 20
        return total

    found = optimize.minimize(cost, np.log([3, 30, 2]), method="Nelder-Mead", tol=1e-2)
    print(f"Gain, integral time and derivative time: {np.exp(found.x)}. Cost: {found.fun:,.0f}")


def figures(run: trimtab.Run, episodes: int) -> str:
    ours = run.evaluate(episodes)
    text = f"cost {-ours.mean:,.0f}"
    if ours.breaches:
        text += f"; breaches {ours.breach_rate:.2%}"
    return f"{text}; {run.record['steps']:,} steps, {run.record['seconds']['total']:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/control"))
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    if arguments.tune:
        return tune()
    for name in arguments.rows:
        for seed in arguments.seeds:
            out = arguments.out / f"{name}-{seed}"
            run = trimtab.train("auto", seed=seed, out=out, quiet=True, **ROWS[name])
            text = figures(run, 100 if "pendulum" in name else 20)
            print(f"{name}, seed {seed}: {text}", flush=True)
    return None


if __name__ == "__main__":
    main()
