"""Writes settings.md and presets.md from the code: python docs/make_settings.py"""

from collections import defaultdict
from pathlib import Path

from trimtab.cli import flags
from trimtab.config.request import SetBy
from trimtab.config.resolve import example
from trimtab.config.schema import schema_of
from trimtab.learners import LEARNERS

SETTINGS = f"""\
# Settings

`docs/make_settings.py` writes this page from the code. [training.md](training.md#settings) says how
to give a setting, and `trimtab train ALGORITHM --help-all` has the same for one algorithm.

{flags.STARRED}
[Pictures](pixels.md#networks), hindsight and teams change some more. A run's `config.toml` has the
values that it used."""

PRESETS = f"""\
# Presets

`docs/make_settings.py` writes this page from the code. Each table has the settings that a preset
chooses, for one agent that learns from states. [settings.md](settings.md) says what they mean.

{flags.STARRED}"""


def reference() -> str:
    # section -> (setting, help) -> defaults -> the algorithms that have them
    sections = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for algorithm, learner in LEARNERS.items():
        schema = schema_of(learner)
        spelled_out = {full for members in schema.shorthands.values() for full in members}
        for name in [*schema.entries, *schema.shorthands]:
            if name not in spelled_out:
                entry = schema.entry(name)
                title = "algorithms" if entry.part is learner else flags.title(entry.part)
                row = sections[title][name, entry.rules.help + _choices(entry)]
                row[flags.defaults(name, schema)].append(algorithm)
    lines = [SETTINGS]
    for title, rows in sections.items():
        lines += ["", f"## {title[0].upper()}{title[1:]}", ""]
        lines += ["| setting | meaning | default |", "| --- | --- | --- |"]
        lines += [
            f"| `{name}` | {text} | {_by_algorithm(own)} |" for (name, text), own in rows.items()
        ]
    return "\n".join(lines)


def presets() -> str:
    lines = [PRESETS]
    for preset in "fast", "paper", "large":
        schemas = {k: schema_of(v) for k, v in LEARNERS.items() if preset in schema_of(v).presets}
        names = {}
        for schema in schemas.values():
            short = {full: k for k, members in schema.shorthands.items() for full in members}
            for name, by in example(schema, preset)[0].set_by.items():
                if by is not SetBy.DEFAULT and name not in ("preset", "loop", "horizon"):
                    names[short.get(name, name)] = None
        lines += ["", f"## {preset}", "", f"| setting | {' | '.join(schemas)} |"]
        lines += ["| --- " * (len(schemas) + 1) + "|"]
        for name in names:
            cells = (
                flags.value_in(preset, name, s) if name in s.names else "" for s in schemas.values()
            )
            lines += [f"| `{name}` | {' | '.join(cells)} |"]
    return "\n".join(lines)


def pages() -> dict[str, str]:
    texts = {"settings.md": reference(), "presets.md": presets()}
    return {name: text.replace("*", "\\*") + "\n" for name, text in texts.items()}


def _choices(entry) -> str:
    choices = flags.choices(entry)
    return f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""


def _by_algorithm(defaults: dict[str, list[str]]) -> str:
    if list(map(len, defaults.values())) == [len(LEARNERS)]:
        return next(iter(defaults))
    return "<br>".join(f"_{_listed(names)}_: {text}" for text, names in defaults.items())


def _listed(names: list[str]) -> str:
    others = [name for name in LEARNERS if name not in names]
    return f"all but {' and '.join(others)}" if len(others) <= 2 else ", ".join(names)


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
