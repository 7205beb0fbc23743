"""Prints the settings reference: python docs/make_settings.py > docs/settings.md"""

from collections import defaultdict

from trimtab.cli import flags
from trimtab.config.schema import schema_of
from trimtab.learners import LEARNERS

OPENING = """\
# Settings

`docs/make_settings.py` writes this page from the code. [training.md](training.md#settings) says how
to give a setting. "By the job" is a default that follows from the spaces, the budget or the loop:
a run's `config.toml` has its value. [Pictures](pixels.md#networks) change some defaults.
`trimtab train ALGORITHM --help` has the same for one algorithm."""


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
    lines = [OPENING]
    for title, rows in sections.items():
        lines += ["", f"## {title[0].upper()}{title[1:]}", ""]
        lines += ["| setting | meaning | default |", "| --- | --- | --- |"]
        lines += [
            f"| `{name}` | {text} | {_by_algorithm(own)} |" for (name, text), own in rows.items()
        ]
    return "\n".join(lines)


def _choices(entry) -> str:
    choices = flags.choices(entry)
    return f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""


def _by_algorithm(defaults: dict[str, list[str]]) -> str:
    if list(map(len, defaults.values())) == [len(LEARNERS)]:
        return next(iter(defaults))
    return "<br>".join(f"*{_listed(names)}*: {text}" for text, names in defaults.items())


def _listed(names: list[str]) -> str:
    others = [name for name in LEARNERS if name not in names]
    return f"all but {' and '.join(others)}" if len(others) <= 2 else ", ".join(names)


if __name__ == "__main__":
    print(reference())
