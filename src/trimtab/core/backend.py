"""JAX and Optax, imported on first use.

Each part declares its settings beside its JAX code. `--help`, `load_policy` and worker processes
need those settings, but should not wait a second for JAX to be imported.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["collector_paused", "jax", "jnp", "optax", "restore_environment", "restrain"]

_added: set[str] = set()
"""The environment variables that were set by trimtab or by importing JAX."""


def restrain() -> None:
    """Limit the memory and threads that XLA takes. Call this before XLA starts.

    Left alone, XLA takes most of a GPU's memory, and starts a thread for each core of the machine
    even where a container may use two.
    """
    from trimtab.core.cores import allocated_cores

    with _noting_variables():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        os.environ.setdefault("PJRT_NPROC", str(allocated_cores()))


def restore_environment() -> None:
    """Remove the variables that were set for XLA, which reads them only as it starts."""
    while _added:
        os.environ.pop(_added.pop(), None)


@contextmanager
def _noting_variables() -> Iterator[None]:
    before = set(os.environ)
    yield
    _added.update(os.environ.keys() - before)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection. Importing and tracing make many objects but little garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@cache
def _load(name: str) -> ModuleType:
    restrain()
    with collector_paused(), _noting_variables():
        _start_with_cpu(import_module("jax"))
        return import_module(name)


def _start_with_cpu(jax: ModuleType) -> None:
    """Start the CPU backend even under JAX_PLATFORMS=cuda, since callbacks to Python need it."""
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # The first stays the default.
        try:
            jax.devices()
        finally:
            jax.config.update("jax_platforms", platforms)


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # Tools that inspect a module must not trigger the import.
            raise AttributeError(attribute)
        return getattr(_load(self._name), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import optax
else:
    jax, jnp, optax = _LazyModule("jax"), _LazyModule("jax.numpy"), _LazyModule("optax")
