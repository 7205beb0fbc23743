"""Saves each panel of a figure as a picture of its own, with a CSV file of its numbers."""

import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.collections import PathCollection

from trimtab.core.files import csv_bytes
from trimtab.report import page
from trimtab.report.drawing import Plot

INCHES = 4.5, 3.2
HEADER = ["series", "x", "y", "value"]
"""The columns of a panel's CSV file. Only a heat map fills `value`."""


def files_of(plot: Plot, kind: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each panel's files. The first has the plot's own name."""
    assert plot.figure is not None
    panels = [axes for axes in plot.figure.axes if axes.get_label() != "<colorbar>"]
    for number, axes in enumerate(panels):
        title = re.sub(r"[^a-z0-9]+", "-", _title(axes).lower()).strip("-")[:40]
        name = f"{plot.name}-{number + 1}-{title}".rstrip("-") if number else plot.name
        yield f"{name}.{kind}", page.picture(_alone(plot, number), kind)
        yield f"{name}.csv", csv_bytes(_rows(axes))


def _title(axes: Any) -> str:
    return axes.get_title() or axes.get_title("left") or axes.get_xlabel()


def _alone(plot: Plot, number: int) -> Plot:
    figure = pickle.loads(pickle.dumps(plot.figure))  # A deepcopy would share lists with it.
    for bar in [image.colorbar for axes in figure.axes for image in axes.images if image.colorbar]:
        bar.remove()
    kept, first, last = figure.axes[number], figure.axes[0], figure.axes[-1]
    kept.set(
        xlabel=kept.get_xlabel() or last.get_xlabel(),
        ylabel=kept.get_ylabel() or first.get_ylabel(),
    )
    kept.tick_params(labelbottom=True)
    for axes in [axes for axes in figure.axes if axes is not kept]:
        axes.remove()
    kept.set_subplotspec(figure.add_gridspec(1, 1)[0])
    for image in kept.images:
        figure.colorbar(image)
    labels = []
    for legend in list(figure.legends):
        labels = [text.get_text() for text in legend.get_texts()]
        legend.remove()
        figure.legend(legend.legend_handles, labels, loc="outside lower center")
    figure.set_size_inches(INCHES[0], INCHES[1] + 0.19 * len(labels))
    return plot._replace(figure=figure)


def _rows(axes: Any) -> Iterator[list[str]]:
    yield HEADER
    for name, points in _series(axes):
        name = name.strip() if name and name[0] != "_" else _title(axes)
        name = f"'{name}" if name[:1] in tuple("=+-@") else name  # Not as a formula.
        for x, y, *value in ([f"{number:.9g}" for number in point] for point in points):
            yield [name, x, y, "".join(value)]


def _series(axes: Any) -> Iterator[tuple[Any, Any]]:
    for line in axes.lines:
        yield line.get_label(), line.get_xydata()
    for dots in (each for each in axes.collections if isinstance(each, PathCollection)):
        yield dots.get_label(), dots.get_offsets()
    ticks = [tick.get_text() for tick in axes.get_yticklabels()]
    for place, patch in enumerate(axes.patches):
        if hasattr(patch, "get_width"):
            yield ticks[place], [(patch.get_width(), place)]
        else:  # The outline of a histogram.
            yield patch.get_label(), patch.get_xy()
    for image in axes.images:
        values = np.ma.filled(image.get_array(), np.nan)
        left, right, bottom, top = image.get_extent()
        rows, columns = np.indices(values.shape) + 0.5
        x = left + (right - left) * columns / values.shape[1]
        y = bottom + (top - bottom) * rows / values.shape[0]
        yield "_", np.stack([x, y, values], -1).reshape(-1, 3)
