"""The Unity bridge against the real mlagents-envs, under the Python that UNITY_PYTHON names."""

import os
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import EXAMPLES, ROOT, metrics, wait_until
from test_teams import group_replay

import trimtab
from trimtab.envs.multi_agent import unity_player
from trimtab.envs.multi_agent.unity import Unity


@pytest.fixture
def unity(train):
    python = os.environ.get("UNITY_PYTHON") or pytest.skip("UNITY_PYTHON is not set")
    scripted = Path("python").absolute()
    command = shlex.join([python, str(ROOT / "tests" / "scripted_unity.py")])
    scripted.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    scripted.chmod(0o755)

    Path("Aim.x86_64").touch()

    def run(scene, algorithm="td3", **settings):
        Path(f"{scene}.x86_64").touch()
        return train(algorithm, "unity", unity={"python": scripted, "player": scene}, **settings)

    return run


@pytest.mark.slow
def test_a_policy_learns_through_the_bridge(unity):
    own = {"unity.worker_id": 7, "unity.time_scale": 3, "unity.no_graphics": True}
    run = unity("Aim", steps=600, learning_rate=0.01, discount=0.5, **own)
    assert run.evaluate(5).mean > -0.05  # Doing nothing gives -0.42.
    assert run.policy(agent="Toy-team0_2")([0.8]) == pytest.approx(0.4, abs=0.1)
    launches = set(Path("launches.txt").read_text().splitlines())
    assert launches == {"-nographics -batchmode --mlagents-port 5013 True"}  # 7 is taken.
    rows = group_replay(run, 0)
    assert rows["position"][:10, 0].tolist() == [0, 1, 2, 3, 4] * 2
    assert (rows["truncated"] == (rows["position"] == 4)).all()
    assert not rows["terminated"].any()
    expected = -((rows["action"] - rows["observation"] / 2)[..., 0] ** 2)
    np.testing.assert_allclose(rows["reward"], expected, atol=1e-6)


@pytest.mark.slow
def test_agents_that_decide_at_different_times(unity):
    run = unity("Staggered", n_step=3)
    rows = group_replay(run, 0)
    real = rows["position"] >= 0
    columns = ("observation", "next_observation", "terminated", "truncated", "position")
    table = np.column_stack([rows[name][real] for name in columns])
    assert set(map(tuple, table)) == {
        (1, 0, 1, 2, 0, 0, 0),
        (1, 2, 1, 4, 1, 0, 1),  # The id is in both batches here.
        (1, 0.5, 1, 6, 0, 0, 0),
        (1, 6, 1, 8, 0, 0, 1),
        (1, 8, 1, 10, 0, 1, 2),  # The team's episode is over.
        (2, 1, 2, 4, 0, 0, 0),
        (2, 4, 2, 7, 0, 0, 1),
        (2, 7, 2, 9, 0, 1, 2),
    }
    paid = rows["reward"][real] - 1000 * table[:, 0]
    np.testing.assert_allclose(paid, rows["action"][real][:, 0], atol=1e-3)
    last = metrics(run.path)[-1]
    assert last["return.Toy-team0_0"] == pytest.approx(2000, abs=2)  # Its first life only.
    assert last["return.Toy-team0_1"] == pytest.approx(6000, abs=3)
    with pytest.raises(trimtab.UsageError, match="decide at different times"):
        unity("Staggered", "maddpg", envs=1, out="joint")


@pytest.mark.slow
def test_cameras_in_a_build_and_the_editor_with_ppo(unity):
    rows = group_replay(unity("Camera", stack=2), 0)
    red = np.round(200 * abs(rows["observation"][..., 1]))
    assert (rows["pictures"][:, :, 0, 0, :3] == np.dstack([red, 7 + 0 * red, 9 + 0 * red])).all()
    Path("launches.txt").unlink()
    assert unity(None, "ppo", out="editor", eval_every=50).record["status"] == "finished"
    assert len(Path("launches.txt").read_text().splitlines()) == 1


@pytest.mark.slow
def test_a_player_that_dies_leaves_a_run_that_continues(unity):
    with pytest.raises(
        trimtab.RunError, match=r"(?s)player failed or was closed.*saved at step 100"
    ):
        unity("Dying")
    assert trimtab.resume("run", unity={"player": "Aim"}, quiet=True).record["steps"] == 200


def test_an_old_build_is_named(unity):
    with pytest.raises(trimtab.UsageError, match=r"before ML-Agents 1\.0"):
        unity("Old")


def test_the_example(unity):
    assert unity("Aim", config=EXAMPLES / "unity.toml").record["steps"] == 200


@pytest.mark.parametrize(
    ("python", "message"),
    [
        (None, "unity.python should be"),
        ("absent", "no program absent"),
        (sys.executable, "cannot import"),
    ],
)
def test_a_missing_interpreter(train, python, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(env="unity", unity={"python": python})


def test_a_missing_player(train):
    with pytest.raises(trimtab.UsageError, match="builds/Typo, which does not exist"):
        train(env="unity", unity={"python": sys.executable, "player": "builds/Typo"})


def test_the_real_server_listens_on_loopback_only():
    python = os.environ.get("UNITY_PYTHON") or pytest.skip("UNITY_PYTHON is not set")
    with subprocess.Popen([python, unity_player.__file__], stdin=subprocess.PIPE) as process:
        unity_player.dump(asdict(Unity()) | {"seed": 0}, process.stdin)
        process.stdin.flush()

        def addresses():
            found = psutil.Process(process.pid).net_connections()
            return [each.laddr.ip for each in found if each.status == psutil.CONN_LISTEN]

        try:
            wait_until(addresses, 60)
            assert set(addresses()) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        finally:
            process.kill()
