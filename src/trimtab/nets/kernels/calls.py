"""Decides whether the code being traced may use the C kernels, and calls them from JAX."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.types import Array, Tree
from trimtab.nets.kernels import loading

_allowed = ContextVar("allowed", default=False)
_used = ContextVar[dict[str, str] | None]("used", default=None)


def can_run() -> bool:
    """Return whether the kernels can run on JAX's default device."""
    return loading.are_ready(jax.config.values["jax_default_device"])


@contextmanager
def allowing(wanted: bool = True) -> Iterator[bool]:
    """Allow the kernels within this context, and yield whether they can run on the device."""
    token = _allowed.set(wanted and can_run())
    try:
        yield _allowed.get()
    finally:
        _allowed.reset(token)


def take(arrays: Tree, dtypes: Sequence[Any] = (np.float32,)) -> bool:
    """Return whether the kernels are allowed, and all the arrays have one of these dtypes."""
    leaves = jax.tree.leaves(arrays) if _allowed.get() else []
    return bool(leaves) and all(getattr(leaf, "dtype", object) in dtypes for leaf in leaves)


def like(shape: Sequence[int], dtype: Any = np.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def call(
    name: str,
    operands: Sequence[Array],
    results: Sequence[Any],
    table: np.ndarray | None = None,
    in_place: Mapping[int, int] | None = None,
) -> list[Array]:
    """Call a kernel, which checks no shapes. `in_place` maps operands to results in their place."""
    note_use(kernels=str(loading.instruction_set()))
    handler = jax.ffi.ffi_call(
        f"trimtab_{name}",
        [like(each.shape, each.dtype) for each in results],
        vmap_method="broadcast_all",
        input_output_aliases=dict(in_place or {}),
    )
    words = np.zeros(1, np.int32) if table is None else table.view(np.int32)
    return list(handler(*operands, table=words))


@contextmanager
def noting_use() -> Iterator[dict[str, str]]:
    """Yield a dict for the run's record, which fills if code traced meanwhile calls the kernels."""
    token = _used.set(used := dict[str, str]())
    try:
        yield used
    finally:
        _used.reset(token)
        note_use(**used)


def note_use(**entries: str) -> None:
    if (used := _used.get()) is not None:
        used |= entries
