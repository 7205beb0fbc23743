"""Reads and checks what the user asked for: a config file, and flags or keywords that beat it."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from trimtab.config.schema import Part, Schema, plain_name, schema_of
from trimtab.config.settings import RunSettings
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.core.files import FORMATS
from trimtab.core.protocols import Learner
from trimtab.envs.making import register_extras
from trimtab.learners import AUTO, LEARNERS, NAMES, USUAL
from trimtab.nets.network import Network
from trimtab.store.folder import Sections, read_config

BUDGETS = ("steps", "episodes")


class SetBy(Enum):
    """Where a value came from. Earlier ones win. Each is a heading in a run's config.toml."""

    USER = "Set by you."
    STORED = "Kept from a stored run."
    IMPLIED = "Following from the environment, or from other settings."
    PICTURES = "Chosen by the preset, for pictures."
    PRESET = "Chosen by the preset."
    DEFAULT = "Defaults."


def find_learner(algorithm: Reference) -> type[Learner]:
    if algorithm is None:
        raise UsageError("Name an algorithm, as in: trimtab train auto Pendulum-v1")
    if isinstance(algorithm, str) and ":" not in algorithm and not algorithm.startswith("<"):
        if algorithm.lower().endswith(".toml"):
            raise UsageError(f"To train from a file, write: trimtab train --config {algorithm}")
        if algorithm not in NAMES:
            nearest = difflib.get_close_matches(algorithm, NAMES, 1, 0)[0]
            raise UsageError(
                f"There is no algorithm {algorithm!r}. Did you mean {nearest}? "
                f"The choices are {', '.join(NAMES)}, or file.py:name for your own."
            )
        return LEARNERS[USUAL if algorithm == AUTO else algorithm]
    learner = references.load(algorithm)
    if not (isinstance(learner, type) and issubclass(learner, Learner)):
        raise UsageError(f"{references.name_of(algorithm)} is not a subclass of trimtab.Learner.")
    has_settings = any(isinstance(v, Field | Network) for v in vars(learner).values())
    if has_settings and "__dataclass_fields__" not in vars(learner):
        raise UsageError(f"{learner.__name__} has settings, so it needs @dataclass(frozen=True).")
    return learner


