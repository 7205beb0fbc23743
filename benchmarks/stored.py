"""Stores what the benchmarks measure in benchmarks/results, and writes it into docs/results.md.

    python benchmarks/stored.py

A table is a file with a line for each run. A later line replaces one of the same row and seed.
"""

import argparse
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import product
from pathlib import Path
from statistics import fmean

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parent.parent / "docs" / "results.md"
TABLE = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

Figures = dict[str, float | str]


def processor() -> str:
    """Cloud machines give one name to several generations, which the family tells apart."""
    found = dict(re.findall(r"(model name|cpu family)\s*: (.+)", Path("/proc/cpuinfo").read_text()))
    return f"{found['model name']}, family {found['cpu family']}"


def record(row: str, seed: int, figures: Figures) -> dict:
    rounded = {k: v if isinstance(v, str | int) else float(f"{v:.5g}") for k, v in figures.items()}
    return {"row": row, "seed": seed, "processor": processor(), "figures": rounded}


def store(table: str, run: dict) -> None:
    with (RESULTS / f"{table}.jsonl").open("a", encoding="utf-8") as file:
        print(json.dumps(run, ensure_ascii=False), file=file)


def parser(doc: str, rows: Collection[str], out: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("rows", nargs="*", default=list(rows), help=", ".join(rows))
    made.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    made.add_argument("--out", type=Path, default=Path("runs", out), help="keeps finished runs")
    return made


def measure_each(
    arguments: argparse.Namespace,
    measure: Callable[[str, int, Path], Figures],
    tables: dict[str, Collection[str]],
) -> None:
    """Print the figures of each row and seed, and store those whose row is in a table."""
    warnings.simplefilter("ignore")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for row, seed in product(arguments.rows, arguments.seeds):
        run = record(row, seed, measure(row, seed, arguments.out))
        shown = "; ".join(f"{name} {cell([value])}" for name, value in run["figures"].items())
        print(f"{row}, seed {seed}: {shown}", flush=True)
        for table in (table for table, rows in tables.items() if row in rows):
            store(table, run)


def cell(values: list[float | str]) -> str:
    """What every seed shares stands once."""
    shown = [value if isinstance(value, str) else number(value) for value in values]
    return shown[0] if len(set(shown)) == 1 else "; ".join(shown)


def number(value: float) -> str:
    size = abs(value)
    digits = 0 if size >= 100 or value == round(value) else 1 if size >= 10 else 2
    return f"{value:,.{4 if 0 < size < 0.01 else digits}f}".replace("-", "−")


def markdown(runs: Iterable[dict]) -> Iterator[str]:
    rows, processors = defaultdict(list), set()
    for run in runs:
        rows[run["row"]].append({"seeds": run["seed"], **run["figures"]})
        processors.add(run["processor"])
    columns = list(
        dict.fromkeys(name for seeds in rows.values() for each in seeds for name in each)
    )
    if all([each["seeds"] for each in seeds] == [0, 1, 2] for seeds in rows.values()):
        columns.remove("seeds")
    yield f"| | {' | '.join(columns)} |"
    yield "| --- " * (1 + len(columns)) + "|"
    for row, seeds in rows.items():
        cells = (cell([each.get(name, "–") for each in seeds]) for name in columns)
        yield f"| `{row}` | {' | '.join(cells)} |"
    text = f"Processor: {' and '.join(sorted(processors))}."
    if "score" in columns:
        mean = fmean(fmean(each["score"] for each in seeds) for seeds in rows.values())
        text = f"The mean score is {mean:.2f}. {text}"
    yield f"\n{text}"


def latest(table: str) -> list[dict]:
    runs = map(json.loads, (RESULTS / f"{table}.jsonl").read_text("utf-8").splitlines())
    by_key = {(run["row"].lower(), run["seed"]): run for run in runs}
    return [by_key[key] for key in sorted(by_key)]


def page() -> str:
    def filled(match: re.Match) -> str:
        return match[1] + "\n".join(markdown(latest(match[2]))) + "\n" + match[3]

    return TABLE.sub(filled, PAGE.read_text("utf-8"))


if __name__ == "__main__":
    for path in RESULTS.glob("*.jsonl"):
        kept = latest(path.stem)
        path.unlink()
        for each in kept:
            store(path.stem, each)
    PAGE.write_text(page(), "utf-8")
