"""ONNX Runtime, compiled C and `load_policy` on the same raw observations."""

import ctypes
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import LEARNERS, ROOT
from toy_teams import Shifts
from toys import Spot, Toy, box

import trimtab
from trimtab.cli.main import main
from trimtab.export.operations import ELEMENTWISE
from trimtab.parts import Activation, Dense, LayerNorm, Residual

RNG = np.random.default_rng(0)
STRICT = ["gcc", "-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror"]
HOSTILE = "*/ #error ??/\né"


class Plant(Toy):
    """Uneven bounds, a feature far from 0, and keys that are awkward in C."""

    observation_space = spaces.Dict({HOSTILE: box(3, np.inf), "gear": spaces.Discrete(3, start=-1)})
    action_space = spaces.Box(np.float32([[0, -0.01, 5]]), np.float32([[10, 0.03, 5]]))

    def observe(self):
        return {HOSTILE: self.np_random.normal([20, 0, 0], [1, 0.1, 3]), "gear": self.t % 3 - 1}

    def pay(self, action):
        return action.sum()


class Menu(Plant):
    action_space = spaces.Discrete(40, start=2)


def nested(hidden):
    """C works in place, so some blocks start with a layer that could overwrite their input."""
    inner = Residual([LayerNorm("norm"), Dense("inner", 5)])
    outer = Residual([Activation("relu"), Dense("down", 5), inner, Dense("up", hidden[0])])
    return [Residual([Activation("tanh")]), Dense("in", hidden[0]), outer, Activation("tanh")]


def observations(count):
    """A third are ordinary, and the rest ten and a thousand times as far out."""
    spread = RNG.choice([1, 10, 1000], (count, 1)) * [1, 0.1, 3]
    return np.float32([20, 0, 0] + spread * RNG.normal(size=(count, 3))), RNG.integers(-1, 2, count)


def compiled(run, name="policy", options=()):
    assert main(["export", str(run.path), f"{name}.c", *options]) == 0
    subprocess.run(
        [*STRICT, "-shared", "-fPIC", f"{name}.c", "-o", f"{name}.so", "-lm"], check=True
    )
    library, state = ctypes.CDLL(Path(f"{name}.so").absolute()), ctypes.create_string_buffer(999)
    header = Path(f"{name}.h").read_text()
    kind = header.partition("typedef ")[2].split()[0]
    size = int(header.partition("_ACTION_SIZE ")[2].split()[0])
    getattr(library, f"{name}_reset")(state)

    def act(*numbers):
        action = (getattr(ctypes, f"c_{kind}") * size)()
        given = (ctypes.c_float * len(numbers))(*numbers)
        return None if getattr(library, f"{name}_act")(state, given, action) else list(action)

    return act


def session(run, options=()):
    assert main(["export", str(run.path), "policy.onnx", *options]) == 0
    return onnxruntime.InferenceSession("policy.onnx")


def all_three(run, count=10_000):
    policy, act, (numbers, gears) = run.policy(), compiled(run), observations(count)
    if policy.has_state:  # Impossible readings have tests of their own.
        numbers = numbers.clip(*np.float32([[0, -2, -60], [40, 2, 60]]))
    pairs = list(zip(numbers, gears, strict=True))
    ours = np.array([policy({HOSTILE: own, "gear": gear}) for own, gear in pairs])
    in_c = np.reshape([act(*own, gear) for own, gear in pairs], ours.shape)
    stack = policy.interface.stack
    history = np.maximum(np.arange(count)[:, None] + np.arange(1 - stack, 1), 0).squeeze()
    inputs = {f"observation.{HOSTILE}": numbers[history], "observation.gear": gears[history]}
    in_onnx = session(run).run(["action"], inputs)[0]
    assert (in_onnx.shape, in_onnx.dtype) == (ours.shape, ours.dtype)
    assert act(np.nan, 0, 0, 1) is act(0, 0, 0, 2) is act(0, 0, 0, 0.5) is None
    return ours, in_c, in_onnx


VARIETY = {
    "td3": {"stack": 3},
    "ddpg": {"layer_norm": True, "activation": "elu", "normalize_observations": False},
    "sac": {"activation": "silu", "hidden": [64, 64]},
    "wolpertinger": {"grid": 400, "k": 7, "action_embedding": 5, "action_layer": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*LEARNERS, "wolpertinger"])
def test_all_agree(train, algorithm):
    own = {"output_scale": 3, "hidden": [16, 9]} | VARIETY.get(algorithm, {})
    ours, *others = all_three(train(algorithm, Plant, **own))
    assert (abs(ours[:, 0, 0] - 5) > 4.99).any()
    assert len(np.unique(ours[:, 0, 1])) > 5
    for theirs in others:
        assert (abs(theirs - ours) <= 1e-5 * np.array([10, 0.04, 0])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("sac", {}), ("wolpertinger", {"grid": 400, "k": 7})]
)
def test_residual_bodies_agree(train, algorithm, settings):
    run = train(algorithm, Plant, body=nested, **settings)
    policy = trimtab.load_policy(run.path)
    for layers in [policy.actor, policy.chooser.critic.joint] if settings else [policy.actor]:
        assert list(layers[:4]) == nested([layers[1].width])
    ours, *others = all_three(run, 1_000)
    assert len(np.unique(ours[:, 0, 1])) > 5
    for theirs in others:
        assert (abs(theirs - ours) <= 1e-5 * np.array([10, 0.04, 0])).all()


