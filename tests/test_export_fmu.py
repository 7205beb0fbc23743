"""Exported FMUs in FMPy, beside the policy in Python."""

import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import fmpy
import numpy as np
import pytest
from fmpy.build import build_platform_binary
from fmpy.fmi1 import FMICallException
from fmpy.validation import validate_fmu
from test_export import HOSTILE, STRICT
from test_export_targets import INTERFACES, VALVE, by_hand, policy_for

import trimtab
from trimtab.cli.main import main
from trimtab.envs.masks import with_mask
from trimtab.export import export, fmu_binaries
from trimtab.policy.file import save_policy
from trimtab.spaces.observations import Field

PERIOD, CLOSE = 0.1, 1e-5 * VALVE.high[0]
ABOUT = {
    "observation_names": ["level (m)", "target (m)"],
    "action_names": ["valve (%)"],
    "limits": [["level (m)", "<", 0.9]],
    "follow": [["level (m)", "target (m)"]],
    "integral_time": 20,
    "period": PERIOD,
}
READINGS = np.random.default_rng(0).uniform(-0.8, 0.8, (30, 2))


def hide(monkeypatch, *modules):
    found = {name: None if name in modules else find_spec(name) for name in ("fmpy", "ziglang")}
    monkeypatch.setattr(fmu_binaries, "find_spec", found.get)


@pytest.fixture(autouse=True)
def _without_zig(monkeypatch):
    """Zig takes a minute to build its own libraries for Windows."""
    hide(monkeypatch, "ziglang")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        hide(patch, "ziglang")
        path = tmp_path_factory.mktemp("fmu") / "tank.fmu"
        export(by_hand(INTERFACES["residual"], **ABOUT), path, overwrite=False)
    return str(path)


@pytest.fixture
def policy():
    return by_hand(INTERFACES["residual"], **ABOUT)


class Block:
    """An instance whose variables go by name."""

    def __init__(self, file, start=0.0):
        description, self.time = fmpy.read_model_description(file), start
        self.variables = {each.name: each for each in description.modelVariables}
        folder = file if Path(file).is_dir() else fmpy.extract(file, str(Path("fmu").absolute()))
        self.fmu = fmpy.instantiate_fmu(folder, description)
        self.begin(start)

    def begin(self, start):
        self.time = start
        self.fmu.setupExperiment(startTime=start)
        self.fmu.enterInitializationMode()
        self.fmu.exitInitializationMode()

    def set(self, **values):
        for name, value in values.items():
            variable = self.variables[name]
            getattr(self.fmu, f"set{variable.type}")([variable.valueReference], [value])

    def __getitem__(self, name):
        variable = self.variables[name]
        return getattr(self.fmu, f"get{variable.type}")([variable.valueReference])[0]

    def step(self, size=PERIOD):
        self.fmu.doStep(self.time, size)
        self.time += size

    def __call__(self, reading, size=PERIOD, **others):
        self.set(level=reading[0], target=reading[1], baseline_valve=5, **others)
        self.step(size)
        return self["valve"]


def acted(policy, readings):
    return [policy(x, baseline_action=[5])[0] for x in readings]


def test_it_is_valid_and_describes_itself(file):
    assert validate_fmu(file) == []
    description = fmpy.read_model_description(file)
    assert float(description.defaultExperiment.stepSize) == PERIOD
    for fact in "period is 0.1 s", "keep level (m) < 0.9", "level (m) follow target (m)":
        assert fact in description.description
    assert [(x.name, x.causality, x.unit, x.max) for x in description.modelVariables] == [
        *((name, "input", "m", None) for name in ("level", "target")),
        *((name, "input", "%", None) for name in ("baseline_valve", "applied_valve")),
        *((name, "input", None, None) for name in ("tracking", "reset")),
        ("valve", "output", "%", "10.0"),
        *((name, "output", None, None) for name in ("outside", "rejected", "refused")),
    ]


def test_a_simulation_agrees_with_the_policy(file, policy):
    readings = READINGS.copy()
    readings[[7, 12], 1] = 3, 9999
    names = ("time", "level", "target", "baseline_valve")
    rows = [(n * PERIOD, *x, 5) for n, x in enumerate(readings)]
    signals = np.array(rows, [(name, float) for name in names])
    result = fmpy.simulate_fmu(file, stop_time=len(rows) * PERIOD, input=signals)[1:]
    with pytest.warns(UserWarning, match="impossibly far"):
        ours = [(*acted(policy, [x]), policy.outside, policy.rejected) for x in readings]
    theirs = np.transpose([result[name] for name in ("valve", "outside", "rejected")])
    assert abs(theirs - ours).max() < CLOSE
    assert theirs[7, 1] > 0 < theirs[12, 2]


