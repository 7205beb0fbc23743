"""Compiles an FMU's sources for each system that a compiler on this machine can build for."""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from trimtab.nets.kernels.building import PLATFORMS, Platform, this_platform

FLAGS = "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-DFMI2_OVERRIDE_FUNCTION_PREFIX"
FOLDERS = {".so": "linux64", ".dll": "win64", ".dylib": "darwin64"}
"""FMI 2.0 has one folder for each system, whatever its processor."""
TARGETS = "linux-x86_64", "win-amd64", "macos"
SOURCES_ONLY = "It has sources and NO BINARY, so your importer must compile it."
PATIENCE = 15
"""The seconds after which the user is told why a build takes so long."""


def binaries(
    name: str, sources: dict[str, bytes], files: list[str]
) -> tuple[dict[str, bytes], str]:
    """Compile these files of the sources. Return the libraries by path, and a message."""
    if not (fmpy := find_spec("fmpy")):
        return {}, f"{SOURCES_ONLY} For binaries, pip install fmpy ziglang."
    headers = Path(fmpy.origin or "").with_name("c-code")
    built, systems, notes = {}, [], ""
    with tempfile.TemporaryDirectory() as scratch:
        for file, content in sources.items():
            Path(scratch, file).write_bytes(content)
        for platform, compiler in _compilers().items():
            folder, library = FOLDERS[platform.suffix], name + platform.suffix
            command = [*compiler, *FLAGS, f"-I{headers}", *files, "-o", library, "-lm"]
            if error := _failure(command, scratch, folder):
                notes += f"\nWarning: the build for {folder} failed: {error}"
            else:
                built[f"binaries/{folder}/{library}"] = Path(scratch, library).read_bytes()
                systems.append(f"{folder} ({platform.target.partition('-')[0]})")
    note = f"It has sources, and binaries for {', '.join(systems)}." if built else SOURCES_ONLY
    way_out = " For binaries for Windows, Linux and macOS, pip install ziglang."
    return built, note + way_out * (not find_spec("ziglang")) + notes


def _compilers() -> dict[Platform, list[str]]:
    """Return Zig's compiler for every system, or else this machine's compiler for its own."""
    host = this_platform()
    if find_spec("ziglang"):
        wanted = [*(PLATFORMS[each] for each in TARGETS), *filter(None, [host])]
        zig = [sys.executable, "-m", "ziglang", "cc", "-s", "-mcpu=baseline", "-target"]
        return {each: [*zig, each.target] for each in {p.suffix: p for p in wanted}.values()}
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    return {host: [found]} if host and found else {}


def _failure(command: list[str], folder: str, system: str) -> str:
    """Run a compiler, and return the end of its message if it fails."""
    try:
        process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        return str(error)
    with process:
        try:
            said = process.communicate(timeout=PATIENCE)[0]
        except subprocess.TimeoutExpired:
            print(f"Compiling for {system}. The first time takes a minute or two.", file=sys.stderr)
            said = process.communicate()[0]
    text = said.decode(errors="replace").strip()[-500:]
    return (text or f"status {process.returncode}") if process.returncode else ""
