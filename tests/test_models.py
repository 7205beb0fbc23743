"""`trimtab fit`, its file as an environment, and offline runs that learn in a model."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import toy_process
from helpers import assert_same_agent
from toy_process import BOUNDS, NAMES, PI, Process, write_log

import trimtab
from trimtab.cli.main import main
from trimtab.envs.plants.model import PlantModel

WORDS = ["--demonstrations.observation-columns", *NAMES, "--demonstrations.action-columns", "valve"]
WORDS += ["--action-low", "0", "--action-high", "100"]
BRIEF = {"offline": True, "steps": 2_560, "hidden": [16], "batch_size": 16, "quiet": True, **BOUNDS}


def config(run):
    return tomllib.loads((run.path / "config.toml").read_text("utf-8"))


@pytest.mark.slow
def test_the_file_is_an_environment_for_every_command(capsys):
    write_log()
    Path("log.csv").write_text(Path("log.csv").read_text().replace("load", "<b>load", 1))
    words = [word.replace("load", "<b>load") for word in WORDS]
    assert main(["fit", "log.csv", "--out", "plant.safetensors", *words]) == 0
    page = Path("plant.html").read_text("utf-8")
    assert ("Step responses" in page, "Many steps ahead" in page, "<b>" in page) == (1, 1, 0)
    assert main(["fit", "log.csv", "--out", "plant.safetensors", *words]) == 2
    assert main(["check", "plant.safetensors", "--seconds", "0.2"]) == 0
    task = ["--baseline", "toy_process:PI", "--residual", "--limits", "level < 60"]
    task += ["--max-episode-steps", "100", "--eval-episodes", "2", "--hidden", "16"]
    assert main(["train", "auto", "plant.safetensors", "--steps", "640", "--out", "r", *task]) == 0
    capsys.readouterr()
    assert main(["eval", "r", "--follow", "level=target", "--trace", "steps.csv", "--json"]) == 0
    in_model = json.loads(capsys.readouterr().out)["baseline"]["mean"]
    on_plant = trimtab.Run("r").evaluate_baseline(env=Process, baseline=PI)
    assert 0.6 < in_model / on_plant.mean < 2
    assert main(["report", "r"]) == 0
    assert main(["fit", "log.csv", "--out", "r/policy.safetensors", "--force", *words]) == 2


def test_a_log_that_cannot_tell_is_refused_with_the_signal_to_add_and_can_be_cloned():
    data = write_log(signal=0, steps=False)
    advice = (
        r"cannot show what valve would do.*Log [\d,]+ steps with a test signal: add ±2 to valve"
    )
    with pytest.raises(trimtab.UsageError, match=advice):
        trimtab.fit(out="plant.safetensors", demonstrations=data, **BOUNDS)
    for algorithm in "auto", "td3":
        with pytest.raises(trimtab.UsageError, match=f"{advice}.*--imitation 1"):
            trimtab.train(algorithm, demonstrations=data, out="run", **BRIEF)
    assert [path.name for path in Path().iterdir()] == ["log.csv"]
    clone = trimtab.train("auto", demonstrations=data, imitation=1, **BRIEF | {"steps": 20})
    assert (config(clone)["model_based"], config(clone)["memory"]) == (False, True)
    assert clone.record["estimate"]["estimated_low"] is None


def test_a_slow_plant_gets_a_longer_horizon(monkeypatch):
    monkeypatch.setattr(toy_process, "RATE", 0.003)
    data = write_log(rows=6_000, signal=5)
    run = trimtab.train("auto", demonstrations=data, **BRIEF | {"steps": 32})
    assert config(run)["discount"] > 0.99


def test_bad_files_and_requests_are_named():
    data = write_log(rows=1_000)
    path = trimtab.fit(out="plant.safetensors", demonstrations=data, quiet=True, **BOUNDS)
    model = PlantModel.load(path)
    model.arrays["linear"] = model.arrays["linear"][:, 1:]
    model.save(path)
    with pytest.raises(trimtab.UsageError, match="damaged"):
        trimtab.train("auto", "plant.safetensors")
    with pytest.raises(trimtab.UsageError, match=r"should end in \.safetensors"):
        trimtab.fit(out="log.csv", demonstrations=data, **BOUNDS)
    with pytest.raises(trimtab.UsageError, match="needs 200 steps, and the logs have 99"):
        trimtab.fit(out="other.safetensors", demonstrations=write_log(rows=100), **BOUNDS)


@pytest.mark.slow
def test_at_its_defaults_it_beats_the_logged_controller_within_its_range():
    data = write_log(rows=8_000)
    run = trimtab.train(
        "auto", offline=True, demonstrations=data, steps=20_000, quiet=True, **BOUNDS
    )
    assert (config(run)["model_based"], config(run)["memory"]) == (True, True)
    assert "policy.reset()" in (run.path / "log.txt").read_text("utf-8")
    plant, estimate = {"env": lambda: Process(500)}, run.record["estimate"]
    share = run.evaluate(**plant).mean / run.evaluate_baseline(baseline=PI, **plant).mean
    low, high = (
        estimate[f"estimated_{end}"] / estimate["logged_return"] for end in ("high", "low")
    )
    assert 0.05 < low < share < high < 0.9


@pytest.mark.slow
def test_a_run_in_a_model_resumes_exactly_when_moved_and_passes_on_only_real_rows():
    data, settings = write_log(rows=1_500), BRIEF | {"memory": False, "warmup": 2_000}
    whole = trimtab.train("auto", demonstrations=data, out="whole", **settings)
    assert not config(whole)["memory"]
    half = settings | {"steps": 2_304, "horizon": 2_560}
    trimtab.train("auto", demonstrations=data, out="half", **half)
    shutil.move("half", "moved")
    assert_same_agent(whole.path, trimtab.resume("moved", steps=2_560, quiet=True).path)
    again = trimtab.fit("whole", out="again.safetensors", quiet=True)
    assert np.count_nonzero(PlantModel.load(again).arrays["position"]) == 1_499
    assert re.search("1 episodes, 1,499 steps", (whole.path / "log.txt").read_text("utf-8"))
