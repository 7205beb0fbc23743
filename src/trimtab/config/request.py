"""From what the user asked for to the complete settings of a run.

Later layers win: the fields' defaults, the preset, the config file, flags or keywords.
"""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from trimtab.config.schema import Part, Schema, plain_name, schema_of
from trimtab.config.settings import RunSettings
from trimtab.core import references
from trimtab.core.errors import UsageError
from trimtab.core.fields import Reference
from trimtab.core.protocols import Learner
from trimtab.core.types import Job
from trimtab.envs.making import register_extras
from trimtab.envs.simulators.base import Description
from trimtab.learners import LEARNERS
from trimtab.learners.presets import for_pictures
from trimtab.learners.td3 import AS_DDPG
from trimtab.nets.network import Network
from trimtab.store.folder import read_config
from trimtab.store.secrets import masked

BUDGETS = ("steps", "episodes")
PATHS = (
    "init_from", "elite.load", "demonstrations.load", "embeddings", "allowed_actions",
    "unity.python", "unity.player",
)  # fmt: skip


def find_learner(algorithm: Reference) -> type[Learner]:
    if algorithm is None:
        raise UsageError("Name an algorithm, as in: trimtab train td3 Pendulum-v1")
    if isinstance(algorithm, str) and ":" not in algorithm and not algorithm.startswith("<"):
        if algorithm.lower().endswith(".toml"):
            raise UsageError(f"To train from a file, write: trimtab train --config {algorithm}")
        if algorithm not in LEARNERS:
            nearest = difflib.get_close_matches(algorithm, LEARNERS, 1, 0)[0]
            raise UsageError(
                f"There is no algorithm {algorithm!r}. Did you mean {nearest}? "
                f"The choices are {', '.join(LEARNERS)}, or file.py:name for your own."
            )
        return LEARNERS[algorithm]
    learner = references.load(algorithm)
    if not (isinstance(learner, type) and issubclass(learner, Learner)):
        raise UsageError(f"{references.name_of(algorithm)} is not a subclass of trimtab.Learner.")
    if any(isinstance(v, Field | Network) for v in vars(learner).values()) and (
        "__dataclass_fields__" not in vars(learner)
    ):
        raise UsageError(f"{learner.__name__} has settings, so it needs @dataclass(frozen=True).")
    return learner


