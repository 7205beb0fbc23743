"""The figures and tables that compare groups of seeds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps

from trimtab.monitor.standing import Standing
from trimtab.monitor.standing import ranked as by_rank
from trimtab.report import statistics
from trimtab.report.drawing import Plot, along, curve, legend, panels, shortened
from trimtab.report.page import PageTable
from trimtab.report.reading import RunGroup
from trimtab.store.folder import ENDED

MOST_COMPARED = 8
_PAIRS = colormaps["tab20"](range(20))
COLORS = [*_PAIRS[::2], *_PAIRS[1::2]]


def compare(groups: Sequence[RunGroup], differing: list[str]) -> Iterator[Plot | PageTable]:
    if problems := [t for group in groups for t in group.logs if t.status not in ENDED]:
        rows = [
            [t.path, t.status, t.record.get("steps", 0), t.record.get("error") or ""]
            for t in problems
        ]
        caption = "They are in no figure of final returns, which may flatter their group."
        columns = ["run", "status", "saved at", "cause"]
        yield PageTable("Failed and unfinished seeds", caption, columns, rows)
    for number, task in enumerate(dict.fromkeys(group.task for group in groups), 1):
        ranked = by_rank((group for group in groups if group.task == task), _standing)
        ranked.sort(key=lambda group: not len(group.scores))
        yield _scores(ranked, task)
        yield _curves(ranked[: len(COLORS)], task, number)
        if len(scored := [group for group in ranked if len(group.scores)]) > 1:
            yield _intervals(scored[: len(COLORS)], task, number)
            yield _improvement(scored[:MOST_COMPARED], task)
    if differing:
        rows = [[g.label, *(g.settings.get(name, "") for name in differing)] for g in groups]
        header: list[Any] = ["group", *differing]
        if len(differing) > len(groups):
            header, *rows = map(list, zip(header, *rows, strict=True))
        yield PageTable("Settings that differ", "All others are the same.", header, rows)


def _summary(group: RunGroup) -> float:
    return float(statistics.interquartile_mean(group.scores)) if len(group.scores) else -np.inf


def _standing(group: RunGroup) -> Standing:
    ended = [log.standing for log in group.logs if log.standing and log.status in ENDED]
    return Standing.mean(ended or [Standing(0)])._replace(score=_summary(group))


def _shown(value: Any, ends: statistics.Interval, style: str) -> str:
    span = f" ({ends[0]:{style}} to {ends[1]:{style}})" if ends else ""
    return f"{value:{style}}{span}"


def _score_row(group: RunGroup) -> list[str]:
    scores, steps = group.scores, [log.record.get("steps", 0) for log in group.logs]
    interval = statistics.interquartile_interval(scores)
    return [
        group.label,
        f"{len(scores)} of {len(group.logs)}",
        _shown(_summary(group), interval, ",.5g") if len(scores) else "",
        ", ".join(f"{score:,.5g}" for score in scores),
        " to ".join(dict.fromkeys(f"{pick(steps):,}" for pick in (min, max))),
        _standing(group).flaws,
    ]


def _scores(groups: Sequence[RunGroup], task: str) -> PageTable:
    caption = (
        f"From the last evaluation of each seed that ended. The 95% intervals need "
        f"{statistics.FEWEST_SEEDS} seeds. Groups with fewer breaches and failures come first."
    )
    header = ["group", "seeds counted", "interquartile mean", "each seed", "steps", "faults"]
    return PageTable(f"Final returns on {task}", caption, header, list(map(_score_row, groups)))


def _curves(groups: Sequence[RunGroup], task: str, number: int) -> Plot:
    figure, each = panels(2, height=3.2)
    for axes, against in zip(each, ("step", "seconds"), strict=True):
        lines = []
        for group, color in zip(groups, COLORS, strict=False):
            series = [log.series("eval_return", against) for log in group.logs]
            faint = {"color": color, "linewidth": 0.7, "marker": ""}
            for log, points in zip(group.logs, series, strict=True):
                label = f" {group.legend}: seed {log.settings['seed']}"
                curve(axes, *points, label=label, alpha=0.25, visible=len(groups) <= 3, **faint)
            x, scores = _aligned(group, series)
            middle = statistics.interquartile_mean(scores)
            lines.append(curve(axes, x, middle, label=f" {group.legend}", color=color, marker=""))
            if interval := statistics.interquartile_interval(scores):
                axes.fill_between(x, *interval, color=color, alpha=0.15, linewidth=0)
                for end, y in zip(("low", "high"), interval, strict=True):
                    axes.plot(x, y, label=f" {group.legend}: {end}", visible=False)
        along(axes, against)
    each[0].set_ylabel("evaluation return")
    legend(figure, lines, [group.legend for group in groups])
    caption = (
        f"Interquartile means over seeds for the best {len(COLORS)} groups at most, with their "
        "intervals. A seed that has ended keeps its last value, and failed seeds are left out. "
        "A curve stops where its slowest unfinished seed does."
    )
    return Plot(f"curves-{number}", f"Learning on {task}", caption, figure)


def _aligned(group: RunGroup, series: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return x [P], up to where all running seeds have come, and scores there [P, seeds]."""
    pairs = zip(group.logs, series, strict=True)
    kept = [(log, x, y) for log, (x, y) in pairs if len(x) and log.status != "failed"]
    if not kept:
        return np.empty(0), np.empty((0, 1))
    running = [x[-1] for log, x, _ in kept if log.status not in ENDED]
    stop = min(running, default=max(x[-1] for _, x, _ in kept))
    places = np.linspace(min(max(x[0] for _, x, _ in kept), stop), stop, 101)
    return places, np.stack([np.interp(places, x, y) for _, x, y in kept], axis=1)


def _intervals(groups: Sequence[RunGroup], task: str, number: int) -> Plot:
    figure, (axes,) = panels(1, height=0.6 + 0.3 * len(groups))
    bar = {"alpha": 0.35, "linewidth": 9, "solid_capstyle": "butt"}
    for row, (group, color) in enumerate(zip(groups, COLORS, strict=False)):
        name, scores = group.legend, group.scores
        if interval := statistics.interquartile_interval(scores):
            axes.plot(interval, [row, row], color=color, label=f" {name}: interval", **bar)
        axes.plot(scores, [row] * len(scores), ".", color=color, label=f" {name}: seeds")
        axes.plot(_summary(group), row, "|", color="black", markersize=12, label=f" {name}")
    axes.set_yticks(range(len(groups)), [shortened(group.legend, 45) for group in groups])
    axes.set(xlabel="final return", ylim=(len(groups) - 0.5, -0.5))
    caption = "Dots are seeds, the stroke is their interquartile mean, and the bar its interval."
    return Plot(f"final-{number}", f"Seeds on {task}", caption, figure)


def _improvement(groups: Sequence[RunGroup], task: str) -> PageTable:
    def cell(ours: RunGroup, theirs: RunGroup) -> str:
        pair = ours.scores, theirs.scores
        chance = statistics.improvement(*pair)
        interval = statistics.improvement_interval(*pair)
        return "" if ours is theirs else _shown(chance, interval, ".2f")

    rows = [
        [f"{n}. {ours.label}", *(cell(ours, theirs) for theirs in groups)]
        for n, ours in enumerate(groups, 1)
    ]
    caption = f"That a seed of the row beats one of the column, among the best {MOST_COMPARED}."
    caption += f" The 95% intervals need {statistics.FEWEST_RESAMPLED} seeds on each side."
    header = ["", *range(1, len(groups) + 1)]
    return PageTable(f"Probability of improvement on {task}", caption, header, rows)
