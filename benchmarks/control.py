"""Trains controllers for tasks with hidden speeds or a limit.

python benchmarks/control.py [ROW ...] [--seeds 0 1 2] [--out FOLDER]
python benchmarks/control.py --tune    # The gains of the heater's PID.
"""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import stored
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


def measure(row: str, seed: int, out: Path) -> stored.Figures:
    run = trimtab.train("auto", seed=seed, out=out / f"{row}-{seed}", quiet=True, **ROWS[row])
    played = run.evaluate(100 if "pendulum" in row else 20)
    breaches = {"breaches, %": 100 * played.breach_rate} if "limits" in ROWS[row] else {}
    return {"steps": run.record["steps"], "return": played.mean, **breaches}


if __name__ == "__main__":
    parser = stored.parser(__doc__, ROWS, "control")
    parser.add_argument("--tune", action="store_true")
    if (arguments := parser.parse_args()).tune:
        tune()
    else:
        stored.measure_each(arguments, measure, {"control": ROWS})
