"""Gathers the settings of one algorithm from its parts' fields, under their dotted names."""

import dataclasses
import difflib
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from trimtab.agent.actor_learner import ActorLearner
from trimtab.agent.preprocessor import Preprocessor
from trimtab.agent.recurrence import Recurrence
from trimtab.agent.rewards import RewardScaler
from trimtab.agent.teaching import Teaching
from trimtab.config import values
from trimtab.config.settings import RunSettings, Watching
from trimtab.core.errors import UsageError
from trimtab.core.fields import Needs, Reference, Rules, Settings
from trimtab.core.protocols import Learner, Presets
from trimtab.envs.source import Source
from trimtab.explore.action_noise import ActionNoise
from trimtab.explore.holding import Holding
from trimtab.explore.parameter_noise import ParameterNoise
from trimtab.explore.random_actions import RandomActions
from trimtab.learners import LEARNERS
from trimtab.nets.focus import Focus
from trimtab.nets.vision import Encoder
from trimtab.replay.buffer import Buffer
from trimtab.replay.demonstrations import Demonstrations
from trimtab.replay.elite import Elite
from trimtab.replay.hindsight import Hindsight
from trimtab.replay.priorities import Priorities
from trimtab.replay.returns import Returns
from trimtab.replay.rollout import Rollout
from trimtab.replay.update_schedule import UpdateSchedule
from trimtab.spaces.observations import show

Part = TypeVar("Part")

COMMON_PARTS: dict[type, str] = {
    **dict.fromkeys((RunSettings, Watching, Source, ActorLearner, Preprocessor, RewardScaler), ""),
    **dict.fromkeys((Recurrence, Teaching), ""),
    Encoder: "encoder.",
}
"""The parts of every algorithm, each with the prefix of its settings."""
OFF_POLICY_PARTS: dict[type, str] = {
    UpdateSchedule: "",
    Returns: "",
    Buffer: "replay.",
    Priorities: "priority.",
    Hindsight: "hindsight.",
    Elite: "elite.",
    Demonstrations: "demonstrations.",
    ActionNoise: "noise.",
    Holding: "noise.",
    RandomActions: "random.",
    ParameterNoise: "parameter_noise.",
    Focus: "focus.",
}

# What people who come from Stable-Baselines3 will type.
_KNOWN_ELSEWHERE = {
    "gamma": "discount",
    "lr": "learning_rate",
    "total_timesteps": "steps",
    "learning_starts": "warmup",
    "buffer_size": "replay.capacity",
    "net_arch": "hidden",
    "gradient_steps": "updates_per_step",
    "n_envs": "envs",
    "n_steps": "block",
}


@dataclass(frozen=True)
class Entry:
    kind: Any
    default: Any
    rules: Rules
    part: type
    """The class under whose heading help shows the setting."""
    owner: type
    """The class that declares the setting: the part itself, or one of its stages."""

    @property
    def is_code(self) -> bool:
        return self.rules.is_program or Reference in (self.kind, *typing.get_args(self.kind))

    @property
    def needs(self) -> Needs:
        inherited = getattr(self.owner, "needs", Needs.NOTHING)
        return inherited if self.rules.needs is None else self.rules.needs

    def read(self, name: str, value: Any) -> Any:
        try:
            return values.convert(value, self.kind, self.rules)
        except ValueError as wanted:
            raise UsageError(f"{name} should be {wanted}, got {show(value)}.") from None


