"""Check that trimtab trains, survives a kill, reports and exports on the system that runs this.

    python benchmarks/this_system.py check FOLDER [--peer RUN] [--brief]
    python benchmarks/this_system.py train RUN      # a peer, for another system to load
    python benchmarks/this_system.py compare RUN    # load a run of another system

It needs the extras report, export and plants. It stops with status 1 at the first failure.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import trimtab
from trimtab.store.metrics import read_rows

COMMAND = sys.executable, "-m", "trimtab"
JOBS = {
    "auto": ("auto", 10_000, ()),
    "ppo": ("ppo", 20_000, ()),
    "workers": ("td3", 4_000, ("--envs", 2, "--workers", 2)),
}
SMALL = "--hidden", 32, 32, "--batch-size", 32
BRIEF_JOBS = {
    "auto": ("auto", 3_000, SMALL),
    "ppo": ("ppo", 3_200, (*SMALL, "--envs", 2, "--workers", 2, "--block", 64, "--epochs", 2)),
}
LEARNED = -300
"""A return between a pendulum that swings up, about -150, and one that does not, about -1,200."""
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [1, 1, 8]
ACTIONS = "actions.npy"
TOLERANCE = 4e-5
"""1e-5 of the action's range."""


def require(holds: object, claim: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        sys.exit(1)


def run(*words: object) -> bytes:
    """Run a command, and return the last line that it printed."""
    with tempfile.TemporaryFile() as file:  # Wine's desktop would inherit a pipe, and keep it open.
        status = subprocess.call([*map(str, words)], stdout=file, stderr=file)
        file.seek(0)
        said = file.read()
    if status:
        sys.stderr.buffer.write(said)
        require(False, " ".join(map(str, words)))
    return said.strip().rpartition(b"\n")[2]


def training(out: Path, algorithm: str, steps: int, flags: tuple[object, ...]) -> list[str]:
    every = "--checkpoint-every", steps // 4, "--log-every", steps // 20, "--eval-every", steps // 2
    words = "train", algorithm, "Pendulum-v1", "--steps", steps, "--out", out, *every, *flags
    return [*COMMAND, *map(str, words)]


def actions(folder: Path) -> np.ndarray:
    policy = trimtab.load_policy(folder)
    return np.array([policy(each) for each in OBSERVATIONS])


def train(folder: Path, *job: object) -> None:
    run(*training(folder, *job))
    np.save(folder / ACTIONS, actions(folder))
    record = trimtab.Run(folder).record
    require(record["kernels"], f"{folder.name} trained with the kernels for {record['kernels']}")


def compare(folder: Path) -> None:
    gap = np.abs(actions(folder) - np.load(folder / ACTIONS)).max()
    system = trimtab.Run(folder).record["versions"]["system"]
    require(gap < TOLERANCE, f"a policy from {system} acts as it did there, to {gap:.1e}")


def bits(folder: Path) -> dict[tuple[str, str], bytes]:
    files = folder / "policy.safetensors", *folder.glob("checkpoint/*.safetensors")
    return {(f.name, name): x.tobytes() for f in files for name, x in load_file(f).items()}


def kill_and_resume(whole: Path, algorithm: str, steps: int, flags: tuple[object, ...]) -> None:
    folder = whole.with_name(f"{whole.name} killed ±")  # Paths may have spaces, and not be ASCII.
    command, metrics = training(folder, algorithm, steps, flags), folder / "metrics.csv"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        step = 0.0
        while process.poll() is None and step < steps * 0.4:
            time.sleep(0.02)
            rows = read_rows(metrics)[0] if metrics.exists() else []
            step = rows[-1]["step"] if rows else 0
        process.kill()
    status = trimtab.Run(folder).record["status"]
    require(status == "killed" and step < steps, f"{whole.name} was {status} at step {step:,.0f}")
    run(*COMMAND, "resume", folder)
    require(bits(folder) == bits(whole), f"{whole.name} resumed, and ended bit for bit the same")


def check(folder: Path, is_brief: bool) -> None:
    for name, job in (BRIEF_JOBS if is_brief else JOBS).items():
        train(folder / name, *job)
        kill_and_resume(folder / name, *job)
    auto, page = folder / "auto", folder / "report.html"
    print(trimtab.Run(auto).record["versions"])
    result = json.loads(run(*COMMAND, "eval", auto, "--episodes", 10, "--json"))
    require(result["mean"] > LEARNED, f"auto has a return of {result['mean']:.0f}")
    run(*COMMAND, "report", folder / "auto*", "--out", page)
    require("auto killed ±" in page.read_text("utf-8"), "report compared the runs of a pattern")
    for suffix in "c", "onnx", "fmu":
        run(*COMMAND, "export", auto, folder / f"policy.{suffix}", "--period", 0.05)
    run(sys.executable, folder / "policy_check.py")
    require(True, "C, ONNX and an FMU were exported, and ONNX Runtime matched the test vectors")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=("check", "train", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", type=Path, help="a run that `train` made on another system")
    parser.add_argument("--brief", action="store_true", help="small jobs, for a slow emulator")
    asked = parser.parse_args()
    if asked.task == "check":
        check(asked.folder, asked.brief)
    elif asked.task == "train":
        train(asked.folder, *BRIEF_JOBS["auto"])
    if peer := asked.folder if asked.task == "compare" else asked.peer:
        compare(peer)


if __name__ == "__main__":
    main()
