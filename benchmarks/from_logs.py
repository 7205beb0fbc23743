"""Learns from the logs of plants under their own controllers, and tries each policy on the plant.

    python benchmarks/from_logs.py [LOG ...] [--seeds 0 1 2] [--out FOLDER]

A log is named by its plant and by what it has: s for a test signal, p for setpoint steps and d for
drift, as in Kiln-spd. It may also be file.py:Plant:Controller, which gets a test signal. Logs and
finished runs are kept in FOLDER. Costs are shares of the controller's, which has no test signal.
"""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import logged_plants
import stored
from logged_plants import PLANTS, Shaken, names_of, write_log

import trimtab
from trimtab.monitor.traces import travel

HEATER = Path(__file__).resolve().parent.parent / "examples" / "tutorial" / "heater.py"
LOGS = ["Heater"] + [
    f"{plant.__name__}-{has}" for plant in PLANTS for has in ("spd", "sd", "p", "d")
]
SIGNAL, ROWS = 0.02, 20_000


def logged(name: str, out: Path) -> tuple[Path, Callable, Shaken]:
    """Return the log, what makes its plant, and its controller."""
    name = f"{HEATER}:Heater:PID" if name == "Heater" else name
    if ":" in name:
        file, *names = name.rsplit(":", 2)
        plant, controller = map(runpy.run_path(file).get, names)
        path, env, has = out / f"{names[0]}.csv", plant(), "s"
    else:
        kind, has = getattr(logged_plants, name.split("-")[0]), name.split("-")[1]
        plant, controller = partial(kind, "p" in has, "d" in has), kind.controller
        path, env = out / f"{name}.csv", plant(length=ROWS)
    shaken = partial(Shaken, controller(), env.action_space, SIGNAL * ("s" in has))
    if not path.exists():
        write_log(path, env, shaken(), ROWS)
    return path, plant, shaken()


def measure(name: str, seed: int, out: Path) -> stored.Figures:
    log, plant, controller = logged(name, out)
    (observed, acted), space = names_of(plant()), plant().action_space
    data = {"load": log, "observation_columns": observed, "action_columns": acted}
    bounds = {"action_low": space.low.tolist(), "action_high": space.high.tolist()}
    folder = out / f"{log.stem}-{seed}"
    try:
        run = trimtab.train(
            "auto", offline=True, demonstrations=data, seed=seed, out=folder, quiet=True, **bounds
        )
    except trimtab.UsageError as error:
        print(error)
        return {"cost": "refused"}
    ours = run.evaluate(env=plant, trace=True)
    theirs = run.evaluate_baseline(env=plant, baseline=controller.controller, trace=True)
    moved = [sum(travel(each.traces).values()) for each in (ours, theirs)]
    estimate, stated = run.record["estimate"], "none"
    if not estimate["why_no_estimate"]:
        ends = (estimate[f"estimated_{end}"] / estimate["logged_return"] for end in ("high", "low"))
        stated = "{:.2f}–{:.2f}".format(*ends)
    as_logged = run.evaluate_baseline(env=plant, baseline=controller)
    return {
        "cost": ours.mean / theirs.mean,
        "travel": moved[0] / moved[1],
        "cost as logged": ours.mean / as_logged.mean,
        "its stated range": stated,
        "seconds": round(run.record["seconds"]["total"]),
    }


if __name__ == "__main__":
    arguments = stored.parser(__doc__, LOGS, "from-logs").parse_args()
    stored.measure_each(arguments, measure, {"from-logs": LOGS})
