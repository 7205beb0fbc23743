"""Trains one config on each task of the suite, one run a core, and prints the scores.

    python benchmarks/suite.py NAME [--tasks ...] [--seeds 0 1 2] [--steps N] -- auto [FLAGS]

All that follows -- goes to `trimtab train`. Results are kept in OUT/NAME, so that a repeated
command does only what is missing, and one without -- only prints. A score is the return of 20 fresh
episodes, on a scale from `floor` to `best`. The figures of plain `auto` at the tasks' own budgets
are stored for docs/results.md. OUT/NAME/curves.png shows the large tasks.
"""

import argparse
import csv
import inspect
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import posed_tasks
import small_tasks
import stored

from trimtab.core.cores import allocated_cores
from trimtab.core.randomness import Stream
from trimtab.monitor.evaluation import episode_seeds
from trimtab.report.drawing import STYLE, along, panels


class Task(NamedTuple):
    env: str
    best: float
    floor: float = 0.0
    steps: int = 300_000
    flags: tuple[str, ...] = ()
    plain_sac: float | None = None
    figure: str = "mean"
    """What `eval` reports that is scored."""


def gym(name: str, best: float, plain_sac: float) -> dict[str, Task]:
    return {name: Task(f"{name}-v5", best, plain_sac=plain_sac)}


def control_suite(name: str, best: float, plain_sac: float | None = None) -> dict[str, Task]:
    flags = "--action-repeat", "2"
    return {name: Task(f"dm_control/{name}", best, flags=flags, plain_sac=plain_sac)}


def by_success(env: str, steps: int, *flags: str) -> Task:
    return Task(env, 1, steps=steps, flags=flags, figure="success_rate")


def small(kind: type[small_tasks.Small], steps: int = 20_000) -> dict[str, Task]:
    """Scored from random actions to the task's own controller, on the episodes of `eval`."""
    env = kind()
    env.action_space.seed(0)

    def at_random(_):
        masks = [env.action_masks().astype(np.int8)] if hasattr(env, "action_masks") else []
        return env.action_space.sample(*masks)

    def mean_return(controller) -> float:
        total, seeds = 0.0, episode_seeds(0, Stream.TEST_EPISODES, 20)
        for seed in seeds:
            observation, ends = env.reset(seed=seed)[0], ()
            while not any(ends):
                observation, reward, *ends, _ = env.step(controller(observation))
                total += reward
        return total / len(seeds)

    name = f"{inspect.getfile(kind)}:{kind.__name__}"
    return {kind.__name__: Task(name, mean_return(env.best), mean_return(at_random), steps)}


# At 300,000 decisions: SimbaV2's return at one update a step (Lee et al. 2025), and plain SAC's.
LARGE = {
    **gym("HalfCheetah", 9_426, 8_593),
    **gym("Hopper", 3_375, 2_160),
    **gym("Ant", 5_741, 2_226),
    **gym("Humanoid", 6_155, 3_015),
    **control_suite("cheetah-run", 899, 445),
    **control_suite("walker-run", 803, 607),
    **control_suite("quadruped-run", 921, 94),
    **control_suite("finger-turn-hard", 849, 478),
    **control_suite("cartpole-swingup-sparse", 831, 518),
    **control_suite("reacher-hard", 956, 794),
}
# From random actions to what the best controllers reach.
SMALL = {
    "Pendulum": Task("Pendulum-v1", -140, -1_230, 10_000),
    "LunarLander": Task("LunarLanderContinuous-v3", 280, -220, 100_000),
    "BipedalWalker": Task("BipedalWalker-v3", 300, -100, 200_000),
    **small(small_tasks.Noisy),
    **small(small_tasks.RandomEnds),
    **small(small_tasks.Distractors),
    **small(small_tasks.Setpoint),
}
POSED = {k: task for kind in posed_tasks.TASKS for k, task in small(kind, 30_000).items()}
# From standing still to what counts as solved.
STALLING = {
    "Swimmer": Task("Swimmer-v5", 360),
    "Hardcore": Task("BipedalWalkerHardcore-v3", 300, steps=3_000_000),
}
GOALS = {
    "FetchReach": by_success("FetchReach-v4", 10_000),
    "PointMaze": by_success("PointMaze_UMaze-v3", 30_000),
    "FetchPush": by_success("FetchPush-v4", 300_000),
    "FetchPickAndPlace": by_success("FetchPickAndPlace-v4", 500_000),
}
BODIES = {
    **control_suite("dog-trot", 679),
    **control_suite("humanoid-run", 135),
    **control_suite("humanoid-stand", 346),
}
ARMS = {
    name: by_success(f"MetaWorld/{name}-v3", 300_000, "--action-repeat", "2")
    for name in ("PickPlace", "Assembly", "LeverPull", "StickPull")
}
# From random actions to the returns of 0.2.0 in twice the steps.
FRAMES = "--pixels.render alone --pixels.crop 110 110 280 280 --pixels.size 32 --pixels.grey"
OTHER = {
    "frames": Task("Pendulum-v1", -143, -1_230, 10_000, tuple(FRAMES.split())),
    "spread": Task("mpe/simple_spread-v4", -10.2, -26, 200_000),
    "speaker-listener": Task("mpe/simple_speaker_listener-v4", -8.2, -40, 50_000),
}
GROUPS = {"large": LARGE, "small": SMALL, "posed": POSED, "stalling": STALLING, "goals": GOALS}
GROUPS |= {"bodies": BODIES, "arms": ARMS, "other": OTHER}
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}


