"""Compares the margins that `eval` finds with the analytic ones of random linear loops.

python benchmarks/margins.py [LOOPS] [SEED]
"""

import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.monitor.margins import GAINS, LOWER_GAINS, TWINS, find_margins, stable_loops

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from linear_loops import Loop, probe_of_loops


def draw_loop(rng):
    """A lag, an integrator or an unstable plant, with a gain margin of at least 1.15."""
    while True:
        dead, lag = int(rng.choice([0, 1, 2, 3, 5, 8, 12, 20])), np.exp(rng.uniform(0.7, 4.4))
        pole = np.exp(rng.choice([-1, -1, 0, 0.5]) / lag)
        slope = np.exp(rng.uniform(-2, 2)) / lag
        p = np.exp(rng.uniform(-1.8, 0.2)) / slope / (dead + 1)
        i = p / min(lag, (dead + 1) * rng.uniform(4, 12)) * (rng.random() < 0.75)
        loop = Loop(
            pole, slope, dead, p, i, p * dead * rng.uniform(0.1, 0.5) * (rng.random() < 0.3)
        )
        if loop.is_stable() and loop.is_stable(1.15) and loop.is_stable(0.87):
            return loop


def draw_case(rng):
    loops = [draw_loop(rng) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
    # The shortest episodes hold about two periods of the oscillation at the gain margin.
    shortest = max(40, 8 * max(each.dead + 1 for each in loops))
    plant = {"length": max(shortest, int(rng.choice([40, 100, 200, 500, 2000])))}
    plant["rest"] = float(rng.choice([8, 30, 50, 85]))
    sizes = {"noise": [0, 0.1, 1], "steps": [0, 3, 20], "load": [0, 1, 3]}
    return loops, plant | {name: float(rng.choice(each)) for name, each in sizes.items()}


def unstable(count, seed):
    """Count the loops that get margins of stability though their gain is 10% to 200% too high."""
    wrong = 0
    for number in range(count):
        (loop, *others), plant = draw_case(rng := np.random.default_rng([seed, number]))
        factor = loop.edge(100) * np.exp(rng.uniform(0.1, 1.1))
        loop = replace(loop, p=factor * loop.p, i=factor * loop.i, d=factor * loop.d)
        with probe_of_loops([loop, *others], **plant) as probe:
            probe.begin()
            if not isinstance(stable_loops(probe, [probe.play(n) for n in range(TWINS)]), str):
                wrong += 1
                print(number, "is taken for stable", [loop, *others], plant)
    print(f"{wrong} of {count} unstable loops are taken for stable.")


def main(count=200, seed=0):
    errors, seconds, missing = defaultdict(list), [], 0
    for number in range(count):
        loops, plant = draw_case(np.random.default_rng([seed, number]))
        began = time.process_time()
        with probe_of_loops(loops, **plant) as probe:
            margins = find_margins(probe)
        seconds.append(time.process_time() - began)
        if not (found := margins.stability):
            missing += 1
            print(number, margins.note, loops, plant)
            continue
        delay = min(each.delay_margin for each in loops)
        pairs = {
            "gain": (found.gain, min(each.edge(GAINS[-1]) for each in loops)),
            "lower_gain": (found.lower_gain, max(each.edge(LOWER_GAINS[-1]) for each in loops)),
            "delay": (found.delay_steps, delay),
        }
        for name, (ours, right) in pairs.items():
            is_within = ours < right * 1.001 if name != "lower_gain" else ours > right / 1.001
            if name in found.beyond and is_within:
                continue  # It rightly says that the margin lies beyond its search.
            errors[name].append(ours / right - 1)
            if abs(errors[name][-1]) > 0.1:
                print(number, f"{name} is {ours:.3g}, not {right:.3g}", loops, plant)
    for name, each in errors.items():
        median, within = np.median(np.abs(each)), (np.abs(each) <= 0.1).sum()
        print(f"{name}: {within} of {len(each)} within 10%, median error {median:.1%}, ", end="")
        print(f"from {min(each):+.1%} to {max(each):+.1%}")
    print(f"No margins for {missing} of {count}. The median loop took {np.median(seconds):.1f} s.")
    unstable(count // 3, seed)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
