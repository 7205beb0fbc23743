"""Loads the user's code from a reference such as `file.py:name`, and makes such references."""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from trimtab.core.backend import restrain
from trimtab.core.errors import UsageError, did_you_mean
from trimtab.core.fields import Reference

PYTHON_ONLY = "<python "


def load(reference: Reference) -> Any:
    """Return the object that `file.py:name` or `module:name` names. Other objects pass through."""
    if not isinstance(reference, str):
        return reference
    if reference.startswith(PYTHON_ONLY):
        raise UsageError(
            f"This run was given {reference} as an object, which no file can name. "
            "Pass it again from Python, or name an environment with --env when evaluating."
        )
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UsageError(f"Expected file.py:name or module:name, got {reference!r}.")
    module = _import(source)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        homes = {key: getattr(value, "__module__", None) for key, value in vars(module).items()}
        defined = [key for key, home in homes.items() if home == module.__name__]
        hint = f" It defines: {', '.join(defined)}." if defined else did_you_mean(name, dir(module))
        raise UsageError(f"{source} has no {name!r}.{hint}") from None


def name_of(reference: Reference) -> str:
    """Return a name that `load` accepts, or else a placeholder that it refuses with the reason."""
    if isinstance(reference, str):
        return reference
    name = getattr(reference, "__qualname__", None)
    if name is None:
        kind = getattr(getattr(reference, "spec", None), "id", type(reference).__name__)
        return f"{PYTHON_ONLY}{kind} instance>"
    module = sys.modules.get(reference.__module__)
    if module is None or module.__name__ == "__main__" or getattr(module, name, 0) is not reference:
        return f"{PYTHON_ONLY}{name}>"
    file = getattr(module, "__file__", None)
    # A module outside a package imports only from its own folder, but its path works anywhere.
    return f"{file}:{name}" if file and not module.__package__ else f"{module.__name__}:{name}"


def anchored(reference: Reference, folder: Path) -> Reference:
    """Make the path of an FMU, a model or `file.py:name` absolute, if it is in `folder`."""
    if not isinstance(reference, str):
        return reference
    if is_fmu(reference) or is_model(reference):
        path = folder / os.path.expanduser(reference)
        return str(path.resolve()) if path.is_file() else reference
    source, _, name = reference.rpartition(":")
    path = folder / os.path.expanduser(source)
    return f"{path.resolve()}:{name}" if source.endswith(".py") and path.is_file() else reference


def is_fmu(reference: Reference) -> bool:
    return isinstance(reference, str) and reference.lower().endswith(".fmu")


def is_model(reference: Reference) -> bool:
    return isinstance(reference, str) and reference.lower().endswith(".safetensors")


def can_be_found(reference: Reference) -> bool:
    """Return whether a reference looks loadable, without running any of its code."""
    if not isinstance(reference, str):
        return True
    source = reference.rpartition(":")[0]
    is_gone = source.endswith(".py") and not Path(source).is_file()
    return not (is_gone or reference.startswith(PYTHON_ONLY))


def blame(error: BaseException) -> str:
    """Describe an exception from the user's code in one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if len(frames) > 1 else ""
    return f"{type(error).__name__}: {error}{place}"


def _import(source: str) -> ModuleType:
    restrain()  # The user's module may start JAX.
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UsageError(f"There is no file {source}.")
    folder = str(Path(source).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # So that it can import the modules beside it.
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {source} raised {blame(error)}.") from error


def _import_file(path: Path) -> ModuleType:
    # The digest separates files that share a name, and makes a notebook reload an edited file.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
