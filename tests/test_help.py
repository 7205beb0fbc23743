"""Help, the generated pages and config.toml are held to what a run uses."""

import re
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, SMALL

import trimtab
from trimtab.assembly.environment import open_job
from trimtab.assembly.machine import limits
from trimtab.cli.main import main
from trimtab.config.request import Config
from trimtab.learners import LEARNERS
from trimtab.store.folder import RunFolder

CASES = [(name, preset) for name, learner in LEARNERS.items() for preset in learner.presets]
NAMED = {"env", "max_episode_steps", "preset"}


def helped(capsys, monkeypatch, *words):
    """The text in brackets, by setting."""
    monkeypatch.setenv("COLUMNS", "10000")
    with pytest.raises(SystemExit):
        main(["train", *words])
    text = capsys.readouterr().out.partition("\nrun settings:")[2]
    found = re.findall(r"^  --(\S+).*?(?:\n   .*?)?\. \[([^][]*)\]$", text, re.MULTILINE)
    return {flag.replace("-", "_"): shown for flag, shown in found}


def on_page(page, section, algorithm):
    """The cell that applies to the algorithm, by setting."""
    text = (ROOT / "docs" / page).read_text("utf-8").replace("\\*", "*")
    text = text.partition(f"## {section}\n")[2].partition("\n## ")[0] if section else text
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    rows, cells = [[cell.strip() for cell in row] for row in rows], {}
    for row in (row for row in rows if row[0].startswith("`")):
        for part in row[rows[0].index(algorithm) if section else -1].split("<br>"):
            names, shown = re.fullmatch(r"(?:_(.*?)_: )?(.*)", part).groups()
            listed = algorithm in re.split(r"\W+", names or algorithm)
            if shown and listed != (names or "").startswith("all but"):
                cells[row[0].strip("`")] = shown
    return cells


def pick(shown, key, separator, between):
    parts = dict(part.partition(between)[::2] for part in shown.split(separator))
    return parts.get(key, shown)


@pytest.mark.parametrize(("algorithm", "preset"), CASES)
def test_help_and_the_pages_give_the_values_of_a_run(algorithm, preset, capsys, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 2**50)
    env = "toy_teams:Chase" if LEARNERS[algorithm].centralized else "HalfCheetah-v5"
    job = {"algorithm": algorithm, "env": env, "max_episode_steps": 1_000, "preset": preset}
    with ExitStack() as stack:
        config = open_job(
            Config.gather(None, job), RunFolder(Path("run")), None, False, stack
        ).config
    in_help = helped(capsys, monkeypatch, algorithm, "--help-all")
    pages = on_page("settings.md", "", algorithm), on_page("presets.md", preset, algorithm)
    assert pages[0].keys() == in_help.keys() >= pages[1].keys() > {"standardize_rewards"}
    checked = set(NAMED)
    for name, shown in (pair for each in (in_help, *pages) for pair in each.items()):
        for full in set(config.schema.shorthands.get(name, [name])) - NAMED:
            text = pick(pick(shown, preset, "; ", ": "), full.partition(".")[0], ", ", " ")
            text = text.removesuffix("*")
            if config[full] in ((), {}):
                assert text == "none"
            else:
                assert config.schema.entry(full).read(full, text) == config[full], full
            checked.add(full)
    assert checked == config.given.keys()


@pytest.mark.parametrize("algorithm", ["td3", "ppo"])
def test_the_short_help_has_fifteen_settings(algorithm, capsys, monkeypatch):
    assert len(helped(capsys, monkeypatch, algorithm, "--help")) == 15


@pytest.mark.slow
def test_a_config_shows_who_set_each_value_also_after_resuming():
    def headings():
        sections = Path("run/config.toml").read_text("utf-8").split("\n# ")[1:]
        return {
            line.partition(" = ")[0]: section.splitlines()[0]
            for section in sections
            for line in section.splitlines()[1:]
        }

    odd = {"a b": {'"c"\n# d': [1, {"e": 2.0}]}}
    job = SMALL["off-policy"] | {"steps": 8, "env_kwargs": odd, "n_step": 2, "priority.kind": "lap"}
    trimtab.train("td3", "test_help:anything", out="run", quiet=True, **job)
    first = headings()
    assert tomllib.loads(Path("run/config.toml").read_text("utf-8"))["env_kwargs"] == odd
    assert "you" in first["batch_size"] == first["n_step"]
    assert "preset" in first["tau"]
    assert "other settings" in first["priority.alpha"]
    assert "Defaults" in first["target_noise"]
    trimtab.resume("run", steps=12, max_grad_norm=1, quiet=True)
    assert headings() == first | {"max_grad_norm": first["batch_size"]}


def anything(**ignored):
    import toys

    return toys.Toy()
