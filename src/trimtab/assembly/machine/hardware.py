"""Chooses the device, and sets JAX up for a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from trimtab.agent.team import AnyAgent
from trimtab.core.backend import jax
from trimtab.core.errors import UsageError
from trimtab.nets.kernels import loading

GPU_WORK = 1e7
"""Multiplications in a pass over one batch, below which launching kernels outweighs them."""
GPU_SIMULATORS = 64
"""Device environments, below which a CPU steps them as fast."""


def choose_device(wanted: str, work: float, simulators: int) -> tuple[Any, str]:
    """Return the device to learn on, and the reason for it."""
    gpu, cpu = first_device("gpu"), first_device("cpu")
    if wanted == "cpu":
        if cpu is None:
            raise UsageError("device is cpu, but JAX_PLATFORMS leaves it out. Add cpu to that.")
        return cpu, "as asked"
    if wanted == "gpu":
        if gpu is None:
            raise UsageError(
                "device is gpu, but JAX finds none. Install the cuda or cuda12 extra, or "
                "pass --device cpu."
            )
        return gpu, "as asked"
    if cpu is None:
        return jax.devices()[0], "JAX_PLATFORMS leaves the CPU out"
    if gpu is None:
        return cpu, "no GPU found"
    if work < GPU_WORK and simulators < GPU_SIMULATORS:
        return cpu, "the job is too small to gain from the GPU"
    return gpu, "the job is large enough to gain from it"


def first_device(platform: str) -> Any:
    if default := [device for device in jax.devices() if device.platform == platform]:
        return default[0]
    with suppress(RuntimeError):  # JAX has no such backend.
        return jax.devices(platform)[0]
    return None


def kernel_warning(settings: Mapping[str, Any], device: Any) -> str | None:
    """Return a warning if the C kernels should run and cannot."""
    wanted = settings["c_kernels"] and loading.suit(device)
    cause = loading.obstacle() if wanted else None
    return cause and f"Learning is slower without the C kernels: {cause}"


def require_room(device: Any, needed: int) -> None:
    stats = device.memory_stats()
    free = stats["bytes_limit"] - stats["bytes_in_use"] if stats else free_memory()
    if needed > free:
        raise UsageError(
            f"Replay needs {needed / 1e9:,.1f} GB, and the {device.platform} has "
            f"{free / 1e9:,.1f} GB free. Lower replay.capacity."
        )


def free_memory() -> int:
    """Return the host's free bytes, within the limits of the container and the process."""
    free, process = psutil.virtual_memory().available, psutil.Process()
    with suppress(OSError, ValueError):  # No control group, or "max".
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(AttributeError):  # Only Linux tells.
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free = min(free, cap - process.memory_info().vms)
    return free


def matmul_precision(device: Any) -> str | None:
    """Ask a GPU for full precision, since its ten-bit TF32 can unsettle training."""
    chosen = jax.default_matmul_precision.value
    return chosen or ("highest" if device.platform == "gpu" else None)


def compiler_options(agent: AnyAgent) -> dict[str, str | bool]:
    """Return XLA's options. On a GPU they keep scatters from adding up in any order."""
    device = jax.config.values["jax_default_device"]
    on_gpu = getattr(device, "platform", "") == "gpu"
    exact = {"xla_gpu_exclude_nondeterministic_ops": True} if on_gpu else {}
    return agent.compiler_options | exact


def require_bfloat16(device: Any) -> None:
    if device.platform == "gpu" and float(getattr(device, "compute_capability", 8)) < 8:
        raise UsageError(
            f"mixed_precision needs an Ampere GPU or a newer one, not a {device.device_kind}."
        )


@contextmanager
def placed_on(device: Any) -> Iterator[None]:
    precision = jax.default_matmul_precision(matmul_precision(device))
    with jax.default_device(device), jax.enable_x64(False), precision:
        yield


@contextmanager
def computing_on(device: Any) -> Iterator[None]:
    # NumPy's threads spin after each product, and would take a core from the learner.
    with placed_on(device), threadpool_limits(1, "blas"):
        yield