@pytest.mark.parametrize("reads_first", [True, False])
@pytest.mark.parametrize("parts", [1, 7])
def test_a_closed_loop_has_no_delay(file, policy, parts, reads_first):
    def moved(level, valve):
        return level + (0.1 * (valve - 5) - level) / (3 * parts)

    block, ours, theirs = Block(file, start=1234.5), 0.5, 0.5
    for target in READINGS[:, 1]:
        (valve,) = acted(policy, [[ours, target]])
        for _ in range(parts):
            for level in -0.7, theirs:  # As a master does that iterates on a loop.
                block.set(level=level, target=target, baseline_valve=5)
                early = block["valve"]
            block.step(PERIOD / parts)
            found = early if reads_first else block["valve"]
            assert abs(found - valve) < CLOSE
            ours, theirs = moved(ours, valve), moved(theirs, found)


def test_steps_that_do_not_divide_the_period_keep_its_rate(file, policy):
    block = Block(file)
    theirs = [block(x, 0.4 * PERIOD) for x in READINGS[:11]]
    ours = acted(policy, READINGS[[0, 3, 5, 8, 10]])
    assert theirs == pytest.approx(np.repeat(ours, [3, 2, 3, 2, 1]), abs=CLOSE)


def test_a_clock_in_single_precision_loses_no_sample(file, policy):
    block, readings = Block(file), np.tile(READINGS, (10, 1))
    theirs = [block(x, PERIOD * (1 - 1e-7)) for x in readings]
    assert theirs == pytest.approx(acted(policy, readings), abs=CLOSE)


def test_a_long_step_makes_up_its_samples_and_warns_once(file, policy, capsys):
    block = Block(file)
    theirs = [block(x, 3 * PERIOD) for x in READINGS[:3]]
    assert theirs == pytest.approx(acted(policy, READINGS[[0, 1, 1, 1, 2, 2, 2]])[::3], abs=CLOSE)
    assert capsys.readouterr().out.count("longer than the sampling period of 0.1 s") == 1


def test_it_takes_over_without_a_bump(file, policy):
    block = Block(file)
    for x in READINGS[:5]:
        assert block(x, tracking=True, applied_valve=8.5) == 8.5
        policy.track(x, [8.5], baseline_action=[5])
    theirs = [block(x, tracking=False) for x in READINGS[5:]]
    assert theirs[0] == pytest.approx(8.42, abs=CLOSE)
    assert theirs == pytest.approx(acted(policy, READINGS[5:]), abs=CLOSE)


def test_a_reading_that_is_not_finite_holds_the_action(file, policy, capsys):
    block, ours = Block(file), acted(policy, READINGS[:2])
    first = block(READINGS[0])
    assert (block([np.nan, 0]), block["refused"]) == (first, True)
    assert "not finite" in capsys.readouterr().out
    assert (block(READINGS[1]), block["refused"]) == (pytest.approx(ours[1], abs=CLOSE), False)


def test_states_are_saved_restored_and_reset_in_separate_instances(file):
    block = Block(file)
    other = Block(block.fmu.unzipDirectory)
    whole = [block(x) for x in READINGS[:4]]
    state, time = block.fmu.getFMUstate(), block.time
    whole += [block(x) for x in READINGS[4:]]
    assert other(READINGS[0]) == whole[0]
    with pytest.raises(FMICallException):
        block.fmu.doStep(time, PERIOD)
    saved = block.fmu.serializeFMUstate(state)
    with pytest.raises(FMICallException):
        other.fmu.deSerializeFMUstate(saved[::-1])
    for each, own in (block, state), (other, other.fmu.deSerializeFMUstate(saved)):
        each.fmu.setFMUstate(own)
        each.fmu.freeFMUstate(own)
        each.time = time
        assert [each(x) for x in READINGS[4:]] == whole[4:]
    block.fmu.reset()
    block.begin(0)
    assert [block(x) for x in READINGS] == whole
    assert [other(x, reset=n == 0) for n, x in enumerate(READINGS)] == whole
    for reference in 99, block.variables["valve"].valueReference:
        with pytest.raises(FMICallException):
            block.fmu.setReal([reference], [1])


