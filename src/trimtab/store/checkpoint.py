"""A checkpoint: one state file, replaced atomically, and the pieces of replay that it lists.

A row of replay never changes once written. So a save writes only the pieces with new rows, and
costs the same time and memory whatever replay's size.
"""

import hashlib
import re
import shutil
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.files import discard, load_tensors, reading, save_tensors
from trimtab.core.types import Array, Tree
from trimtab.policy.file import stored_interface
from trimtab.policy.stored import read_interface
from trimtab.spaces.interface import Interface
from trimtab.store.trees import fill, flatten
from trimtab.store.upgrades import upgraded_checkpoint

STATE = "state.safetensors"
PIECE_BYTES = 2**22


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pieces: list[list[int]] = []
        """The ticks [start, stop) in each file of the last save."""
        self._ring = 0
        """Counts the rings that have replaced the first. Each names its files apart."""

    @cached_property
    def _read(self) -> Any:
        return jax.jit(_read_window, static_argnums=2)

    def exists(self) -> bool:
        return (self.folder / STATE).exists()

    def begin_ring(self, number: int) -> None:
        """Have the next save write other rows, and only then delete the present ones."""
        self._ring, self._pieces = number, []

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._pieces = []

    def digest(self) -> bytes | None:
        """Return a hash that changes with every save that changes the checkpoint."""
        state = self.folder / STATE
        return hashlib.sha256(state.read_bytes()).digest() if state.exists() else None

    def save(self, arrays: dict[str, Any], header: dict[str, Any], rows: Tree, tick: int) -> None:
        """Save arrays, and any ring of `rows` [ticks, E, ...] that has had `tick` writes."""
        pieces = [] if rows is None else self._save_rows(rows, tick)
        header = header | {"pieces": pieces, "ring": self._ring}
        save_tensors(self.folder / STATE, "checkpoint", arrays, header)
        self._pieces = pieces
        kept = {self._path(*piece) for piece in pieces}
        for path in self.folder.iterdir():
            if re.fullmatch(r"replay(-\d+){2,3}\.safetensors", path.name) and path not in kept:
                discard(path)

    def load(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arrays, header = load_tensors(self.folder / STATE, "checkpoint")
        with reading(self.folder / STATE):
            self._pieces = [[int(start), int(stop)] for start, stop in header["pieces"]]
            self._ring = int(header.get("ring", 0))
        return upgraded_checkpoint(arrays, header), header

    def load_rows(self, rows: Tree) -> Tree:
        """Writes the saved rows into an empty ring on the device, which may be a larger one."""
        write = jax.jit(_write_window, donate_argnums=0)
        for start, stop in self._pieces:
            arrays, _ = load_tensors(self._path(start, stop), "replay")
            # All pieces are padded to one length, so that there is one function to compile.
            padding = max(_piece_ticks(rows) - (stop - start), 0)
            padded = {
                name: np.concatenate([array, np.zeros((padding, *array.shape[1:]), array.dtype)])
                for name, array in arrays.items()
            }
            shapes = jax.tree.map(partial(_shape_of_window, stop - start + padding), rows)
            rows = jax.block_until_ready(write(rows, fill(shapes, padded), start, stop))
        return rows

    def read_rows(self) -> dict[str, np.ndarray]:
        """Return the ring's fields [ticks, E, ...] by name, oldest first."""
        self.load()
        pieces = [load_tensors(self._path(*piece), "replay")[0] for piece in self._pieces]
        names = pieces[0] if pieces else ()
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in names}

    def _save_rows(self, rows: Tree, tick: int) -> list[list[int]]:
        oldest, length = max(tick - _ring_ticks(rows), 0), _piece_ticks(rows)
        full = [[start, stop] for start, stop in self._pieces if stop - start >= length]
        pieces = [[start, stop] for start, stop in full if stop > oldest]
        begin = max(pieces[-1][1] if pieces else 0, oldest)
        for start in range(begin, tick, length):
            stop = min(start + length, tick)
            if [start, stop] not in self._pieces:
                window = flatten(self._read(rows, start, length))
                arrays = {name: array[: stop - start] for name, array in window.items()}
                save_tensors(self._path(start, stop), "replay", arrays, {})
            pieces.append([start, stop])
        return pieces

    def _path(self, start: int, stop: int) -> Path:
        ring = f"-{self._ring}" if self._ring else ""
        return self.folder / f"replay-{start}-{stop}{ring}.safetensors"


def _ring_ticks(rows: Tree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _piece_ticks(rows: Tree) -> int:
    tick_bytes: int = sum(ring.nbytes // len(ring) for ring in jax.tree.leaves(rows))
    return min(max(PIECE_BYTES // tick_bytes, 1), _ring_ticks(rows))


def _shape_of_window(length: int, ring: Array) -> Any:
    return jax.ShapeDtypeStruct((length, *ring.shape[1:]), ring.dtype)


def _read_window(rows: Tree, start: Array, length: int) -> Tree:
    slots = (start + jnp.arange(length)) % _ring_ticks(rows)
    return jax.tree.map(lambda ring: ring[slots], rows)


def _write_window(rows: Tree, window: Tree, start: Array, stop: Array) -> Tree:
    size, ticks = _ring_ticks(rows), start + jnp.arange(_ring_ticks(window))
    slots = jnp.where(ticks < stop, ticks % size, size + ticks - start)

    def write(ring: Array, new: Array) -> Array:
        return ring.at[slots].set(new, mode="drop", unique_indices=True)

    return jax.tree.map(write, rows, window)


def stored_reading(folder: Path) -> Interface | None:
    """Return the interface that the run in this folder, or its first seed, has used so far."""
    if folder.is_file():
        return stored_interface(folder)
    for place in folder, *sorted(folder.glob("seed-*")):
        checkpoint = Checkpoint(place / "checkpoint")
        if checkpoint.exists() and "interface" in (header := checkpoint.load()[1]):
            with reading(checkpoint.folder):
                return read_interface(header["interface"])
        with suppress(UsageError):  # Format 1 has it only in the policy, which may be lost.
            return stored_interface(place)
    return None
