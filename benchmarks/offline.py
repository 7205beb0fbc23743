"""Learns from the logs of a half-trained, noisy policy, and then goes on in the simulator.

    python benchmarks/offline.py [TASK ...] [--seeds 0 1 2] [--out FOLDER]
    python benchmarks/offline.py --reading    # The time and memory for ten million rows.

A task may also be file.py:Plant:Controller. Logs and finished runs are kept in FOLDER.
"""

import csv
import resource
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import polars as pl
import stored
from logged_plants import Shaken

import trimtab

LOGGING_SEED = 1_000
HALF_WAY = {"Pendulum-v1": -700, "Hopper-v5": 1_500, "HalfCheetah-v5": 4_500}
"""A policy is logged as soon as its evaluation passes this."""
ROWS = {"Pendulum-v1": 20_000, "Hopper-v5": 100_000, "HalfCheetah-v5": 100_000}
NOISE = 0.05
"""As a share of each action's range."""
ONLINE_STEPS = {"Pendulum-v1": 10_000, "Hopper-v5": 150_000, "HalfCheetah-v5": 150_000}


def write_log(path: Path, env: gymnasium.Env, controller: Shaken, rows: int) -> None:
    table, episode = [], 0
    while len(table) < rows:
        observation, is_over = env.reset(seed=LOGGING_SEED + episode)[0], False
        controller.reset()
        while not is_over:
            action = controller(observation)
            after, reward, terminated, truncated, _ = env.step(action)
            table.append([episode, *observation, *action, reward, int(terminated)])
            observation, is_over = after, terminated or truncated
        table.append([episode, *observation, *[""] * (len(action) + 2)])
        episode += 1
    names = [f"obs_{n}" for n in range(len(observation))]
    names += [f"action_{n}" for n in range(len(action))]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["episode", *names, "reward", "terminated"], *table])


def half_trained(task: str, out: Path) -> Callable:
    def stop_half_way(event: trimtab.Event) -> None:
        if event.kind == "evaluation" and event.data["mean"] > HALF_WAY[task]:
            event.stop()

    steps, seed = ONLINE_STEPS[task], LOGGING_SEED
    settings = {"steps": steps, "eval_every": steps // 100, "callback": stop_half_way}
    while True:  # A seed may never get that far.
        if not (folder := out / f"{task}-logger-{seed}").exists():
            trimtab.train("auto", task, out=folder, seed=seed, quiet=True, **settings)
        if trimtab.Run(folder).record["status"] == "stopped":
            return trimtab.load_policy(folder)
        seed += 1


def logged(task: str, out: Path) -> tuple[str, Path, Shaken]:
    """The environment's name, its log and the controller that made that."""
    if task in HALF_WAY:
        name, env, controller = task, gymnasium.make(task), half_trained(task, out)
    else:
        file, plant, pid = task.rsplit(":", 2)
        module = runpy.run_path(file)
        name, env, controller = f"{file}:{plant}", module[plant](), module[pid]()
    log = out / f"{name.rpartition(':')[2]}.csv"
    shaken = partial(Shaken, controller, env.action_space, NOISE, LOGGING_SEED)
    if not log.exists():
        write_log(log, env, shaken(), ROWS.get(task, 50_000))
    return name, log, shaken()


def measure(task: str, seed: int, out: Path) -> stored.Figures:
    name, log, controller = logged(task, out)
    shared, folder = {"seed": seed, "quiet": True}, out / f"{log.stem}-{seed}"
    settings = {"offline": True, "demonstrations": {"load": log}}
    run = trimtab.train("auto", name, out=folder, eval_every=0, **settings, **shared)
    episodes, estimate = 100 if task == "Pendulum-v1" else 20, run.record["estimate"]
    ends, stated = [estimate[f"estimated_{end}"] for end in ("low", "high")], "none"
    if None not in ends:
        stated = " to ".join(map(stored.number, ends))
    figures = {
        "logged return": run.evaluate_baseline(episodes, baseline=controller).mean,
        "the policy's": run.evaluate(episodes).mean,
        "its stated range": stated,
    }
    if steps := ONLINE_STEPS.get(task):
        shared |= {"steps": steps, "init_from": folder, "out": f"{folder}-online"}
        later = trimtab.train("auto", task, **shared)
        curve = pl.read_csv(later.path / "metrics.csv", infer_schema_length=None)["eval_return"]
        figures |= {"online: lowest": curve.min(), "at the end": later.evaluate(episodes).mean}
    return figures


def reading(out: Path, rows: int = 10_000_000) -> None:
    """A historian's export: dates, semicolons and decimal commas."""
    out.mkdir(parents=True, exist_ok=True)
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


if __name__ == "__main__":
    parser = stored.parser(__doc__, HALF_WAY, "offline")
    parser.add_argument("--reading", action="store_true")
    if (arguments := parser.parse_args()).reading:
        reading(arguments.out)
    else:
        stored.measure_each(arguments, measure, {"offline": HALF_WAY})
