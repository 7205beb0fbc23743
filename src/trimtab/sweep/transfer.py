"""Packs a run's files to send them to a worker with no shared disk, and back."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from trimtab.config.request import Config
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.core.files import PARTIAL, discard, write_atomically
from trimtab.store.checkpoint import STATE
from trimtab.store.folder import LOCK, RECORD

MOST_BYTES = 2**30


def inputs(config: Config, more: list[Path]) -> dict[str, Path]:
    """Return all the files that a run reads, by their paths below a worker's root.

    A Python file brings along the modules and packages beside it.
    """
    roots = list(more)
    for name, value in {"algorithm": config.algorithm, **config.given}.items():
        for text in value if isinstance(value, tuple) else [value]:
            source = text.rpartition(":")[0] if isinstance(text, str) else ""
            if source.endswith(".py") and Path(source).is_file():
                roots += [Path(source), *_modules_in(Path(source).parent)]
            elif references.is_fmu(text):
                roots.append(Path(text))
            elif source and any(Path.cwd().glob(f"{source.partition('.')[0]}*")):
                roots += _modules_in(Path.cwd())
            elif text and name != "algorithm" and config.schema.entry(name).rules.is_path:
                roots += [Path(text)] * Path(text).exists()
    files = {below_root(file): file for root in roots for file in _files_in(root)}
    if sum(file.stat().st_size for file in files.values()) > MOST_BYTES:
        raise UsageError(
            f"The files to send to workers are over the limit of {MOST_BYTES >> 30} GB."
        )
    return files


def below_root(path: Path) -> str:
    return Path(*path.absolute().parts[1:]).as_posix()


def pack(files: Mapping[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for name, file in files.items():
            archive.write(file, name)
    return buffer.getvalue()


def pack_folder(folder: Path) -> bytes:
    return pack({file.relative_to(folder).as_posix(): file for file in _files_in(folder)})


def unpack(packed: bytes, folder: Path) -> None:
    """Write packed files to a folder, in an order that leaves a valid run if it is cut off."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        last = f"checkpoint/{STATE}", f"checkpoint/trial/{STATE}", "policy.safetensors", RECORD
        rank = {"config.toml": -1} | {name: 1 + place for place, name in enumerate(last)}
        names = sorted(archive.namelist(), key=lambda name: rank.get(name, 0))
        for name in names:
            write_atomically(folder / name, archive.read(name))
    for piece in folder.glob("checkpoint/replay-*.safetensors"):
        if f"checkpoint/{piece.name}" not in names:
            discard(piece)


def _modules_in(folder: Path) -> list[Path]:
    return [*folder.glob("*.py"), *(marker.parent for marker in folder.glob("*/__init__.py"))]


def _files_in(root: Path) -> Iterator[Path]:
    for path in [root] if root.is_file() else sorted(root.rglob("*")):
        is_litter = path.name == LOCK or PARTIAL in path.name or "__pycache__" in path.parts
        if path.is_file() and not is_litter:
            yield path
