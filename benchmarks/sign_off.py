"""Measures what an engineer checks before signing a controller off.

    python benchmarks/sign_off.py [ROW ...] [--seeds 0 1 2] [--out FOLDER]

docs/results.md says what each figure is.
"""

from functools import partial
from pathlib import Path

import control_plants as plants
import numpy as np
import stored
from stored import Figures

import trimtab
from trimtab.monitor.traces import travel
from trimtab.policy.loaded import Policy

FOLLOW = {
    "Heater": {"temperature": "setpoint"},
    "Column": {"xD": "spD", "xB": "spB"},
    "Rig": {"T1": "r1", "T2": "r2"},
}
UPSETS = {"load": -0.05}, {"gain": 0.8}
STEPS, UPSET_AT, MEASURED = 30_000, 200, slice(400, 700)


def named(name: str) -> str:
    return f"{Path(plants.__file__).resolve()}:{name}"


def offset(plant: str, controller) -> float:
    """The size of the mean error some time after an upset, over outputs, upsets and episodes."""
    count, found = len(FOLLOW[plant]), []
    for seed in range(10):
        env, errors = getattr(plants, plant)(quiet=True), []
        observation, _ = env.reset(seed=seed)
        controller.reset()
        for step in range(MEASURED.stop):
            vars(env).update(UPSETS[seed % 2] if step == UPSET_AT else {})
            observation = env.step(controller(observation))[0]
            errors.append(observation[:count] - observation[count : 2 * count])
        found.append(abs(np.mean(errors[MEASURED], axis=0)))
    return float(np.mean(found))


def bump(plant: str, policy: Policy) -> float:
    """The largest move on taking over from the PI at a steady state, as a share of the range."""
    moves = []
    for seed in range(10):
        env, pi = getattr(plants, plant)(quiet=True), getattr(plants, f"{plant}PI")()
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(400):
            policy.track(observation, action := pi(observation))
            observation = env.step(action)[0]
        moves.append(
            abs(policy(observation) - action) / np.ptp(policy.interface.bounds.arrays[:2], 0)
        )
    return float(np.max(moves))


def against_baseline(run: trimtab.Run) -> Figures:
    ours, theirs = run.evaluate(trace=True), run.evaluate_baseline(trace=True)
    moved = [sum(travel(each.traces).values()) for each in (ours, theirs)]
    return {"cost": ours.mean / theirs.mean, "travel": moved[0] / moved[1]}


def regulator(plant: str, setting: str, train) -> Figures:
    options = {"baseline": named(f"{plant}PI"), "follow": FOLLOW[plant], setting: True}
    run = train("auto", named(plant), steps=STEPS, **options)
    policy = run.policy()
    bare = Policy(policy.interface, policy.layers, policy.weights, policy.about | {"follow": []})
    pi = getattr(plants, f"{plant}PI")
    controllers = policy, bare.correcting(pi) if bare.is_residual else bare, pi()
    names = "offset", "without integral action", "the baseline's"
    offsets = {name: offset(plant, each) for name, each in zip(names, controllers, strict=True)}
    return against_baseline(run) | offsets | {"bump, %": 100 * bump(plant, policy)}


def tutorial(train) -> Figures:
    return against_baseline(train(config=plants.TUTORIAL / "heater.toml"))


def tanks(hidden: bool, smoothness: float, train) -> Figures:
    options = {"limits": ["h3 < 4", "h4 < 4"], "follow": {"h1": "r1", "h2": "r2"}, "memory": True}
    options |= {"smoothness": smoothness} if smoothness else {}
    run = train("auto", named("Tanks"), steps=STEPS, env_kwargs={"hidden": hidden}, **options)
    policy = run.policy()

    def played(seed: int, apart: float, gain: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return for each step whether its call raised the flag, and whether it then breached."""
        env, rows, is_over = plants.Tanks(apart, hidden), [], False
        observation, _ = env.reset(seed=seed)
        policy.reset()
        while not is_over:
            observation, _, _, is_over, info = env.step(gain * policy(observation))
            rows.append((policy.outside > 0, max(info.values()) > 4))
        return tuple(np.transpose(rows))

    ordinary = np.mean([played(seed, 4)[0] for seed in range(40)])
    # A policy that sees the upper tanks keeps them down, unless its pumps are too strong.
    odd = (played(seed, 12, 1 if hidden else 1.4) for seed in range(100))
    warned = [flags[: breaches.argmax() + 1].any() for flags, breaches in odd if breaches.any()]
    return {
        "first breaches flagged": f"{sum(warned)} of {len(warned)}",
        "ordinary steps flagged, %": 100 * ordinary,
    }


REGULATORS = {
    f"{plant.lower()}-{setting}": partial(regulator, plant, setting)
    for plant in FOLLOW
    for setting in ("memory", "residual")
} | {"tutorial": tutorial}
TANKS = {
    "tanks" + "-hidden" * hidden + "-calm" * bool(smoothness): partial(tanks, hidden, smoothness)
    for smoothness in (0, 2)
    for hidden in (False, True)
}
ROWS = REGULATORS | TANKS


def measure(row: str, seed: int, out: Path) -> Figures:
    return ROWS[row](partial(trimtab.train, seed=seed, out=out / f"{row}-{seed}", quiet=True))


if __name__ == "__main__":
    arguments = stored.parser(__doc__, ROWS, "sign-off").parse_args()
    stored.measure_each(arguments, measure, {"sign-off": REGULATORS, "outside": TANKS})
