"""Evaluates a stored run and its baseline, on one plant or on a grid of them."""

import itertools
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.config.trust import remember_reference
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.envs.randomizing import middle
from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.margins import Margins, find_margins, margin_notes, margin_rows
from trimtab.monitor.responses import StepResponse, response_notes, response_rows, step_responses
from trimtab.monitor.traces import Trace, figure_rows
from trimtab.monitor.verdict import EPISODES_FOR_A_WIN, USUAL_EPISODES, Advantage, Verdict
from trimtab.training.api import Run, evaluation_job

MOST_POINTS = 250
LEAST_SECONDS = 5.0
"""Unasked, a controller's margins or clean steps may take this long, or as long as its episodes."""


@dataclass(frozen=True)
class Assessment:
    plant: dict[str, Any]
    """The `env_kwargs` that were changed."""
    seeds: dict[int, Evaluation]
    baseline: Evaluation | None
    seconds: float = 0.0
    """How long each controller's episodes took."""
    margins: dict[str, Margins] = field(default_factory=dict)
    responses: dict[str, dict[str, StepResponse]] = field(default_factory=dict)
    """These two are by controller, as `traces` is, once `Assessor.probed` has found them."""

    @cached_property
    def policy(self) -> Evaluation:
        return Evaluation.joined(list(self.seeds.values()))

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict(self.policy, {"baseline": self.baseline} if self.baseline else {})

    @property
    def advantage(self) -> Advantage | None:
        return self.verdict.advantages.get("baseline")

    @property
    def traces(self) -> dict[str, list[Trace]]:
        """The traces of the episodes, by controller: each seed's policy, and the baseline."""
        is_one = len(self.seeds) == 1
        ours = {"policy" if is_one else f"seed {n}": e.traces for n, e in self.seeds.items()}
        return ours | ({"baseline": self.baseline.traces} if self.baseline else {})

    @property
    def rows(self) -> list[list[str]]:
        """A table row for each figure: its name, and then its value for each controller."""
        rows = response_rows(self.responses, self.traces) if self.responses else []
        rows += figure_rows(self.traces) if self.policy.traces else []
        return rows + margin_rows(self.margins)

    @property
    def notes(self) -> list[str]:
        return response_notes(self.responses) + margin_notes(self.margins)


