"""Stores compiled programs as files in JAX's cache folder, trusted as much as that cache is."""

import gzip
import hashlib
import os
import pickle
import platform
import tempfile
import threading
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from trimtab.core.backend import jax
from trimtab.core.types import Tree
from trimtab.nets.compiler import DISABLED
from trimtab.nets.kernels import loading
from trimtab.nets.kernels.calls import note_use, noting_use

MOST_FILES, MOST_LOADED = 500, 16


def prepared(
    function: Any, identity: str | None, arguments: tuple[Tree, ...], options: dict[str, str | bool]
) -> Callable[[], Any]:
    """Trace the function unless it is cached. Return a callable that gives the compiled program.

    Any thread may call that. `function` may depend only on the agent whose digest is `identity`.
    """
    shapes = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    path = _path(identity, function.__qualname__, shapes, options)
    if path:
        with suppress(OSError, EOFError, zlib.error, pickle.UnpicklingError):
            use, program, inputs, outputs = pickle.loads(gzip.decompress(path.read_bytes()))
            note_use(**use)
            device = jax.config.values["jax_default_device"]
            return partial(_loaded, program, inputs, outputs, device)
    with noting_use() as use:
        return partial(_compiled, function.lower(*arguments), options, path, use)


@lru_cache(MOST_LOADED)
def _loaded(program: bytes, inputs: Any, outputs: Any, device: Any) -> Any:
    from jax.experimental.serialize_executable import deserialize_and_load

    return deserialize_and_load(program, inputs, outputs, device.client, [device])


def _path(identity: str | None, *more: object) -> Path | None:
    config = jax.config.values
    folder = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
    on_cpu = getattr(config["jax_default_device"], "platform", None) == "cpu"
    if not (identity and folder and "://" not in folder and on_cpu):
        return None
    # Machines of several kinds may share a home folder.
    machine = platform.node(), loading.FEATURES, *map(os.getenv, ("XLA_FLAGS", "PJRT_NPROC"))
    name = hashlib.sha256(repr((identity, machine, more)).encode()).hexdigest()
    return Path(folder, "programs", f"{name}.gz")


def _compiled(
    lowered: Any, options: dict[str, str | bool], path: Path | None, use: dict[str, str]
) -> Any:
    from jax.experimental.serialize_executable import serialize

    program, is_fresh = _compile(lowered, options)
    if path and path.exists() and not is_fresh:
        # The file is damaged or empty, so compile afresh. Disabling a pass that does not exist
        # changes nothing, but makes JAX's cache miss.
        disabled = ",".join(filter(None, [str(options.get(DISABLED, "")), uuid.uuid4().hex]))
        program, is_fresh = _compile(lowered, options | {DISABLED: disabled})
    # A program from JAX's cache would be serialized without its machine code. Write an empty file
    # instead, so that only a job that is run again pays for compiling it afresh.
    with suppress(OSError, NotImplementedError):  # Large constants cannot be serialized.
        if path:
            content = pickle.dumps((use, *serialize(program))) if is_fresh else b""
            _keep(path, gzip.compress(content, 1))
    return program


def _compile(lowered: Any, options: dict[str, str | bool]) -> tuple[Any, bool]:
    """Return the compiled program, and whether it was compiled now instead of found in a cache."""
    events = []

    def listen(event: str, **_: object) -> None:
        events.append((threading.get_ident(), event))

    jax.monitoring.register_event_listener(listen)
    try:
        program = lowered.compile(options)
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return program, (threading.get_ident(), "/jax/compilation_cache/cache_misses") in events


def _keep(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as unfinished:
        unfinished.write(content)
    Path(unfinished.name).replace(path)
    for old in sorted(path.parent.iterdir(), key=lambda each: -each.stat().st_mtime)[MOST_FILES:]:
        old.unlink()
