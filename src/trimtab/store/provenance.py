"""Finds the package versions and the git commit that a run is made with."""

import contextlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from trimtab.core.version import __version__
from trimtab.store.folder import CONFIG, LOCK, RECORD


def versions() -> dict[str, str]:
    found = {"trimtab": __version__, "python": platform.python_version()}
    for package in ("jax", "jaxlib", "optax", "numpy", "gymnasium", "mujoco"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found | {"system": f"{platform.system()} {platform.machine()}"}


def git_state(folder: Path) -> dict[str, Any] | None:
    """Return the commit of the repository around the folder, and whether its tree is clean."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=10, encoding="utf-8", errors="replace"
        )

    try:
        root, commit = git("rev-parse", "--show-toplevel", "HEAD").splitlines()
        changes = git("status", "--porcelain", "-z", "--untracked-files=all").split("\0")[:-1]
    except (OSError, subprocess.SubprocessError):
        return None
    clean = all(line[:2] == "??" and _is_output(Path(root), Path(line[3:])) for line in changes)
    return {"commit": commit, "clean": clean}


def _is_output(root: Path, file: Path) -> bool:
    """Return whether a file belongs to a run or to Python's cache, and so is no change to code."""
    folders = (root / folder for folder in file.parents)
    in_run = any((folder / CONFIG).exists() and (folder / RECORD).exists() for folder in folders)
    return in_run or file.name == LOCK or "__pycache__" in file.parts