@pytest.mark.slow
def test_listed_actions_agree(train):
    np.save("menu.npy", RNG.normal(size=(40, 3)))
    ours, in_c, in_onnx = all_three(train("wolpertinger", Menu, embeddings="menu.npy", k=5))
    assert len(set(ours)) > 3
    assert ours.tolist() == in_c.tolist() == in_onnx.tolist()


def test_a_narrow_range_far_from_zero_gets_doubles(train):
    narrow = type("Narrow", (Plant,), {"action_space": spaces.Box(1800, 1800.01, (1,), float)})
    ours, *others = all_three(train(env=narrow), 300)
    assert all(abs(theirs - ours).max() < 1e-7 for theirs in others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "own"),
    [("maddpg", {}), ("maddpg", {"body": nested}), ("td3", {"team.identity": True})],
)
def test_one_agent_of_a_team(train, algorithm, own, capsys):
    run, numbers = train(algorithm, Shifts, **own), np.float32(300 * RNG.normal(size=(10_000, 3)))
    assert main(["export", str(run.path), "team.onnx"]) == 2
    assert "--agent: worker_0, worker_1" in capsys.readouterr().err
    options = ["--agent", "worker_1"]
    act, policy = compiled(run, options=options), run.policy(agent="worker_1")
    ours = np.array([policy(own) for own in numbers])
    assert abs(ours - [act(*own) for own in numbers]).max() < 2e-5
    assert abs(ours - session(run, options).run(None, {"observation": numbers})[0]).max() < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("network", [{}, {"body": nested}])
def test_pictures_go_to_onnx_and_not_to_c(train, network, capsys):
    pixels = {"crop": [1, 2, 14, 21], "size": [9, 11], "grey": True}
    settings = {"encoder.strided": 1} | network
    run = train(env=Spot, pixels=pixels, privileged=["secret"], stack=2, **settings)
    camera, clock = RNG.integers(0, 256, (50, 2, 3, 16, 24), np.uint8), RNG.random((50, 2, 1), "f")
    inputs = {"observation.camera": camera, "observation.clock": clock}
    policy, in_onnx = run.policy(), session(run).run(None, inputs)[0]
    for row, action in enumerate(in_onnx):
        ours = [policy({"camera": camera[row, t], "clock": clock[row, t]}) for t in (0, 1)]
        assert abs(ours[1] - action) < 2e-5
    model = onnx.load("policy.onnx")
    assert (model.ir_version, model.opset_import[0].version) == (8, 17)
    assert main(["export", str(run.path), "policy.c"]) == 2
    assert "C cannot hold the picture observation['camera']" in capsys.readouterr().err


def test_the_header_and_what_is_refused(train, capsys, monkeypatch):
    run = train(env=Plant, action_repeat=2)
    compiled(run)
    header = Path("policy.h").read_text()
    for line in "[3] observation['gear'], a whole number from -1 to 1", "[1] within [-0.01, 0.03]":
        assert line in header
    assert "#define POLICY_ACTION_HOLD 2" in header
    symbols = subprocess.check_output(["nm", "-u", "policy.so"], text=True)
    assert "alloc" not in symbols
    for file, message in ("policy.c", "would be overwritten"), ("policy.pt", ".onnx, .c or .fmu"):
        assert main(["export", str(run.path), file]) == 2
        assert message in capsys.readouterr().err
    assert main(["export", str(run.path), "policy.c", "--force"]) == 0
    monkeypatch.setitem(ELEMENTWISE, "tanh", ("Sigmoid", ""))
    assert main(["export", str(run.path), "wrong.onnx"]) == 1
    assert not Path("wrong.onnx").exists()


def test_wrappers_are_not_exported_in_silence(train, capsys):
    compiled(train(wrappers=["gymnasium.wrappers:RecordEpisodeStatistics"]))
    assert "trained inside gymnasium.wrappers:RecordEpisodeStatistics" in capsys.readouterr().out
    assert "WRAPPERS" in Path("policy.h").read_text()


@pytest.mark.parametrize(
    "compiler", [["gcc"], ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfloat-abi=hard"]]
)
def test_the_stack_figure_is_an_upper_bound(compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    shutil.unpack_archive(ROOT / "tests" / "formats" / "runs-2.zip")
    for name, level in itertools.product(["sac", "wolpertinger", "table"], ["-O0", "-Os", "-O3"]):
        assert main(["export", name, "p.c", "--force"]) == 0
        subprocess.run([*compiler, level, "-fstack-usage", "-c", "p.c"], check=True)
        frames = dict(re.findall(r"([\w.]+)\t(\d+)", Path("p.su").read_text()))
        entries = [int(frames.pop(f"p_{entry}")) for entry in ("act", "track", "checksum")]
        used = max(entries) + sum(map(int, frames.values()))
        stated = re.search(r"at most ([\d,]+) of stack", Path("p.h").read_text())[1]
        assert used + 256 <= int(stated.replace(",", ""))  # The rest is for libm.
