"""Draws the picture of docs/results.md from the curves that learning.py has kept.

python benchmarks/curves.py
"""

import csv
from collections.abc import Iterable
from pathlib import Path

import matplotlib
import numpy as np

import trimtab
from trimtab.report.drawing import STYLE, along, panels

CURVES = Path(__file__).absolute().parent / "curves"
DOCS = CURVES.parent.parent / "docs"
COLUMNS = ("seed", "step", "seconds", "return")


def keep(row: str, runs: Iterable[trimtab.Run]) -> None:
    """Stores the evaluations of a row's seeds, so that one row can be run again alone."""
    CURVES.mkdir(exist_ok=True)
    lines = [",".join(COLUMNS)]
    for seed, run in enumerate(runs):
        with (run.path / "metrics.csv").open() as file:
            lines += [
                f"{seed},{own['step']},{float(own['seconds']):.1f},{float(own['eval_return']):.4g}"
                for own in csv.DictReader(file)
                if own["eval_return"]
            ]
    (CURVES / f"{row}.csv").write_text("\n".join(lines) + "\n")


def plot(axes, row: str) -> None:
    table = np.loadtxt(CURVES / f"{row}.csv", delimiter=",", skiprows=1)
    for seed in np.unique(table[:, 0]):
        own = table[table[:, 0] == seed]
        axes.plot(own[:, COLUMNS.index("step")], own[:, -1], linewidth=1.2)
    along(axes, "step")


def draw_all() -> None:
    rows = sorted(file.stem for file in CURVES.glob("*.csv"))
    figure, each = panels(len(rows), across=4, height=1.6)
    for axes, row in zip(each, rows, strict=True):
        plot(axes, row)
        axes.set(title=row, xlabel="")
    figure.savefig(DOCS / "curves.png", dpi=110)


if __name__ == "__main__":
    with matplotlib.rc_context(STYLE):
        draw_all()
