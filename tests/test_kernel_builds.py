"""The builds that this machine does not run by itself."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from test_kernels import drawn

from trimtab.nets.kernels import building, calls, loading
from trimtab.nets.kernels.fusing import fuse
from trimtab.parts import forward

pytest.importorskip("ziglang")
TESTS = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
def test_the_neon_build_is_right(tmp_path):
    program, flags = tmp_path / "alone", ("-static", f"-I{building.SOURCES}")
    building.compile_c("aarch64-linux-musl", "neon", TESTS / "kernels_alone.c", program, *flags)
    for name in "critic", "ragged", "threads", "mean of atoms", "log of atoms":
        layers, weights, x = drawn(name)
        blocks = fuse(layers)[0].blocks
        names = [name for name, _ in calls.parameter_shapes(blocks, x.shape[1])]
        with jax.enable_x64(True):
            exact = jax.tree.map(np.float64, (weights, x))
            y, back = jax.vjp(lambda *both: forward(layers, *both), *exact)  # noqa: B023
            dy = np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)
            gradients, dx = jax.device_get(back(np.float64(dy)))
        table, length = calls._table(blocks, x.shape[1])
        sent = [np.int32([len(blocks), len(x), length]), table, x, dy, *map(weights.get, names)]
        said = subprocess.check_output(
            ["qemu-aarch64", program], input=b"".join(array.tobytes() for array in sent)
        )
        wanted = [np.asarray(y), dx, *map(gradients.get, names)]
        ends = np.cumsum([each.size for each in wanted])[:-1]
        for got, each in zip(np.split(np.frombuffer(said, "f4"), ends), wanted, strict=True):
            np.testing.assert_allclose(got, each.ravel(), atol=2e-5 * abs(each).max(), rtol=0)


# Zig takes minutes to make Windows' own libraries.
@pytest.mark.parametrize("name", building.PLATFORMS if os.getenv("ALL_PLATFORMS") else ["macos"])
def test_other_systems_compile_and_link(name, tmp_path):
    platform = building.PLATFORMS[name]
    building.build(platform, tmp_path / "built")
    libraries = [path.read_bytes() for path in (tmp_path / "built").iterdir()]
    assert len(libraries) == len(platform.instruction_sets)
    # The builds are stripped, so a name is there only if it is exported.
    assert all(handler.encode() in each for each in libraries for handler in loading.HANDLERS)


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