class Assessor:
    def __init__(self, folder: Path, given: Mapping[str, Any], trust: bool) -> None:
        """Open a run. `given` may replace its `baseline`, and settings such as `limits`.

        Its `margins` is True to take any time for margins and clean steps, and False for neither.
        """
        self.run, given = Run(folder, trust=trust), dict(given)
        self._is_asked = given.pop("margins", None)
        stored = self.run._settings.get("baseline")
        is_lost = stored is not None and not references.can_be_found(stored)
        self._baseline = remember_reference(given.pop("baseline", None))
        is_lost = is_lost or (stored is None and bool(self.run._settings.get("residual")))
        if is_lost and self._baseline:  # The stored one has moved, or was a Python object.
            given["baseline"] = self._baseline
        elif is_lost and not self.run._settings.get("residual"):
            warnings.warn(f"To compare with {stored}, name it in --baseline.", stacklevel=2)
        self.has_baseline = bool(self._baseline or (stored and not is_lost))
        self.run._with_objects(given)
        self.is_judged = self.has_baseline or any(map(self.run._settings.get, ("limits", "follow")))
        self.has_margins = self.is_judged if self._is_asked is None else self._is_asked
        self.has_ranges = bool(self.run._settings.get("randomize"))

    def assess(
        self,
        plant: dict[str, Any],
        episodes: int,
        seed: int = 0,
        best: bool = False,
        env: str | None = None,
        trace: bool = False,
        accept_changed_env: bool = False,
    ) -> Assessment:
        """Play the same fresh episodes with each seed's policy and with the baseline."""
        options: dict[str, Any] = {"seed": seed, "env": env, "env_kwargs": plant, "trace": trace}
        baseline, began = None, time.perf_counter()
        if self.has_baseline:
            baseline = self.run.evaluate_baseline(episodes, baseline=self._baseline, **options)
        options["accept_changed_env"] = accept_changed_env
        seeds = {
            run._settings["seed"]: run.evaluate(episodes, best=best, **options)
            for run in self.run._trained()
        }
        seconds = (time.perf_counter() - began) / (len(seeds) + self.has_baseline)
        found = Assessment(plant, seeds, baseline, seconds)
        traces = found.policy.traces
        for name in traces[0].info if traces else ():
            if all(np.isnan(each.info[name]).all() for each in traces):
                warnings.warn(f"step() never gave a number for {name}.", stacklevel=2)
        return found

    def judge(self, plant: dict[str, Any], trace: bool, **options: Any) -> Assessment:
        """Assess on the usual episodes. Check a win on more, and return those if it fails there."""
        found = self.assess(plant, USUAL_EPISODES, trace=trace, **options)
        if not found.verdict.wins:
            return found
        more = self.assess(plant, EPISODES_FOR_A_WIN, **options)
        if more.verdict.wins and not any(more.policy.breaches):
            return found
        return self.assess(plant, EPISODES_FOR_A_WIN, trace=True, **options) if trace else more

    def probed(self, found: Assessment, **options: Any) -> Assessment:
        """Add each controller's margins and step responses, under the options of `assess`."""
        seconds = math.inf if self._is_asked else max(LEAST_SECONDS, found.seconds)
        options["env_kwargs"], margins, responses = found.plant, {}, {}
        controllers: list[tuple[Run, Any]] = [(run, False) for run in self.run.seeds]
        controllers += [(self.run, self._baseline or True)] * self.has_baseline
        like = next(iter(found.traces.values()))
        for (name, traces), (run, baseline) in zip(found.traces.items(), controllers, strict=True):
            has_targets = bool(traces and traces[0].follows)
            if self.has_margins:
                with run._probe(baseline, seconds, **options) as probe:
                    if has_targets:
                        responses[name] = step_responses(traces, probe, like)
                    margins[name] = find_margins(probe)
            elif has_targets:
                responses[name] = step_responses(traces, None, like)
        return replace(found, margins=margins, responses=responses)

    def grid_points(self, given: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return each combination of the values, by default the run's ranges' ends and middles."""
        axes = {k: list(v) if isinstance(v, list | tuple) else [v] for k, v in given.items()}
        if not axes:
            source = evaluation_job(self.run.seeds[0], 1, 0, None, None)[1]
            ranges = replace(source, randomize=self.run._settings.get("randomize", {})).ranges
            axes = {name: sorted({*ends, middle(ends)}) for name, ends in ranges.items()}
        count = math.prod(map(len, axes.values()))
        if not (axes and count):
            raise UsageError("Give the grid's values, as in --grid mass=0.8,1,1.2 delay=3,5")
        if count > MOST_POINTS:
            raise UsageError(
                f"A grid is limited to {MOST_POINTS} points, got {count:,}. See --grid."
            )
        return [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]


def grid_rows(grid: Sequence[Assessment]) -> tuple[list[str], list[list[str]]]:
    """Return a table of the grid: a header, and a row for each plant."""
    rows = []
    for found in grid:
        row = [(k, f"{v:.6g}" if type(v) is float else str(v)) for k, v in found.plant.items()]
        row.append(("policy", found.policy.figure))
        if found.baseline and found.advantage:
            row.append(("baseline", found.baseline.figure))
            row.append(("difference (95% interval)", found.advantage.briefly))
        for whose, each in ("policy's", found.policy), ("baseline's", found.baseline):
            if each and each.breach_rate is not None:
                row.append((f"{whose} breaches", f"{each.breach_rate:.2%}"))
        rows.append(row)
    return [name for name, _ in rows[0]], [[cell for _, cell in row] for row in rows]
