"""A real FMU and systems of python-control, against a first-order lag worked out by hand."""

import csv
import subprocess
import sys
from pathlib import Path

import control
import numpy as np
import pytest
from helpers import DATA_HOME, flags

import trimtab
from trimtab.cli.main import main

MODEL = """
from math import exp
from pythonfmu import DefaultExperiment, Fmi2Causality as Is, Fmi2Slave, Fmi2Variability, Real

class Lag(Fmi2Slave):
    default_experiment = DefaultExperiment(start_time=0, stop_time=10, step_size=0.5)

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.u = self.load = self.y = 0.0
        self.gain = 1.0
        for name, causality in ("u", Is.input), ("load", Is.input), ("y", Is.output):
            self.register_variable(Real(name, causality=causality))
        fixed = Fmi2Variability.fixed
        self.register_variable(Real("gain", causality=Is.parameter, variability=fixed))
        self.register_variable(Real("tank.twice", causality=Is.local, getter=lambda: 2 * self.y))

    def do_step(self, time, step):
        self.y += (1 - exp(-step)) * (self.gain * self.u + self.load - self.y)
        return True
"""
NAMES = {"inputs": ["u", "load"], "outputs": ["y"]}
STATED = {"reward": "-(y - target)^2", "vary": {"target": [0, 1], "load": [-1, 0]}}


def linear(gain=1.0):
    return control.ss(-1, [[gain, 1]], 1, 0, **NAMES)


def _slope(time, x, u, params):
    return params["gain"] * u[0] + u[1] - x


def discrete(gain=1.0):
    return linear(gain).sample(0.5)


NONLINEAR = control.nlsys(_slope, states=1, params={"gain": 1.0}, **NAMES)


def assert_is_the_lag(y, target, u, load, reward):
    after = y + (1 - np.exp(-0.5)) * (2 * u + load - y)
    assert len(y) == 20
    assert y[0] == 0
    assert 1 < len(set(target)) < 10
    np.testing.assert_allclose(y[1:], after[:-1], atol=1e-4)
    np.testing.assert_allclose(reward, -((after - target) ** 2), atol=1e-3)


@pytest.mark.slow
def test_an_fmu_from_the_command_line(capsys, tmp_path, monkeypatch):
    """In processes of their own, since this FMU is Python inside."""

    def run(*words):
        return subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)

    Path("lag.py").write_text(MODEL)
    assert run("pythonfmu", "build", "-f", "lag.py").returncode == 0
    assert "inputs are u, load, and its outputs y" in run("trimtab", "check", "Lag.fmu").stderr
    stated = ["--plant.reward", "-(tank.twice/2-target)^2", "--plant.outputs", "y", "load"]
    stated += ["--plant.vary", "target=0,1", "load=-1,0", "--action-low", "0", "--action-high", "3"]
    done = run("trimtab", "train", "auto", "Lag.fmu", *stated, "--randomize", "gain=1,3", *flags())
    assert done.returncode == 0, done.stderr
    folder = str(tmp_path / "runs" / "auto-Lag")
    monkeypatch.chdir("runs")
    done = run("trimtab", "eval", folder, "--trace", "t.csv", "--env-kwargs", "gain=2")
    assert done.returncode == 0, done.stderr
    with Path("t.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["episode"] == "1"]
    names = "y", "target", "u", "load", "reward"
    assert_is_the_lag(*(np.array([float(row[name]) for row in rows]) for name in names))
    monkeypatch.setenv(DATA_HOME, str(tmp_path / "another user"))
    assert main(["eval", folder]) == 2
    assert "names code that you have not" in capsys.readouterr().err


@pytest.mark.parametrize("system", [linear, discrete, NONLINEAR], ids=["lti", "sampled", "nlsys"])
def test_a_python_control_system(train, system):
    given = {"action_low": 0, "action_high": 3, "max_episode_steps": 20, "log_info": ["load"]}
    run = train(env=system, plant=STATED | {"step": 0.5}, **given)
    trace = run.evaluate(2, env_kwargs={"gain": 2.0}, trace=True).traces[1]
    assert list(trace.observations) == ["y", "target"]
    assert_is_the_lag(*map(trace.signal, ["y", "target", "u", "info.load"]), trace.rewards)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        ({"step": None}, "Give plant.step"),
        ({"reward": "-(Y - target"}, "should read like"),
        ({"reward": "-(yy - target)^2"}, "uses yy.*Did you mean y"),
        ({"reward": "open('file') + target"}, "uses open"),
        ({"reward": "y.real + target"}, "uses y.real"),
        ({"vary": {"target": [0, 1], "lod": [0, 1]}}, "has lod.*Did you mean load"),
        ({"inputs": ["load"]}, "no free input"),
        ({"start": {"x": 1}}, r"no state x. There is: x\[0\], u"),
    ],
)
def test_mistakes_are_named(train, plant, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(env=linear(), plant=STATED | {"step": 0.5} | plant, action_low=0, action_high=1)
