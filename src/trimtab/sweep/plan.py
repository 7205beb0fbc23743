"""A sweep's file: the settings of `train`, and a table `sweep` that says what to vary."""

import copy
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trimtab.config.request import Config
from trimtab.config.schema import plain_name, settings_of
from trimtab.core.errors import UsageError
from trimtab.core.fields import setting
from trimtab.core.files import FORMATS
from trimtab.report.reading import defines_task
from trimtab.spaces.observations import show
from trimtab.store.folder import earlier_arguments, read_config
from trimtab.store.secrets import masked
from trimtab.training import parallel

Point = dict[str, Any]
"""A value for each setting that is varied."""

MOST_RUNS = 10_000
DEFAULT_SEEDS = 3


@dataclass(frozen=True)
class SweepOptions:
    trials: int = setting(20, "For a search: how many configs to try.", least=1)
    score: Literal["return", "seconds", "steps"] = setting(
        "return", "The mean final return, or the median seconds or steps to reach solve_at."
    )
    prune: bool = setting(
        True, "For a search: drop a trial whose first seeds are worse than the median trial's."
    )
    confirm_seeds: int = setting(3, "Fresh seeds for the winner.", least=1, most=1_000)
    cpus: int = setting(1, "Cores for each run.", least=1, most=1_024)
    gpus: float = setting(0.0, "GPUs for each run; may be a fraction.", least=0)
    parallel: int | None = setting(
        None, "Runs at once; if none, as many as fit.", least=1, most=1_024
    )
    files: tuple[str, ...] = setting((), "With Ray: more files or folders to send to workers.")
    leg_seconds: float = setting(
        300.0, "With Ray: how long a run trains before its checkpoint comes back.", above=0
    )

    @property
    def variables(self) -> dict[str, str]:
        """A run's environment variables. They fix the thread count, which affects results."""
        return parallel.variables(self.cpus, on_cpu=not self.gpus)


class Range(NamedTuple):
    low: float
    high: float
    log: bool


@dataclass(frozen=True)
class SweepPlan:
    file: Path
    base: dict[str, Any]
    options: SweepOptions
    grid: dict[str, list[Any]]
    search: dict[str, list[Any] | Range]
    defaults: int = FORMATS["sweep"]
    """The format whose default settings its runs get."""

    @classmethod
    def read(cls, file: Path) -> "SweepPlan":
        base = _respelled(read_config(file))
        try:
            table = base.pop("sweep", None)
            if not isinstance(table, dict) or not ("grid" in table) ^ ("search" in table):
                raise UsageError("a sweep needs one of the tables [sweep.grid] and [sweep.search].")
            if base.pop("format", None):
                raise UsageError("a run's resolved config cannot be swept. Keep only what you set.")
            grid, search = (dict(_varied(table.pop(kind, {}), kind)) for kind in ("grid", "search"))
            if not (grid or search):
                raise UsageError("the sweep varies no setting. For seeds alone, use train --seeds.")
            known = [field.name for field in fields(SweepOptions)]
            for name in table.keys() - set(known):
                nearest = get_close_matches(name, known, 1, 0)[0]
                hint = "Put it above all tables." if name == "seeds" else f"Did you mean {nearest}?"
                raise UsageError(f"there is no setting sweep.{name}. {hint}")
            if grid and table.keys() & {"trials", "prune"}:
                raise UsageError("sweep.trials and sweep.prune apply to a search, not to a grid.")
            plan = cls(file.absolute(), base, settings_of(SweepOptions, table), grid, search)
            plan._check()
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
        return plan

    @property
    def points(self) -> list[Point]:
        combinations = itertools.product(*self.grid.values())
        return [dict(zip(self.grid, values, strict=True)) for values in combinations]

    @property
    def corners(self) -> list[Point]:
        """List points that between them have every listed value, and both ends of every range."""
        varied = self.grid | self.search
        ends = {k: v[:2] if isinstance(v, Range) else v for k, v in varied.items()}
        first = {name: values[0] for name, values in ends.items()}
        jobs = [name for name in ("algorithm", "env") if name in ends]
        crossed = itertools.product(*(ends[name] for name in jobs))
        bases = [first | dict(zip(jobs, values, strict=True)) for values in crossed]
        others = [{k: value} for k, values in ends.items() if k not in jobs for value in values[1:]]
        return [base | change for base in bases for change in ({}, *others)]

    @property
    def seeds(self) -> range:
        run = self.config(self.corners[0]).run
        return range(run.seed, run.seed + (run.seeds or DEFAULT_SEEDS))

    @property
    def fresh_seeds(self) -> range:
        """Give the seeds that confirm a winner, far enough off to stay fresh if seeds are added."""
        first = self.seeds.start + MOST_RUNS
        return range(first, first + self.options.confirm_seeds)

    @property
    def identity(self) -> dict[str, Any]:
        """Give the settings that may not change when the sweep is continued."""
        fixed = {name: value for name, value in self.base.items() if name not in ("seeds", "out")}
        of_sweep: dict[str, Any] = {"sweep.search": self.search, "sweep.score": self.options.score}
        if self.search:  # A finished trial cannot be scored again.
            of_sweep["seeds"] = len(self.seeds)
        return json.loads(json.dumps(masked(fixed | of_sweep), default=str))

    def config(self, point: Point) -> Config:
        written = copy.deepcopy(self.base)
        for name, value in point.items():
            *tables, key = name.split(".")
            place = written
            for table in tables:
                place = place.setdefault(table, {})
            place[key] = value
        defaults = written.pop("preset_version", self.defaults)  # Sweeps of 0.2.0 could name it.
        written |= earlier_arguments(written, self.defaults)
        return replace(Config.of_settings(written, self.file.parent, {}), defaults=defaults)

    def require_one_task(self) -> None:
        """Refuse a search that varies the task, since it ranks its trials against each other."""
        fixed = self.base.get("eval_env_kwargs", {})
        for name in filter(defines_task, self.search):
            kind, _, key = name.partition(".")
            for_training = "eval_env" in self.base or key in fixed
            if not (kind == "env_kwargs" and for_training):
                hint = ", or fix it for evaluation in eval_env_kwargs" * (kind == "env_kwargs")
                raise UsageError(
                    f"{self.file}: {name} changes the task, and scores of different tasks cannot "
                    f"be compared. Use a grid{hint}."
                )

    def label(self, point: Point) -> str:
        """Name a point's folder. Format 1 left credentials in the name, and those names stay."""
        return label(point, masked(point) if self.defaults > 1 else point)

    def run(self, point: Point, seed: int, folder: Path) -> Config:
        return replace(self.config(point).changed(seed=seed, seeds=None), out=str(folder))

    def _check(self) -> None:
        size = self.options.trials if self.search else math.prod(map(len, self.grid.values()))
        if size > MOST_RUNS or size * len(self.seeds) > MOST_RUNS:
            raise UsageError(f"a sweep is limited to {MOST_RUNS:,} runs.")
        for point in self.points if self.grid else self.corners:
            run = self.config(point).run
            if (score := self.options.score) != "return" and run.solve_at is None:
                raise UsageError(f"sweep.score = {score} needs a target: set solve_at.")
            if run.device == "gpu" and not self.options.gpus:
                raise UsageError("device = gpu needs sweep.gpus.")