@dataclass(frozen=True)
class Config:
    algorithm: Reference
    schema: Schema
    given: dict[str, Any]
    """The values by full name. After `resolve`, every setting has one."""
    set_by: dict[str, SetBy] = field(default_factory=dict)
    complete: bool = False
    """Whether the preset is already in `given`, as it is in a file that trimtab wrote."""
    out: str | None = None
    defaults: int = FORMATS["sweep"]
    """The format whose presets apply. Only the runs of a stored sweep have an earlier one."""

    @classmethod
    def gather(cls, file: Path | None, keywords: Mapping[str, Any]) -> "Config":
        """Read a file's settings, which the keywords beat. Both may name `algorithm` and `out`."""
        if file is None:
            return cls.of_settings({}, Path.cwd(), keywords)
        return cls.of_settings(read_config(file, keywords), file.parent, keywords, f"{file}: ")

    @classmethod
    def of_settings(
        cls, written: dict[str, Any], folder: Path, keywords: Mapping[str, Any], origin: str = ""
    ) -> "Config":
        """Do what `gather` does, for settings that were read from a file in `folder`."""
        complete = written.pop("format", None) is not None
        filed_algorithm, filed_out, written = _split(written, folder)
        algorithm, out, keywords = _split(keywords, Path.cwd())
        algorithm = filed_algorithm if algorithm is None else algorithm
        schema = schema_of(find_learner(algorithm))
        try:
            lower = _anchored(schema, _anchored(schema, schema.read(written), folder), Path.cwd())
        except UsageError as error:
            raise UsageError(f"{origin}{error}") from None
        upper = _anchored(schema, schema.read(keywords), Path.cwd())
        same_algorithm = references.name_of(algorithm) == references.name_of(filed_algorithm or "")
        if complete and not (same_algorithm and upper.get("preset") in (None, lower.get("preset"))):
            raise UsageError(
                f"{origin}it is fully resolved, so its algorithm and preset cannot change."
            )
        if any(upper.get(name) for name in BUDGETS):  # A new budget replaces the old, of any kind.
            lower = {name: value for name, value in lower.items() if name not in BUDGETS}
            if complete:  # A continued run gets its horizon back from its folder.
                lower.pop("horizon", None)
        if complete and lower.get("adapt"):  # What is typed beside the file counts as given.
            lower["adapt"] = tuple(name for name in lower["adapt"] if name not in upper) or None
        for name in ("env_kwargs", "eval_env_kwargs"):
            if name in upper and name in lower:
                upper[name] = lower[name] | upper[name]
        out, given = filed_out if out is None else out, lower | upper
        set_by = dict.fromkeys(given, SetBy.USER)
        return cls(algorithm, schema, given, set_by, complete, out and str(out))

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, self.schema.entries[name].default)

    @property
    def run(self) -> RunSettings:
        return self.build(RunSettings)

    @property
    def learns_from_rows(self) -> bool:
        """Whether the run is offline with no model, and so gathers no experience."""
        return bool(self.given.get("offline") and not self.given.get("model_based"))

    @property
    def learns_between_episodes(self) -> bool:
        """Whether the run fits a model to its plant's episodes, and learns in that."""
        return bool(self.given.get("model_based") and not self.given.get("offline"))

    @property
    def changed_settings(self) -> list[str]:
        """List the settings that differ from their field's default."""
        defaults = self.schema.defaults()
        return [name for name, value in self.given.items() if value != defaults[name]]

    def build(self, part: type[Part], **wiring: Any) -> Part:
        return self.schema.build(part, self.schema.defaults() | self.given, **wiring)

    def changed(self, by: SetBy = SetBy.IMPLIED, /, **settings: Any) -> "Config":
        set_by = self.set_by | dict.fromkeys(settings, by)
        return replace(self, given=self.given | settings, set_by=set_by)

    def under(self, by: SetBy, settings: Mapping[str, Any]) -> "Config":
        """Add a layer of values beneath those that the config already has."""
        return self.changed(by, **{k: v for k, v in settings.items() if k not in self.given})

    def for_file(self) -> Sections:
        """Group the settings by origin. TOML has no null, so None is left out or is "none"."""
        sections: Sections = {by.value: {} for by in SetBy}
        by = self.set_by.get("algorithm", SetBy.USER)
        sections[by.value]["algorithm"] = references.name_of(self.algorithm)
        for name, value in self.schema.shortened(self.given).items():
            stays_none = value is None and self.schema.entry(name).default is None
            if not (self.complete and stays_none):
                members = self.schema.shorthands.get(name, [name])
                by = min((self.set_by[member] for member in members), key=list(SetBy).index)
                sections[by.value][name] = as_written(value)
        return sections

    def for_child(self) -> Callable[[], "Config"]:
        """Return a recipe for this config in another process, which lacks our registrations."""
        names = self.given.get("env"), self.given.get("eval_env")
        entries = [gymnasium.registry.get(name) for name in names if isinstance(name, str)]
        return partial(rebuild, self.portable, list(filter(None, entries)))

    @property
    def portable(self) -> dict[str, Any]:
        """The fields that `rebuild` needs. The schema holds classes, so it is found again there."""
        return {name: value for name, value in vars(self).items() if name != "schema"}


def rebuild(portable: Mapping[str, Any], entries: Sequence[Any] = ()) -> Config:
    for entry in entries:
        register_extras(entry.id)
        gymnasium.registry.setdefault(entry.id, entry)
    return Config(**portable, schema=schema_of(find_learner(portable["algorithm"])))


def algorithm_in(settings: Mapping[str, Any], folder: Path) -> Reference:
    algorithm = {plain_name(key): value for key, value in settings.items()}.get("algorithm")
    if isinstance(algorithm, str) and algorithm.lower() in NAMES:
        return algorithm.lower()
    return references.anchored(references.anchored(algorithm, folder), Path.cwd())


def _split(settings: Mapping[str, Any], folder: Path) -> tuple[Reference, Any, dict[str, Any]]:
    out = {plain_name(key): value for key, value in settings.items()}.get("out")
    rest = {k: v for k, v in settings.items() if plain_name(k) not in ("algorithm", "out")}
    return algorithm_in(settings, folder), out, rest


def _anchored(schema: Schema, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute, so that the run can be continued from any directory."""

    def anchor(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(anchor, value))
        return references.anchored(value, folder)

    def found(name: str) -> str:
        path = folder / Path(name).expanduser()
        if path.is_file():  # A virtual environment's Python is a link to one without its packages.
            return str(path.parent.resolve() / path.name)
        return str(path.resolve()) if path.exists() else name

    anchored = {name: anchor(value) for name, value in settings.items()}
    for name, value in settings.items():
        if value and ((rules := schema.entries[name].rules).is_path or rules.is_program):
            anchored[name] = tuple(map(found, value)) if isinstance(value, tuple) else found(value)
    return anchored


def as_written(value: Any) -> Any:
    if isinstance(value, tuple):
        return [as_written(item) for item in value]
    if isinstance(value, int | float | dict):
        return value
    return "none" if value is None else references.name_of(value)
