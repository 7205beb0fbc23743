"""The policy file, and the promise that stored runs keep opening."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, metrics, replay
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import trimtab
from trimtab.cli.main import main
from trimtab.core.files import load_tensors, save_tensors
from trimtab.parts import Residual, forward

STORED = ROOT / "tests" / "formats" / "1"
POLICY = STORED / "policy.safetensors"
OBSERVATION, ACTION = [0.6, 0.8, -1.5], -0.096087


def act_with_numpy_alone(path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["jax", "optax", "gymnasium", "scipy", "psutil", "rich"]))
import trimtab
action = trimtab.load_policy({path!r})({OBSERVATION})
print(action.dtype, action.shape, action[0])
"""
    *form, action = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert form == ["float32", "(1,)"]
    return float(action)


def test_a_policy_needs_only_numpy_and_runs_no_code_of_the_folder():
    shutil.copytree(STORED, "run")
    Path("trap.py").write_text("raise SystemExit('ran')")
    Path("run/config.toml").write_text('format = 1\nalgorithm = "trap.py:A"\nenv = "trap.py:E"')
    assert act_with_numpy_alone("run") == pytest.approx(ACTION, abs=1e-5)


def test_a_run_of_format_1_opens_whole_and_continues():
    shutil.copytree(STORED, "run")
    run = trimtab.resume("run", steps=120, quiet=True)
    assert metrics(run.path)[: len(metrics(STORED))] == metrics(STORED)
    assert metrics(run.path)[-1]["updates"] == 80
    for name, rows in replay(STORED).items():
        np.testing.assert_array_equal(replay(run.path)[name][: len(rows)], rows)
    assert len(load_file(run.path / "elite.safetensors")["lengths"]) == 2


def test_bad_files_say_what_is_wrong():
    Path("cut").write_bytes(POLICY.read_bytes()[:-9])
    header = json.loads(safe_open(POLICY, "numpy").metadata()["trimtab"])
    save_file(load_file(POLICY), "newer", {"trimtab": json.dumps(header | {"format": 99})})
    save_file({}, "hollow", {"trimtab": json.dumps(header)})
    save_file(load_file(POLICY), "foreign")
    messages = {
        "cut": "truncated",
        "newer": "format 99, newer",
        "hollow": "damaged",
        "foreign": "not a trimtab policy",
        "absent": "no policy file",
    }
    for name, message in messages.items():
        with pytest.raises(trimtab.UsageError, match=message):
            trimtab.load_policy(name)


def changed(header, path, value):
    *parents, last = path
    for key in parents:
        header = header[key]
    header[last] = value


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["layers"], []),
        (["layers", 1, "width"], 10**12),
        (["layers", 0, "limit"], -1),
        (["interface", "stack"], 10**12),
        (["interface", "fields", 0, "shape"], [10**6, 10**6]),
        (["interface", "fields", 0, "choices"], [10**12] * 3),
        (["interface", "bounds", "dtype"], "object"),
        (["interface", "bounds", "low"], [float("nan")]),
        (["about"], []),
        (["about", "algorithm"], "\ud800"),
        (["format"], True),
    ],
)
def test_a_header_that_lies_is_refused(path, value):
    tensors, header = load_tensors(POLICY, "policy")
    changed(header, path, value)
    save_file(tensors, "policy", {"trimtab": json.dumps(header)})
    with pytest.raises(trimtab.UsageError, match="damaged"):
        trimtab.load_policy("policy")


def residual(*layers, depth=1):
    inner = [residual(*layers, depth=depth - 1)] if depth > 1 else list(layers)
    return {"type": "Residual", "layers": inner}


def save_with(layer):
    """The stored policy, with a layer on its three standardized inputs."""
    tensors, header = load_tensors(POLICY, "policy")
    header["layers"].insert(1, layer)
    for name, width in ("square", 3), ("narrow", 1):
        tensors[f"{name}.weight"] = -np.eye(3, width, dtype=np.float32)
        tensors[f"{name}.bias"] = np.zeros(width, np.float32)
    save_file(tensors, "nested", {"trimtab": json.dumps(header)})


