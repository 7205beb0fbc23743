"""Averages what happens between two rows of metrics.csv."""

import time
from collections.abc import Sequence

import numpy as np
import psutil

from trimtab.monitor.evaluation import Evaluation

COUNTS = ("step", "seconds", "episodes", "updates")
EVALUATION = ("eval_return", "eval_std", "eval_length", "eval_success_rate")
ACTIVITIES = ("collect", "learn", "eval", "save")


class MetricMeans:
    def __init__(
        self,
        of_episodes: Sequence[str],
        of_updates: Sequence[str],
        gauges: Sequence[str],
        others: Sequence[str],
    ):
        self._averaged = [*of_episodes, *of_updates]
        durations = [f"{activity}_seconds" for activity in ACTIVITIES]
        self.columns = [*COUNTS, *self._averaged, *gauges, *EVALUATION, *others, *durations]
        self._scored = "score" in of_episodes
        self.columns += ["eval_score"] * self._scored
        self.columns += ["cpu_percent", "memory_mb"]
        self.window = np.zeros((2, len(self._averaged)))
        """[2, columns] the sum and the count of each averaged column."""
        self._split = len(of_episodes)
        self._process = psutil.Process()
        self._marked = time.perf_counter(), time.process_time()

    def add_episodes(self, table: np.ndarray) -> None:
        self.window[0, : self._split] += np.nansum(table, axis=0)
        self.window[1, : self._split] += (~np.isnan(table)).sum(axis=0)

    def add_updates(self, sums: np.ndarray) -> None:
        self.window[0, self._split :] += sums[:-1]
        self.window[1, self._split :] += sums[-1]

    def take(self, evaluation: Evaluation | None) -> dict[str, float]:
        """Return the means since the last call, any evaluation's figures, and CPU and memory."""
        sums, counts = self.window.tolist()
        measured = zip(self._averaged, sums, counts, strict=True)
        row = {name: total / count for name, total, count in measured if count}
        self.window[...] = 0
        if evaluation is not None:
            row["eval_length"] = float(np.mean(evaluation.lengths))
            if not any(evaluation.failures):  # A failed episode's return is unknown.
                row |= {"eval_return": evaluation.mean, "eval_std": evaluation.std}
                row |= {"eval_score": evaluation.score} if self._scored else {}
            if evaluation.success_rate is not None:
                row["eval_success_rate"] = evaluation.success_rate
            if evaluation.breach_rate is not None:
                row["eval_breach_rate"] = evaluation.breach_rate
        (wall, cpu), self._marked = self._marked, (time.perf_counter(), time.process_time())
        row["cpu_percent"] = round(100 * (self._marked[1] - cpu) / (self._marked[0] - wall), 1)
        row["memory_mb"] = round(self._process.memory_info().rss / 1e6, 1)
        return row
