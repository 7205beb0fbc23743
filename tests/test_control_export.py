"""C, ONNX and `load_policy` over whole episodes, for policies with stages."""

import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from controllers import InC, InOnnx, on_cortex_m4
from test_export_targets import PLAIN, WHOLE, by_hand, mixed
from toy_plants import PI, Tank, episode

import trimtab
from trimtab.cli.main import main
from trimtab.core.types import namespace
from trimtab.envs.masks import with_mask
from trimtab.export import export
from trimtab.policy.stages import Filters, LastAction, with_stages
from trimtab.spaces.camera import Camera
from trimtab.spaces.observations import Field
from trimtab.spaces.stage import Stage

RANGES = np.array([10, 4])
SETTINGS = {"baseline": PI, "residual": True, "memory": True, "rate_limit": [0.7, 0.1]}
GLITCH, GAP = 5, 9
"""The steps at which the second reading is 9999, and NaN."""


@dataclass(frozen=True)
class Lag(Stage):
    """Keeps arrays on both sides of the network. Two of them swap, and one moves to the right."""

    @property
    def sizes(self):
        return {"even": 2, "odd": 2, "trail": 3, "total": 1}

    @property
    def sources(self):
        return (0,) * 5

    def observe(self, state, signals):
        xp = namespace(signals)
        trail = xp.concatenate([signals[..., :1], state["trail"][..., :-1]], axis=-1)
        features = xp.concatenate([signals, state["odd"], trail], axis=-1)
        return features, {
            "even": state["odd"] + signals[..., :2] / 9,
            "odd": state["even"],
            "trail": trail,
        }

    def act(self, state, action):
        return action - 0.1 * state["total"]

    def track(self, state, applied):
        return {"total": 0.9 * state["total"] + applied}


@dataclass(frozen=True)
class Features(Stage):
    """Appends what a function makes of the signals."""

    function: object

    @property
    def sources(self):
        return (0,) * len(self.function(np, np.ones(self.signals, "f")))

    def observe(self, state, signals):
        xp = namespace(signals)
        return xp.concatenate([signals, self.function(xp, signals)], axis=-1), {}


def everything(xp, x):
    y, rows = xp.tile(xp.clip(x, -3, 3), 3)[..., :6], {"axis": -1, "keepdims": True}
    table, is_high = y.reshape((*x.shape[:-1], 2, 3)), y > 0.2
    parts = [
        xp.sign(y) * xp.sqrt(abs(y)) + xp.exp(-(y**2)) - xp.log(1 + y**4) + (4 + y) ** -2,
        xp.floor(y) + xp.round(2 * y) + xp.ceil(y) + xp.sin(y) * xp.cos(y) + (4 + y) ** 0.3,
        xp.where(is_high, y < 1, (y != 0) ^ ~xp.isfinite(y)) | (y <= -1),
        xp.maximum(y, y[..., ::-1]) + xp.cumsum(y, axis=-1) + y[..., np.array([4, 0, 1, 1, 5, 2])],
        table.sum(-2) + table.min(-2) + table.argmax(-2) + xp.cumsum(table, axis=-2)[..., 1, :],
        table.max(-1) + table.argmin(-1) + table.mean(-1) + xp.roll(x[..., :2], 1, axis=-1),
        xp.any(is_high, **rows),
        xp.all(is_high, **rows) + is_high.sum(**rows),
        xp.tanh(y @ np.arange(12, dtype="f").reshape(6, 2) / 30),
    ]
    return xp.concatenate([part.astype("f") / 9 for part in parts], axis=-1)


INTERFACES = {
    "plain": PLAIN,
    "whole": with_stages(PLAIN, WHOLE),
    "stack": replace(PLAIN, stack=3),
    "deep stack": replace(PLAIN, stack=1_000),
    "stack and memory": with_stages(replace(PLAIN, stack=4), [LastAction(), Filters(True)]),
    "mixed with memory": with_stages(mixed(-1.0), [LastAction(), Filters(True)]),
    "own stage": with_stages(PLAIN, [LastAction(), Lag()]),
    "every operation": with_stages(PLAIN, [LastAction(), Features(everything)]),
}


