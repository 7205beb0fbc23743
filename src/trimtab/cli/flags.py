"""Argument parsing, including the flags that are generated from an algorithm's settings."""

import argparse
import ast
import math
import re
import typing
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

from trimtab.config import values
from trimtab.config.resolve import EXAMPLE_JOB, example
from trimtab.config.schema import Entry, Schema, plain_name
from trimtab.core.errors import UsageError
from trimtab.envs.control_task import WATCHED

Result = dict[str, Any]
"""What a command returns, and `--json` prints."""

_SETTING = "setting:"
STARRED = f"A default with a * depends on the job. It is given for {EXAMPLE_JOB}."
_TITLES = {
    "Network": "networks (--hidden sets every network, --critic.hidden one, and so on)",
    "Source": "environment",
    "Teamwork": "teams",
    "Plant": "an FMU or a python-control system",
    "ActorLearner": "learning",
    "Preprocessor": "observations",
    "RewardScaler": "rewards",
    "UpdateSchedule": "updates",
    "Buffer": "replay",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Before Python 3.14, argparse takes -1e3 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


class KeyValues(argparse.Action):
    """Collects KEY=VALUE pairs. A value is read as a Python literal if it is one, else as text."""

    def __call__(self, parser: Any, namespace: Any, pairs: Any, flag: str | None = None) -> None:
        table = dict(getattr(namespace, self.dest, None) or {})
        for pair in pairs:
            key, equals, text = pair.partition("=")
            if not equals:
                parser.error(f"{flag} takes KEY=VALUE, got {pair!r}")
            try:
                table[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
            except (ValueError, SyntaxError):
                table[key] = text
        setattr(namespace, self.dest, table)


_PAIRS: dict[str, Any] = {"nargs": "+", "action": KeyValues, "metavar": "KEY=VALUE"}


def command_parser(command: str, usage: str, description: str) -> Parser:
    parser = Parser(prog=f"trimtab {command}", usage=f"%(prog)s {usage}", description=description)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser


def add_episode_options(parser: Parser, episodes: int) -> None:
    parser.add_argument("folder", type=Path, help="a run folder or a policy file")
    parser.add_argument("--episodes", default=episodes, metavar="N", help=f"how many [{episodes}]")
    parser.add_argument("--seed", default=0, metavar="N", help="which episodes [0]")
    parser.add_argument("--best", action="store_true", help="the best policy, not the latest")
    add_trust(parser)
    parser.add_argument("--env", help="another environment with the same spaces")
    parser.add_argument("--env-kwargs", help="its arguments", **_PAIRS)
    meaning = "play even if its wrappers, names, units or period are not those of training"
    parser.add_argument("--accept-changed-env", action="store_true", help=meaning)


def add_control_options(parser: Parser) -> None:
    group = parser.add_argument_group("as a controller (each replaces the run's own)")
    group.add_argument("--baseline", metavar="NAME", help="your controller, as file.py:name")
    group.add_argument("--limits", nargs="+", metavar="TEXT", help="to count breaches of")
    group.add_argument("--follow", help="which signal should follow which", **_PAIRS)
    group.add_argument("--log-info", nargs="+", metavar="KEY", help="numbers of info to trace")
    for kind in "observation", "action":
        group.add_argument(f"--{kind}-names", nargs="+", metavar="NAME", help="with any (unit)")
    meaning = "find margins and clean steps however long they take, or not at all [if quick]"
    group.add_argument("--margins", action=argparse.BooleanOptionalAction, help=meaning)
    meaning = "try each combination of these env_kwargs, as in mass=1,2; alone, of the run's ranges"
    group.add_argument("--grid", help=meaning, nargs="*", action=KeyValues, metavar="KEY=A,B")


def control_options(arguments: Any) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in ("baseline", "margins", *WATCHED)}
    return {name: value for name, value in given.items() if value is not None}


def add_trust(parser: Parser) -> None:
    parser.add_argument("--trust", action="store_true", help="run the code that the folder names")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def add_settings(parser: Parser, schema: Schema, shown: Collection[str]) -> None:
    """Add a flag for every setting, but list only those in `shown` in the help."""
    groups: dict[type, Any] = {}
    spelled_out = {full for members in schema.shorthands.values() for full in members}
    for name in [*schema.entries, *schema.shorthands]:
        entry = schema.entry(name)
        if entry.part not in groups:
            groups[entry.part] = parser.add_argument_group(title(entry.part))
        text = argparse.SUPPRESS
        if name not in spelled_out and name in shown:
            text = f"{entry.rules.help} [{defaults(name, schema)}]".replace("%", "%%")
        flag = name.replace("_", "-")
        common: dict[str, Any] = {"dest": _SETTING + name, "default": argparse.SUPPRESS}
        groups[entry.part].add_argument(f"--{flag}", help=text, **common, **_shape(entry))
        if entry.kind is bool:
            common["help"] = argparse.SUPPRESS
            parser.add_argument(f"--no-{flag}", action="store_false", **common)


def wants_help(words: Sequence[str]) -> bool:
    return not {"-h", "--help", "--help-all"}.isdisjoint(words)


def parse(parser: Parser, schema: Schema, words: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """Return the command's own arguments, and the settings that were given as flags."""
    spelled = [_respelled(word) for word in words]
    if "--plant.reward" in spelled[:-1]:  # Its formula may begin with a minus, like a flag.
        place = spelled.index("--plant.reward")
        spelled[place : place + 2] = ["=".join(spelled[place : place + 2])]
    arguments, unknown = parser.parse_known_args(spelled)
    for word in unknown:
        if word.startswith("--"):
            raise schema.unknown(plain_name(word[2:].partition("=")[0]))
    if unknown:
        parser.error(f"Unexpected argument {unknown[0]!r}")
    given = {
        name.removeprefix(_SETTING): value[0] if value == ["none"] else value
        for name, value in vars(arguments).items()
        if name.startswith(_SETTING)
    }
    return arguments, given


def _respelled(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _shape(entry: Entry) -> dict[str, Any]:
    kind = values.alternatives(entry.kind)[-1]
    origin = typing.get_origin(kind)
    if origin is dict:
        return _PAIRS
    if kind is bool:
        return {"nargs": "?", "const": True, "metavar": "true|false"}
    if choices(entry):
        return {"metavar": "|".join(choices(entry))}
    item = typing.get_args(kind)[0] if origin is tuple else kind
    metavar = "N" if item is int else "X" if item is float or origin is Literal else "NAME"
    return {"metavar": metavar, "nargs": "*" if origin is tuple else None}


def choices(entry: Entry) -> tuple[str, ...]:
    return typing.get_args(entry.kind) if typing.get_origin(entry.kind) is Literal else ()


def title(part: type) -> str:
    name = part.__name__
    return _TITLES.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def defaults(name: str, schema: Schema) -> str:
    if name == "preset":
        return schema.entry(name).default
    shown = {preset: value_in(preset, name, schema) for preset in schema.presets}
    return _unless_equal(shown, "{}: {}", "; ")


def value_in(preset: str, name: str, schema: Schema) -> str:
    """Format the default of a setting or a shorthand, with a * if it depends on the job."""
    config, varying = example(schema, preset)
    each = {
        full.partition(".")[0]: _shown(config[full]) + "*" * (full in varying)
        for full in schema.shorthands.get(name, [name])
    }
    return _unless_equal(each, "{} {}", ", ")


def _unless_equal(shown: dict[str, str], form: str, separator: str) -> str:
    if len(set(shown.values())) == 1:
        return next(iter(shown.values()))
    return separator.join(form.format(*pair) for pair in shown.items())


def _shown(value: Any) -> str:
    if isinstance(value, tuple | dict):
        return " ".join(map(str, value)) or "none"
    return str(value).lower()
