"""Stored policies act, and stored runs go on, as they did in the release that wrote them."""

import shutil
from pathlib import Path

import golden
import numpy as np
import pytest
from helpers import ROOT
from safetensors.numpy import load_file
from stored_runs import MIDWAY, go_on, resume

from trimtab.cli.main import main

STORED = ROOT / "tests" / "formats"
GOLDEN = {int(path.name[7:-8]): golden.load(path) for path in sorted(STORED.glob("golden-*"))}


def unpack(version):
    shutil.unpack_archive(STORED / f"runs-{version}.zip")


def assert_close(ours, theirs, tolerance, where):
    """Compare arrays, or dicts of them. Whole numbers and flags must be equal."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_close(ours[key], theirs[key], tolerance, f"{where}, {key}")
        return
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=where)


def assert_acts_alike(file, played, tolerance):
    """Replay the observations. The tolerance is a share of the actions' range, if above 1."""
    policy, tolerance = golden.policy_in(file), tolerance * max(played["range"], 1)
    for number, steps in enumerate(played["episodes"]):
        policy.reset()
        for step, (observation, action, *mask) in enumerate(steps):
            where = f"{file}, episode {number}, step {step}"
            given = {"action_mask": mask[0]} if mask else {}
            assert_close(policy(observation, **given), action, tolerance, where)


@pytest.mark.parametrize("version", GOLDEN)
def test_every_stored_policy_acts_as_it_did(version):
    unpack(version)
    policies = GOLDEN[version]["policies"]
    assert list(policies) == [file.as_posix() for file in golden.policy_files()]
    for file, played in policies.items():
        assert_acts_alike(file, played, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in GOLDEN for name in GOLDEN[version]["runs"]]
)
def test_a_run_goes_on_in_mid_episode_as_it_did(version, name, capsys):
    unpack(version)
    then, did = GOLDEN[version]["runs"][name], go_on(name)
    assert "Could not bring" not in "".join(capsys.readouterr())
    assert_close(did, then["did"], 1e-5, name)
    assert_acts_alike(f"{name}/policy.safetensors", then["played"], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("version", [version for version in GOLDEN if version > 1])
def test_a_changed_log_does_not_reach_an_offline_run(version, capsys):
    unpack(version)
    lines = Path("log.csv").read_text().splitlines()
    lines[2] = lines[2].rpartition(",")[0] + ",5"
    Path("log.csv").write_text("\n".join(lines))
    if version == 2:  # It did not note which episodes came from which log, so it cannot compare.
        assert resume("memory-log") == 0
        played = GOLDEN[version]["runs"]["memory-log"]["played"]
        assert_acts_alike("memory-log/policy.safetensors", played, 1e-5)
    else:
        assert resume("memory-log") == 2
        assert "has changed since" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("memory", [True, False])
def test_an_archive_and_a_replay_with_memory_serve_as_demonstrations(memory):
    unpack(2)
    command = MIDWAY["memory-elite"].partition(" --memory")[0].split() + ["--memory"] * memory
    sources = "memory-elite/elite.safetensors", "memory-device"
    assert main(["train", *command, "--demonstrations.load", *sources, "--out", "new"]) == 0

    archive, taken = load_file(sources[0]), load_file("new/inputs/demonstrations.safetensors")
    rows = {field: array[:, 0] for field, array in golden.rows(Path(sources[1])).items()}
    starts = np.flatnonzero(rows["position"] == 0)
    frames = np.insert(rows["next_observation"], starts, rows["observation"][starts], axis=0)
    frames = np.concatenate([archive["frames"], frames])
    assert frames.shape[1] > 1
    assert_close(taken["frames"], frames if memory else frames[:, :1], 1e-6, "frames")
    for field in "action", "reward":
        both = np.concatenate([archive[f"{field}s"], rows[field]])
        assert_close(taken[f"{field}s"], both, 1e-6, field)
