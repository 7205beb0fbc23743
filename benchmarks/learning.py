"""Trains each algorithm and feature, mostly as its example does.

python benchmarks/learning.py [ROW ...] [--seeds 0 1 2] [--out FOLDER]
"""

import csv
import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import stored

import trimtab
from trimtab.learners import MADDPG

EXAMPLES = Path(__file__).parent.parent / "examples"
RECOMMENDER = runpy.run_path(str(EXAMPLES / "recommender.py"))


def mean_return(episodes: int) -> Callable[[trimtab.Run], float]:
    return lambda run: run.evaluate(episodes).mean


def success_rate(run: trimtab.Run) -> float:
    return run.evaluate(100).success_rate or 0.0


def gain_error(run: trimtab.Run) -> float:
    """‖K - K*‖ / ‖K*‖, with K fitted to the policy's actions on 1,000 starting states."""
    best = gymnasium.make("trimtab/LinearQuadratic-v0").unwrapped.task.optimal_gain()
    states, policy = np.random.default_rng(0).uniform(-1, 1, (1_000, 4)), run.policy()
    gain = -np.linalg.lstsq(states, np.array([policy(state) for state in states]))[0].T
    return 100 * float(np.linalg.norm(gain - best) / np.linalg.norm(best))


def muted_speaker() -> Any:
    """The speaker says the same, the middle of its range, whatever it sees."""
    import mpe2  # noqa: F401
    import pettingzoo

    env = pettingzoo.make("parallel", "mpe/simple_speaker_listener-v4", continuous_actions=True)
    step = env.step
    env.step = lambda actions: step(actions | {"speaker_0": np.full(3, 0.5, np.float32)})
    return env


