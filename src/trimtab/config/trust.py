"""Code that a run folder names runs only if this user has named it too.

What a user names in a command is remembered in their data folder, as one empty file for each name.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from trimtab.config.request import Config, SetBy, algorithm_in
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.learners import LEARNERS
from trimtab.store.folder import CONFIG, RunFolder

_named_here: set[Path] = set()
"""For a process that cannot write to its home."""
_BUILT_IN = set(map(references.name_of, LEARNERS.values()))


def code_in(config: Config) -> list[str]:
    kinds = config.schema.entries
    named = {name: value for name, value in config.given.items() if kinds[name].is_code}
    return _code(named | {"algorithm": config.algorithm})


def trusted_config(folder: Path, settings: Mapping[str, Any], trust: bool) -> Config:
    """Read a stored run's settings beneath the user's, once the code they name is trusted."""
    stored = RunFolder(folder).config()
    if "algorithm" not in settings:
        require_trusted(folder, {"algorithm": algorithm_in(stored, folder)}, trust)
    config = Config.gather(folder / CONFIG, settings)
    typed = Config.gather(None, {"algorithm": config.algorithm, **settings})
    remember(code_in(typed))
    require_trusted(folder, config, trust)
    return replace(config, set_by=dict.fromkeys(config.given, SetBy.STORED) | typed.set_by)


def remember(names: Iterable[str]) -> None:
    for mark in map(_mark, names):
        _named_here.add(mark)
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def remember_reference(typed: Reference | None) -> Reference | None:
    remember(_names("", typed))
    return references.anchored(typed, Path.cwd())


def require_trusted(folder: Path, code: Config | Mapping[str, Any], trust: bool) -> None:
    """Refuse code that this user has never named, unless they vouch for it with `trust`."""
    names = code_in(code) if isinstance(code, Config) else _code(code)
    if trust:
        remember(names)
    marks = {name: _mark(name) for name in names}
    if unknown := [k for k, m in marks.items() if not (m in _named_here or os.path.exists(m))]:
        raise UsageError(
            f"{folder} names code that you have not: {', '.join(map(ascii, unknown))}. It was not "
            "run. If you trust it, pass --trust, or trust=True in Python."
        )


def _code(settings: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for pair in settings.items() for name in _names(*pair)))


def _names(setting: str, value: Any) -> Iterator[str]:
    for each in value if isinstance(value, tuple | list) else [value]:
        name = "" if each is None else references.name_of(references.anchored(each, Path.cwd()))
        is_program = setting.startswith("unity.") or references.is_fmu(name)
        # Without a colon it is a registered id or a built-in algorithm.
        is_python = ":" in name and not name.startswith(references.PYTHON_ONLY)
        is_built_in = setting == "algorithm" and name in _BUILT_IN
        if name and (is_program or (is_python and not is_built_in)):
            yield name


def _mark(name: str) -> Path:
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()
    return platformdirs.user_data_path("trimtab") / "trusted" / digest
