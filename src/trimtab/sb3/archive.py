"""Reads the entries, spaces and tensors of a zip that Stable-Baselines3 saved."""

import base64
import io
import json
import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from trimtab.core.errors import UsageError
from trimtab.policy.validate import require
from trimtab.sb3 import pickles
from trimtab.sb3.pickles import Record, as_array, as_dtype, name_of

MOST_BYTES = 2**28
_STORAGES = {"torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8"}


@dataclass(frozen=True)
class Archive:
    path: Path
    entries: dict[str, Any]
    """The model's attributes. Those that JSON cannot hold are still pickled."""
    weights: bytes
    version: str

    @classmethod
    def read(cls, path: Path) -> "Archive":
        wanted = "data", "policy.pth", "_stable_baselines3_version"
        members = _members(path, wanted)
        if missing := [name for name in wanted if name not in members]:
            raise UsageError(f"{path} is no model of Stable-Baselines3, as it has no {missing[0]}.")
        data, weights, version = (members[name] for name in wanted)
        return cls(path, dict(json.loads(data)), weights, version.decode().strip()[:20])

    def __getitem__(self, name: str) -> Any:
        """Return an attribute of the model, or None if it has no such one."""
        value = self.entries.get(name)
        if isinstance(value, dict) and ":serialized:" in value:
            return pickles.read(base64.b64decode(value[":serialized:"]))
        return value

    def tensors(self) -> dict[str, np.ndarray]:
        """Return the policy's state dict."""
        if self.weights.startswith(b"\x80"):
            raise UsageError(f"{self.path} is from PyTorch before 1.6. Load it, and save it again.")
        inner = _members(io.BytesIO(self.weights))
        members = {name.partition("/")[2]: content for name, content in inner.items()}
        require(members.get("byteorder", b"little") == b"little", "its tensors are big-endian")
        tensors, total = {}, 0
        for name, tensor in pickles.read(members["data.pkl"]).items():
            require(name_of(tensor) == "torch._utils._rebuild_tensor_v2", f"{name} is no tensor")
            (_, storage, key, *_), start, shape, strides, *_ = tensor.arguments
            require(name_of(storage) in _STORAGES, f"{name} is neither float32 nor float64")
            require(all(type(n) is int and n >= 0 for n in (start, *shape, *strides)), "bad sizes")
            dtype = np.dtype(_STORAGES[name_of(storage)])
            total += math.prod(shape) * (size := dtype.itemsize)
            require(total <= MOST_BYTES, f"it claims tensors of over {MOST_BYTES:,} bytes")
            require(content := members[f"data/{key}"], f"{name} is empty")
            # NumPy refuses a view that reaches beyond its buffer.
            view = start * size, [stride * size for stride in strides]
            tensors[name] = np.ndarray(shape, dtype, content, *view)
        return tensors


def as_space(space: Record) -> spaces.Space[Any]:
    """Rebuild a pickled space of Gymnasium or Gym. A Dict keeps the order of its keys."""
    name, state = name_of(space), space.state
    kind = name.rpartition(".")[2] if name.startswith(("gym.", "gymnasium.")) else None
    if kind in ("Discrete", "MultiDiscrete") and as_array(state.get("start", 0)).any():
        raise UsageError("The model has a discrete space that does not start at 0, as SB3 needs.")
    dtype: Any = kind and state.get("dtype") is not None and as_dtype(state["dtype"])
    match kind:
        case "Box":
            return spaces.Box(as_array(state["low"]), as_array(state["high"]), dtype=dtype)
        case "Discrete":
            return spaces.Discrete(int(as_array(state["n"])))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(as_array(state["nvec"]), dtype)
        case "MultiBinary":
            return spaces.MultiBinary(as_array(state["n"]).astype(int).tolist())
        case "Dict":
            return spaces.Dict([(key, as_space(part)) for key, part in state["spaces"].items()])
    raise UsageError(f"The model has a space that cannot be imported: {name}.")


def _members(file: Path | io.BytesIO, names: tuple[str, ...] | None = None) -> dict[str, bytes]:
    """Unpack the members of these names, or all, unless they claim too much."""
    try:
        with zipfile.ZipFile(file) as archive:
            found = [each for each in archive.infolist() if not names or each.filename in names]
            total = sum(each.file_size for each in found)
            require(total <= MOST_BYTES, f"it claims to unpack to over {MOST_BYTES:,} bytes")
            usual = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED  # Only these unpack within a limit.
            require(all(each.compress_type in usual for each in found), "its packing is unknown")
            return {each.filename: archive.open(each).read(each.file_size) for each in found}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(str(error)) from None
