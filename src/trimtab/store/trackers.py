"""Mirrors metrics.csv to TensorBoard, Weights & Biases and MLflow.

Each mirror stores the last step that it sent. So a resumed run, which makes the rows after its
checkpoint again, sends none twice, and a tracker that was off catches up.
"""

import json
import os
import re
import time
import uuid
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

import filelock
import numpy as np

from trimtab.core.files import write_atomically
from trimtab.store.folder import METRICS, RunFolder, dotted
from trimtab.store.metrics import read_rows
from trimtab.store.secrets import masked

Histogram = tuple[np.ndarray, np.ndarray]
"""The counts of a histogram, and the edges of its bins."""


@dataclass(frozen=True)
class Subject:
    """The run that a tracker records."""

    folder: Path
    project: str

    @property
    def name(self) -> str:
        is_seed = self.folder.name.startswith("seed-")
        return "/".join(self.folder.parts[-2 if is_seed else -1 :])

    @property
    def settings(self) -> dict[str, Any]:
        return dotted(masked(RunFolder(self.folder).config()))

    @property
    def provenance(self) -> dict[str, Any]:
        record = RunFolder(self.folder).record()
        return dotted({k: record[k] for k in ("versions", "device", "git") if record.get(k)})


class Tracker(Protocol):
    module: str
    id: str
    """The run's id in the tracking service."""
    store: str | None = None
    """The tracker's local database file, if that is outside the run folder."""
    is_prompt: bool = True
    """Whether a row is stored once `log` returns. Otherwise it is stored only after `close`."""

    def __init__(self, subject: Subject, mark: dict[str, Any]) -> None: ...

    def log(self, rows: list[dict[str, float]]) -> None: ...

    def log_histograms(self, step: int, histograms: dict[str, Histogram]) -> None: ...

    def close(self, status: str) -> None: ...


class TensorBoard(Tracker):
    module = "tensorboardX"

    def __init__(self, subject: Subject, mark: dict[str, Any]) -> None:
        self.id, self._summary = uuid.uuid4().hex, import_module("tensorboardX.summary")
        self._files = import_module("tensorboardX.event_file_writer")
        (folder := subject.folder / "tensorboard").mkdir(exist_ok=True)
        # SummaryWriter's flush leaves events in its queue. The suffix keeps a second start within
        # one second from replacing the first one's file.
        self._writer = self._files.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        for title, table in ("settings", subject.settings), ("provenance", subject.provenance):
            # Indent the lines, so that TensorBoard does not render them as Markdown.
            text = "\n".join(f"    {name} = {json.dumps(value)}" for name, value in table.items())
            self._write(0, self._summary.text(title, text))

    def log(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            for name in row.keys() - {"step"}:
                self._write(int(row["step"]), self._summary.scalar(name, row[name]))
        self._writer.flush()

    def log_histograms(self, step: int, histograms: dict[str, Histogram]) -> None:
        for name, (counts, edges) in histograms.items():
            middles = (edges[1:] + edges[:-1]) / 2
            sums = counts.sum(), counts @ middles, counts @ middles**2
            limits = edges[1:].tolist(), counts.tolist()
            summary = self._summary.histogram_raw(name, edges[0], edges[-1], *sums, *limits)
            self._write(step, summary)

    def close(self, status: str) -> None:
        self._writer.close()

    def _write(self, step: int, summary: Any) -> None:
        event = self._files.event_pb2.Event(wall_time=time.time(), step=step, summary=summary)
        self._writer.write_event(event)


class WeightsAndBiases(Tracker):
    module = "wandb"
    is_prompt = False  # wandb queues rows in its own process, and drops repeated steps.

    def __init__(self, subject: Subject, mark: dict[str, Any]) -> None:
        self._wandb, self.id = import_module(self.module), mark.get("id") or uuid.uuid4().hex[:12]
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
        made = {name: self._wandb.Histogram(np_histogram=bins) for name, bins in histograms.items()}
        self._run.log(made, step=step)

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


_SQLITE = "sqlite:///"
_UNFIT = re.compile(r"[^\w\-. ]")  # For the name of a metric in MLflow.


class MLflow(Tracker):
    module = "mlflow"

    def __init__(self, subject: Subject, mark: dict[str, Any]) -> None:
        self._mlflow = mlflow = import_module(self.module)
        uri = mlflow.get_tracking_uri()
        if uri.startswith(_SQLITE):
            # The default store is relative to the working directory, which may have changed.
            store = Path(unquote(uri.removeprefix(_SQLITE))).absolute()
            is_default = "MLFLOW_TRACKING_URI" not in os.environ
            if (is_default or not store.exists()) and Path(mark.get("store") or "").is_file():
                store = Path(mark["store"])
            self.store = str(store)
            mlflow.set_tracking_uri(_SQLITE + self.store)
        # Seeds start together, and MLflow makes its tables and experiments with no lock.
        with filelock.FileLock(f"{self.store}.lock") if self.store else nullcontext():
            try:
                mlflow.set_experiment(subject.project)
            except mlflow.MlflowException:  # On a server, another seed may just have created it.
                mlflow.set_experiment(subject.project)
        self.id = mlflow.start_run(mark.get("id"), run_name=subject.name).info.run_id
        # Parameters cannot change, so those that did since the first start go in as tags.
        settings = {name: str(value) for name, value in subject.settings.items()}
        first = mlflow.get_run(self.id).data.params or settings
        mlflow.log_params(first)
        changed = {f"now.{k}": value for k, value in settings.items() if first.get(k) != value}
        mlflow.set_tags(subject.provenance | changed)

    def log(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            named = {_UNFIT.sub("_", name): value for name, value in row.items() if name != "step"}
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
        mark = {}
        with suppress(OSError, ValueError):  # With no mark, all rows are sent as a new run.
            mark = json.loads(self._mark.read_bytes())
        self._step, self._offset = mark.get("step", -1), 0
        self.tracker = TRACKERS[name](subject, mark)
        self._remember()

    def catch_up(self, until: float = np.inf) -> bool:
        """Send the tracker the new rows up to step `until`. Return whether there were any."""
        rows, self._offset = read_rows(self._metrics, self._offset, until)
        if fresh := [row for row in rows if row["step"] > self._step]:
            self.tracker.log(fresh)
            self._step = fresh[-1]["step"]
            if self.tracker.is_prompt:
                self._remember()
        return bool(fresh)

    def close(self, status: str) -> None:
        self.catch_up()
        self.tracker.close(status)
        self._remember()

    def _remember(self) -> None:
        mark = {"id": self.tracker.id, "store": self.tracker.store, "step": self._step}
        write_atomically(self._mark, json.dumps(mark).encode())