def trimtab(*words: object) -> dict:
    threads = {"PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "trimtab", *map(str, words), "--json"]
    done = subprocess.run(command, env=threads | os.environ, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def measure(folder: Path, task: Task, seed: int, steps: int | None, words: list[str]) -> None:
    result = folder.with_suffix(".json")
    steps = steps or task.steps
    if result.exists() and json.loads(result.read_text())["steps"] >= steps:
        return
    flags = *task.flags, "--seed", seed, "--steps", steps, "--out", folder
    try:
        record = trimtab("train", words[0], task.env, *flags, *words[1:])
        last = trimtab("eval", folder)[task.figure]
    except RuntimeError as error:
        print(f"{folder} failed: {error}", file=sys.stderr)
        return
    seconds = record["seconds"]["total"]
    result.write_text(json.dumps({"steps": steps, "last": last, "seconds": seconds}))


def evaluations(folder: Path, *columns: str) -> list[list[float]]:
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["eval_return"]]
    return [[float(row[name]) for row in rows] for name in columns]


def figures(folder: Path, task: Task) -> stored.Figures:
    result = json.loads(folder.with_suffix(".json").read_text())
    found = {"steps": result["steps"], "result": result["last"], "reference": task.best}
    found["score"] = (result["last"] - task.floor) / (task.best - task.floor)
    found["seconds"] = round(result["seconds"])
    if task.plain_sac:
        rows = zip(*evaluations(folder, "step", "seconds", "eval_return"), strict=True)
        passing = (round(at) for step, at, got in rows if step and got >= task.plain_sac)
        found |= {"plain SAC": task.plain_sac, "seconds to pass it": next(passing, "never")}
    return found


def report(out: Path, is_stored: bool) -> None:
    for group, tasks in GROUPS.items():
        runs = [
            stored.record(name, int(path.stem[5:]), figures(path.with_suffix(""), task))
            for name, task in tasks.items()
            for path in sorted((out / name).glob("seed-*.json"))
        ]
        if runs:
            print(*stored.markdown(runs), sep="\n", end="\n\n")
        for run in runs * is_stored:
            stored.store(f"suite-{group}", run)


def draw(out: Path) -> None:
    figure, each = panels(len(LARGE), across=4, height=1.6)
    for axes, (name, task) in zip(each, LARGE.items(), strict=True):
        for path in sorted((out / name).glob("*/metrics.csv")):
            axes.plot(*evaluations(path.parent, "step", "eval_return"))
        axes.axhline(task.best, color="grey", linestyle="--", linewidth=1)
        along(axes, "step")
        axes.set(title=name, xlabel="")
    figure.savefig(out / "curves.png", dpi=110)


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name")
    parser.add_argument("--tasks", nargs="+", default=list(GROUPS), choices=[*GROUPS, *TASKS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="in place of each task's own budget")
    parser.add_argument("--cores", type=int, default=allocated_cores())
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    arguments, words = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    out = arguments.out / arguments.name
    out.mkdir(parents=True, exist_ok=True)
    names = [name for asked in arguments.tasks for name in GROUPS.get(asked, [asked])]
    with ThreadPoolExecutor(arguments.cores) as threads:
        runs = [
            threads.submit(
                measure, out / name / f"seed-{seed}", TASKS[name], seed, arguments.steps, words
            )
            for seed in arguments.seeds * bool(words)
            for name in names
        ]
    for run in runs:
        run.result()
    report(out, words == ["auto"] and not arguments.steps)
    with matplotlib.rc_context(STYLE):
        draw(out)


if __name__ == "__main__":
    main()
