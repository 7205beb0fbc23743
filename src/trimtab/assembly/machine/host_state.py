"""Sets JAX and the environment up for a call, and leaves them as the host had them."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from trimtab.core import backend
from trimtab.core.backend import jax

CACHE_BYTES = 2**30

_lock, _undo = threading.RLock(), ExitStack()
_calls = 0


@contextmanager
def as_guest() -> Iterator[None]:
    """Set JAX up for a call. Calls may nest or run in threads, and the last restores all."""
    global _calls
    with _lock:
        _calls += 1
        backend.restrain()
    try:
        yield
    finally:
        with _lock:
            if not (_calls := _calls - 1):
                _undo.close()
                backend.restore_environment()


def use_compilation_cache() -> str | None:
    """Keep compiled programs between runs, unless the user has set that up already.

    Call this within `as_guest`. It returns a warning if there is nowhere to keep them.
    """
    is_set_up = bool(jax.config.values["jax_compilation_cache_dir"])
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    folder = platformdirs.user_cache_path("trimtab") / "compiled"
    with _lock:
        if is_set_up:
            return None
        try:
            _drop_damaged(folder)
        except OSError as error:
            return (
                f"Every start compiles again, as {folder} cannot be written ({error.strerror}). "
                "JAX_COMPILATION_CACHE_DIR names another place."
            )
        _undo.callback(reset_cache)
        for name, value in {
            "jax_compilation_cache_dir": str(folder),
            "jax_persistent_cache_min_compile_time_secs": 0,
            "jax_compilation_cache_max_size": CACHE_BYTES,
        }.items():
            _undo.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        reset_cache()  # JAX decides at its first compilation whether it has a cache.
    return None


def _drop_damaged(folder: Path) -> None:
    """Delete cache entries that are empty, lack a time stamp, or changed after it.

    JAX never replaces an entry, and one without a time stamp stops all later writes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(filelock.Timeout), filelock.FileLock(folder / ".lockfile", timeout=10):
        files = {entry.name: entry.stat() for entry in os.scandir(folder)}
        for name, entry in files.items():
            if name.endswith("-cache"):
                stamp = files.get(name.removesuffix("cache") + "atime")
                is_stamped = stamp and stamp.st_size == 8 and entry.st_mtime_ns <= stamp.st_mtime_ns
                if not (is_stamped and entry.st_size):
                    (folder / name).unlink()
