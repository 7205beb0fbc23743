"""The style and the drawing helpers that all figures share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

STYLE: Any = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "text.parse_math": False,  # A run's name stays text, dollar signs and all.
}
BASELINE: Any = {"color": "0.3", "linestyle": "--", "linewidth": 1, "marker": ""}
MOST_POINTS = 250


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure | None = None
    """None if the plot could not be drawn. The caption then says why."""


def panels(count: int, across: int = 2, height: float = 2.8) -> tuple[Figure, list[Any]]:
    rows = math.ceil(count / across)
    figure = Figure((9, height * rows + 0.2), layout="constrained")
    return figure, [figure.add_subplot(rows, min(count, across), n + 1) for n in range(count)]


def along(axes: Any, against: str) -> None:
    axes.set_xlabel({"step": "steps"}.get(against, against))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if against == "step" else "{x:,g}")


def curve(axes: Any, x: np.ndarray, y: np.ndarray, **style: Any) -> Any:
    """Draw a line and return it. Many points are thinned by averaging neighbors."""
    parts = min(len(x), MOST_POINTS)
    means = ([part.mean() for part in np.array_split(v, parts)] if parts else [] for v in (x, y))
    return axes.plot(*means, **{"marker": "." if parts < 30 else ""} | style)[0]


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend below the panels, and grow the figure so that they keep their size."""
    across = 4 if max(map(len, labels)) < 22 else 2
    figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(len(labels) / across))
    for handle, label in zip(handles, labels, strict=True):
        handle.set_label(f" {label}")  # The figure's CSV file names each series by its label.
    names = [shortened(f" {label}") for label in labels]
    figure.legend(handles, names, loc="outside lower center", ncols=across)


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"…{text[1 - most :]}"
