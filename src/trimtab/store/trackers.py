"""Mirrors of metrics.csv in TensorBoard, Weights & Biases and MLflow.

Each remembers the last step that it was given. So a continued run, which makes the rows after its
checkpoint again, gives one curve, and a tracker that was away catches up.
"""

import json
import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.store.files import write_atomically
from trimtab.store.folder import METRICS, RunFolder, dotted
from trimtab.store.metrics import read_rows

Histogram = tuple[np.ndarray, np.ndarray]
"""Counts, and the edges of their bins."""


@dataclass(frozen=True)
class Subject:
    """What a tracker is told of the run."""

    folder: Path
    project: str

    @property
    def name(self) -> str:
        is_seed = self.folder.name.startswith("seed-")
        return "/".join(self.folder.parts[-2 if is_seed else -1 :])

    @property
    def settings(self) -> dict[str, Any]:
        return dotted(RunFolder(self.folder).config())

    @property
    def provenance(self) -> dict[str, Any]:
        record = RunFolder(self.folder).record()
        return dotted(
            {key: record[key] for key in ("versions", "device", "git") if record.get(key)}
        )


class Tracker(ABC):
    module: str
    id: str
    """Under which the service knows the run."""

    @abstractmethod
    def __init__(self, subject: Subject, known_as: str | None) -> None: ...

    @abstractmethod
    def log(self, rows: list[dict[str, float]]) -> None: ...

    @abstractmethod
    def log_histograms(self, step: int, histograms: dict[str, Histogram]) -> None: ...

    @abstractmethod
    def close(self, status: str) -> None: ...


class TensorBoard(Tracker):
    module = "tensorboardX"

    def __init__(self, subject: Subject, known_as: str | None) -> None:
        self.id = uuid.uuid4().hex
        # The suffix keeps a second start within one second from replacing the first one's file.
        folder, suffix = str(subject.folder / "tensorboard"), f".{time.time_ns()}"
        self._writer = import_module(self.module).SummaryWriter(folder, filename_suffix=suffix)
        for title, table in ("settings", subject.settings), ("provenance", subject.provenance):
            lines = (f"    {name} = {json.dumps(value)}" for name, value in table.items())
            self._writer.add_text(title, "\n".join(lines))  # Indented, it is not read as Markdown.

    def log(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            for name in row.keys() - {"step"}:
                self._writer.add_scalar(name, row[name], int(row["step"]))
        self._writer.flush()

    def log_histograms(self, step: int, histograms: dict[str, Histogram]) -> None:
        for name, (counts, edges) in histograms.items():
            middles = (edges[1:] + edges[:-1]) / 2
            sums = counts.sum(), counts @ middles, counts @ middles**2
            limits = edges[1:].tolist(), counts.tolist()
            self._writer.add_histogram_raw(name, edges[0], edges[-1], *sums, *limits, step)

    def close(self, status: str) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    module = "wandb"

    def __init__(self, subject: Subject, known_as: str | None) -> None:
        self._wandb, self.id = import_module(self.module), known_as or uuid.uuid4().hex[:12]
        self._run = self._wandb.init(
            id=self.id,
            resume="allow",
            project=subject.project,
            name=subject.name,
            dir=subject.folder,
            config=subject.settings | subject.provenance,
            settings=self._wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            self._run.log(row, step=int(row["step"]))

    def log_histograms(self, step: int, histograms: dict[str, Histogram]) -> None:
        made = {name: self._wandb.Histogram(np_histogram=own) for name, own in histograms.items()}
        self._run.log(made, step=step)

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class MLflow(Tracker):
    module = "mlflow"

    def __init__(self, subject: Subject, known_as: str | None) -> None:
        self._mlflow = mlflow = import_module(self.module)
        mlflow.set_experiment(subject.project)
        self.id = mlflow.start_run(known_as, run_name=subject.name).info.run_id
        # Parameters cannot change, so those that did since the first start go in as tags.
        settings = {name: str(value) for name, value in subject.settings.items()}
        first = mlflow.get_run(self.id).data.params or settings
        mlflow.log_params(first)
        changed = {
            f"now.{name}": value for name, value in settings.items() if first.get(name) != value
        }
        mlflow.set_tags(subject.provenance | changed)

    def log(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            named = {_for_mlflow(name): value for name, value in row.items() if name != "step"}
            self._mlflow.log_metrics(named, int(row["step"]))

    def log_histograms(self, step: int, histograms: dict[str, Histogram]) -> None:
        listed = {
            k: {"counts": c.tolist(), "edges": e.tolist()} for k, (c, e) in histograms.items()
        }
        self._mlflow.log_dict(listed, f"histograms/step-{step}.json")

    def close(self, status: str) -> None:
        self._mlflow.end_run({"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED"))


TRACKERS: dict[str, type[Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


class Mirror:
    def __init__(self, name: str, subject: Subject) -> None:
        self._metrics, self._mark = subject.folder / METRICS, subject.folder / f"{name}.json"
        mark = json.loads(self._mark.read_bytes()) if self._mark.exists() else {}
        self._step, self._offset = mark.get("step", -1), 0
        self.tracker = TRACKERS[name](subject, mark.get("id"))
        self._remember()

    def catch_up(self, until: float = np.inf) -> bool:
        """Passes on the new rows up to that step. Returns whether there were any."""
        rows, self._offset = read_rows(self._metrics, self._offset, until)
        if fresh := [row for row in rows if row["step"] > self._step]:
            self.tracker.log(fresh)
            self._step = fresh[-1]["step"]
            self._remember()
        return bool(fresh)

    def _remember(self) -> None:
        write_atomically(
            self._mark, json.dumps({"id": self.tracker.id, "step": self._step}).encode()
        )


def _for_mlflow(name: str) -> str:
    return "".join(c if c.isalnum() or c in "_-. " else "_" for c in name)