SLOW = {"deep stack": pytest.mark.slow}


@pytest.mark.parametrize("name", [pytest.param(k, marks=SLOW.get(k, ())) for k in INTERFACES])
def test_all_agree_over_an_episode_with_a_glitch_and_a_gap(name):
    policy, rng = by_hand(INTERFACES[name]), np.random.default_rng(0)
    for file in "policy.c", "policy.onnx":
        export(policy, Path(file), overwrite=False)
    in_c, in_onnx, actions = InC(), InOnnx(policy), []
    readings = np.float32(rng.uniform(-1, 1, (20, 2)))
    readings[[2, GLITCH, GAP], 1] = 3, 9999, np.nan
    for step, reading in enumerate(readings):
        baseline = [np.float32(rng.uniform(3, 7, 1))] * policy.is_residual
        theirs = in_c(reading, *baseline), in_onnx(reading, *baseline)
        flags = [flag[0] for flag in in_onnx.flags]
        if step == GAP:
            assert theirs[0] is None
            assert flags == ([] if name == "plain" else [2, 2])
            assert np.isfinite(theirs[1]).all() == bool(flags)
            assert "last" not in policy.chain.sizes or (theirs[1] == actions[-1]).all()
            continue
        ours = policy(reading, baseline_action=baseline[0] if baseline else None)
        ours, actions = policy.interface.bounds.flat(ours), [*actions, theirs[1]]
        assert abs(theirs[0] - ours).max() < 1e-4
        # A window that begins with the glitch has no earlier reading to hold in its place.
        assert abs(theirs[1] - ours).max() < 1e-4 or step == GLITCH + in_onnx.depth - 1
        wanted = [2 * (step in (2, GLITCH)), 2 * (step == GLITCH and policy.has_state)]
        assert [in_c.state["outside"], in_c.state["rejected"]] == wanted
        assert flags == wanted * (name != "plain")
        assert [policy.outside, policy.rejected] == wanted
    assert np.ptp(actions, axis=0).max() > 0.1


def test_a_baseline_that_is_not_finite_changes_nothing():
    policy = by_hand(INTERFACES["whole"])
    for file in "policy.c", "policy.onnx":
        export(policy, Path(file), overwrite=False)
    in_onnx = InOnnx(policy)
    assert InC()([0, 0], [np.inf]) is None
    first = in_onnx([0, 0], [np.nan])
    assert [flag[0] for flag in in_onnx.flags] == [3, 3]
    assert first == pytest.approx(policy(np.zeros(2), baseline_action=[5]), abs=1e-4)


@pytest.mark.parametrize("mask", [[0, 0, 0], [0, 2, 0], [1, 0.5, 0]])
def test_exports_obey_a_mask_and_refuse_one_that_is_unusable(mask):
    interface = with_stages(with_mask(mixed(-1.0), is_beside=True), [LastAction()])
    export(policy := by_hand(interface), Path("policy.c"), overwrite=False)
    export(policy, Path("policy.onnx"), overwrite=False)
    in_c, in_onnx = InC(), InOnnx(policy)
    assert in_onnx.names == ["observation", "action_mask", "state"]
    for gear, only in enumerate(np.eye(3), -1):
        assert in_c([0, 0, *only])[0] == in_onnx([0, 0], only)[0] == gear
    assert in_onnx([np.nan, 0], [1, 0, 0])[0] == -1  # The last action would be forbidden.
    assert in_c([0, 0, *mask]) is None
    assert np.isfinite(in_onnx([0, 0], mask)).all()
    assert [flag[0] for flag in in_onnx.flags] == [3, 3]


@pytest.mark.parametrize("name", ["whole", "mixed with memory"])
def test_a_nan_action_leaves_the_state_of_the_c_untouched(name):
    policy = by_hand(INTERFACES[name])
    policy.weights["out.bias"][0] = 0.125
    export(policy, source := Path("policy.c"), overwrite=False)
    source.write_text(re.sub(r"(out_bias\w+\[\d+\] = {\s+)0.125f", r"\1NAN", source.read_text()))
    assert InC()([0.5, 0.5], *[[5]] * policy.is_residual) is None


