"""Picks the build of the kernels that suits this processor, and registers it with XLA."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__

from trimtab.core.backend import jax
from trimtab.nets.kernels.building import BUILT, INSTRUCTION_SETS, library_name, this_platform

FEATURES: dict[str, bool] = __cpu_features__
_KERNELS = "forward backward gradients convolve convolve_back adam soft_update project"
_KERNELS += " find_leaves assign_leaves split join exchange"
HANDLERS = tuple(f"trimtab_{name}" for name in _KERNELS.split())


def suit(device: Any) -> bool:
    kind = getattr(device, "platform", device) or jax.default_backend()
    return kind == "cpu" and instruction_set() is not None


def are_ready(device: Any) -> bool:
    return suit(device) and not obstacle()


def instruction_set() -> str | None:
    """Return the widest instruction set that this processor has and the kernels are built for."""
    platform = this_platform()
    for name in platform.instruction_sets if platform else ():
        if all(FEATURES.get(feature) for feature in INSTRUCTION_SETS[name].features):
            return name
    return None


@cache
def obstacle() -> str | None:
    """Register the kernels with XLA and return None, or return why they cannot be used."""
    if not _path().exists():
        return "this install has no build of them. Install trimtab again, with pip's -v to see why."
    jax.devices()  # Start XLA first, or it would defer the registration and any error from it.
    try:
        for handler in HANDLERS:
            jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(library()[handler]), "cpu")
    except (OSError, jax.errors.JaxRuntimeError) as error:
        return f"they do not load ({error}). Install trimtab again."
    return None


@cache
def gains_from_bfloat16() -> bool:
    """Return whether bfloat16 products are faster here. Call this only once the kernels load."""
    return bool(library().trimtab_gains_from_bfloat16())


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(_path()))


@cache
def library_or_none() -> ctypes.CDLL | None:
    """Return the library if there is one that loads. Unlike `are_ready`, this needs no JAX."""
    with suppress(OSError):
        return library() if instruction_set() else None
    return None


def _path() -> Path:
    platform, name = this_platform(), instruction_set()
    assert platform
    assert name
    return BUILT / library_name(platform, name)
