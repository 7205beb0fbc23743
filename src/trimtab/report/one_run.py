"""The figures of one run that come from its metrics."""

from collections.abc import Iterator
from typing import Any

from trimtab.monitor.metrics import ACTIVITIES, COUNTS
from trimtab.report.drawing import BASELINE, Plot, along, curve, legend, panels
from trimtab.report.reading import RunLog

_ACTIVITY_NAMES = ("collecting", "learning", "evaluating", "saving", "starting, and the rest")


def from_metrics(log: RunLog) -> Iterator[Plot]:
    if not log.columns:
        yield Plot("return", "Return", "The run has logged nothing yet.")
        return
    yield _returns(log)
    if agents := [name for name in log.columns if name.startswith("return.")][:20]:
        figure, (axes,) = panels(1)
        lines = [curve(axes, *log.series(name)) for name in agents]
        along(axes, "step")
        legend(figure, lines, [name.removeprefix("return.") for name in agents])
        yield Plot("agents", "Each agent's return", "In training, for up to 20 agents.", figure)
    figure, (axes,) = panels(1, height=2.2)
    legend(figure, *_both(log, axes, "length", "step"))
    axes.set(ylabel="length", ylim=(0, 1.05 * axes.get_ylim()[1]))
    yield Plot("lengths", "Episode lengths", "In steps.", figure)
    yield _losses(log)
    yield _time(log)


def _both(log: RunLog, axes: Any, name: str, against: str) -> tuple[list[Any], list[str]]:
    training, evaluation = log.series(name, against), log.series(f"eval_{name}", against)
    lines = [
        curve(axes, *training, color="C0", alpha=0.6, label="training"),
        curve(axes, *evaluation, color="C1", marker="o", markersize=4, label="evaluation"),
    ]
    along(axes, against)
    return lines, ["training", "evaluation"]


def _returns(log: RunLog) -> Plot:
    figure, (by_step, by_time) = panels(2)
    for axes, against in (by_step, "step"), (by_time, "seconds"):
        lines, labels = _both(log, axes, "return", against)
        if "eval_baseline" in log.columns:
            x, y = log.series("eval_baseline", against)
            lines.append(curve(axes, x, y, label="baseline", **BASELINE))
            labels.append("baseline")
    legend(figure, lines, labels)
    by_step.set_ylabel("return")
    caption = "Training episodes have exploration noise, and evaluations none."
    return Plot("return", "Return", caption, figure)


def _losses(log: RunLog) -> Plot:
    general = (*COUNTS, "return", "length", "score", "cpu_percent", "memory_mb")
    names = [
        name
        for name in log.columns
        if name not in general
        and not name.endswith("seconds")
        and not name.startswith(("eval_", "return."))
    ]
    names = sorted(names, key=lambda name: "loss" not in name)[:18]
    if not names:
        return Plot("losses", "Losses", "The run has made no update yet.")
    figure, each = panels(len(names), across=3, height=2.2)
    for name, axes in zip(names, each, strict=True):
        x, y = log.series(name)
        curve(axes, x, y)
        axes.set(title=name, yscale="log" if 0 < 100 * y.min() < y.max() else "linear")
        along(axes, "step")
    return Plot("losses", "Losses and other metrics", "Means since the row before.", figure)


def _time(log: RunLog) -> Plot:
    total = log.columns["seconds"][-1]
    spent = [log.columns[f"{activity}_seconds"][-1] for activity in ACTIVITIES]
    spent.append(max(total - sum(spent), 0))
    figure, (axes,) = panels(1, height=1.7)
    # A figure is copied by pickling, which from Python 3.14 fails on an axis of categories.
    bars = axes.barh(range(len(spent)), spent, tick_label=_ACTIVITY_NAMES)
    axes.bar_label(bars, [f"{part:,.1f} s ({part / total:.0%})" for part in spent], padding=4)
    axes.set(xlabel="seconds", xlim=(0, 1.2 * max(spent)))
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    note = " The device loop counts collecting as learning." * (log.settings["loop"] == "device")
    return Plot("time", "Where the time went", f"Up to the last row of metrics.{note}", figure)