def label(point: Point, shown: Point) -> str:
    """Make a folder name that shows the point, and that no other point has."""
    words = (Path(str(v)).name if name == "env" else f"{name}={v}" for name, v in shown.items())
    text = re.sub(r"[^\w=.,-]+", "_", ",".join(words).replace(", ", "-"), flags=re.ASCII)
    digest = hashlib.sha256(json.dumps(point, sort_keys=True, default=str).encode()).hexdigest()
    return f"{text.replace('algorithm=', '')[:80].strip('._')}-{digest[:6]}".lstrip("-")


def _respelled(table: dict[str, Any]) -> dict[str, Any]:
    """Turn keys into plain, undotted ones, except the keys of an environment's arguments."""
    result: dict[str, Any] = {}
    for key, value in table.items():
        name, _, rest = key.partition(".")
        name, value = plain_name(name), {rest: value} if rest else value
        if isinstance(value, dict) and not name.endswith("env_kwargs"):
            value = _respelled(value)
        if name in result and not (isinstance(value, dict) and isinstance(result[name], dict)):
            raise UsageError(f"{name} is set twice, under two spellings.")
        result[name] = result[name] | value if name in result else value
    return result


def _varied(table: Any, kind: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(table, dict):
        raise UsageError(f"sweep.{kind} should be a table, got {show(table)}.")
    for key, values in table.items():
        name = prefix + key
        if name in ("seed", "seeds", "out"):
            raise UsageError(f"{name} cannot be varied. Set seeds above all tables.")
        if isinstance(values, dict) and not values.keys() & {"low", "high"}:
            yield from _varied(values, kind, f"{name}.")
        elif isinstance(values, dict) and kind == "search":
            yield name, _range(name, values)
        elif isinstance(values, list) and values:
            for twice in (each for place, each in enumerate(values) if each in values[:place]):
                raise UsageError(
                    f"sweep.{kind}.{name} lists {show(twice)} twice. "
                    "For a setting that is itself a list, write a list of lists."
                )
            yield name, values
        else:
            or_range = " or a range such as {low = 1e-4, high = 1e-2, log = true}"
            wanted = or_range if kind == "search" else ""
            raise UsageError(f"sweep.{kind}.{name} should be a list{wanted}, got {show(values)}.")


def _range(name: str, table: dict[str, Any]) -> Range:
    match {"log": False} | table:
        case {"low": int(low) | float(low), "high": int(high) | float(high), "log": bool(log)}:
            lowest = 0 if log else -math.inf
            if table.keys() <= set(Range._fields) and lowest < low < high < math.inf:
                return Range(low, high, log)
    raise UsageError(
        f"sweep.search.{name} should have no keys but low, high and log, with low below high, "
        f"and with log above 0, got {show(table)}."
    )
