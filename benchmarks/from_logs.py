"""Learns from the logs of plants under their own controllers, and tries each policy on the plant.

    python benchmarks/from_logs.py [LOG ...] [--seeds 0 1 2] [--out FOLDER]

A log is named by its plant and by what it has: s for a test signal, p for setpoint steps and d for
drift, as in Kiln-spd. It may also be file.py:Plant:Controller, which gets a test signal. Logs and
finished runs are kept in FOLDER. Costs are shares of the controller's, which has no test signal.
"""

import argparse
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import logged_plants
from logged_plants import PLANTS, Shaken, names_of, write_log

import trimtab
from trimtab.monitor.traces import travel

HEATER = Path(__file__).resolve().parent.parent / "examples" / "tutorial" / "heater.py"
LOGS = [f"{plant.__name__}-{has}" for plant in PLANTS for has in ("spd", "sd", "p", "d")]
SIGNAL, ROWS = 0.02, 20_000


def logged(name: str, out: Path) -> tuple[Path, Callable, Shaken]:
    """Return the log, what makes its plant, and its controller."""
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


def measure(name: str, seed: int, out: Path) -> str:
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
        return f"refused: {str(error)[:60]}…"
    ours = run.evaluate(env=plant, trace=True)
    theirs = run.evaluate_baseline(env=plant, baseline=controller.controller, trace=True)
    moved = [sum(travel(each.traces).values()) for each in (ours, theirs)]
    text = f"cost {ours.mean / theirs.mean:.2f}, travel {moved[0] / moved[1]:.1f}"
    estimate, seconds = run.record["estimate"], run.record["seconds"]["total"]
    if estimate["why_no_estimate"]:
        return f"{text}; no estimate, as {estimate['why_no_estimate']}; {seconds:.0f} s"
    low, high = (
        estimate[f"estimated_{end}"] / estimate["logged_return"] for end in ("high", "low")
    )
    share = ours.mean / run.evaluate_baseline(env=plant, baseline=controller).mean
    verdict = (
        f"{share:.2f} is {'in' if low <= share <= high else 'outside'} {low:.2f} to {high:.2f}"
    )
    return f"{text}; beside the controller as logged, {verdict}; {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("logs", nargs="*", default=[f"{HEATER}:Heater:PID", *LOGS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/from-logs"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.logs:
        for seed in arguments.seeds:
            print(
                f"{Path(name).name}, seed {seed}: {measure(name, seed, arguments.out)}", flush=True
            )


if __name__ == "__main__":
    main()
