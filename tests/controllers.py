"""Runs the policy.c and policy.onnx of the working folder, one step at a time."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
from helpers import ROOT
from test_export import STRICT

DTYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}


def on_cortex_m4():
    """Return the words that the board prints for the steps in steps.h."""
    build = "arm-none-eabi-gcc -mcpu=cortex-m4 -mfloat-abi=hard -O2 -Wall -Werror -nostartfiles -I."
    build += " -Wl,--section-start=.vectors=0,--entry=start -o board policy.c policy_check.c"
    subprocess.run([*build.split(), ROOT / "tests/cortex_m4/board.c", "-lm"], check=True)
    qemu = "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting -kernel board"
    done = subprocess.run(qemu.split(), capture_output=True, text=True, timeout=60, check=True)
    return np.uint32([int(word, 16) for word in re.findall(r"\b[0-9a-f]{8}\b", done.stderr)])


class InC:
    """Builds the exported C, and lays its state out as the header declares it."""

    def __init__(self):
        checks = ["-fsanitize=undefined", "-fno-sanitize-recover"]
        build = [*STRICT, *checks, "-shared", "-fPIC", "policy.c", "-o", "p.so", "-lm"]
        subprocess.run(build, check=True)
        self.library, header = ctypes.CDLL(Path("p.so").absolute()), Path("policy.h").read_text()
        members = re.findall(r"^    (float|int) (\w+)(?:\[(\d+)\])?;", header, re.MULTILINE)
        self.state = np.ones((), [(k, f"{t[0]}4", (int(n),) if n else ()) for t, k, n in members])
        assert f"{self.state.nbytes:,} of state" in header
        self.size = int(re.search(r"_ACTION_SIZE (\d+)", header)[1])
        self.reset()

    def reset(self):
        self.library.policy_reset(self.state.ctypes)
        assert not any(self.state.tobytes())

    def track(self, *given):
        arrays, before = list(map(np.float32, given)), self.state.copy()
        refused = self.library.policy_track(self.state.ctypes, *(each.ctypes for each in arrays))
        assert not refused or self.state == before
        return not refused

    def __call__(self, *given):
        arrays, before = [*map(np.float32, given), np.full(self.size, 77, "f")], self.state.copy()
        if not self.library.policy_act(self.state.ctypes, *(each.ctypes for each in arrays)):
            return arrays[-1]
        assert (arrays[-1] == 77).all()
        assert self.state == before
        return None


class InOnnx:
    """Runs the model on two rows, of which the second always gets a sound reading."""

    def __init__(self, policy):
        self.session, self.depth = onnxruntime.InferenceSession("policy.onnx"), 0
        self.names = [each.name for each in self.session.get_inputs() if each.name != "applied"]
        if "state" not in self.names and policy.interface.stack > 1:
            self.depth = policy.interface.stack
        self.past, self.state = [], np.zeros((2, sum(policy.chain.sizes.values())), "f")

    def __call__(self, *given, applied=None):
        """Take the model's inputs in order, for one step and without the state."""
        past = [*self.past, given]
        if self.depth:
            given = zip(*([past[0]] * self.depth + past)[-self.depth :], strict=True)
        pairs = zip(given, self.session.get_inputs(), strict=False)
        rows = [np.array([x, np.nan_to_num(x)], DTYPES[to.type]) for x, to in pairs]
        inputs = dict(zip(self.names, [*rows, self.state], strict=False))
        if applied is not None:  # The second row is left to the policy.
            inputs["applied"] = np.float32([applied, np.nan * np.float32(applied)])
            rows.append(inputs["applied"][0])
        names = [each.name for each in self.session.get_outputs()]
        found = dict(zip(names, self.session.run(None, inputs), strict=True))
        self.flags = [found.pop(name) for name in ("outside", "rejected") if name in found]
        state = found.pop("next_state", self.state)
        if all(np.isfinite(x).all() for x in rows):
            self.past = past
        else:
            assert (state[0] == self.state[0]).all()
            assert not (self.flags and self.flags[1][1])
            assert "state" not in inputs or (state[1] != self.state[1]).any()
        self.state = state
        return np.hstack([x[0] for x in found.values()])
