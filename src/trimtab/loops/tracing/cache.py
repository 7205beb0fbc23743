"""Programs as JAX exports them, in files beside those that XLA compiles from them."""

import gzip
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab.core.backend import jax
from trimtab.core.types import Tree
from trimtab.loops.tracing.identity import digest
from trimtab.nets.kernels import loading
from trimtab.nets.kernels.fusing import note_use

MOST_FILES = 500


def traced(function: Callable[..., Tree], agent: object, *arguments: Tree) -> Callable[..., Tree]:
    """The function, for arguments of these shapes. It must depend on nothing but the agent."""
    folder, device = (
        jax.config.values[f"jax_{x}"] for x in ("compilation_cache_dir", "default_device")
    )
    is_cached = folder and "://" not in folder and jax.config.values["jax_enable_compilation_cache"]
    shapes = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    on_cpu = getattr(device, "platform", None) == "cpu"
    if not (is_cached and on_cpu and (name := digest(agent, function.__qualname__, shapes))):
        return function
    path = Path(folder, "traced", f"{name}.gz")
    try:
        content = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error):
        content = b""
    if not content:
        content = _exported(function, arguments)
        with suppress(OSError):
            _keep(path, gzip.compress(content, 1))
    # A new program goes through the file's form too, so that XLA finds it in its cache next time.
    exported = jax.export.deserialize(bytearray(content))
    if loading.HANDLERS[0].encode() in exported.mlir_module_serialized:
        note_use()
    return exported.call


def _exported(function: Callable[..., Tree], arguments: Any) -> bytes:
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in loading.HANDLERS]
    export = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=allowed)
    return bytes(export(*arguments).serialize())


def _keep(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(content)
    Path(partial.name).replace(path)
    for old in sorted(path.parent.iterdir(), key=lambda each: -each.stat().st_mtime)[MOST_FILES:]:
        old.unlink()
