"""Compiles the kernels for this processor, once, and registers them with XLA."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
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
        library = ctypes.CDLL(_built())
    except (OSError, ValueError) as error:
        return str(error)
    except subprocess.CalledProcessError as error:
        return f"{error.cmd[0]} failed: {error.stderr.strip()[:200]}"
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return None


def _built() -> str:
    compiler, more = shlex.split(os.getenv("CC") or "cc"), shlex.split(os.getenv("CFLAGS", ""))
    command = [*compiler, *FLAGS, *more, "-I", jax.ffi.include_dir(), str(SOURCES / "handlers.c")]

    def run(*arguments: str | Path) -> str:
        return subprocess.check_output([*command, *arguments], stderr=subprocess.PIPE, text=True)

    # The macros name the compiler, XLA's interface and the processor's features. Machines of
    # several kinds may share a home folder.
    parts = [*command, *sorted(run("-E", "-dM").splitlines())]
    parts += [file.read_text("utf-8") for file in sorted(SOURCES.glob("*.[ch]"))]
    name = hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
    library = platformdirs.user_cache_path("trimtab") / "kernels" / f"{name}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            run("-shared", "-o", Path(folder, library.name))
            Path(folder, library.name).replace(library)
    return str(library)
