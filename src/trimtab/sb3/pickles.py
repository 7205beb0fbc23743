"""Reads a pickle as data. Nothing that it names is imported or called."""

import io
import pickle
import pickletools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from trimtab.policy.validate import require


class Record(dict[Any, Any]):
    """What a pickle says of an object: its maker's name, the arguments, and any state or items."""

    maker = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None
    listed: tuple[Any, ...] = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *_: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "Record":
        return Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Iterable[Any]) -> None:
        self.listed += tuple(items)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"maker": f"{module}.{name}"})

    def persistent_load(self, key: Any) -> Any:
        return key


def read(content: bytes) -> Any:
    """Return a pickle's plain values, with a `Record` in place of every other object."""
    try:
        # The unpickler would allocate whatever a length or a place in its memo claims.
        for code, argument, _ in pickletools.genops(content):
            is_far = code.name.endswith("PUT") and int(argument or 0) > len(content)
            require(not (is_far or code.name.startswith("EXT")), "it refers beyond itself")
        return _Reader(io.BytesIO(content)).load()
    except (pickle.UnpicklingError, ValueError, EOFError, MemoryError) as error:
        raise ValueError(f"no pickle could be read from it ({error})") from None


def name_of(value: Any) -> str:
    """Return the full name of a pickled class, or of an object's class."""
    name = str(getattr(value, "maker", ""))
    return name if name and not name.startswith("cloudpickle") else "a class of your own"


def as_array(value: Any) -> np.ndarray:
    """Return the numbers of a pickled NumPy array or scalar, or of a plain value."""
    if not isinstance(value, Record):
        return np.array(value if isinstance(value, int | float) else list(map(float, value)))
    axes = []
    match value.maker.rpartition(".")[2]:
        case "_reconstruct":
            _, shape, dtype, is_fortran, content = value.state
            order = "F" if is_fortran else "C"
        case "_frombuffer":
            content, dtype, shape, order, *axes = value.arguments
        case "scalar":
            (dtype, content), shape, order = value.arguments, (), "C"
        case _:
            raise ValueError(f"{name_of(value)} stands where an array belongs")
    array = np.frombuffer(content, as_dtype(dtype)).reshape(
        shape, order="F" if order == "F" else "C"
    )
    return array.transpose(*axes) if order == "K" else array


def as_dtype(value: Record) -> np.dtype[Any]:
    code = value.state[1] + value.arguments[0]
    require(re.fullmatch(r"[<>|][biuf]\d", code), "an array holds something other than numbers")
    return np.dtype(code)
