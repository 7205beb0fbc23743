"""XLA's options for the programs that learn on a CPU."""

from collections.abc import Mapping
from importlib import import_module

Options = dict[str, str | bool]

MOST_UNSHARED = 2**19
"""The most numbers in a layer's output for which XLA's own loops stay on one thread."""
DISABLED = "xla_disable_hlo_passes"
"""An option that every version has. It ignores the name of a pass that is gone."""
_ONLY_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def for_convolutions() -> Options:
    """Return options that keep convolutions out of a library that is 5 times slower at them."""
    return _if_known(_ONLY_PRODUCTS)


def beside_kernels() -> Options:
    """Return options for a small program whose products are in the C kernels.

    Whatever XLA shared out would wait for threads that are busy with the kernels' tasks. Its older
    code generator is as fast on small arrays, and compiles in two thirds of the time. Hoisting
    would take the constants of the random numbers out of the loops, each as a function to compile.
    """
    in_order = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    passing = _if_known({**_ONLY_PRODUCTS, **in_order, "xla_cpu_use_fusion_emitters": False})
    return passing | {DISABLED: "cpu-parallel-task-assigner,while-loop-invariant-code-motion"}


def _if_known(options: Mapping[str, str | bool]) -> Options:
    """Return the options for the version that they were tried on. XLA refuses an unknown one."""
    return dict(options) if import_module("jaxlib").__version__.startswith("0.10.") else {}
