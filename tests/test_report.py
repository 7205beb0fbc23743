"""The report's arithmetic, and its page in a real browser."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TOYS
from scipy import stats
from selenium import webdriver
from selenium.webdriver.common.by import By
from test_discrete import Panel
from toy_teams import Shifts
from toys import Spot

import trimtab
from trimtab.cli.main import main
from trimtab.report import statistics
from trimtab.report.reading import smoothed
from trimtab.report.rollouts import roll_out

STORED = ROOT / "tests" / "formats" / "1"
NAME = "<script>alert(1)$x^$"


def test_statistics():
    rng = np.random.default_rng(0)
    ours, theirs = rng.integers(0, 9, 10).astype(float), rng.integers(0, 7, 7).astype(float)
    assert statistics.interquartile_mean(ours) == pytest.approx(stats.trim_mean(ours, 0.25))
    assert statistics.improvement(ours, theirs) == pytest.approx(
        stats.mannwhitneyu(ours, theirs)[0] / 70
    )
    many = rng.normal(size=60)
    expected = stats.mstats.trimmed_mean_ci(many, (0.25, 0.25))
    assert statistics.interquartile_interval(many) == pytest.approx(tuple(expected), abs=0.005)
    assert statistics.interquartile_interval(ours[:2]) is None
    for seeds in 3, 5, 8:
        low, high = statistics.interquartile_interval(rng.normal(size=(4_000, seeds)))
        assert ((low < 0) & (high > 0)).mean() > 0.93
    low, high = statistics.improvement_interval(many[:30] + 2, many[30:])
    assert 0.5 < low < statistics.improvement(many[:30] + 2, many[30:]) < high < 1
    assert statistics.improvement_interval(ours, theirs) is None


@pytest.mark.parametrize("algorithm", ["td3", "naf", "ppo"])
def test_values_are_in_the_environments_units(train, algorithm):
    own = {"steps": 3_000} if algorithm == "ppo" else {"steps": 1_000, "tau": 0.1}
    run = train(algorithm, f"{TOYS}:Toy", discount=0.5, reward_scale=3, learning_rate=0.01, **own)
    rollouts = roll_out(run.path, run.policy())
    assert rollouts.predicted == pytest.approx(2, abs=0.2)
    assert rollouts.real == pytest.approx(2, abs=0.1)


def copy(name, seed=0, score=-100, status="finished", **changes):
    shutil.copytree(STORED, name)
    config = Path(name, "config.toml")
    text = config.read_text().replace("seed = 0", f"seed = {seed}")
    for old, new in changes.items():
        text = text.replace(f"\n{old} = ", f"\n{old} = {new} # ")
    config.write_text(text)
    error = "<img src=x onerror=alert(2)>" if status == "failed" else None
    record = trimtab.Run(name).record | {"eval_return": score, "status": status, "error": error}
    Path(name, "run.json").write_text(json.dumps(record))


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = "headless disable-gpu disable-background-networking disable-component-update"
    for flag in quiet.split() + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def visit(browser, *words):
    """The page's text and its figures' titles, once it is known to be quiet and whole."""
    assert main(["report", *words]) == 0
    address = Path("report.html").absolute().as_uri()
    browser.get_log("performance")
    browser.get(address)
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = {
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in asked if not url.startswith("data:")} == {address}
    assert not browser.find_elements(By.TAG_NAME, "script")
    images = browser.find_elements(By.TAG_NAME, "img")
    assert all(image.get_property("naturalWidth") > 100 for image in images)
    return browser.find_element(By.TAG_NAME, "body").text, [i.get_attribute("alt") for i in images]


@pytest.mark.slow
def test_one_unfinished_run(browser, train):
    train(out=NAME, log_every=20, discount=0.9, max_episode_steps=30)
    with Path(NAME, "metrics.csv").open("a") as file:
        file.write("220,1.5,")  # A row that is being written.
    text, figures = visit(browser, NAME, "--figures", "figures", "--map", "2", "0")
    assert text.startswith(NAME)
    assert figures == [
        "Over time", "Return", "Episode lengths", "Losses and other metrics", "Where the time went",
        "Predicted value against real return", "Action saturation", "States", "Map of the policy",
    ]  # fmt: skip
    pictures = list(Path("figures").glob("*.png"))
    assert len(pictures) > len(figures)  # One for each panel.
    assert all(path.read_bytes()[1:4] == b"PNG" for path in pictures)
    assert all(path.with_suffix(".csv").read_text().count("\n") > 1 for path in pictures)
    assert main(["report", NAME, "--figures", "figures", "--format", "pdf", "--no-play"]) == 0
    assert Path("figures/map.pdf").read_bytes().startswith(b"%PDF")


def test_several_runs(browser):
    for seed, score in enumerate([-100, -110, -120, -900]):
        copy(f"runs/{NAME}/seed-{seed}", seed, score)
        copy(f"runs/slow/seed-{seed}", seed, score - 15, tau=0.5)
    copy("runs/slow/seed-4", 4, status="failed", tau=0.5)
    copy("runs/then/seed-0", 0, -555, tau=0.5)
    text, figures = visit(browser, "runs", "absent")
    assert len(figures) == 2
    for part in (
        f"runs/{NAME} 4 of 4 -115 (", "runs/slow 4 of 5 -130 (", "tau", f"1. runs/{NAME} 0.75",
        "runs/slow/seed-4 failed", "<img src=x onerror=alert(2)>", "absent holds no run",
        "runs/then 1 of 1 -555",
    ):  # fmt: skip
        assert part in text
    assert "batch_size" not in text


@pytest.mark.slow
def test_a_choice_is_counted_by_option_and_not_as_saturated(train):
    run = train("sac", env=Panel, env_kwargs={"kind": "dict"})
    assert main(["report", str(run.path), "--figures", "f", "--format", "svg", "--no-play"]) == 0
    with Path("f/saturation.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {(row["series"], row["value"]) for row in rows} == {("action.pump", "")}
    counts = {float(row["x"]) + 0.5: float(row["y"]) for row in rows[1:6:2]}
    pumps = run.policy().batch(run.transitions()["observation"])["pump"]
    assert counts == pytest.approx({n: (pumps == n).sum() for n in (1, 2, 3)}, abs=2)
    assert "at a bound" not in Path("f/saturation.svg").read_text()
    assert "at a bound" in Path("f/saturation-2-action-valve-0.svg").read_text()


@pytest.mark.slow
def test_other_kinds_of_run(train, capsys):
    for name, own in {
        "team": {"env": Shifts},
        "pictures": {"env": f"{TOYS}:Spot", "encoder.depth": 1},
        "object": {"env": Spot()},
    }.items():
        assert (
            main(["report", str(train(out=name, **own).path), "--figures", f"{name}-figures"]) == 0
        )
    assert Path("team-figures/agents.png").exists()
    assert Path("pictures-figures/values.png").exists()
    assert "No episodes could be played" in Path("report.html").read_text()
    Path("mine.html").write_text("my notes")
    assert main(["report", "team", "--out", "mine.html"]) == 2
    assert "not from an earlier report" in capsys.readouterr().err


def test_figures_name_what_differs_and_come_with_their_numbers():
    for seed, score in enumerate([-100, -110, -120]):
        copy(f"runs/a/seed-{seed}", seed, score, tau=0.25)
        copy(f"runs/b/seed-{seed}", seed, score - 15, tau=0.5)

    def numbers(*words):
        assert main(["report", "runs", "--figures", "plots", "--format", "svg", *words]) == 0
        tables = [csv.DictReader(p.read_text().splitlines()) for p in Path("plots").glob("*.csv")]
        return [(row["series"], float(row["x"])) for table in tables for row in table]

    assert {("tau = 0.25: seeds", -110), ("tau = 0.5: seeds", -135)} <= set(numbers())
    assert ("'=ours: seeds", -110) in numbers("--labels", "=ours", "theirs", "--smooth", "3")
    assert main(["report", "runs", "--labels", "one"]) == 2
    assert smoothed(np.array([0, 3, 9, 0.0]), 3).tolist() == [0, 4, 4, 0]
