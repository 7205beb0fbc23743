"""The page about a fitted model: its predictions of held-out data, and its step responses."""

from pathlib import Path
from typing import Any

import numpy as np

from trimtab.envs.plants.model import PlantModel
from trimtab.fitting.playback import step_responses
from trimtab.report.drawing import BASELINE, Plot, legend, panels, shortened
from trimtab.report.page import PageTable

MOST_OUTPUTS, MOST_ACTIONS = 8, 4
"""The most that are drawn. The table has them all."""


def sections(path: Path) -> list[Plot | PageTable]:
    model = PlantModel.load(path)
    outputs = np.flatnonzero(~model.arrays["replayed"])
    steps = int(np.clip(12 * model.about["response_steps"], 60, 3_000))
    found: list[Plot | PageTable] = [_summary(model), _errors(model, outputs)]
    if len(shown := outputs[:MOST_OUTPUTS]):
        found += [_predictions(model, shown), _responses(model, shown, steps)]
    return found


def _summary(model: PlantModel) -> PageTable:
    period, about = model.stated.period, model.about
    rows = {
        "model": about["text"],
        "warning": about["doubt"]
        and f"A policy that is learned in it may fail, as {about['doubt']}.",
        "data": f"{np.count_nonzero(model.arrays['position']):,} steps",
        "a step": f"{period:g} s" if period else "",
        "an episode": f"{about['episode_steps']:,} steps",
        "reward": f"the fit explains {1 - about['reward_error']:.1%} of its variance",
    }
    return PageTable("Summary", "", (), [row for row in rows.items() if row[1]])


def _errors(model: PlantModel, outputs: np.ndarray) -> PageTable:
    ours, unchanged = model.arrays["check.errors"] * model.arrays["scale"][: model.signals]
    ahead = sorted({0, len(ours) // 4, len(ours) - 1})
    header = ["signal", *(f"{n + 1} step{'s' * bool(n)} ahead" for n in ahead)]
    rows = [
        [model.names[index], *(f"{ours[n, index]:.3g} ({unchanged[n, index]:.3g})" for n in ahead)]
        for index in outputs
    ]
    caption = (
        "The root mean square, in each signal's units, of a fit to two thirds of the data. "
        "It includes noise and unmeasured disturbances. In brackets: that of expecting no change."
    )
    return PageTable("Errors on held-out data", caption, header, rows)


def _predictions(model: PlantModel, outputs: np.ndarray) -> Plot:
    at, predicted = model.arrays["check.rows"], model.arrays["check.signals"]
    logged = model.raw(model.arrays["rows"], slice(None))
    predicted = model.raw(predicted, slice(model.signals))
    actions = np.arange(model.signals, logged.shape[1])[:MOST_ACTIONS]
    times, unit = _times(model, len(at))
    figure, each = panels((len(outputs) + len(actions)) * at.shape[1], at.shape[1], 1.7)
    for (row, stretch), axes in np.ndenumerate(np.reshape(each, (-1, at.shape[1]))):
        column = [*outputs, *actions][row]
        is_output = row < len(outputs)
        (theirs,) = axes.plot(
            times, logged[at[:, stretch] + is_output, column], color="0.3", linewidth=1
        )
        if is_output:
            ours = _band(axes, times, predicted[:, :, stretch, column])
        axes.set(ylabel=shortened(model.names[column], 24) * (not stretch))
        axes.set(xlabel=unit * (row == len(outputs) + len(actions) - 1))
    legend(figure, [theirs, ours], ["logged", "predicted, and the members' range"])
    caption = (
        f"From one start each, the model predicts {len(at):,} steps by the logged actions and "
        "outside signals alone. It has not seen this data. A slow gap may be an unmeasured drift."
    )
    return Plot("predictions", "Many steps ahead", caption, figure)


def _responses(model: PlantModel, outputs: np.ndarray, steps: int) -> Plot:
    responses = step_responses(model, steps)[:MOST_ACTIONS]
    times, unit = _times(model, steps)
    figure, each = panels(len(outputs) * len(responses), len(responses), 2.0)
    for (row, action), axes in np.ndenumerate(np.reshape(each, (len(outputs), -1))):
        _band(axes, times, responses[action, :, :, outputs[row]])
        axes.axhline(0, **BASELINE)
        names = model.names[model.signals + action], model.names[outputs[row]]
        axes.set(title=" → ".join(shortened(name, 24) for name in names))
        axes.set(xlabel=unit * (row == len(outputs) - 1))
    caption = (
        "How each output answers a step of 1 in an action, averaged over logged operating points. "
        "The band is the members' range. Check the signs, the gains and the dead times."
    )
    return Plot("responses", "Step responses", caption, figure)


def _band(axes: Any, times: np.ndarray, values: np.ndarray) -> Any:
    """Draw the mean and the range of members' values [T, M], and return the line."""
    axes.fill_between(times, values.min(1), values.max(1), color="C0", alpha=0.25, linewidth=0)
    return axes.plot(times, values.mean(1), color="C0")[0]


def _times(model: PlantModel, steps: int) -> tuple[np.ndarray, str]:
    period = model.stated.period
    return np.arange(1, steps + 1) * (period or 1), "seconds" if period else "steps"
