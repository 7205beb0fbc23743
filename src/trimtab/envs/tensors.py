"""Moves arrays between NumPy and a simulator's tensors, without importing their library."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_numpy(value: Any) -> Any:
    """Copy each tensor in nested dicts, as simulators go on writing into theirs."""
    if isinstance(value, Mapping):
        return {key: to_numpy(part) for key, part in value.items()}
    if hasattr(value, "detach"):
        return np.from_dlpack(value.detach().cpu()).copy()
    return np.array(value) if hasattr(value, "__dlpack__") else value


def library_of(tensor: Any) -> Any:
    if hasattr(tensor, "__array_namespace__"):
        return tensor.__array_namespace__()
    return sys.modules[type(tensor).__module__.partition(".")[0]]


def like(example: Any, value: Any) -> Any:
    """Turn arrays in nested dicts into tensors of the example's library, on its device."""
    if isinstance(value, Mapping):
        return {key: like(example, part) for key, part in value.items()}
    if isinstance(example, np.ndarray) or not hasattr(example, "__dlpack__"):
        return value
    tensor = library_of(example).from_dlpack(np.array(value, order="C"))
    return tensor.to(example.device) if hasattr(tensor, "to") else tensor