@dataclass(frozen=True)
class Config:
    algorithm: Reference
    schema: Schema
    given: dict[str, Any]
    """By full name. After `resolved`, every setting."""
    complete: bool = False
    """Whether the preset is already in `given`, as it is in a file that trimtab wrote."""
    out: str | None = None

    @classmethod
    def gather(cls, file: Path | None, keywords: Mapping[str, Any]) -> "Config":
        """The file's settings under the keywords. Both may name `algorithm` and `out`."""
        if file is None:
            return cls.of_settings({}, Path.cwd(), keywords)
        return cls.of_settings(read_config(file), file.parent, keywords, f"{file}: ")

    @classmethod
    def of_settings(
        cls, written: dict[str, Any], folder: Path, keywords: Mapping[str, Any], origin: str = ""
    ) -> "Config":
        """As `gather`, for settings that were read from a file in that folder."""
        complete = written.pop("format", None) is not None
        filed_algorithm, filed_out, written = _split(written, folder)
        algorithm, out, keywords = _split(keywords, Path.cwd())
        algorithm = filed_algorithm if algorithm is None else algorithm
        schema = schema_of(find_learner(algorithm))
        try:
            lower = _anchored(_anchored(schema.read(written), folder), Path.cwd())
        except UsageError as error:
            raise UsageError(f"{origin}{error}") from None
        upper = _anchored(schema.read(keywords), Path.cwd())
        same_algorithm = references.name_of(algorithm) == references.name_of(filed_algorithm or "")
        if complete and not (same_algorithm and upper.get("preset") in (None, lower.get("preset"))):
            raise UsageError(
                f"{origin}it is fully resolved, so its algorithm and preset cannot change."
            )
        if any(upper.get(name) for name in BUDGETS):  # A new budget replaces the old, of any kind.
            lower = {name: value for name, value in lower.items() if name not in BUDGETS}
            if complete:  # A continued run gets its horizon back from its folder.
                lower.pop("horizon", None)
        for name in ("env_kwargs", "eval_env_kwargs"):
            if name in upper and name in lower:
                upper[name] = lower[name] | upper[name]
        chosen_out = filed_out if out is None else out
        return cls(algorithm, schema, lower | upper, complete, chosen_out and str(chosen_out))

    @property
    def run(self) -> RunSettings:
        return self.build(RunSettings)

    @property
    def changed_settings(self) -> list[str]:
        """Those that differ from their field's default."""
        defaults = self.schema.defaults()
        return [name for name, value in self.given.items() if value != defaults[name]]

    def build(self, part: type[Part], **wiring: Any) -> Part:
        return self.schema.build(part, self.schema.defaults() | self.given, **wiring)

    def changed(self, **settings: Any) -> "Config":
        return replace(self, given=self.given | settings)

    def job(self, description: Description, device_loop: bool, steps: int | None = None) -> Job:
        """`steps` is the budget that presets go by, if it is not this config's own."""
        interface, episodes = description.interface, self.given.get("episodes")
        from_episodes = episodes and description.limit and episodes * description.limit
        steps = steps or self.given.get("steps") or from_episodes or self._preset().get("steps")
        sizes = interface.observation_size, interface.action_size
        pictures = [shape for own in interface.each for shape in own.layout.pictures]
        side = min((min(shape[:2]) for shape in pictures), default=0)
        is_plain = not (
            side or interface.team or self.given.get("hindsight.kind", "none") != "none"
        )
        job = Job(*sizes, steps or 100_000, 1, device_loop, side, description.limit, is_plain)
        envs = self.given.get("envs", self._preset(is_plain).get("envs", 1))
        return replace(job, envs=envs(job) if callable(envs) else envs)

    def resolved(self, job: Job) -> "Config":
        """With the preset applied, and every setting present."""
        settings = self.schema.defaults()
        if not self.complete:
            preset = self._preset(job.is_plain) | (self._for_pictures() if job.picture_side else {})
            preset |= self._implied(preset)
            settings |= self.schema.read(
                {name: value(job) if callable(value) else value for name, value in preset.items()}
            )
        if self.given.get("episodes"):
            settings["steps"] = None
        settings |= self.given
        if not any(settings[name] for name in BUDGETS):
            raise UsageError("A run needs a budget: set steps or episodes.")
        settings["horizon"] = settings["horizon"] or job.steps
        settings["loop"] = "device" if job.device_loop else "host"
        return replace(self, given=settings, complete=True)

    def for_file(self) -> dict[str, Any]:
        """Nested as TOML wants. It has no null, so a None is left out or written as "none"."""
        nested: dict[str, Any] = {"algorithm": references.name_of(self.algorithm)}
        for name, value in self.schema.shortened(self.given).items():
            if value is None and self.complete and self.schema.entry(name).default is None:
                continue
            group, _, key = name.rpartition(".")
            (nested.setdefault(group, {}) if group else nested)[key] = _written(value)
        return nested

    def for_child(self) -> Callable[[], "Config"]:
        """Makes this config again in another process, which lacks this one's registrations."""
        entries = [
            gymnasium.registry.get(self.given[name])
            for name in ("env", "eval_env")
            if isinstance(self.given.get(name), str)
        ]
        parts = self.algorithm, self.given, self.out
        return partial(rebuild, *parts, self.complete, list(filter(None, entries)))

    def read_stored(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Every setting of a stored run of the same algorithm."""
        rest = {key: value for key, value in stored.items() if key not in ("algorithm", "format")}
        return self.schema.defaults() | self.schema.read(rest)

    def changes_from(self, stored: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Each setting but credentials that differs from a stored run's, as [there, here]."""
        before = self.read_stored(stored)
        pairs = {
            k: [masked(_written(own)) for own in (before[k], v)] for k, v in self.given.items()
        }
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def under(self, stored: Mapping[str, Any], named_before: Sequence[str]) -> "Config":
        """With a stored run's values in place of defaults, which may have changed since it began.

        What was named then and is left out now does go back to its default, and so may differ.
        Code is never taken from the folder.
        """
        if self.complete or stored.get("algorithm") != references.name_of(self.algorithm):
            return self
        before, own = (
            self.read_stored(stored),
            (*named_before, *BUDGETS, "seed", "seeds", "loop", "preset"),
        )
        return replace(
            self,
            given={
                k: v
                for k, v in before.items()
                if k not in own and not self.schema.entries[k].is_code
            }
            | self.given,
        )

    def continuing(self, stored: Mapping[str, Any], folder: Path, may_shorten: bool) -> "Config":
        """These settings as the continuation of a stored run, or an error with the difference."""
        name, mine = stored.get("algorithm"), references.name_of(self.algorithm)
        if name != mine:
            raise UsageError(f"{folder} holds a {name} run, not {mine}. Choose another folder.")
        before = self.read_stored(stored)
        differences = [
            f"  {name}: {there!r} there, {now!r} now"
            for name, (there, now) in self.changes_from(stored).items()
            if not (
                (rules := self.schema.entries[name].rules).adjustable
                or (rules.tunable and may_shorten)
            )
            or _changes_layout(name, self.given[name], before)
        ]
        if differences:
            raise UsageError(
                f"{folder} holds a run with other settings:\n"
                + "\n".join(differences)
                + f"\nChoose another folder, or continue it as it is: trimtab resume {folder}"
            )
        if may_shorten:
            return self
        both = [name for name in (*BUDGETS, "seeds") if self.given[name] and before[name]]
        return self.changed(**{name: max(self.given[name], before[name]) for name in both})

    def _preset(self, is_plain: bool = True) -> dict[str, Any]:
        presets = self.schema.presets
        name = self.given.get("preset", "fast").lower()
        if name not in presets:
            raise UsageError(f"preset should be {' or '.join(presets)}, got {name!r}.")
        return self.schema.preset(name, tuned=is_plain)

    def _for_pictures(self) -> dict[str, Any]:
        """What pictures change in the preset, as far as the algorithm has those settings."""
        changes = for_pictures(
            self.given.get("preset", "fast").lower(), self.schema.learner.on_policy
        )
        return {name: value for name, value in changes.items() if name in self.schema.names}

    def _implied(self, preset: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults that follow from another setting."""
        implied: dict[str, Any] = {}
        if self.given.get("init_from") and not self.schema.learner.on_policy:
            implied["random.during_warmup"] = False
        if self.schema.learner not in LEARNERS.values():
            implied["c_kernels"] = False  # It may take derivatives that they lack.
        if self.given.get("parameter_noise.distance"):
            implied |= dict.fromkeys(self.schema.shorthands.get("layer_norm", ()), True)
        if self.given.get("base", preset.get("base")) == "ddpg":
            implied |= AS_DDPG
        if "critic.prediction" in preset and self.given.get("normalize_observations") is False:
            implied["critic.prediction"] = 0.0  # In raw units it could drown the values' loss.
        if self.given.get("critic.atoms"):
            implied["priority.kind"] = "none"  # LAP needs the loss that atoms replace.
        if {**preset, **implied, **self.given}.get("priority.kind") == "lap":
            implied["priority.alpha"] = 0.4
        return implied


def rebuild(
    algorithm: Reference,
    given: dict[str, Any],
    out: str | None,
    complete: bool = False,
    entries: Sequence[Any] = (),
) -> Config:
    for entry in entries:
        register_extras(entry.id)
        gymnasium.registry.setdefault(entry.id, entry)
    return Config(algorithm, schema_of(find_learner(algorithm)), given, complete, out)


def algorithm_in(settings: Mapping[str, Any], folder: Path) -> Reference:
    algorithm = {plain_name(key): value for key, value in settings.items()}.get("algorithm")
    if isinstance(algorithm, str) and algorithm.lower() in LEARNERS:
        return algorithm.lower()
    return references.anchored(references.anchored(algorithm, folder), Path.cwd())


def _split(settings: Mapping[str, Any], folder: Path) -> tuple[Reference, Any, dict[str, Any]]:
    """The algorithm, the output folder, and the rest."""
    out = {plain_name(key): value for key, value in settings.items()}.get("out")
    rest = {k: v for k, v in settings.items() if plain_name(k) not in ("algorithm", "out")}
    return algorithm_in(settings, folder), out, rest


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With absolute paths, so that the run can be continued from any directory."""

    def anchor(value: Any) -> Any:
        return (
            tuple(map(anchor, value))
            if isinstance(value, tuple)
            else references.anchored(value, folder)
        )

    def found(name: str) -> str:
        path = folder / Path(name).expanduser()
        if path.is_file():  # A virtual environment's Python is a link to one without its packages.
            return str(path.parent.resolve() / path.name)
        return str(path.resolve()) if path.exists() else name

    anchored = {name: anchor(value) for name, value in settings.items()}
    for name in PATHS:
        if value := settings.get(name):
            anchored[name] = tuple(map(found, value)) if isinstance(value, tuple) else found(value)
    return anchored


def _written(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_written(item) for item in value]
    if isinstance(value, int | float | dict):
        return value
    return "none" if value is None else references.name_of(value)


def _changes_layout(name: str, value: Any, before: Mapping[str, Any]) -> bool:
    """Seeds can be added to a folder of seeds, but a single run cannot become one."""
    return name == "seeds" and (value is None) != (before[name] is None)
