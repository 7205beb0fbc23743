"""What comes with an export: its period and limits, its test vectors, and tracking."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from controllers import InC, InOnnx, on_cortex_m4
from test_export import STRICT
from test_export_fmu import ABOUT, CLOSE, READINGS
from test_export_targets import INTERFACES, by_hand, mixed, policy_for

import trimtab
from trimtab.export import export, trials
from trimtab.export.onnx_model import OnnxOptions
from trimtab.policy.stages import LastAction, with_stages


def exported(policy, *files, **options):
    for file in files:
        export(policy, Path(file), True, options=OnnxOptions(**options))
    return policy


def checked(*flags):
    build = [*STRICT, "-O0", *flags, "-DPOLICY_CHECK_MAIN", "policy.c", "policy_check.c", "-lm"]
    subprocess.run(build, check=True)
    done = subprocess.run("./a.out", capture_output=True, text=True)
    assert bool(done.returncode) == ("FAILED" in done.stdout)
    return done.stdout


def test_period_and_limits_are_stated_or_said_to_be_unknown():
    exported(by_hand(INTERFACES["plain"], **ABOUT), "known.c", "known.onnx")
    exported(by_hand(INTERFACES["plain"]), "bare.c", "bare.onnx")
    known, bare = (Path(f"{name}.h").read_text() for name in ("known", "bare"))
    assert "#define KNOWN_PERIOD 0.1 " in known
    assert "keep level (m) < 0.9" in known
    assert "period is UNKNOWN" in bare
    assert "BARE_PERIOD" not in bare
    for name, period, limits in ("known", "0.1", ABOUT["limits"]), ("bare", "unknown", []):
        stated = {each.key: each.value for each in onnx.load(f"{name}.onnx").metadata_props}
        assert (stated["period"], json.loads(stated["limits"])) == (period, limits)


@pytest.mark.parametrize("name", ["narrow", "far choices", "far reading", "wolpertinger", "table"])
def test_a_sound_build_passes_its_check(name):
    exported(policy_for(name), "policy.c")
    assert re.fullmatch(r"All \d\d vectors agree.\n", checked())


def test_the_check_catches_a_wrong_weight_routine_or_state():
    policy = by_hand(INTERFACES["residual"], **ABOUT)
    policy.weights["in.weight"][0, 0] = 0.125
    exported(policy, "policy.c")
    source = Path("policy.c").read_text()
    for old, new, verdict in [
        ("    0.125f", "    0.12500001f", "the weights have changed"),
        ("tanhf(", "sinf(", "vector"),
        ("state->last[0] = ", "state->last[0] = 0.1f + ", "vector"),
        ("if (!(fabsf(observation[i]) < INFINITY)) return 1;", "(void)i;", "vector"),
    ]:
        assert old in source
        Path("policy.c").write_text(source.replace(old, new))
        assert f"FAILED: {verdict}" in checked()


def test_no_vector_lies_on_a_tie():
    policy = by_hand(INTERFACES["choices alone"])
    assert trials.play(policy, 8, tracks=False).is_clear.all()
    weight = policy.weights["out.weight"]
    weight[:, 1] = weight[:, 0]
    policy.weights["out.bias"][:] = 0
    played = trials.play(policy, 8, tracks=False)
    assert set(played.action.ravel()) == {1, 3}
    assert set(played.action[played.is_clear].ravel()) == {3}


def test_the_check_stays_out_of_a_program_and_spares_a_file_of_the_user():
    Path("policy_check.c").write_text(own := "int main(void) { return 0; }\n")
    with pytest.raises(trimtab.UsageError, match=r"policy_check\.c exists"):
        export(policy := by_hand(INTERFACES["plain"]), Path("policy.c"), overwrite=False)
    assert [each.read_text() for each in Path().iterdir()] == [own]
    Path("policy_check.c").rename("firmware.c")
    exported(policy, "policy.c", "other.c")
    subprocess.run(["cc", *Path().glob("*.c"), "-lm"], check=True)


@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs QEMU")
def test_the_check_passes_on_a_cortex_m4():
    exported(by_hand(INTERFACES["residual"], **ABOUT), "policy.c")
    Path("steps.h").write_text("static const float steps[][3] = {{0, 0, 5}};")
    assert on_cortex_m4()[-1] == 0


def test_the_onnx_checker_passes_its_model_and_fails_another(monkeypatch, capsys):
    policy = exported(by_hand(INTERFACES["residual"], **ABOUT), "there/policy.onnx")
    policy.weights["in.weight"][0, 0] += 0.01
    exported(policy, "other.onnx")
    monkeypatch.setattr(sys, "argv", ["check"])
    runpy.run_path("there/policy_check.py", run_name="__main__")
    assert capsys.readouterr().out == "All 64 vectors agree.\n"
    assert not re.search("import.*trimtab|trimtab.*import", Path("other_check.py").read_text())
    sys.argv.append("other.onnx")
    with pytest.raises(SystemExit, match="FAILED: action"):
        runpy.run_path("there/policy_check.py", run_name="__main__")


@pytest.mark.parametrize("name", ["plain", "residual"])
def test_all_track_an_operator_and_a_limiter_alike(name):
    policy = by_hand(INTERFACES[name], **ABOUT)
    exported(policy, "policy.c", "policy.onnx")
    in_c, in_onnx, flagged = InC(), InOnnx(policy), set()
    baseline = [[5]] * policy.is_residual
    named = {"baseline_action": [5]} if baseline else {}
    for step, x in enumerate(READINGS):
        if step not in range(5, 10):
            ours = policy(x, **named)
            assert abs(np.array([in_c(x, *baseline), in_onnx(x, *baseline)]) - ours).max() < CLOSE
            assert step != 10 or ours == pytest.approx(8.42)
        if step in range(5, 10) or step == 20:
            policy.track(x, [8.5], **named)
            assert in_c.track(x, *baseline, [8.5])
            in_onnx(x, *baseline, applied=[8.5])
        assert policy.outside == in_c.state["outside"] == in_onnx.flags[0][0]
        flagged.add(policy.outside)
    assert flagged == {0, 1}
    assert not in_c.track([0, np.nan], *baseline, [8.5])
    assert not in_c.track([0, 0], *baseline, [np.inf])
    in_onnx([0, 0], *baseline, applied=[np.inf])
    assert in_onnx.flags[1][0] == 3 + len(baseline)


def test_a_discrete_action_is_tracked_only_if_it_is_an_option():
    policy = exported(by_hand(with_stages(mixed(-1.0), [LastAction()])), "policy.c")
    in_c = InC()
    assert not any(in_c.track([0, 0], [gear, 5]) for gear in (2, 0.5))
    assert in_c.track([0, 0], [1, 7.5])
    assert in_c.state["last"].tolist() == [0.5, 0, 0, 1]
    policy.track([0, 0], {"gear": 1, "valve": [7.5]})
    ours = policy.interface.bounds.flat(policy([0.5, 0]))
    assert in_c([0.5, 0]) == pytest.approx(ours, abs=CLOSE)


def test_programs_that_know_nothing_of_tracking_keep_working(capfd):
    policy, given = by_hand(INTERFACES["residual"]), {"observation": np.float32([[0, 0.5]])}
    wanted = policy([0, 0.5], baseline_action=[5])
    for applied, last in ("optional", "applied"), ("none", "state"), ("required", "applied"):
        exported(policy, "policy.onnx", applied=applied)
        session = onnxruntime.InferenceSession("policy.onnx")
        state = np.zeros((1, session.get_inputs()[2].shape[1]), "f")
        inputs = given | {"baseline": np.float32([[5]]), "state": state}
        inputs |= {"applied": np.float32([[np.nan]])} if applied == "required" else {}
        assert abs(session.run(["action"], inputs)[0] - wanted) < CLOSE
        assert session.get_inputs()[-1].name == last
        kinds = {node.op_type for node in onnx.load("policy.onnx").graph.node}
        assert ("OptionalHasElement" in kinds) == (applied == "optional")
    assert capfd.readouterr().err == ""


def test_a_plain_model_has_flags_only_on_request():
    policy, given = by_hand(INTERFACES["plain"]), {"observation": np.float32([[0, 0], [0, 3]])}
    assert "--flags" in export(policy, Path("policy.onnx"), overwrite=False)[1]
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, given)
    exported(policy, "policy.onnx", flags=True)
    same, outside, _ = onnxruntime.InferenceSession("policy.onnx").run(None, given)
    assert (same.tolist(), outside.tolist()) == (action.tolist(), [0, 2])
