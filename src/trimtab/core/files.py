"""Writing a file so that it is whole or absent, and the versioned tensor files of a run."""

import csv
import io
import json
import os
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from trimtab.core.errors import RunError, TrimtabError, UsageError
from trimtab.core.shell import quoted

FORMATS = {
    "policy": 3,
    "checkpoint": 3,
    "replay": 1,
    "episodes": 3,
    "plant": 1,
    "config": 3,
    "run": 1,
    "metrics": 1,
    "sweep": 3,
}
"""The version that this release writes of each kind of file."""

PARTIAL = ".partial"
_SB3 = "a Stable-Baselines3 model"
_MALFORMED = AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_held = isinstance(error, PermissionError)
        fix = " If a program such as Excel has it open, close that." * is_held
        raise RunError(
            f"Could not write {path}: {error.strerror}.{fix} Earlier files are kept."
        ) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the errors of code that trusts a file's content into a UsageError that names it."""
    try:
        yield
    except TrimtabError:
        raise
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror or error}.") from None
    except _MALFORMED as error:
        cause = error if type(error) is ValueError else repr(error)
        raise UsageError(f"{path} is truncated or damaged: {str(cause)[:200]}.") from None


def read_json(path: Path, kind: str) -> dict[str, Any]:
    with reading(path):
        record: dict[str, Any] = json.loads(path.read_bytes())
        require_readable(path, kind, record.get("format"))
    return record


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _replace(new: Path, path: Path) -> None:
    # Windows refuses while another program, such as a virus scanner, has the file open.
    for _ in range(50 if os.name == "nt" else 0):
        with suppress(PermissionError):
            new.replace(path)
            return
        time.sleep(0.1)
    new.replace(path)


def discard(path: Path) -> None:
    """Delete a spent file. Windows refuses while it is open, so a later call has to do it."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)


def require_free(path: Path, way_out: str = "") -> None:
    if path.exists() and path.stat().st_size:
        raise UsageError(f"{path} exists, and would be overwritten. Choose another name{way_out}.")


def require_readable(path: Path, kind: str, version: Any) -> None:
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} is damaged: it does not say which {kind} format it has.")
    if version > FORMATS[kind]:
        raise UsageError(
            f"{path} has {kind} format {version}, newer than the {FORMATS[kind]} that this "
            "version of trimtab reads. Upgrade trimtab."
        )


def save_tensors(path: Path, kind: str, arrays: Mapping[str, Any], header: dict[str, Any]) -> None:
    # safetensors ignores strides, and writes several metadata keys in a random order.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"trimtab": json.dumps({"kind": kind, "format": FORMATS[kind], **header})}
    write_atomically(path, safetensors.numpy.save(ordered, metadata))


def load_tensors(
    path: Path, kind: str, with_arrays: bool = True
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not path.is_file():
        raise UsageError(f"There is no {kind} file at {path}.")
    try:
        with reading(path), safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get("trimtab", "{}"))
            if header.get("kind") != kind:
                raise UsageError(f"{path} is not a trimtab {kind} file.")
            require_readable(path, kind, header.get("format"))
            names = file.keys() if with_arrays else ()
            return {name: file.get_tensor(name) for name in names}, header
    except safetensors.SafetensorError as error:
        if other := _other_kind(path):
            way = " To learn from its policy, log some episodes for demonstrations.load."
            if other == _SB3:
                way = f" Convert it: trimtab import {quoted(path)} policy.safetensors --env ENV"
            way *= kind == "policy"
            raise UsageError(f"{path} is {other}, not a trimtab {kind} file.{way}") from None
        raise UsageError(f"{path} is truncated, damaged or no {kind} file ({error}).") from None


def _other_kind(path: Path) -> str | None:
    """Name the kind of a foreign file from its suffix or its zip members, without unpacking it."""
    with suppress(OSError, zipfile.BadZipFile, ValueError), zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if "_stable_baselines3_version" in names or {"data", "policy.pth"} <= names:
            return _SB3
        return "a PyTorch file" if "data.pkl" in names else "a zip archive"
    return {".onnx": "an ONNX model", ".pkl": "a pickle"}.get(path.suffix.lower())
