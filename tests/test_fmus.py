"""FMUs of both versions, against FMPy's own simulator."""

import os
import shutil
from functools import partial

import fmpy
import numpy as np
import pytest
from plant_tools import respond, source_of
from toy_fmus import BEGINS, TOLERANCE, compiled, packed

from trimtab import UsageError

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
simulate = partial(fmpy.simulate_fmu, validate=False)


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    return {version: compiled(version, tmp_path_factory.mktemp("oven")) for version in (2, 3)}


@pytest.fixture(params=[2, 3], ids=["FMI 2", "FMI 3"])
def oven(request, binaries, tmp_path):
    return packed(tmp_path / "oven.fmu", request.param, binaries[request.param])


def made(path, plant=(), **settings):
    return source_of(path, plant={"reward": "T", **dict(plant)}, **settings).make()


@pytest.mark.parametrize(("trip", "steps"), [(100, 20), (25, 3)])
def test_every_episode_is_fmpys_simulation(oven, trip, steps):
    theirs = simulate(oven, start_values={"power": 4, "fan": 2, "trip": trip, "walls": 1})
    env = made(oven, env_kwargs={"trip": trip})
    for _ in range(2):
        ours, rewards, terminated = respond(env, [[4, 2]] * 20)
        assert (len(rewards), terminated) == (steps, trip == 25)
        np.testing.assert_array_equal(ours.T, [theirs[k] for k in ("T", "clock", "tolerance")])
        assert list(ours[0]) == [20, BEGINS, TOLERANCE]


def test_an_episode_may_outlast_the_default_experiment(oven):
    env = made(oven, {"step": 0.1}, max_episode_steps=333)
    assert respond(env, [[1, 1]] * 333)[0][-1, 1] == pytest.approx(BEGINS + 33.3)


def test_a_discarded_step_is_no_termination(binaries):
    with pytest.raises(fmpy.fmi1.FMICallException, match="discard"):
        respond(made(packed("oven.fmu", 2, binaries[2])), [[-1, 1]])


def test_it_states_its_period_and_units(oven):
    stated = made(oven).metadata
    assert (stated["dt"], made(oven, {"step": 2}).metadata["dt"]) == (0.5, 2)
    assert stated["observation_names"] == ["T (degC)", "clock", "tolerance"]
    assert stated["action_names"] == ["power (kW)", "fan"]


def test_an_enumeration_takes_the_nearest_item(oven):
    env = made(oven, {"outputs": ["fan"]})
    assert (list(env.action_space.low), list(env.action_space.high)) == ([0, 1], [8, 5])
    assert list(respond(env, [[0, 1.4], [0, 3.2], [0, 3.6]])[0][1:, 0]) == [1, 2, 5]


def test_elements_of_arrays(binaries):
    path = packed("oven.fmu", 3, binaries[3])
    plant = {"inputs": ["zones[2]"], "outputs": ["T", "seen[1]", "seen[2]"]}
    ours = respond(made(path, plant, env_kwargs={"zones": [0.25, 0]}), [0.5] * 20)[0]
    theirs = [
        simulate(path, start_values={"zones": [0.25, 0.5]}, output=[k])[k] for k in ("T", "seen")
    ]
    np.testing.assert_array_equal(ours[1:], np.column_stack(theirs)[1:])
    with pytest.raises(UsageError, match="zones needs 2 numbers, got 1"):
        respond(made(path, env_kwargs={"zones": 1}), [])


def test_randomize_goes_by_its_types_and_its_start_values(oven):
    source = source_of(oven, plant={"reward": "T"}, randomize={"walls": [1, 4], "trip": [21, 23]})
    assert [type(ends[0]) for ends in source.ranges.values()] == [int, float]
    assert source.usual().env_kwargs == {}


@pytest.mark.parametrize("version", [2, 3])
def test_a_binary_that_does_not_load(version, tmp_path):
    with pytest.raises(UsageError, match=r"oven.fmu does not load: .*Install the libraries"):
        respond(made(packed("oven.fmu", version, b"no machine code")), [])
    assert os.path.samefile(os.getcwd(), tmp_path)


@pytest.mark.parametrize("version", [2, 3])
def test_binaries_are_found_by_architecture(version, binaries, monkeypatch):
    path = packed("oven.fmu", version, binaries[version], "aarch64-linux")
    for module in fmpy, fmpy.fmi3:
        monkeypatch.setattr(module, "platform_tuple", "x86_64-linux")
    with pytest.raises(UsageError, match=r"no binary for x86_64-linux\. It has: aarch64-linux"):
        made(path)
    for module in fmpy, fmpy.fmi3:
        monkeypatch.setattr(module, "platform_tuple", "aarch64-linux")
    assert list(respond(made(path), [[2, 1]])[1]) == [21]