RELU = {"type": "Activation", "kind": "relu"}
NEGATE = {"type": "Dense", "name": "square", "width": 3}


def test_a_file_nested_to_the_limit_needs_only_numpy():
    save_with(residual(NEGATE, depth=8))  # x - x, and seven more times x.
    policy = trimtab.load_policy(POLICY)
    seen = forward(policy.preprocessor, policy.weights, np.float32(OBSERVATION))
    expected = 2 * forward(policy.actor, policy.weights, 7 * seen)[0]
    assert act_with_numpy_alone("nested") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (residual(RELU, depth=9), "8 deep"),
        (residual(*[residual(*[RELU] * 40)] * 25), "1,000"),
        (residual(residual(NEGATE | {"name": "narrow", "width": 1})), "Residual.* 3 .* 1"),
        (residual(residual(NEGATE | {"name": "absent"})), "absent.weight"),
        (residual({"type": "Standardize", "name": "observation", "limit": 5}), "order"),
        (residual({"type": "Lambda"}), "Lambda"),
        (residual(RELU | {"layers": []}), "'layers'"),
        (residual(RELU) | {"scale": 2}, "'scale'"),
        ({"type": "Residual"}, "'layers'"),
        ({"type": "Residual", "layers": {}}, "list"),
    ],
)
def test_damaged_nesting_is_refused(layer, cause):
    save_with(layer)
    with pytest.raises(trimtab.UsageError, match=f"^nested .*{cause}"):
        trimtab.load_policy("nested")


class Foreign(Residual):
    """It might compute anything."""


def too_deep(hidden, depth=9):
    return [Residual(too_deep(hidden, depth - 1))] if depth else []


def with_foreign(hidden):
    return [Residual([Foreign([])])]


@pytest.mark.parametrize(("body", "cause"), [(too_deep, "8 deep"), (with_foreign, "Foreign")])
def test_a_body_that_no_file_can_hold_is_refused_before_training(train, body, cause):
    with pytest.raises(trimtab.UsageError, match=cause):
        train(actor={"body": body})
    assert not Path("run").exists()


def test_whole_numbers_in_a_header_export_as_floats():
    tensors, header = load_tensors(POLICY, "policy")
    header["interface"]["bounds"] |= {"low": [-2], "high": [2]}
    save_file(tensors, "policy", {"trimtab": json.dumps(header)})
    assert main(["export", "policy", "p.onnx"]) == 0


@pytest.mark.parametrize("text", ["[]", "7", "[" * 100_000], ids=len)
def test_json_of_another_form_is_refused(text):
    shutil.copytree(STORED, "run")
    save_file({}, "policy", {"trimtab": text})
    Path("run/run.json").write_text(text)
    for read in lambda: trimtab.load_policy("policy"), lambda: trimtab.Run("run").record:
        with pytest.raises(trimtab.UsageError, match="damaged"):
            read()


@pytest.mark.parametrize(
    ("observation", "message"), [([1, 2], r"shape \(3,\)"), ([0, np.nan, 0], r"\[1\] is nan")]
)
def test_bad_observations_are_refused(observation, message):
    with pytest.raises(trimtab.UsageError, match=message):
        trimtab.load_policy(POLICY)(observation)


def test_arrays_in_any_memory_order_survive():
    transposed = np.arange(6.0).reshape(2, 3).T
    save_tensors(Path("file"), "policy", {"x": transposed}, {})
    assert (load_tensors(Path("file"), "policy")[0]["x"] == transposed).all()


def test_a_stable_baselines3_model_is_named(capsys):
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name in "data", "policy.pth", "pytorch_variables.pth", "_stable_baselines3_version":
            archive.writestr(name, "")
    with pytest.raises(trimtab.UsageError, match=r"model\.zip is a Stable-Baselines3 model"):
        trimtab.load_policy("model.zip")
    for command in (
        "train auto Pendulum-v1 --init-from model.zip --out run",
        "eval model.zip --env Pendulum-v1",
        "export model.zip policy.c",
    ):
        assert main(command.split()) == 2
        assert "is a Stable-Baselines3 model" in capsys.readouterr().err