@pytest.mark.parametrize("file", ["policy.c", "policy.onnx"])
def test_an_unknown_operation_is_named(file):
    policy = by_hand(with_stages(PLAIN, [Features(lambda xp, x: xp.sort(x))]))
    with pytest.raises(trimtab.UsageError, match="'sort'"):
        export(policy, Path(file), overwrite=False)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("stages", [[], [LastAction(), Filters(True)]], ids=["stack", "memory"])
def test_pictures_agree_over_an_episode(stages):
    camera = Camera((12, 10, 3), 0, (0, 1), (1, 0, 10, 10), (8, 7), False)
    fields = Field(("x",), (2,)), Field(("eye",), camera.shape, camera=camera)
    policy = by_hand(with_stages(replace(PLAIN, fields=fields, stack=2), stages))
    export(policy, Path("policy.onnx"), overwrite=False)
    session, rng = onnxruntime.InferenceSession("policy.onnx"), np.random.default_rng(0)
    seen = {"x": rng.random((6, 2), "f"), "eye": rng.random((6, *camera.shape), "f")}
    seen["x"][2, 0], seen["eye"][5, 3, 3, 1] = 9999, np.inf
    state = [np.zeros((1, sum(policy.chain.sizes.values())), "f")]
    for step in range(6):
        at = step if stages else [max(step - 1, 0), step]
        inputs = {f"observation.{key}": x[None, at] for key, x in seen.items()}
        inputs |= {"state": state[0]} if stages else {}
        action, *state, _, rejected = session.run(None, inputs)
        assert rejected == {2: 1, 5: 3}.get(step, 0)
        if step < 5:
            ours = policy({key: x[step] for key, x in seen.items()})
            assert abs(action - ours) < 1e-4 or (step == 3 and not stages)
    assert np.isfinite(action)
    assert not stages or (state[0] == inputs["state"]).all()


def exported(run):
    for file in "policy.c", "policy.onnx":
        assert main(["export", str(run.path), file]) == 0
    return run.policy()


def test_the_c_of_a_trained_policy_agrees_and_knows_its_range(train):
    policy = exported(train(env=Tank, **SETTINGS))
    header, in_c, baseline = Path("policy.h").read_text(), InC(), PI()
    # All get the same readings, since a loop that oscillates would amplify any rounding.
    seen, ours, _ = episode(Tank(length=80), policy, 0)
    for controller in in_c, InOnnx(policy):
        baseline.reset()
        assert (abs(ours - [controller(x, baseline(x)) for x in seen]) <= 1e-5 * RANGES).all()
    assert "[0] inflow (l/s), within [0, 10], moving by at most 0.7" in header
    low, high = map(
        float, re.search(r"\[1\] target \(m\), trained on (.+) to (.+)", header).groups()
    )
    assert 3 <= low < high <= 6
    for share, outside in (-0.3, 2), (-0.2, 0), (1.2, 0), (1.3, 2):
        in_c.reset()
        assert in_c([1, low + share * (high - low)], [1, 1]) is not None
        assert in_c.state["outside"] == outside
    assert in_c([3e38, 4], [1, 1]) is not None
    assert in_c.state["outside"] == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs QEMU")
def test_it_runs_on_a_cortex_m4(train):
    policy = exported(train("auto", Tank, hidden=[64, 64], **SETTINGS))
    seen = np.vstack([episode(Tank(), policy, 0)[0], [1, 50]])
    baseline = PI()
    for each in policy, baseline:
        each.reset()
    ours, steps = [policy(x) for x in seen], [[*x.tolist(), *baseline(x)] for x in seen]
    table = str(steps).replace("[", "{").replace("]", "}")
    Path("steps.h").write_text(f"static const float steps[][4] = {table};")
    words = on_cortex_m4()
    assert words[-1] == 0
    words = words[:-1]
    actions, (status, outside) = words.reshape(-1, 4)[:, :2], words.reshape(-1, 4).T[2:]
    assert (abs(actions.view(np.float32) - ours) <= 1e-5 * RANGES).all()
    assert (status.any(), outside[-1]) == (False, 2)