class Schema:
    def __init__(self, learner: type[Learner]) -> None:
        self.learner = learner
        self.presets: Presets = {"fast": {}, **learner.presets}
        replay: dict[type, str] = {Rollout: ""} if learner.on_policy else OFF_POLICY_PARTS
        self.parts = COMMON_PARTS | {learner: ""} | replay | dict.fromkeys(learner.parts, "")
        self.entries: dict[str, Entry] = {}
        self.shorthands: dict[str, list[str]] = defaultdict(list)
        """`hidden` stands for `actor.hidden` and `critic.hidden`, and so on for each network."""
        for part, prefix in self.parts.items():
            for name, entry in _entries(part):
                if prefix + name in self.entries:
                    raise UsageError(
                        f"{learner.__name__} cannot name a setting {name}: it is taken."
                    )
                self.entries[prefix + name] = entry
                if part is learner and "." in name:
                    self.shorthands[name.partition(".")[2]].append(name)
        self.shorthands = {k: v for k, v in self.shorthands.items() if k not in self.entries}
        self.names = {*self.entries, *self.shorthands}

    def hooks(self, name: str) -> list[Callable[[Settings], Any]]:
        """Find the hooks of this name on the classes that declare settings. See `Settings`."""
        owners = (entry.owner for entry in self.entries.values())
        return list(dict.fromkeys(getattr(each, name) for each in owners if hasattr(each, name)))

    def defaults(self) -> dict[str, Any]:
        return {name: entry.default for name, entry in self.entries.items()}

    def entry(self, name: str) -> Entry:
        if name not in self.names:
            raise self.unknown(name)
        return self.entries[self.shorthands.get(name, [name])[0]]

    def read(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Check nested or dotted values, and key them by full name. Those beat shorthands."""
        given: dict[str, Any] = {}
        for name, value in self._flatten(raw):
            entry = self.entry(name)
            if name in given:
                raise UsageError(f"{name} is set twice, under two spellings.")
            given[name] = entry.read(name, value)
        spread = {full: given[k] for k in given for full in self.shorthands.get(k, ())}
        return spread | {name: value for name, value in given.items() if name in self.entries}

    def shortened(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Rename settings to their shorthand wherever all networks agree."""
        names = {
            full: short
            for short, members in self.shorthands.items()
            if all(m in settings and settings[m] == settings[members[0]] for m in members)
            for full in members
        }
        return {names.get(name, name): value for name, value in settings.items()}

    def build(self, part: type[Part], settings: Mapping[str, Any], **wiring: Any) -> Part:
        """Make a part from its settings. `wiring` gives its other fields."""
        own = {name: settings[self.parts[part] + name] for name, _ in _entries(part)}
        return _assemble(part, own | wiring)

    def unknown(self, name: str) -> UsageError:
        known = [*self.entries, *self.shorthands]
        if (bare := name.partition(".")[2]) in known:
            hint = f"Did you mean {bare}? In TOML, put it above all tables."
            if len(meant := self.shorthands.get(bare, ())) == 1:
                hint = f"Did you mean {next(iter(meant))}?"
            return UsageError(f"There is no setting {name}. {hint}")
        others = [key for key, other in LEARNERS.items() if name in schema_of(other).names]
        by_tail = {full.rpartition(".")[2]: full for full in known if "." in full}
        by_tail |= {k: v for k, v in _KNOWN_ELSEWHERE.items() if v in known}
        by_tail |= {full: full for full in known}
        nearest = by_tail[difflib.get_close_matches(name, by_tail, 1, 0)[0]]
        if others:
            text = f"{name} does not apply to {self.learner.__name__}, only to {', '.join(others)}."
            if difflib.get_close_matches(name, by_tail, 1):
                text += f" The nearest setting that does is {nearest}."
            return UsageError(text)
        return UsageError(f"There is no setting {name}. Did you mean {nearest}?")

    def where(self, condition: Callable[[Entry], bool]) -> set[str]:
        return {name for name in self.names if condition(self.entry(name))}

    @property
    def common(self) -> set[str]:
        """Name the settings that most people need, and those that a user's algorithm adds."""
        built_in = [self.learner] if self.learner in LEARNERS.values() else LEARNERS.values()
        added = self.names.difference(*(schema_of(learner).names for learner in built_in))
        return self.where(lambda entry: entry.rules.common) | added

    def _flatten(self, raw: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in raw.items():
            name = prefix + plain_name(key)
            if isinstance(value, Mapping) and name not in self.names:
                yield from self._flatten(value, f"{name}.")
            else:
                yield name, value


def settings_of(part: type[Part], stored: Mapping[str, Any]) -> Part:
    """Make an unprefixed part from a stored config, without loading the run's algorithm."""
    tables = {k: v for k, v in stored.items() if isinstance(v, dict)}
    flat = {**stored, **{f"{k}.{name}": v[name] for k, v in tables.items() for name in v}}
    return _assemble(part, {k: entry.read(k, flat[k]) for k, entry in _entries(part) if k in flat})


@cache
def common_rules(name: str) -> Rules:
    """Find the rules of a setting that every algorithm has. Any other key gets blank ones."""
    for part, prefix in COMMON_PARTS.items():
        for key, entry in _entries(part):
            if f"{name}.".startswith(f"{prefix}{key}."):
                return entry.rules
    return Rules("")


def _assemble(part: type[Part], settings: Mapping[str, Any]) -> Part:
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in settings.items():
        group, _, inner = name.rpartition(".")
        groups[group][inner] = value
    own = groups.pop("", {})
    for name, table in _tables(part).items():
        members = []
        for each in table:
            theirs = {key: own.pop(key) for key, _ in _entries(type(each)) if key in own}
            members.append(dataclasses.replace(each, **theirs))
        own[name] = tuple(members)
    return part(**own, **{k: dataclasses.replace(getattr(part, k), **v) for k, v in groups.items()})


def plain_name(key: str) -> str:
    return str(key).strip().lower().replace("-", "_")


@cache
def schema_of(learner: type[Learner]) -> Schema:
    return Schema(learner)


def _tables(part: type) -> dict[str, tuple[Any, ...]]:
    """Find the fields whose default lists parts. The settings of those have no prefix."""
    lists = {f.name: f.default for f in dataclasses.fields(part) if isinstance(f.default, tuple)}
    return {name: each for name, each in lists.items() if any(map(dataclasses.is_dataclass, each))}


def _entries(part: type) -> list[tuple[str, Entry]]:
    found, kinds = [], typing.get_type_hints(part)
    for field in dataclasses.fields(part):
        if "rules" in field.metadata:
            default, rules = field.metadata["default"], field.metadata["rules"]
            found.append((field.name, Entry(kinds[field.name], default, rules, part, part)))
        elif field.name in _tables(part):
            inner = (pair for each in getattr(part, field.name) for pair in _entries(type(each)))
            found += [(name, dataclasses.replace(entry, part=part)) for name, entry in inner]
        elif dataclasses.is_dataclass(nested := field.default):
            if isinstance(nested, type):
                raise UsageError(f"The default of {field.name} should be {nested.__name__}().")
            found += [
                (f"{field.name}.{name}", dataclasses.replace(entry, default=getattr(nested, name)))
                for name, entry in _entries(type(nested))
            ]
    return found
