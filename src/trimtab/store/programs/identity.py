"""A digest of what a traced program depends on, for an agent made of trimtab's own parts."""

import dataclasses
import hashlib
import re
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from importlib import import_module, metadata
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trimtab.core.backend import jax
from trimtab.nets.kernels import loading

TRACED = re.compile(
    r"trimtab\.(core|spaces|nets|policy|learners|replay|explore|agent|loops)\.(?!backend)"
)
"""The modules whose code may be traced. `core.backend` has no arithmetic, and its state varies."""
LIBRARIES = ("jax", "jax.lax", "jax.nn", "jax.numpy", "jax.random", "optax", "optax.tree")
"""Library modules that are digested too, since a program may have patched their functions."""
KNOWN = {"trimtab", "numpy", "jax", "jaxlib", "optax", "ml_dtypes", "psutil", "cloudpickle"}
KNOWN |= sys.stdlib_module_names - {"unittest"}


class _Foreign(Exception):
    """Raised on meeting something whose behavior a digest would not capture."""


def digest(agent: object) -> str | None:
    """Hash the agent's settings and code. Return None if it involves data or the user's code."""
    has_kernels = loading.are_ready("cpu")
    versions = [import_module(name).__version__ for name in ("jax", "jaxlib", "numpy")]
    versions += [metadata.version("optax")]
    setting = sys.version, versions, jax.config.values, has_kernels
    try:
        parts = [repr(setting), *_settings(agent)]
        # Nobody can have patched a library that is not imported yet.
        for name in sorted(n for n in list(sys.modules) if n in LIBRARIES or TRACED.match(n)):
            parts += _contents(import_module(name))
    except _Foreign:
        return None
    text = re.sub(" at 0x[0-9a-fA-F]+", "", "\n".join(parts))
    return hashlib.sha256(text.encode()).hexdigest()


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
    else:  # Data, or a string with a colon, which names the user's code.
        raise _Foreign


def _contents(namespace: ModuleType | type) -> Iterator[str]:
    """Describe a module or class as it is in memory, which may differ from its file on disk."""
    for name, value in list(vars(namespace).items()):
        is_bookkeeping = name.startswith("__") and not isinstance(value, FunctionType)
        if is_bookkeeping or isinstance(value, ModuleType):
            continue
        yield f"{name} {_text(value)}"
        for each in _unwrapped(value):
            package = (owner := _owner(each)).partition(".")[0]
            if package not in KNOWN:
                raise _Foreign
            if package == "trimtab" and isinstance(each, FunctionType):
                yield f"{_text(each.__code__)} {each.__defaults__} {each.__kwdefaults__}"
            elif package == "trimtab" and isinstance(each, type) and owner == namespace.__name__:
                yield str(each.__mro__)
                yield from _contents(each)


def _text(value: Any) -> str:
    if isinstance(value, CodeType):
        return str((value.co_code, value.co_names, value.co_varnames, *map(_text, value.co_consts)))
    return str(sorted(map(repr, value))) if isinstance(value, set | frozenset) else repr(value)


def _unwrapped(value: Any) -> Iterator[Any]:
    """Yield the value, and then each function that it wraps."""
    yield value
    name = {cached_property: "func", partial: "func", property: "fget"}.get(type(value))
    if (inner := getattr(value, name or "__wrapped__", None)) is not None:
        yield from _unwrapped(inner)


def _owner(value: Any) -> str:
    if isinstance(value, FunctionType):  # Its __module__ may be that of a function that it wraps.
        return value.__globals__["__name__"]
    return (value if isinstance(value, type) else type(value)).__module__
