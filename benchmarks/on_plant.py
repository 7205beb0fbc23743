"""Learns on single instances within a small budget, and times an Agent in a fixed-rate loop.

    python benchmarks/on_plant.py [TASK ...] [--seeds 0 1 2] [--out FOLDER]
    python benchmarks/on_plant.py --latency

Every step of the instance counts. A process plant starts under its PI controller.
"""

import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import stored
from logged_plants import Basin, Blender, Winder

import trimtab

STEPS = {"Pendulum-v1": 600, "InvertedPendulum-v5": 1_500, "Reacher-v5": 3_000}
PLANTS = {plant.__name__: plant for plant in (Basin, Blender, Winder)}
RATE, TIMED_STEPS = 200, 10_000
AGENTS = {"from replay": TIMED_STEPS, "in a model": 3_000}
"""The budget by which `auto` chooses how to learn."""


def measure(task: str, seed: int, out: Path) -> stored.Figures:
    shared = {"seed": seed, "out": out / f"{task}-{seed}", "quiet": True}
    if plant := PLANTS.get(task):
        run = trimtab.train("auto", plant(), steps=3_000, baseline=plant.controller, **shared)
        share = run.evaluate(env=plant).mean / run.evaluate_baseline(env=plant).mean
        result = {"cost over the PI's": share}
    else:
        run = trimtab.train("auto", gymnasium.make(task), steps=STEPS[task], **shared)
        result = {"return": run.evaluate(env=task).mean}
    seconds = round(run.record["seconds"]["total"])
    return {"real steps": run.record["steps"], "seconds": seconds, **result}


def latency(row: str, seed: int, _: Path) -> stored.Figures:
    """Run Pendulum at a fixed rate, with a save every five seconds."""
    env, times = gymnasium.make("Pendulum-v1"), []
    spaces = env.observation_space, env.action_space
    with (
        tempfile.TemporaryDirectory() as folder,
        trimtab.Agent("auto", *spaces, background=True, steps=AGENTS[row], seed=seed) as agent,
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
    return {"median, ms": usual, "99.9th percentile": rare, "worst": worst, "return": mean}


if __name__ == "__main__":
    parser = stored.parser(__doc__, STEPS | PLANTS, "on-plant")
    parser.add_argument("--latency", action="store_true")
    if (arguments := parser.parse_args()).latency:
        arguments.rows = list(AGENTS)
    tables = {"on-plant": STEPS | PLANTS, "latency": AGENTS}
    stored.measure_each(arguments, latency if arguments.latency else measure, tables)
