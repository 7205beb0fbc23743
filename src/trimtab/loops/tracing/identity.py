"""A digest of all that a traced program depends on, for an agent made of trimtab's own parts."""

import dataclasses
import hashlib
import marshal
import re
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from trimtab.core.backend import jax
from trimtab.nets.kernels import loading

TRACED = re.compile(r"trimtab\.(core|spaces|nets|learners|replay|explore|agent|loops)\.")
CONSTANTS = (int, float, str, tuple, dict, np.ndarray, np.generic)
KNOWN_PACKAGES = {"trimtab", "numpy", "jax", "psutil", "cloudpickle", *sys.stdlib_module_names}


class _Foreign(Exception):
    """Something whose behavior a digest would not capture."""


def digest(agent: object, *more: object) -> str | None:
    """None if the agent holds data or the user's code, or if trimtab has been patched with it."""
    has_kernels = loading.suit("cpu") and not loading.obstacle()
    versions = [import_module(name).__version__ for name in ("jax", "jaxlib", "optax", "numpy")]
    setting = sys.version, versions, jax.config.values
    try:
        parts = [repr((setting, has_kernels, more)), *_settings(agent)]
        for name in sorted(filter(TRACED.match, list(sys.modules))):
            parts += _code(sys.modules[name], name)
    except _Foreign:
        return None
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _settings(value: Any) -> Iterator[str]:
    yield (kind := f"{type(value).__module__}.{type(value).__qualname__}")
    if not kind.startswith(("trimtab.", "builtins.")):
        raise _Foreign
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        yield str(len(value))
        for each in value:
            yield from _settings(each)
    elif isinstance(value, int | float | None) or (isinstance(value, str) and ":" not in value):
        yield repr(value)
    else:  # With a colon, a string names code.
        raise _Foreign


def _code(namespace: ModuleType | type, module: str) -> Iterator[str]:
    """As it is in memory. The files may have been edited since, and a program may have set more."""
    for name, value in list(vars(namespace).items()):
        if name.startswith("__") and not isinstance(value, FunctionType):
            continue
        *wrappers, value = _unwrapped(value)
        owners = [_owner(each) for each in (*wrappers, value)]
        if any(each.partition(".")[0] not in KNOWN_PACKAGES for each in owners):
            raise _Foreign
        if isinstance(value, FunctionType):
            yield f"{name} {marshal.dumps(value.__code__, 2).hex()} {_plain(value.__defaults__)}"
        elif isinstance(value, type) and owners[-1] == module and isinstance(namespace, ModuleType):
            yield from _code(value, module)
        elif isinstance(value, CONSTANTS):
            yield f"{name} {_plain(value)}"


def _unwrapped(value: Any) -> Iterator[Any]:
    """The value, and then each function that it wraps."""
    yield value
    name = {cached_property: "func", partial: "func", property: "fget"}.get(
        type(value), "__wrapped__"
    )
    if (inner := getattr(value, name, None)) is not None:
        yield from _unwrapped(inner)


def _owner(value: Any) -> str:
    if isinstance(value, FunctionType):  # Its __module__ may be that of a function that it wraps.
        return value.__globals__["__name__"]
    return (value if isinstance(value, type) else type(value)).__module__


def _plain(value: object) -> str:
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
