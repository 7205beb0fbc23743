import gc
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import hypothesis
import pytest
from helpers import CACHE_HOME, DATA_HOME, SMALL

import trimtab
from trimtab.assembly.machine import hardware
from trimtab.core.backend import jax

os.environ["SDL_VIDEODRIVER"] = "dummy"
# Exact resumption is promised on one CPU, and two test processes share the machine.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("PJRT_NPROC", "1")
# Nearly all of the suite's time goes into compiling, which these halve.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
if version("jaxlib").startswith("0.10."):
    quick = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", quick)

if "cuda" in os.environ["JAX_PLATFORMS"]:  # Then even the smallest run takes the GPU.
    hardware.GPU_WORK = 0
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

MAPS, MOST_MAPS = Path("/proc/self/maps"), 30_000


def pytest_configure(config):
    """All tests, and the commands that they start, share one cache of compiled programs.

    It has no limit on its size, for which JAX would scan the whole folder at each write.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp("-compiled")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(scope="session", autouse=True)
def _away_from_home(tmp_path_factory):
    os.environ[CACHE_HOME] = str(tmp_path_factory.getbasetemp().parent / "cache")
    os.environ[DATA_HOME] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """Each run ends with a collection, which would look through all that earlier tests imported."""
    # Each program that is kept maps hundreds of regions, and Linux kills a process past 65,530.
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path):
    """`trimtab.train` at a size that takes a moment."""

    def train(algorithm="td3", env="Pendulum-v1", out="run", **settings):
        small = SMALL["ppo" if algorithm == "ppo" else "off-policy"]
        return trimtab.train(algorithm, env, out=tmp_path / out, quiet=True, **small | settings)

    return train
