"""C, ONNX and `load_policy` over whole episodes, for policies that keep a state."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT
from test_export import STRICT
from toy_plants import PI, Tank, episode

from trimtab.cli.main import main

RANGES = np.array([10, 4])
WHOLE = {"baseline": PI, "residual": True, "memory": True, "rate_limit": [0.7, 0.1]}


class State(ctypes.Structure):
    _fields_ = (("room", ctypes.c_int * 200),)


class InC:
    def __init__(self, is_residual):
        subprocess.run([*STRICT, "-shared", "-fPIC", "policy.c", "-o", "p.so", "-lm"], check=True)
        self.library, self.state = ctypes.CDLL(Path("p.so").absolute()), ctypes.byref(State())
        self.baseline = PI() if is_residual else None
        size = re.search(r"([\d,]+) of state", Path("policy.h").read_text())[1]
        self.outside = lambda: self.state._obj.room[int(size) // 4 - 1]

    def reset(self):
        self.library.policy_reset(self.state)
        if self.baseline:
            self.baseline.reset()

    def __call__(self, observation):
        given = [observation, *([self.baseline(observation)] if self.baseline else []), [0, 0]]
        arrays = [(ctypes.c_float * 2)(*each) for each in given]
        return None if self.library.policy_act(self.state, *arrays) else list(arrays[-1])


class InOnnx:
    def __init__(self, is_residual):
        self.session = onnxruntime.InferenceSession("policy.onnx")
        self.baseline = PI() if is_residual else None

    def reset(self):
        self.state = np.zeros((1, self.session.get_inputs()[-1].shape[1]), np.float32)
        if self.baseline:
            self.baseline.reset()

    def __call__(self, observation):
        inputs = {"observation": observation[None], "state": self.state}
        inputs |= {"baseline": np.float32([self.baseline(observation)])} if self.baseline else {}
        action, self.state = self.session.run(["action", "next_state"], inputs)
        return action[0]


def exported(run):
    for file in "policy.c", "policy.onnx":
        assert main(["export", str(run.path), file]) == 0
    return run.policy()


@pytest.mark.parametrize("settings", [WHOLE, {"memory": True}, {"smoothness": 1}])
def test_all_agree_over_whole_episodes(train, settings):
    policy = exported(train("sac", Tank, **settings))
    for controller in InC(policy.is_residual), InOnnx(policy.is_residual):
        for seed in range(3):
            # All get the same readings, since a loop that oscillates would amplify any rounding.
            seen, ours, _ = episode(Tank(length=80), policy, seed)
            controller.reset()
            theirs = np.array([controller(observation) for observation in seen])
            assert (np.ptp(ours, axis=0) > 1e-3).all()
            assert (abs(ours - theirs) <= 1e-5 * RANGES).all()


def test_the_c_knows_its_range(train):
    exported(train(env=Tank, **WHOLE))
    header, controller = Path("policy.h").read_text(), InC(True)
    assert "[0] inflow (l/s), within [0, 10], moving by at most 0.7" in header
    low, high = map(
        float, re.search(r"\[1\] target \(m\), trained on (.+) to (.+)", header).groups()
    )
    assert 3 <= low < high <= 6
    for share, outside in (-0.3, 2), (-0.2, 0), (1.2, 0), (1.3, 2):
        controller.reset()
        assert controller([1, low + share * (high - low)])
        assert controller.outside() == outside
    assert controller([3e38, 4])
    assert controller.outside() == 1
    assert controller([np.nan, 4]) is None


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs QEMU")
def test_it_runs_on_a_cortex_m4(train):
    policy = exported(train("auto", Tank, hidden=[64, 64], **WHOLE))
    seen = np.vstack([episode(Tank(), policy, 0)[0], [1, 50]])
    baseline = PI()
    for each in policy, baseline:
        each.reset()
    ours, steps = [policy(x) for x in seen], [[*x.tolist(), *baseline(x)] for x in seen]
    table = str(steps).replace("[", "{").replace("]", "}")
    Path("steps.h").write_text(f"static const float steps[][4] = {table};")
    build = "arm-none-eabi-gcc -mcpu=cortex-m4 -mfloat-abi=hard -O2 -Wall -Werror -nostartfiles -I."
    build += " -Wl,--section-start=.vectors=0,--entry=start -o board policy.c"
    subprocess.run([*build.split(), ROOT / "tests/cortex_m4/board.c", "-lm"], check=True)
    qemu = "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting -kernel board"
    done = subprocess.run(qemu.split(), capture_output=True, text=True, timeout=60, check=True)
    words = np.uint32([int(word, 16) for word in re.findall(r"\b[0-9a-f]{8}\b", done.stderr)])
    actions, (status, outside) = words.reshape(-1, 4)[:, :2], words.reshape(-1, 4).T[2:]
    assert (abs(actions.view(np.float32) - ours) <= 1e-5 * RANGES).all()
    assert (status.any(), outside[-1]) == (False, 2)
