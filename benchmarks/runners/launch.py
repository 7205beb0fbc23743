"""Starts a runner in a fresh process, under an interpreter that has its library."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .protocol import Job

BENCHMARKS = Path(__file__).resolve().parent.parent

# Library -> its runner, and its virtual environment (None is the current interpreter).
RUNNERS = {
    "matmul": ("run_matmul", None),
    "trimtab": ("run_trimtab", None),
    "sb3": ("run_baselines", "peers"),
    "sbx": ("run_baselines", "peers"),
    "rltools": ("run_rltools", "rltools"),
    "rejax": ("run_rejax", "rejax"),
}

_SIMULATORS = ("gymnasium[mujoco]==1.4.0", "mujoco==3.11.0", "gymnasium-robotics==1.4.2")
_JAX = ("jax==0.10.2", "flax==0.12.8", "optax==0.2.9")
_BASELINES = ("stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "sbx-rl==0.28.0")
REQUIREMENTS = {
    "peers": ("torch==2.13.0", *_BASELINES, *_JAX, *_SIMULATORS),
    # Apart from the others, because RLtools refuses to load MKL beside PyTorch.
    "rltools": ("rltools[mkl]==2.2.1", "mkl==2026.2.2", "setuptools", *_SIMULATORS),
    # Rejax cannot unpack what `step` returns in the newest gymnax.
    "rejax": ("rejax==0.1.3", "gymnax==0.0.9", *_JAX),
}


class BenchmarkError(Exception):
    """A runner or an installation failed. The message holds its output."""


@dataclass(frozen=True)
class Measurement:
    rate: float
    versions: dict[str, str]


def launch(job: Job, peers_dir: Path) -> Measurement:
    module, _ = RUNNERS[job.library]
    python, what = interpreter(job.library, peers_dir), f"{job.library} on {job.workload_name}"
    return Measurement(**ask(python, module, asdict(job), what))


def ask(python: Path, module: str, order: dict[str, Any], what: str) -> dict[str, Any]:
    """A runner gets `order` as JSON, and the name of a file for its answer."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    search_path = os.pathsep.join(map(os.path.abspath, [BENCHMARKS, *inherited]))
    # The peers and the limit are measured on the CPU, so no runner may pick up an accelerator.
    variables = {**os.environ, "PYTHONPATH": search_path, "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [python, "-m", f"runners.{module}", json.dumps(order), result]
        # MuJoCo leaves a log file in the working directory.
        _run(what, command, env=variables, cwd=folder)
        return json.loads(result.read_text())


def interpreter(library: str, peers_dir: Path) -> Path:
    """The Python that has `library`. A missing virtual environment is created."""
    _, name = RUNNERS[library]
    if name is None:
        return Path(sys.executable)
    folder = peers_dir.absolute() / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not folder.exists():
        print(f"Installing {' '.join(REQUIREMENTS[name])} in {folder}", file=sys.stderr)
        try:
            _run(f"Creating {folder}", [sys.executable, "-m", "venv", folder])
            _run(f"Installing {name}", [python, "-m", "pip", "install", *REQUIREMENTS[name]])
        except BaseException:
            # The next run would take a half-filled environment for a complete one.
            shutil.rmtree(folder, ignore_errors=True)
            raise
    if not python.exists():
        raise BenchmarkError(f"{folder} is not a virtual environment: move it, or use --peers-dir.")
    return python


def _run(what: str, command: list[str | Path], **options: Any) -> None:
    process = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False, **options
    )
    if process.returncode != 0:
        output = process.stdout.decode(errors="replace")
        raise BenchmarkError(f"{what} failed with status {process.returncode}:\n{output}")
