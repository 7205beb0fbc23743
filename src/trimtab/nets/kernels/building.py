"""Compiles the kernels for this processor, once, and registers them with XLA."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from trimtab.core.backend import jax

SOURCES = Path(__file__).parent
FLAGS = (
    "-O2", "-fPIC", "-march=native", "-mprefer-vector-width=512", "-fopenmp-simd",
    "-fno-math-errno", "-fno-trapping-math",
)  # fmt: skip
HANDLERS = ("trimtab_forward", "trimtab_backward", "trimtab_gradients")


def suit(device: Any) -> bool:
    """Linux on x86-64. Elsewhere they have not been timed against XLA."""
    kind = getattr(device, "platform", device) or jax.default_backend()
    return kind == "cpu" and platform.machine() == "x86_64"


@cache
def obstacle() -> str | None:
    """Makes the kernels ready, or says why they cannot be."""
    try:
        _macros()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        return f"{_failure(error)}. Install GCC or Clang, name it in CC, or pass --no-c-kernels."
    try:
        library = _loaded()
    except (OSError, subprocess.CalledProcessError) as error:
        return _failure(error)
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return None


def instruction_set() -> str:
    """The widest that the kernels are built for."""
    macros = _macros()
    found = [name for name in ("avx512f", "avx2", "avx") if f"__{name.upper()}__ " in macros]
    return found[0] if found else "sse2"


def _compile(*arguments: str | Path) -> str:
    return subprocess.check_output([*_command(), *arguments], stderr=subprocess.PIPE, text=True)


def _command() -> list[str]:
    compiler, more = shlex.split(os.getenv("CC") or "cc"), shlex.split(os.getenv("CFLAGS", ""))
    return [*compiler, *FLAGS, *more, "-I", jax.ffi.include_dir(), str(SOURCES / "handlers.c")]


@cache
def _macros() -> str:
    return _compile("-E", "-dM")


def _failure(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError):
        return f"{error.cmd[0]} failed: {error.stderr.strip()[:200]}"
    return str(error)


def _loaded() -> ctypes.CDLL:
    # The macros name the compiler, XLA's interface and the processor's features. Machines of
    # several kinds may share a home folder.
    parts = [*_command(), *sorted(_macros().splitlines())]
    parts += [file.read_text("utf-8") for file in sorted(SOURCES.glob("*.[ch]"))]
    name = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
    kept = platformdirs.user_cache_path("trimtab") / "kernels"
    # Loading a library that was cut short kills the process, so its name holds its own digest.
    with suppress(OSError):
        for library in kept.glob(f"{name}-*.so"):
            if library.name == _named(name, library):
                return ctypes.CDLL(str(library))
            library.unlink()
    with tempfile.TemporaryDirectory() as folder:
        _compile("-shared", "-o", library := Path(folder, "kernels.so"))
        with suppress(OSError):  # Without a cache, each start builds it.
            kept.mkdir(parents=True, exist_ok=True)
            partial = shutil.copy(library, kept / Path(folder).name)
            library = Path(partial).replace(kept / _named(name, library))
        return ctypes.CDLL(str(library))


def _named(name: str, library: Path) -> str:
    return f"{name}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"
