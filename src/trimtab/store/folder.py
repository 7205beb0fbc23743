"""Reads and writes a run's folder: its config, record, log and lock."""

import json
import re
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from trimtab.core.errors import UsageError
from trimtab.core.files import (
    FORMATS,
    PARTIAL,
    read_json,
    require_readable,
    write_atomically,
    writing,
)
from trimtab.policy.file import BEST, LATEST
from trimtab.store.checkpoint import STATE
from trimtab.store.secrets import scrubbed

CONFIG, RECORD, METRICS, LOG, LOCK = "config.toml", "run.json", "metrics.csv", "log.txt", ".lock"
SWEEP = "sweep.json"
TASKS = "env", "eval_env"
CREDENTIALS = "credentials"
"""The key in config.toml for credentials that were passed to `set_env`. It is not a setting."""
ENDED = ("finished", "unfinished", "solved", "stopped")
"""The statuses of a run whose last evaluation is its result."""
_AT_STEP_0 = {
    *(CONFIG, RECORD, METRICS, LOG, LATEST, BEST),
    *("checkpoint", f"checkpoint/{STATE}"),
    *("inputs", "inputs/elite.safetensors", "inputs/demonstrations.safetensors"),
}


Sections = dict[str, dict[str, Any]]
"""Settings by their dotted names, under headings."""


def toml_value(value: Any) -> str:
    """Format a value as TOML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(k)} = {toml_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").strip()


def config_text(sections: Sections) -> str:
    """Format settings as TOML, one on each line, with the headings as comments."""
    return "".join(
        f"\n# {heading}\n" + "".join(f"{name} = {toml_value(v)}\n" for name, v in settings.items())
        for heading, settings in sections.items()
        if settings
    )


def read_config(path: Path, beside: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Read a TOML file of settings. One that trimtab wrote has the key `format`.

    The settings that are given `beside` the file may name other tasks than it does.
    """
    config = _read_toml(path)
    if "format" in config:
        require_readable(path, "config", config["format"])
        # A run stored without `randomize_whole` must go on drawing as it did. Only ints differ.
        if re.search(r"\[-?\d+, -?\d+\]", str(config.get("randomize"))):
            config.setdefault("randomize_whole", "none")
        config.pop(CREDENTIALS, None)
        config.pop("preset_version", None)  # The values that it chose are all in the file.
        tasks = {name: task for name, task in (beside or {}).items() if name in TASKS and task}
        config |= earlier_arguments(config | tasks, config["format"])
    return config


