"""The builds that this machine does not run by itself."""

import io
import os
import shutil
import subprocess
import zipfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import test_shortcuts as shortcuts
from test_kernels import drawn, everything

from trimtab.nets.kernels import building, loading
from trimtab.nets.kernels.fusing import fusing

pytest.importorskip("ziglang")
TESTS = Path(__file__).parent


def emulated(program, called, name, results, *, input_output_aliases, **_):
    """In place of `jax.ffi.ffi_call`."""

    def described(arrays):
        yield np.int64(len(arrays))
        for array in map(np.asarray, arrays):
            yield from (np.int64([array.itemsize, array.ndim, *array.shape]), array)

    def run(*operands, table):
        called.add(name)
        made = [np.zeros(each.shape, each.dtype) for each in results]
        for operand, result in input_output_aliases.items():
            made[result][...] = operands[operand]
        sent = np.int64(table.size), table, *described(operands), *described(made)
        command = ["qemu-aarch64", program, name.removeprefix("trimtab_")]
        said = io.BytesIO(
            subprocess.check_output(command, input=b"".join(x.tobytes() for x in sent))
        )
        return jax.device_put([np.ndarray(x.shape, x.dtype, said.read(x.nbytes)) for x in made])

    return run


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
def test_the_neon_build_is_right(tmp_path, monkeypatch):
    program, flags = tmp_path / "alone", ("-static", f"-I{building.SOURCES}")
    building.compile_c("aarch64-linux-musl", "neon", TESTS / "kernels_alone.c", program, *flags)
    called = set()
    monkeypatch.setattr(jax.ffi, "ffi_call", partial(emulated, program, called))
    cases = {name: shortcuts.drawn(name) for name in shortcuts.CASES}
    for name in "critic", "ragged", "threads", "mean of atoms", "log of atoms":
        layers, weights, x = drawn(name)
        cases[name] = everything(layers), weights, x
    for name, (function, *arguments) in cases.items():
        with fusing():  # Not compiled, so that the emulator gets numbers.
            got = function(*arguments)
        shortcuts.require_close(got, shortcuts.wanted_of(name, function, *arguments))
    assert called == set(loading.HANDLERS) - {"trimtab_exchange"}  # It has no arithmetic.


# Zig takes minutes to make Windows' own libraries.
@pytest.mark.slow
@pytest.mark.parametrize("name", building.PLATFORMS if os.getenv("ALL_PLATFORMS") else ["macos"])
def test_other_systems_compile_and_link(name, tmp_path):
    platform = building.PLATFORMS[name]
    building.build(platform, tmp_path / "built")
    libraries = [path.read_bytes() for path in (tmp_path / "built").iterdir()]
    assert len(libraries) == len(platform.instruction_sets)
    # The builds are stripped, so a name is there only if it is exported.
    assert all(handler.encode() in each for each in libraries for handler in loading.HANDLERS)


@pytest.mark.slow
def test_a_wheel_holds_them(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    project = tmp_path / "project"
    shutil.copytree(TESTS.parent / "src", project / "src", ignore=shutil.ignore_patterns("built"))
    for name in "pyproject.toml", "hatch_build.py", "README.md", ".gitignore":
        shutil.copy(TESTS.parent / name, project)
    (wheel,) = WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
    platform = building.this_platform()
    assert wheel.endswith(f"-py3-none-{platform.wheel_tag}.whl")
    for name in platform.instruction_sets:
        library = f"trimtab/nets/kernels/built/{building.library_name(platform, name)}"
        assert library in zipfile.ZipFile(wheel).namelist()
