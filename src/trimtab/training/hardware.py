"""Chooses the device, and sets JAX up for a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import psutil
from threadpoolctl import threadpool_limits

from trimtab.core.backend import jax
from trimtab.core.errors import UsageError
from trimtab.nets.kernels import building

GPU_WORK = 1e7
"""Multiplications in a pass over one batch, below which launching kernels outweighs them."""
GPU_SIMULATORS = 64
"""Device environments, below which a CPU steps them as fast."""
CACHE_BYTES = 2**30


def choose_device(wanted: str, work: float, simulators: int) -> tuple[Any, str]:
    """The device, and why."""
    if wanted == "cpu":
        return jax.devices("cpu")[0], "as asked"
    gpu = next((device for device in jax.devices() if device.platform == "gpu"), None)
    if wanted == "gpu":
        if gpu is None:
            raise UsageError(
                "device is gpu, but JAX finds none. Install the cuda extra, or pass --device cpu."
            )
        return gpu, "as asked"
    if gpu is None:
        return jax.devices("cpu")[0], "no GPU found"
    if work < GPU_WORK and simulators < GPU_SIMULATORS:
        return jax.devices("cpu")[0], "the job is too small to gain from the GPU"
    return gpu, "the job is large enough to gain from it"


def kernel_warning(settings: Mapping[str, Any], device: Any) -> str | None:
    """Says so if the C kernels should run and cannot."""
    wanted = settings["c_kernels"] and building.suit(device)
    cause = building.obstacle() if wanted else None
    return cause and (
        "Learning is slower without the C kernels. Install GCC or Clang, name it in CC, or pass "
        f"--no-c-kernels. They did not build: {cause}"
    )


def require_room(device: Any, needed: int) -> None:
    stats = device.memory_stats()
    free = stats["bytes_limit"] - stats["bytes_in_use"] if stats else _free_memory()
    if needed > free:
        raise UsageError(
            f"Replay needs {needed / 1e9:,.1f} GB, and the {device.platform} has "
            f"{free / 1e9:,.1f} GB free. Lower replay.capacity."
        )


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # No control group, or "max".
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has set that up already."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    from jax.experimental.compilation_cache import compilation_cache

    compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache.
    compilation_cache.set_cache_dir(str(platformdirs.user_cache_path("trimtab") / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)


@contextmanager
def placed_on(device: Any) -> Iterator[None]:
    with jax.default_device(device), jax.enable_x64(False):
        yield


@contextmanager
def computing_on(device: Any) -> Iterator[None]:
    # NumPy's threads spin after each product, and would take a core from the learner.
    with placed_on(device), threadpool_limits(1, "blas"):
        yield