def test_with_no_compiler_it_has_sources_that_an_importer_builds(policy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "which", lambda _: None)
        assert "NO BINARY" in export(policy, Path("tank.fmu"), overwrite=False)[1]
    folder = fmpy.extract("tank.fmu", str(Path("fmu").absolute()))
    assert not Path("fmu/binaries").exists()
    for each in export(policy, Path("tank.c"), overwrite=False)[0]:
        assert each.read_bytes() == Path("fmu/sources", each).read_bytes()
    headers = f"-I{Path(fmpy.__file__).with_name('c-code')}"
    for compiler in STRICT, ["g++", "-x", "c++", "-Wall", "-Wextra", "-Werror"]:
        subprocess.run([*compiler, headers, "-fsyntax-only", "fmu/sources/tank_fmu.c"], check=True)
    build_platform_binary(folder)
    assert list(map(Block(folder), READINGS)) == pytest.approx(acted(policy, READINGS), abs=CLOSE)


def test_zig_builds_for_another_system_and_a_failure_costs_only_that_binary(policy, monkeypatch):
    hide(monkeypatch)
    broken = fmu_binaries.PLATFORMS["win-amd64"]._replace(target="x86_64-nowhere")
    monkeypatch.setitem(fmu_binaries.PLATFORMS, "win-amd64", broken)
    monkeypatch.setattr(fmu_binaries, "TARGETS", ["win-amd64", "macos"])
    monkeypatch.setattr(fmu_binaries, "this_platform", lambda: None)
    note = export(policy, Path("tank.fmu"), overwrite=False)[1]
    assert re.search(r"binaries for darwin64 \(aarch64\).\n.* win64 failed: .*nowhere", note)
    assert b"_fmi2DoStep\0" in zipfile.ZipFile("tank.fmu").read("binaries/darwin64/tank.dylib")


def test_awkward_names_stay_text_and_choices_are_integers():
    fields = Field(("x",), (2,)), Field(("gear",), (), (3,), (-1,))
    interface = with_mask(replace(INTERFACES["mixed"], fields=fields), is_beside=True)
    names = ['<a b="&">\x00 (</Unit>)', "outside (°C)", HOSTILE]
    about = {"observation_names": names, "action_names": ["gear", "outside"], "period": 2}
    policy = by_hand(interface, **about, limits=[[HOSTILE, ">", -1]])
    export(policy, Path("2 é.fmu"), overwrite=False)
    assert validate_fmu("2 é.fmu") == []
    block = Block("2 é.fmu")
    first, _, gear, *mask = list(block.variables.values())[:6]
    assert (first.name, first.unit) == ('<a b="&">', "</Unit>")
    assert (gear.type, gear.min, gear.max) == ("Integer", "-1", "1")
    for only in np.eye(3, dtype=int):
        block.set(outside=0.5, **{gear.name: 1}, **{x.name: only[n] for n, x in enumerate(mask)})
        ours = interface.bounds.flat(policy({"x": [0, 0.5], "gear": 1}, action_mask=only))
        assert [block["gear"], block["outside_"]] == pytest.approx(ours, abs=CLOSE)


@pytest.mark.parametrize("name", ["far reading", "table"])
def test_doubles_and_listed_actions_agree(name):
    export(policy := policy_for(name), Path("p.fmu"), False, policy.about.get("period", 1))
    assert validate_fmu("p.fmu") == []
    block, inputs = Block("p.fmu"), policy.ranges.inputs
    reading = np.array([block[x.name] for x in inputs]) + 0.3
    block.set(**{x.name: value for x, value in zip(inputs, reading, strict=True)})
    ours = np.ravel(policy(reading.reshape(inputs[0].field.shape)))
    assert [block[f"action[{n}]"] for n in range(ours.size)] == pytest.approx(ours, abs=CLOSE)


def test_a_period_must_be_known_and_not_contradict_training(capsys, monkeypatch):
    hide(monkeypatch, "fmpy")
    save_policy(Path("unknown"), by_hand(INTERFACES["plain"]))
    assert main(["export", "unknown", "p.fmu"]) == 2
    assert "Pass --period SECONDS" in capsys.readouterr().err
    assert main(["export", "unknown", "p.fmu", "--period", "0.25"]) == 0
    assert re.search("every 0.25 s.*pip install fmpy", capsys.readouterr().out)
    with pytest.raises(trimtab.UsageError, match=r"trained at 0\.1 s"):
        export(by_hand(INTERFACES["plain"], period=0.1), Path("q.fmu"), False, 0.2)
