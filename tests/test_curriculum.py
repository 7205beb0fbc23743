"""Curricula, and callbacks that read and change a run."""

import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import COMMAND, assert_same_agent, flags, learning_metrics, metrics, replay
from toy_teams import Shifts
from toys import DeviceToy, Toy, box

import trimtab
from trimtab.cli.main import main


class Slope(Toy):
    """It shows its grade, which is what each of its 7 steps costs."""

    def __init__(self, grade=9, wide=False):
        super().__init__(length=7)
        self.grade, self.observation_space = grade, box(2 + wide, np.inf)

    def observe(self):
        return np.resize(
            np.float32([self.grade, self.np_random.normal()]), self.observation_space.shape
        )

    def pay(self, action):
        if self.grade == 2 and self.total == 30 and os.environ.get("KILL"):
            psutil.Process().kill()
        return -float(self.grade)


class PaidShifts(Shifts):
    def __init__(self, wage=0):
        self.wage = wage

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, dict.fromkeys(rewards, self.wage), *rest


def grades(run):
    return replay(run.path)["observation"][:, 0, 0]


def test_stages_follow_the_steps_and_evaluation_stays_on_the_last(train):
    run = train(env=Slope, curriculum={"grade": [1, 2, 3]}, log_every=50, eval_every=50)
    # The stages begin at steps 50 and 100, and hold from the next episode on.
    assert grades(run).tolist() == [1] * 56 + [2] * 49 + [3] * 95
    rows = metrics(run.path)
    assert [(row["stage"], row["eval_return"]) for row in rows] == [
        (n, -21) for n in (1, 2, 3, 3, 3)
    ]
    assert run.evaluate(1).mean == -21


def test_a_stage_ends_when_its_own_return_is_reached(train):
    run = train(env=Slope, curriculum={"grade": [1, 2, 3, 4]}, promote_at=-15, eval_every=50)
    rows = metrics(run.path)
    assert [row["stage_return"] for row in rows] == [-7, -14, -21, -21, -21]
    assert {row["eval_return"] for row in rows} == {-28}
    assert set(grades(run)[56:]) == {3}


@pytest.mark.slow
@pytest.mark.parametrize("own", [{}, {"promote_at": -7, "eval_every": 40}])
def test_a_killed_curriculum_continues_bit_for_bit(own):
    words = ["train", "td3", f"{__file__}:Slope", "--curriculum", "grade=1,2,3"]
    words += [*flags(steps=400, log_every=20, checkpoint_every=20, **own), "--quiet"]
    words = [word.replace("_", "-") if word.startswith("--") else word for word in words]
    killed = subprocess.run([*COMMAND, *words, "--out", "cut"], env=os.environ | {"KILL": "1"})
    assert killed.returncode
    assert trimtab.Run("cut").record["status"] == "killed"
    assert 0 < trimtab.Run("cut").record["steps"] < 400
    assert main(["resume", "cut", "--quiet"]) == 0
    assert main([*words, "--out", "whole"]) == 0
    assert_same_agent(Path("cut"), Path("whole"))
    assert learning_metrics(Path("cut")) == learning_metrics(Path("whole"))


@pytest.mark.slow
def test_a_curriculum_in_workers_with_memory_continues_exactly(train):
    own = {"env": f"{__file__}:Slope", "curriculum": {"grade": [1, 2, 3]}, "log_every": 20}
    own |= {"envs": 2, "horizon": 200, "memory": True}
    whole, half = train(out="whole", **own), train(out="half", steps=104, workers=2, **own)
    trimtab.resume(half.path, steps=200, quiet=True)
    assert set(grades(whole)) == {1, 2, 3}
    assert_same_agent(whole.path, half.path)


@pytest.mark.slow
def test_a_team_has_a_curriculum(train):
    rows = metrics(train(env=PaidShifts, curriculum={"wage": [0, 1]}, log_every=50).path)
    returns = [row["return"] for row in rows if "return" in row]
    assert returns[0] == 0 < returns[-1] == rows[-1]["eval_return"]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"curriculum": {"grade": 1}}, "equally many values"),
        ({"curriculum": {"grade": [1, 2]}, "env_kwargs": {"grade": 5}}, "ends on grade=2"),
        ({"curriculum": {"slant": [1, 2]}}, "slant"),
        ({"curriculum": {"wide": [True, False]}}, "the environment with {'wide': True}"),
        ({"promote_at": 1}, "needs a curriculum"),
        ({"curriculum": {"nan_below": [-1, 0]}, "env": DeviceToy}, "run in Python"),
    ],
)
def test_a_curriculum_that_cannot_work_leaves_no_folder(train, own, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(**{"env": Slope} | own)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_stop_promotes_nothing_and_a_stuck_run_can_be_helped(train):
    own = {"env": f"{__file__}:Slope", "curriculum": {"grade": [1, 2, 3]}, "eval_every": 100}
    run = train(steps=150, promote_at=0, **own)
    assert "never reached its last stage" in (run.path / "log.txt").read_text()
    trimtab.resume(run.path, steps=180, promote_at=-99, quiet=True)
    trimtab.resume(run.path, steps=250, quiet=True)
    assert grades(run).tolist() == [1] * 203 + [2] * 45


def test_a_mistyped_change_does_not_stay_with_the_run(train):
    with pytest.raises((trimtab.UsageError, trimtab.RunError), match="grad"):
        train(env=Slope, callback=lambda event: event.step > 60 and event.set_env(grad=1))
    assert_same_agent(train(env=Slope).path, train(env=Slope, out="whole").path)


def test_a_callback_reads_logs_and_changes_and_that_survives_a_stop(train):
    seen = {}

    def act(event):
        if event.kind == "episode":
            event.log(at=event.step)
        if event.kind == "evaluation":
            seen[event.step] = event.metrics, event.policy()([0, 0])
            event.set_env(grade=event.env_kwargs.get("grade", 0) + 1)

    own = {"env": Slope, "eval_every": 100, "callback": act, "horizon": 200}
    whole = train(out="whole", **own)
    assert grades(whole).tolist() == [1] * 105 + [2] * 95
    rows = metrics(whole.path)
    assert seen[200][0]["critic_loss"] == pytest.approx(rows[-1]["critic_loss"])
    assert seen[200][1] == whole.policy()([0, 0]) != seen[0][1]
    assert [row["own.at"] for row in rows[1:]] == [
        np.mean(range(7, 99, 7)),
        np.mean(range(105, 201, 7)),
    ]
    assert rows[-1]["eval_return"] == -63

    train(out="half", steps=100, **own)
    half = train(out="half", **own)
    assert_same_agent(whole.path, half.path)
    assert learning_metrics(half.path) == learning_metrics(whole.path)