def earlier_arguments(config: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return the `env_kwargs` that keep a task as it was. Before format 3, Meta-World hid goals."""
    return {
        f"{env}_kwargs": {"partially_observable": True, **config.get(f"{env}_kwargs", {})}
        for env in TASKS
        if version < 3 and str(config.get(env)).startswith("MetaWorld/")
    }


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, which TOML must be. Save it so.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " A backslash starts an escape: put a path in 'single quotes'."
        is_escape = "hex value" in str(error) or "Unescaped" in str(error)
        raise UsageError(f"{path} is not valid TOML: {error}.{hint * is_escape}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested tables into one, with dots in its keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= dotted(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings: Mapping[str, Any] | None = None

    def stored_config(self) -> dict[str, Any] | None:
        """Return the run's settings, or None if the folder is free. Refuse one with other files."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file, not a run folder.")
        config = read_config(self.path / CONFIG) if (self.path / CONFIG).exists() else {}
        if "format" in config:
            return config
        names = sorted(entry.name for entry in self.path.iterdir())
        foreign = [n for n in names if n not in (LOCK, ".DS_Store") and not n.endswith(PARTIAL)]
        if foreign:
            raise UsageError(
                f"{self.path} is not a trimtab run, and holds other files "
                f"({', '.join(foreign[:3])}). A new run needs an empty or new folder."
            )
        return None

    def is_false_start(self) -> bool:
        """Return whether the folder holds only a run that failed before it saved a step."""
        record = self.record()
        if record.get("status") != "failed" or record.get("steps") != 0 or "seeds" in record:
            return False
        names = (entry.relative_to(self.path).as_posix() for entry in self.path.rglob("*"))
        return all(name in _AT_STEP_0 or name == LOCK for name in names)

    def clear(self) -> None:
        for entry in sorted(self.path.rglob("*"), reverse=True):
            if entry.name != LOCK:
                entry.rmdir() if entry.is_dir() else entry.unlink()

    def config(self) -> dict[str, Any]:
        if (config := self.stored_config()) is None:
            raise UsageError(f"There is no run in {self.path}.")
        return config

    def write_config(self, sections: Sections) -> None:
        text = f"format = {FORMATS['config']}\n{config_text(sections)}"
        self._write_config(text, self.credentials())

    def credentials(self) -> list[str | int]:
        """Return the credentials that a callback has passed to `set_env`."""
        path = self.path / CONFIG
        return list(_read_toml(path).get(CREDENTIALS, ())) if path.is_file() else []

    def add_credentials(self, new: list[str | int]) -> None:
        if new:
            lines = (self.path / CONFIG).read_text(encoding="utf-8-sig").split("\n")
            others = "\n".join(x for x in lines if not x.startswith(f"{CREDENTIALS} = "))
            self._write_config(others, self.credentials() + new)

    def _write_config(self, text: str, credentials: list[str | int]) -> None:
        if credentials:
            text = f"{CREDENTIALS} = {toml_value(credentials)}\n{text}"
        self._settings = tomllib.loads(text)
        write_atomically(self.path / CONFIG, text.encode())

    def record(self) -> dict[str, Any]:
        try:
            return read_json(self.path / RECORD, "run") if (self.path / RECORD).exists() else {}
        except UsageError as error:
            hint = " If you delete it, resume writes it again." * ("damaged" in str(error))
            raise UsageError(f"{error}{hint}") from None

    def true_record(self) -> dict[str, Any]:
        """Return the record, with the status "killed" if it says running but holds no lock."""
        if self.record().get("status") == "running":
            lock = self.path / LOCK
            with suppress(filelock.Timeout, OSError), filelock.FileLock(lock, timeout=0):
                record = self.record()
                return record | {"status": "killed"} if record["status"] == "running" else record
        return self.record()

    def update_record(self, **entries: Any) -> None:
        versions = {"format": FORMATS["run"], "metrics_format": FORMATS["metrics"]}
        if entries.get("error"):
            entries["error"] = self.scrubbed(entries["error"])
        text = json.dumps(versions | self.record() | entries, indent=2)
        write_atomically(self.path / RECORD, f"{text}\n".encode())

    def note_changes(self, step: int, changes: Mapping[str, Any]) -> None:
        """Record the settings that change at this step, each as [before, after]."""
        earlier = self.record().get("changes", [])
        self.update_record(changes=[*earlier, {"step": step, **changes}])

    def scrubbed(self, text: str) -> str:
        """Return the text with the credentials of the run's config masked."""
        if self._settings is None and (self.path / CONFIG).is_file():
            self._settings = _read_toml(self.path / CONFIG)
        return scrubbed(text, self._settings or {})

    def log(self, text: str) -> None:
        with writing(self.path / LOG), (self.path / LOG).open("a", encoding="utf-8") as file:
            file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {self.scrubbed(text)}\n")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other jobs. The lock is dropped if this process is killed."""
        # Wait briefly, since `true_record` takes the lock for a moment to see if a run is alive.
        lock, is_new = filelock.FileLock(self.path / LOCK, timeout=0.2), not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"Another job is using {self.path}. Wait, or choose another."
            ) from None
        except OSError as error:
            raise UsageError(f"Could not write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()
            if is_new and all(entry.name == LOCK for entry in self.path.iterdir()):
                shutil.rmtree(self.path, ignore_errors=True)
