"""Learns on single instances within a small budget, and times an Agent in a fixed-rate loop.

    python benchmarks/on_plant.py [TASK ...] [--seeds 0 1 2] [--out FOLDER]
    python benchmarks/on_plant.py --latency

Every step of the instance counts. A process plant starts under its PI controller.
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from logged_plants import Basin, Blender, Winder

import trimtab

STEPS = {"Pendulum-v1": 600, "InvertedPendulum-v5": 1_500, "Reacher-v5": 3_000}
PLANTS = {plant.__name__: plant for plant in (Basin, Blender, Winder)}
RATE, TIMED_STEPS = 200, 10_000


def measure(task: str, seed: int, out: Path) -> str:
    shared = {"seed": seed, "out": out / f"{task}-{seed}", "quiet": True}
    if plant := PLANTS.get(task):
        run = trimtab.train("auto", plant(), steps=3_000, baseline=plant.controller, **shared)
        share = run.evaluate(env=plant).mean / run.evaluate_baseline(env=plant).mean
        text = f"{share:.2f} of the PI's cost"
    else:
        run = trimtab.train("auto", gymnasium.make(task), steps=STEPS[task], **shared)
        text = f"return {run.evaluate(env=task).mean:,.1f}"
    held = [trial["held_up"] for trial in run.record["trials"]]
    return (
        f"{text}; {sum(held)} of {len(held)} trials held up; {run.record['seconds']['total']:.0f} s"
    )


def latency(**settings: object) -> str:
    """Run Pendulum at a fixed rate, with a save every five seconds."""
    env, times = gymnasium.make("Pendulum-v1"), []
    spaces = env.observation_space, env.action_space
    with (
        tempfile.TemporaryDirectory() as folder,
        trimtab.Agent("auto", *spaces, background=True, **settings) as agent,
    ):
        observation, first = env.reset(seed=0)[0], time.perf_counter()
        for step in range(1, TIMED_STEPS + 1):
            time.sleep(max(first + step / RATE - time.perf_counter(), 0))
            began = time.perf_counter()
            action = agent.act(observation)
            paused = time.perf_counter()
            observation, reward, *ends, _ = env.step(action)
            resumed = time.perf_counter()
            agent.observe(observation, reward, *ends)
            if step % (5 * RATE) == 0:
                agent.save(folder)
            times.append(time.perf_counter() - resumed + paused - began)
            observation = env.reset()[0] if any(ends) else observation
        agent.close()
        mean = trimtab.Run(folder).evaluate(env="Pendulum-v1").mean
    usual, rare, worst = 1e3 * np.quantile(times, [0.5, 0.999, 1])
    return f"{usual:.2f} ms, {rare:.2f} at the 99.9th percentile, {worst:.1f} at worst; {mean:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", default=[*STEPS, *PLANTS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--latency", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/on-plant"))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for steps in (TIMED_STEPS, 3_000) * arguments.latency:
            print(f"steps = {steps:,}, seed {seed}: {latency(steps=steps, seed=seed)}", flush=True)
        for task in arguments.tasks * (not arguments.latency):
            print(f"{task}, seed {seed}: {measure(task, seed, arguments.out)}", flush=True)


if __name__ == "__main__":
    main()
