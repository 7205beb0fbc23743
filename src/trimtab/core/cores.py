"""How many cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil


def allocated_cores() -> int:
    """Return the fewest cores that CPU affinity, a container's quota and a SLURM job allow."""
    counts = [os.cpu_count() or 1]
    with suppress(AttributeError):  # macOS has no affinity.
        counts.append(len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):  # There is no control group, or the quota is "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        counts.append(math.ceil(int(quota) / int(period)))
    with suppress(KeyError, ValueError):
        counts.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(min(counts), 1)
