"""Compiles the kernels when the package is built. The build imports this file alone."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent
BUILT = SOURCES / "built"
FLAGS = ("-O2", "-s", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math")


class InstructionSet(NamedTuple):
    flags: tuple[str, ...]
    features: tuple[str, ...]
    """The CPU features that this set needs, by NumPy's names."""


INSTRUCTION_SETS = {
    "avx512": InstructionSet(("-mcpu=x86_64_v4", "-mprefer-vector-width=512"), ("AVX512_SKX",)),
    "avx2": InstructionSet(("-mcpu=x86_64_v3",), ("AVX2", "FMA3")),
    "neon": InstructionSet(("-mcpu=baseline",), ("ASIMD",)),
}
"""The instruction sets, widest first."""


class Platform(NamedTuple):
    target: str
    """The platform's name in Zig."""
    wheel_tag: str
    suffix: str

    @property
    def instruction_sets(self) -> tuple[str, ...]:
        return ("avx512", "avx2") if self.target.startswith("x86_64") else ("neon",)


# The platforms that JAX has builds for.
PLATFORMS = {
    "linux-x86_64": Platform("x86_64-linux-gnu.2.27", "manylinux_2_27_x86_64", ".so"),
    "linux-aarch64": Platform("aarch64-linux-gnu.2.27", "manylinux_2_27_aarch64", ".so"),
    "macos": Platform("aarch64-macos.11.0", "macosx_11_0_arm64", ".dylib"),
    "win-amd64": Platform("x86_64-windows-gnu", "win_amd64", ".dll"),
}


def this_platform() -> Platform | None:
    return PLATFORMS.get("macos" if sys.platform == "darwin" else sysconfig.get_platform())


def library_name(platform: Platform, instruction_set: str) -> str:
    """Return a file name with a digest of the sources, so that an outdated build never loads."""
    sources = b"".join(file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]")))
    return f"{instruction_set}-{hashlib.sha256(sources).hexdigest()[:12]}{platform.suffix}"


def build(platform: Platform, folder: Path) -> None:
    """Compile a library into the folder for each of the platform's instruction sets."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in platform.instruction_sets:
            library = Path(scratch, library_name(platform, name))
            compile_c(platform.target, name, SOURCES / "handlers.c", library, "-shared", "-fPIC")
            (folder / library.name).write_bytes(library.read_bytes())


def compile_c(target: str, instruction_set: str, source: Path, output: Path, *flags: str) -> None:
    """Compile with Zig's C compiler, which is a Python package and builds for any system."""
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, *FLAGS, *flags]
    command += [*INSTRUCTION_SETS[instruction_set].flags, f"-I{files('jaxlib') / 'include'}"]
    cache = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(output.parent))
    subprocess.run([*command, source, "-o", output], env=os.environ | cache, check=True)
