"""What each release stored opens, and goes on under the settings that it began with."""

import json
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_same_agent, learning_metrics, replay
from safetensors.numpy import load_file
from stored_runs import COMMANDS, SWEEP, brief_rounds, drive

import trimtab
from trimtab.cli.main import main
from trimtab.config.request import Config
from trimtab.core.files import FORMATS
from trimtab.learners import TD3
from trimtab.policy.ranges import EXTREMES, TRAINED


@pytest.fixture(params=range(1, FORMATS["checkpoint"] + 1))
def version(request):
    shutil.unpack_archive(ROOT / "tests" / "formats" / f"runs-{request.param}.zip")
    return request.param


def settings(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def all_settings(folder):
    """With those that did not exist yet as they were then."""
    config = Config.gather(Path(folder, "config.toml"), {})
    return config.schema.defaults() | config.given


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_goes_on_by_its_command_and_by_resume(version, name):
    if version == 1 and name in ("control", "offline", "mixed"):
        pytest.skip("Format 1 had no such runs.")
    folder = Path(name, "seed-1" if name == "seeds" else "")
    before, logged = all_settings(folder), learning_metrics(folder)
    rows = {} if name in ("ppo", "offline") else replay(folder)
    weights = trimtab.load_policy(folder).weights
    shutil.copytree(name, Path("resumed", name))
    assert main(["eval", name, "--episodes", "1", "--trust"]) == 0
    again = ["train", *COMMANDS[name].split(), "--out"]
    # The command of an offline run would name its data in another place than it did then.
    assert main([*(["resume"] if name == "offline" else again), name, "--steps", "90"]) == 0
    assert main(["resume", f"resumed/{name}", "--steps", "90", "--trust"]) == 0
    assert_same_agent(folder, "resumed" / folder)

    after = all_settings(folder)
    assert {key for key in after if before[key] != after[key]} == {"steps"}
    assert after["standardize_rewards"] == (version > 1 and name != "paper")
    assert learning_metrics(folder)[: len(logged)] == logged
    assert learning_metrics(folder)[-1]["updates"] > logged[-1]["updates"]
    for field, kept in rows.items():
        np.testing.assert_array_equal(replay(folder)[field][: len(kept)], kept)
    moved = trimtab.load_policy(folder).weights
    assert {k: moved[k].shape for k in weights} == {k: v.shape for k, v in weights.items()}
    assert all(name.endswith((*TRAINED, *EXTREMES)) for name in moved.keys() - weights.keys())


def test_observation_statistics_carry_over(version):
    policy = trimtab.resume("td3", steps=120, quiet=True).policy()
    seen = replay(Path("td3"))["observation"][:, 0]
    # With `overlap`, the statistics cover all that has been handed over.
    np.testing.assert_allclose(policy.weights["observation.mean"], seen.mean(0), atol=1e-4)
    np.testing.assert_allclose(policy.weights["observation.scale"], 1 / seen.std(0), rtol=1e-3)


def test_a_changed_default_does_not_reach_a_stored_run(version, monkeypatch):
    monkeypatch.setitem(TD3.presets["fast"], "tau", 0.5)
    stored = settings("td3")["tau"]
    assert main(["train", *COMMANDS["td3"].split(), "--steps", "90", "--out", "td3"]) == 0
    assert settings("td3")["tau"] == stored != 0.5
    assert main(["train", *COMMANDS["td3"].split(), "--tau", "0.5", "--out", "td3"]) == 2
    without_a_setting = COMMANDS["td3"].replace("--block 4", "").split()
    assert main(["train", *without_a_setting, "--out", "td3"]) == 2


@pytest.mark.parametrize("name", ["td3", "large"])
def test_a_new_run_can_start_from_one(version, name):
    assert main(["train", *COMMANDS[name].split(), "--init-from", name, "--out", "new"]) == 0
    assert settings("new")["standardize_rewards"] == (version > 1)


@pytest.mark.slow
def test_a_sweep_gives_its_later_runs_the_same_defaults(version):
    Path("sweep.toml").write_text(SWEEP.replace("[0.01]", "[0.01, 0.02]"))
    assert main(["sweep", "sweep.toml", "--out", "sweep"]) == 0
    assert main(["sweep", "sweep.toml", "--out", "sweep"]) == 0
    (new,) = Path("sweep/runs").glob("tau=0.02*/seed-0")
    assert settings(new)["standardize_rewards"] == (version > 1)
    assert json.loads(Path("sweep/sweep.json").read_text())["defaults"] == version


@pytest.mark.parametrize("version", [1], indirect=True)
@pytest.mark.parametrize("run", ["sac", "td3"])
def test_the_defaults_kept_for_sweeps_are_those_of_the_release(monkeypatch, version, run):
    read = Config.of_settings
    with monkeypatch.context() as patch:
        patch.setattr(Config, "of_settings", lambda *given: replace(read(*given), defaults=1))
        assert main(["train", *COMMANDS[run].split(), "--out", "new"]) == 0
    assert all_settings("new") == all_settings(run)


def test_a_saved_agent_goes_on(version):
    agent, stored = trimtab.Agent.load("agent"), load_file("agent/policy.safetensors")
    assert all((agent.policy().weights[name] == array).all() for name, array in stored.items())
    drive(agent, 10)
    agent.save("agent")
    assert trimtab.Agent.load("agent").steps == 40


@pytest.mark.slow
@pytest.mark.parametrize("version", range(3, FORMATS["checkpoint"] + 1), indirect=True)
def test_a_model_and_runs_in_mid_trial_go_on(version, monkeypatch):
    monkeypatch.chdir("larger")
    model = trimtab.Run("in-model").evaluate(2, env="plant.safetensors", accept_changed_env=True)
    assert np.isfinite(model.mean)
    assert trimtab.resume("in-model", steps=256, quiet=True).record["steps"] == 256

    before = trimtab.Run("on-plant").transitions()["action"]
    with brief_rounds():
        after = trimtab.resume("on-plant", quiet=True, trust=True).transitions()["action"]
    assert (len(before), len(after)) == (130, 200)
    np.testing.assert_array_equal(after[:130], before)

    assert [each["outcome"] for each in trimtab.Run("mid-trial").record["choices"]] == ["on trial"]
    run = trimtab.resume("mid-trial", steps=6_400, quiet=True, trust=True)
    assert run.record["choices"][0]["outcome"] in ("kept", "dropped")
