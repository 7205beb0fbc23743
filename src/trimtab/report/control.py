"""Report sections on a policy as a controller: its baseline, its traces and a grid of plants."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import CenteredNorm

from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.traces import BAND, TAIL, Trace
from trimtab.report.drawing import Plot, along, legend, panels, shortened
from trimtab.report.page import PageTable
from trimtab.training.assessment import Assessment, Assessor, grid_rows

EPISODES_EACH_PLANT = 5
MOST_OF_A_KIND, MOST_LABELED = 8, 7


def as_controller(assessor: Assessor, best: bool) -> Iterator[Plot | PageTable]:
    if assessor.is_judged or assessor.has_margins:
        found = assessor.probed(assessor.judge({}, trace=True, best=best), best=best)
        yield _figures(found)
        if any(found.responses.values()):
            yield _responses(found)
    else:
        found = assessor.assess({}, 1, best=best, trace=True)
    yield _over_time(found.traces)


def over_grid(
    assessor: Assessor, points: Sequence[dict[str, Any]], best: bool
) -> Iterator[Plot | PageTable]:
    grid = [assessor.assess(point, EPISODES_EACH_PLANT, best=best) for point in points]
    yield _heat_map(grid)
    caption = f"Mean returns of {EPISODES_EACH_PLANT} fresh episodes on each."
    yield PageTable("Each plant of the grid", caption, *grid_rows(grid))


def _figures(found: Assessment) -> PageTable:
    each = [*found.seeds.values(), *filter(None, [found.baseline])]
    rows = [["return", *(evaluation.figure for evaluation in each)]]
    if found.policy.breaches:
        rows.append(["steps beyond a limit", *(f"{e.breach_rate:.2%}" for e in each)])
    caption = f"{' '.join(found.verdict.lines)} From {len(each[0].returns)} fresh episodes."
    if found.policy.traces[0].follows:
        caption += (
            f" Settled means within {BAND:.0%} of the step, and the offset is the mean error in "
            f"the last {TAIL:.0%} of the time before the target's next step."
        )
    caption = " ".join([caption, *found.notes])
    title = "Against the baseline" if found.baseline else "As a controller"
    return PageTable(title, caption, ["", *found.traces], rows + found.rows)


def _style(number: int, controller: str) -> dict[str, Any]:
    style = {"color": "0.55", "zorder": 1.9} if controller == "baseline" else {}
    return {"color": f"C{number}", "linewidth": 1.1, "label": controller} | style


def _responses(found: Assessment) -> Plot:
    signals = list(dict.fromkeys(name for each in found.responses.values() for name in each))
    figure, each = panels(len(signals := signals[:MOST_OF_A_KIND]))
    handles, period = {}, found.policy.traces[0].period
    for signal, axes in zip(signals, each, strict=True):
        for number, (controller, responses) in enumerate(found.responses.items()):
            if response := responses.get(signal):
                points = response.steps * (period or 1), response.curve
                (handles[controller],) = axes.plot(*points, **_style(number, controller))
        for edge in 1 - BAND, 1 + BAND:
            axes.axhline(edge, color="black", linewidth=0.8, linestyle=":")
        axes.set_title(shortened(signal), loc="left")
        axes.set_ylabel("share of the step")
        along(axes, "seconds" if period else "step")
    legend(figure, list(handles.values()), list(handles))
    caption = f"The median of several responses. The dotted lines are {BAND:.0%} from the target."
    return Plot("steps", "Step responses", caption, figure)


def _over_time(traces: Mapping[str, Sequence[Trace]]) -> Plot:
    firsts = {name: episodes[0] for name, episodes in traces.items()}
    ours = next(iter(firsts.values()))
    targets = dict(ours.follows)
    watched = [*targets, *(limit.signal.name for limit in ours.limits)]
    others = [name for name in ours.observations if name not in targets.values()]
    kinds = watched, others, list(ours.actions), list(ours.info)
    names = list(dict.fromkeys(name for kind in kinds for name in kind[:MOST_OF_A_KIND]))
    figure, each = panels(len(names), across=1, height=1.45)
    handles, unit = {}, ours.period or 1
    for name, axes in zip(names, each, strict=True):
        for number, (controller, trace) in enumerate(firsts.items()):
            style = _style(number, controller)
            style["drawstyle"] = "steps-post" if name in trace.actions else "default"
            (handles[controller],) = axes.plot(trace.steps * unit, trace.signal(name), **style)
        if name in targets:
            dashed = {"color": "black", "linewidth": 0.8, "linestyle": "--", "label": "target"}
            (handles["target"],) = axes.plot(
                ours.steps * unit, ours.signal(targets[name]), **dashed
            )
        for limit in (limit for limit in ours.limits if limit.signal.name == name):
            handles["limit"] = axes.axhline(
                limit.bound, color="C3", linewidth=0.8, linestyle=":", label="limit"
            )
        axes.set_title(shortened(name), loc="left")
        axes.ticklabel_format(axis="y", useOffset=False)
        if axes is not each[-1]:
            axes.sharex(each[-1])
            axes.tick_params(labelbottom=False)
    along(each[-1], "seconds" if ours.period else "step")
    legend(figure, list(handles.values()), list(handles))
    some = f" Up to {MOST_OF_A_KIND} of each kind." * any(len(k) > MOST_OF_A_KIND for k in kinds)
    caption = f"The observations, actions and logged info of one fresh episode.{some}"
    return Plot("traces", "Over time", caption, figure)


def _heat_map(grid: Sequence[Assessment]) -> Plot:
    keys = list(grid[0].plant)[:2]
    places = [
        [f"{n:.6g}" if type(n := a.plant[k]) is float else str(n) for k in keys] for a in grid
    ]
    ticks = [list(dict.fromkeys(column)) for column in zip(*places, strict=True)]
    cells = np.array([[*map(list.index, ticks, place), 0][:2] for place in places]).T

    def lowest(values: Sequence[float | None]) -> np.ndarray:
        table = np.full(cells.max(1) + 1, np.inf)
        with np.errstate(invalid="ignore"):
            np.minimum.at(table, tuple(cells), np.array(values, float))
        return table.T

    def returns(played: Sequence[Evaluation]) -> np.ndarray:
        return lowest([None if any(each.failures) else each.mean for each in played])

    tables = {"policy": returns([found.policy for found in grid])}
    if grid[0].baseline:
        tables["baseline"] = returns([found.baseline for found in grid if found.baseline])
    known = [value for value in np.ravel([*tables.values()]) if not np.isnan(value)] or [0]
    shared: dict[str, Any] = {"vmin": min(known), "vmax": max(known)}
    if grid[0].advantage:
        tables["difference"] = lowest([found.advantage.mean for found in grid if found.advantage])
    figure, each = panels(len(tables), across=3, height=2.9 if len(keys) > 1 else 1.6)
    for (title, table), axes in zip(tables.items(), each, strict=True):
        colors = {"cmap": "RdBu", "norm": CenteredNorm()} if title == "difference" else shared
        image = axes.imshow(table, origin="lower", aspect="auto", **colors)
        axes.set(title=title, xlabel=keys[0], ylabel="".join(keys[1:]), yticks=[])
        for axis, labels in zip((axes.xaxis, axes.yaxis), ticks, strict=False):
            axis.set_ticks(range(len(labels)), labels)
        axes.grid(False)
        if max(table.shape) > MOST_LABELED:
            figure.colorbar(image)
            continue
        for (y, x), value in np.ndenumerate(table):
            ink = "black" if np.mean(image.cmap(image.norm(value))[:3]) > 0.5 else "white"
            text = f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
            text, ink = ("failed", "black") if np.isnan(value) else (text, ink)
            axes.text(x, y, text, ha="center", va="center", color=ink, size=7)
    caption = "Mean returns." + " Blue is where the policy is ahead." * (len(tables) > 1)
    caption += " Each cell is the lowest over the other arguments." * (len(grid[0].plant) > 2)
    return Plot("grid", "Over a grid of plants", caption, figure)