def noise_distance(run: trimtab.Run) -> float:
    """The mean over the second half of the run."""
    with (run.path / "metrics.csv").open() as file:
        distances = [float(row["parameter_noise_distance"]) for row in csv.DictReader(file)]
    return fmean(distances[len(distances) // 2 :])


def pid_log(out: Path) -> dict[str, Any]:
    out.mkdir(parents=True, exist_ok=True)
    runpy.run_path(str(EXAMPLES / "drone" / "drone.py"))["log_flights"](out / "pid.csv")
    return {"demonstrations.load": out / "pid.csv"}


def earlier_elite(out: Path) -> dict[str, Any]:
    donor = trimtab.train(**example("elite"), seed=100, out=out / "elite-donor", quiet=True)
    return {"elite.load": donor.path}


def controller_log(out: Path) -> dict[str, Any]:
    """Five episodes of pushing the way that the car rolls, each push held as in elite.toml."""
    env, rows = gymnasium.make("MountainCarContinuous-v0"), []
    for seed in range(5):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            before, push, total = observation, np.copysign(1, observation[1:]), 0.0
            for _ in range(4):
                observation, reward, ended, _, _ = env.step(push)
                total += float(reward)
                if ended:
                    break
            rows.append([*before, *push, total, ended])
    out.mkdir(parents=True, exist_ok=True)
    header = "obs_0,obs_1,action,reward,terminated"
    np.savetxt(out / "controller.csv", rows, delimiter=",", header=header, comments="")
    return {"demonstrations": {"load": out / "controller.csv", "share": 0.25, "steps_per_row": 4}}


def shop(**settings: Any) -> "Row":
    def embeddings(out: Path) -> dict[str, Any]:
        return {"embeddings": RECOMMENDER["write_embeddings"](out / "items.csv")}

    env = f"{EXAMPLES}/recommender.py:Shop"
    own = task("wolpertinger", env, **RECOMMENDER["SETTINGS"] | settings)
    return Row(own, OVER_100, inputs=embeddings)


@dataclass(frozen=True)
class Row:
    settings: dict[str, Any]
    measures: dict[str, Callable[[trimtab.Run], float]] = field(
        default_factory=lambda: {"return": mean_return(20)}
    )
    inputs: Callable[[Path], dict[str, Any]] = lambda out: {}
    """Makes the files that the row loads, and gives the settings that name them."""


def task(algorithm: str, env: str, **settings: Any) -> dict[str, Any]:
    return {"algorithm": algorithm, "env": env, **settings}


def example(name: str, **settings: Any) -> dict[str, Any]:
    return {"config": EXAMPLES / f"{name}.toml", **settings}


OVER_100 = {"return": mean_return(100)}
OVER_1000 = {"return": mean_return(1_000)}
LISTENING = OVER_1000 | {"muted": lambda run: run.evaluate(1_000, env=muted_speaker).mean}
AS_MADDPG = {
    name: value
    for name, value in MADDPG.presets["fast"].items()
    if name not in ("steps", "block", "warmup")
} | {"block": 12}
NO_LOG = {"load": [], "share": None, "observation_columns": [], "action_columns": []}
NO_ELITE, NO_RANDOM = {"elite.episodes": 0}, {"random": {"phase": 0, "during_warmup": False}}
ROWS = {
    "td3-pendulum": Row(task("td3", "Pendulum-v1", steps=20_000), OVER_100),
    "naf-pendulum": Row(task("naf", "Pendulum-v1", steps=20_000), OVER_100),
    "naf": Row(example("naf"), OVER_100),
    "td3-cheetah": Row(task("td3", "HalfCheetah-v5", steps=300_000)),
    "td3-paper": Row(task("td3", "HalfCheetah-v5", preset="paper", steps=300_000)),
    "sac-paper": Row(task("sac", "HalfCheetah-v5", preset="paper", steps=100_000)),
    "td3-inverted": Row(task("td3", "InvertedPendulum-v5", preset="paper", solve_at="env")),
    "ppo-cartpole": Row(example("ppo-cartpole"), OVER_100),
    "ppo-hopper": Row(task("ppo", "Hopper-v5", preset="paper")),
    "ppo-bipedal-hardcore": Row(example("ppo-bipedal-hardcore")),
    "naf-riccati": Row(example("naf-linear-quadratic"), {"gain error in %": gain_error}),
    "ddpg-ou": Row(example("ddpg-ou")),
    "ddpg-double-link": Row(example("ddpg-double-link"), {"success": success_rate}),
    "parameter-noise": Row(
        example("parameter-noise"), {"return": mean_return(20), "distance": noise_distance}
    ),
    "ppo-device-pendulum": Row(task("ppo", "trimtab/Pendulum-v0"), OVER_100),
    "ddpg-per": Row(example("ddpg-per")),
    "her-reach": Row(example("her-reach"), {"success": success_rate}),
    "her-push": Row(example("her-push"), {"success": success_rate}),
    "elite": Row(example("elite")),
    "elite-without": Row(example("elite", **NO_ELITE)),
    "noise-alone": Row(example("elite", **NO_ELITE, **NO_RANDOM)),
    "noise-and-archive": Row(example("elite", **NO_RANDOM), inputs=earlier_elite),
    "noise-and-log": Row(example("elite", **NO_ELITE, **NO_RANDOM), inputs=controller_log),
    "ppo-playground": Row(task("ppo", "playground/CartpoleBalance", steps=1_000_000)),
    "pixels": Row(example("pixels"), OVER_100),
    "wolpertinger": Row(example("wolpertinger")),
    "maddpg-speaker-listener": Row(example("maddpg-speaker-listener"), LISTENING),
    "independent-speaker-listener": Row(
        example("maddpg-speaker-listener", algorithm="ddpg", **AS_MADDPG), LISTENING
    ),
    "maddpg-spread": Row(example("maddpg-spread"), OVER_1000),
    "shared-ddpg": Row(example("shared-ddpg"), OVER_1000),
    "drone": Row(example("drone/drone"), inputs=pid_log),
    "drone-without-log": Row(example("drone/drone", demonstrations=NO_LOG)),
    "recommender": shop(),
    "recommender-k1": shop(k=1),
}


def measure(name: str, seed: int, out: Path) -> stored.Figures:
    row = ROWS[name]
    settings = row.settings | row.inputs(out)
    run = trimtab.train(**settings, seed=seed, out=out / f"{name}-{seed}", quiet=True)
    figures = {label: measure(run) for label, measure in row.measures.items()}
    result = figures.pop("return", "–")
    others = ", ".join(f"{label} {stored.number(value)}" for label, value in figures.items())
    return {"steps": run.record["steps"], "return": result, "other figures": others or "–"}


if __name__ == "__main__":
    arguments = stored.parser(__doc__, ROWS, "learning").parse_args()
    stored.measure_each(arguments, measure, {"learning": ROWS})
