"""Trains runs on a Ray cluster, in legs. Each takes a folder to a node and back.

A leg depends on its arguments alone, so Ray may repeat it on another node if one is lost.
"""

import os
import re
import tempfile
import threading
import time
import tomllib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.config.request import Config, rebuild
from trimtab.config.settings import Watching
from trimtab.core.errors import Interrupted, UsageError, require_extra
from trimtab.core.files import write_atomically
from trimtab.core.references import blame
from trimtab.envs.source import Source
from trimtab.monitor.background import BackgroundLoggers
from trimtab.monitor.callbacks import Callbacks
from trimtab.monitor.progress import Display, Progress
from trimtab.policy.file import load_policy
from trimtab.store import provenance
from trimtab.store.folder import CONFIG, METRICS, RunFolder, toml_value
from trimtab.store.trees import map_strings
from trimtab.sweep import transfer
from trimtab.sweep.plan import SweepOptions, SweepPlan
from trimtab.training import parallel
from trimtab.training.launch import launch

RETRIES = 3
MOST_WAITING = 256
"""The most runs of a grid that are handed to Ray at once. Each takes a thread here."""


class Cluster:
    def __init__(self, address: str, plan: SweepPlan) -> None:
        self._ray = ray = require_extra("ray", "ray", "--ray")
        self._options = options = plan.options
        self._more = [(plan.file.parent / name).resolve() for name in options.files]
        for path in self._more:
            if not path.exists():
                raise UsageError(f"sweep.files names {path}, which does not exist.")
        for point in plan.corners:
            transfer.inputs(plan.config(point), self._more)
        if address == "local":
            raise UsageError(
                "--ray takes the address of a running cluster. For here, leave it out."
            )
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (OSError, ValueError) as error:
            raise UsageError(f"There is no Ray cluster at {address}: {error}") from None
        wanted = {"CPU": options.cpus, "GPU": options.gpus}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.fitting = sum(int(min(n.get(k, 0) / v for k, v in wanted.items() if v)) for n in nodes)
        # A search learns from finished trials, so it starts no more than can run.
        self.slots = max(self.fitting, 1) if plan.search else MOST_WAITING
        resources = {"num_cpus": options.cpus, "num_gpus": options.gpus}
        self._leg = ray.remote(**resources, max_retries=RETRIES)(_leg)
        self._sent: dict[frozenset[str], Any] = {}
        self._sending = threading.Lock()

    def train(self, config: Config, display: Display, stop: threading.Event) -> str | None:
        folder, ray = RunFolder(Path(str(config.out))), self._ray
        inputs, start = self._inputs(config), transfer.below_root(Path.cwd())
        job = config.portable, inputs, start
        while True:
            leg = self._leg.remote(*job, transfer.pack_folder(folder.path), self._options)
            while not ray.wait([leg], timeout=0.2)[0]:
                if stop.is_set():
                    ray.cancel(leg, force=True)
                    return None
            try:
                packed, progress, failure, unfinished = ray.get(leg)
            except ray.exceptions.RayError as error:
                return f"Ray gave up on it: {blame(error)}"
            transfer.unpack(packed, folder.path)
            if progress:
                display.progress(0, progress)
            _mirror(config, folder, display)
            if not unfinished:
                if folder.record():
                    folder.update_record(git=provenance.git_state(Path.cwd()))
                return failure

    def close(self) -> None:
        self._ray.shutdown()

    def _inputs(self, config: Config) -> Any:
        files = transfer.inputs(config, self._more)
        with self._sending:
            if frozenset(files) not in self._sent:
                self._sent[frozenset(files)] = self._ray.put(transfer.pack(files))
            return self._sent[frozenset(files)]


class _Timer(Display):
    """Times a leg from its first step, so that a slow start cannot use it all up."""

    def __init__(self) -> None:
        self.first: tuple[float, int] | None = None
        self.latest: Progress | None = None

    def progress(self, seed: int, progress: Progress) -> None:
        self.first, self.latest = self.first or (time.monotonic(), progress.step), progress

    def has_run(self, seconds: float) -> bool:
        if not (self.first and self.latest):
            return False
        return self.latest.step > self.first[1] and time.monotonic() > self.first[0] + seconds


def _leg(
    portable: dict[str, Any], inputs: bytes, start: str, saved: bytes, options: SweepOptions
) -> tuple[bytes, Progress | None, str | None, bool]:
    """Train a leg. Return the packed folder, the progress, any failure, and whether to go on."""
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        root, run = Path(scratch, "root").resolve(), RunFolder(Path(scratch, "run"))
        transfer.unpack(inputs, root)
        transfer.unpack(saved, run.path)
        (root / start).mkdir(parents=True, exist_ok=True)

        def inward(text: str) -> str:
            file = text.rpartition(":")[0] if ".py:" in text else text
            is_sent = Path(file).is_absolute() and (root / transfer.below_root(Path(file))).exists()
            return str(root / transfer.below_root(Path(text))) if is_sent else text

        _rewrite_config(run, inward)
        config = partial(rebuild, map_strings(portable, inward) | {"out": str(run.path)})
        launch_there, timer = partial(_launch_in, root / start), _Timer()
        is_over = partial(timer.has_run, options.leg_seconds)
        outcome = parallel.supervise(launch_there, config, options.variables, timer, is_over)
        _rewrite_config(run, lambda text: text.removeprefix(str(root)))
        unfinished = isinstance(outcome, Interrupted)
        failure = None if unfinished or outcome is None else str(outcome).replace(str(root), "")
        return transfer.pack_folder(run.path), timer.latest, failure, unfinished


def _launch_in(folder: Path, config: Config, callbacks: Callbacks) -> None:
    os.chdir(folder)
    launch(config, replace(callbacks, has_trackers=False))


def _mirror(config: Config, folder: RunFolder, display: Display) -> None:
    """Update the trackers from this machine, which has the user's credentials and stores."""
    watching, record = config.build(Watching), folder.record()
    if watching.track and (folder.path / METRICS).exists():
        loggers = BackgroundLoggers(replace(watching, video="none"), Source(), folder.path)
        loggers.begin(display.say)
        policy = partial(load_policy, folder.path) if watching.histograms else None
        loggers.logged(record["steps"], policy)
        loggers.close(record["status"])


def _rewrite_config(run: RunFolder, move: Callable[[str], str]) -> None:
    """Apply `move` to each string in config.toml, as text, so that its comments are kept."""

    def moved(string: re.Match[str]) -> str:
        return toml_value(move(tomllib.loads(f"x = {string[0]}")["x"]))

    if run.stored_config():
        text = (run.path / CONFIG).read_text("utf-8")
        write_atomically(run.path / CONFIG, re.sub(r'"(?:[^"\\]|\\.)*"', moved, text).encode())
