"""Reads runs, finished or not, and groups the seeds of one config."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.config.schema import common_rules, settings_of
from trimtab.config.settings import RunSettings
from trimtab.core.errors import UsageError
from trimtab.monitor.shortfall import last_standing
from trimtab.monitor.standing import Standing
from trimtab.store.folder import CONFIG, ENDED, METRICS, SWEEP, RunFolder, dotted
from trimtab.store.metrics import read_rows
from trimtab.store.secrets import masked

MOST_IN_A_LEGEND = 3


@dataclass(frozen=True)
class RunLog:
    path: Path
    settings: dict[str, Any]
    record: dict[str, Any]
    columns: dict[str, np.ndarray]
    """The columns of metrics.csv, with NaN where a row has no value."""
    standing: Standing | None = None
    """The standing of the last evaluation."""
    smoothing: int = 1
    """How many neighboring points of a curve are averaged."""

    @property
    def status(self) -> str:
        return self.record.get("status", "not started")

    def series(self, name: str, against: str = "step") -> tuple[np.ndarray, np.ndarray]:
        x, y = (self.columns.get(key, np.empty(0)) for key in (against, name))
        x, y = (x[~np.isnan(y)], y[~np.isnan(y)]) if len(y) else (y, y)
        return x, smoothed(y, self.smoothing) if self.smoothing > 1 else y


@dataclass(frozen=True)
class RunGroup:
    label: str
    settings: dict[str, Any]
    logs: list[RunLog]
    legend: str = ""
    """The group's name in figures."""

    @property
    def task(self) -> str:
        """The settings that define the task, as text. Returns compare only within one task."""
        kept = {k: v for k, v in self.settings.items() if defines_task(k)}
        extras = [f"{k}={v}" for k, v in kept.items() if k != "env" and v not in ([], "all")]
        return ", ".join([str(self.settings.get("env")), *extras])

    @property
    def scores(self) -> np.ndarray:
        """The last return of each seed that has ended. Empty if the simulator failed in any."""
        if any(log.standing and log.standing.failure_rate for log in self.logs):
            return np.empty(0)
        ended = (log.record["eval_return"] for log in self.logs if log.status in ENDED)
        return np.array([score for score in ended if score is not None])


def defines_task(setting: str) -> bool:
    return common_rules(setting).defines_task


def read_logs(paths: Sequence[Path]) -> tuple[list[RunLog], list[str]]:
    """Return the runs in and below these paths, and the reason for each that was left out."""
    logs: dict[Path, RunLog] = {}
    skipped = []
    for path in paths:
        folders = _runs_in(path)
        skipped += [] if folders else [f"{path} holds no run."]
        for folder in folders:
            try:
                logs |= {log.path.resolve(): log for log in _read(folder)}
            except (UsageError, ValueError) as error:
                skipped.append(f"{folder} could not be read: {error}")
    if not logs:
        raise UsageError(" ".join(skipped))
    return list(logs.values()), skipped


def grouped(logs: Sequence[RunLog], labels: Sequence[str] = ()) -> tuple[list[RunGroup], list[str]]:
    """Group runs by config. Return the groups, and the settings in which they differ.

    A repeated seed starts another group: it is no new sample, and the simulator may have changed.
    """
    alike: dict[tuple[str, int], list[RunLog]] = {}
    repeats = Counter[tuple[str, int]]()
    for log in logs:
        config = {k: v for k, v in log.settings.items() if not common_rules(k).is_bookkeeping}
        config.pop("format", None)
        key, seed = json.dumps(config, sort_keys=True, default=str), log.settings["seed"]
        repeats[key, seed] += 1
        alike.setdefault((key, repeats[key, seed]), []).append(log)
    configs = [json.loads(key) for key, _ in alike]
    names = dict.fromkeys(["algorithm", "env", *(name for config in configs for name in config)])
    differing = [n for n in names if any(c.get(n) != configs[0].get(n) for c in configs)]
    places = list(map(_label, alike.values()))
    if labels and len(labels) != len(alike):
        shown = ", ".join(places)
        raise UsageError(f"--labels needs one for each of the {len(alike)} groups: {shown}.")
    legends = labels or _legends(configs, differing) or places
    groups = zip(places, configs, alike.values(), legends, strict=True)
    return [RunGroup(*each) for each in groups], differing


def _legends(configs: list[dict[str, Any]], differing: list[str]) -> list[str]:
    """Name each group by the fewest settings that tell all apart. Return [] if a few do not."""
    for count in range(1, MOST_IN_A_LEGEND + 1):
        for names in islice(combinations(differing, count), 2_000):
            texts = [", ".join(_setting(name, config) for name in names) for config in configs]
            if len(set(texts)) == len(texts):
                return texts
    return []


def _setting(name: str, config: dict[str, Any]) -> str:
    value = str(config.get(name, "none"))
    return value.rpartition(":")[2] if name in ("algorithm", "env") else f"{name} = {value}"


def _label(logs: list[RunLog]) -> str:
    places = [t.path.parent if t.path.name.startswith("seed-") else t.path for t in logs]
    return str(places[0]) + " …" * (len(set(places)) > 1)


def _runs_in(path: Path, depth: int = 3) -> list[Path]:
    if (path / CONFIG).is_file():
        return [path]
    if (path / SWEEP).is_file():  # Leave out the winner's fresh seeds, which are not for ranking.
        return _runs_in(path / "runs")
    inside = sorted(path.iterdir()) if path.is_dir() and depth else []
    return [run for child in inside for run in _runs_in(child, depth - 1)]


def _read(path: Path) -> list[RunLog]:
    folder = RunFolder(path)
    settings, record = dotted(masked(folder.config())), folder.true_record()
    record["error"] = folder.scrubbed(str(record.get("error") or ""))
    if "seeds" not in settings:
        rows = read_rows(path / METRICS)[0] if (path / METRICS).exists() else []
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}
        return [RunLog(path, settings, record, columns, last_standing(path))]
    logs = []
    run = settings_of(RunSettings, settings)
    for seed in range(run.seed, run.seed + (run.seeds or 1)):
        place = path / f"seed-{seed}"
        waiting = [RunLog(place, settings | {"seed": seed}, {}, {})]
        logs += _read(place) if (place / CONFIG).exists() else waiting
    return logs


def smoothed(y: np.ndarray, points: int) -> np.ndarray:
    """Return a centered moving average, whose window narrows near the ends."""
    places, sums = np.arange(len(y)), np.append(0, y.cumsum())
    reach = np.minimum(np.minimum(places, places[::-1]), points // 2)
    return (sums[places + reach + 1] - sums[places - reach]) / (2 * reach + 1)
