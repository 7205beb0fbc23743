"""Learns from the logs of a half-trained, noisy policy, and then goes on in the simulator.

    python benchmarks/offline.py [TASK ...] [--seeds 0 1 2] [--online] [--out FOLDER]
    python benchmarks/offline.py --reading    # The time and memory for ten million rows.

Logs and finished runs are kept in FOLDER.
"""

import argparse
import csv
import resource
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
import polars as pl

import trimtab

HEATER = Path(__file__).resolve().parent.parent / "examples" / "tutorial" / "heater.py"
LOGGING_SEED, NOISE = 1_000, 0.1
"""The noise is a share of each action's half range."""
HALF_TRAINED = {"Pendulum-v1": 3_000, "Hopper-v5": 30_000, "HalfCheetah-v5": 35_000}
ROWS = {"Pendulum-v1": 20_000, "Hopper-v5": 100_000, "HalfCheetah-v5": 100_000}
ONLINE_STEPS = {"Pendulum-v1": 10_000, "Hopper-v5": 150_000, "HalfCheetah-v5": 150_000}


def write_log(
    path: Path, env: gymnasium.Env, controller: Callable, rows: int, noise: float
) -> None:
    rng, space, table, episode = np.random.default_rng(LOGGING_SEED), env.action_space, [], 0
    while len(table) < rows:
        observation, is_over = env.reset(seed=LOGGING_SEED + episode)[0], False
        controller.reset()
        while not is_over:
            shake = noise * (space.high - space.low) / 2 * rng.normal(size=space.shape)
            action = np.clip(controller(observation) + shake, space.low, space.high)
            after, reward, terminated, truncated, _ = env.step(action.astype(space.dtype))
            table.append([episode, *observation, *action, reward, int(terminated)])
            observation, is_over = after, terminated or truncated
        table.append([episode, *observation, *[""] * (len(action) + 2)])
        episode += 1
    names = [f"obs_{n}" for n in range(len(observation))]
    names += [f"action_{n}" for n in range(len(action))]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["episode", *names, "reward", "terminated"], *table])


def job(task: str, out: Path) -> dict:
    """The settings for a task, whose log it makes if need be."""
    log = out / f"{task}.csv"
    settings = {"env": f"{HEATER}:Heater", "memory": True} if task == "heater" else {"env": task}
    if not log.exists() and task == "heater":
        module = runpy.run_path(str(HEATER))
        write_log(log, module["Heater"](), module["PID"](1.0, 60.0, 0.0), 50_000, NOISE / 5)
    elif not log.exists():
        first = {"steps": HALF_TRAINED[task], "seed": LOGGING_SEED, "eval_every": 0}
        run = trimtab.train("auto", task, out=out / f"{task}-logger", quiet=True, **first)
        write_log(log, gymnasium.make(task), run.policy(), ROWS[task], NOISE)
    return settings | {"demonstrations": {"load": log}}


def measure(task: str, seed: int, out: Path, online: bool) -> str:
    settings = job(task, out)
    log = pl.read_csv(settings["demonstrations"]["load"], infer_schema_length=None)
    logged = log["reward"].sum() / log["episode"].n_unique()
    shared = {"seed": seed, "quiet": True}
    folder = out / f"{task}-{seed}"
    run = trimtab.train("auto", offline=True, out=folder, eval_every=0, **settings, **shared)
    real, estimate = run.evaluate(20).mean, run.record["estimate"]
    text = (
        f"logged {logged:,.0f}; real {real:,.0f} ({(real - logged) / abs(logged):+.0%}); estimated "
        f"{estimate['estimated_return']:,.0f} against {estimate['logged_return']:,.0f} held out; "
        f"stray {estimate['stray']:.1%}; {run.record['seconds']['total']:.0f} s"
    )
    if not online or task not in ONLINE_STEPS:
        return text
    shared |= {"steps": ONLINE_STEPS[task], "init_from": folder, "out": f"{folder}-online"}
    later = trimtab.train("auto", task, **shared)
    curve = pl.read_csv(later.path / "metrics.csv", infer_schema_length=None)["eval_return"]
    shown = ", ".join(f"{each:,.0f}" for each in curve.drop_nulls())
    return f"{text}\n  online: {shown}; at the end {later.evaluate(20).mean:,.0f}"


def reading(out: Path, rows: int = 10_000_000) -> None:
    """A historian's export: dates, semicolons and decimal commas."""
    if not (path := out / "historian.csv").exists():
        rng = np.random.default_rng(0)
        times = np.datetime64("2024-03-01", "ms") + np.arange(rows) * np.timedelta64(1, "s")
        columns = {name: rng.uniform(0, 100, rows) for name in ("temp", "flow", "valve", "reward")}
        form = {"separator": ";", "decimal_comma": True, "float_precision": 2}
        table = pl.DataFrame({"time": times, **columns})
        table.write_csv(path, datetime_format="%d.%m.%Y %H:%M:%S", **form)
    words = "train auto --offline --action-low 0 --action-high 100 --steps 1 --quiet"
    words += " --demonstrations.observation-columns temp flow --demonstrations.action-columns valve"
    places = ["--demonstrations.load", path, "--out", out / f"historian-{time.time():.0f}"]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "trimtab", *words.split(), *places], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    size, seconds = path.stat().st_size / 1e9, time.perf_counter() - began
    print(f"{rows:,} rows, {size:.2f} GB: a run of one update took {seconds:.0f} s, {peak:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", default=[*HALF_TRAINED, "heater"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--online", action="store_true")
    parser.add_argument("--reading", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/offline"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.reading:
        return reading(arguments.out)
    for task in arguments.tasks:
        for seed in arguments.seeds:
            text = measure(task, seed, arguments.out, arguments.online)
            print(f"{task}, seed {seed}: {text}", flush=True)
    return None


if __name__ == "__main__":
    main()
