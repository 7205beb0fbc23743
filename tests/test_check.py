"""`check` on environments that are built to have each fault."""

import json
import time

import numpy as np
import pytest
from gymnasium import spaces
from toys import Toy, box

from trimtab.cli.main import main


class Flawed(Toy):
    observation_space = box(2, 10)
    action_space = box(2)

    def __init__(self, flaw=None):
        super().__init__(length=None if flaw == "endless" else 12, terminates=flaw == "terminates")
        self.flaw = flaw
        if flaw in ("unbounded", "wide"):
            self.action_space = box(2, np.inf if flaw == "unbounded" else 1e6)
        if flaw in ("large", "offset"):
            self.observation_space = box(2, np.inf)

    def reset(self, *, seed=None, options=None):
        seed = {"unseeded": None, "fixed": 0}.get(self.flaw, seed)
        self.state = np.random.default_rng(seed).uniform(-1, 1, 2).astype(np.float32)
        if self.flaw == "stuck" and self.episode > 1:
            self.length = 1
        return super().reset(seed=seed)

    def observe(self):
        match self.flaw:
            case "shape" if self.t == 3:
                return np.zeros(3)
            case "nan" if self.t == 5:
                return self.state * np.nan
            case "exits" if self.t == 5:
                raise SystemExit(0)
            case "slow":
                time.sleep(0.03)
            case "double":
                return self.state.astype(float)
            case "outside" | "large":
                return self.state * 1e4
            case "offset":
                return self.state + np.float32(1e9)
        return self.state

    def pay(self, action):
        if self.flaw == "extreme" and action[0] == 1:
            return np.inf
        self.state = 0.5 * self.state + np.tanh(action * np.float32([1, self.flaw != "idle"]))
        reward = float(self.state[0])
        flawed = {"text": "good", "silent": 0.0}
        return flawed.get(self.flaw, reward)


def check(capsys, env, *words):
    status = main(["check", env, "--seconds", "0.5", "--json", *words])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flaw", "status", "name", "words"),
    [
        ("shape", 2, "shape or type", "shape (2,)"),
        ("text", 2, "type", "reward should be one number"),
        ("unbounded", 2, "bounds", "action_low"),
        ("nan", 2, "NaN", "observation[0] is nan"),
        ("extreme", 2, "NaN", "reward is inf"),
        ("double", 0, "type", "float64"),
        ("wide", 0, "bounds", "action_low"),
        ("outside", 0, "outside space", "[-10, 10]"),
        ("large", 0, "scale", "normalize_observations"),
        ("offset", 0, "scale", "float64"),
        ("silent", 0, "reward", "was 0 at every step"),
        ("unseeded", 0, "seeding", "self.np_random"),
        ("fixed", 0, "seeding", "Different seeds"),
        ("endless", 0, "no time limit", "max_episode_steps"),
        ("terminates", 0, "time limit as termination", "step 12"),
        ("stuck", 2, "reset", "every later one only 1"),
        ("exits", 2, "crash", "SystemExit(0)"),
        ("slow", 0, "time", "0 of 2 actions"),
        ("idle", 0, "no effect", "action[1] "),
    ],
)
def test_each_fault_is_named(capsys, flaw, status, name, words):
    found, result = check(capsys, f"{__file__}:Flawed", "--env-kwargs", f"flaw={flaw}")
    texts = {each["name"]: each["problem"] + each["fix"] for each in result["findings"]}
    assert found == status
    assert words in texts[name]
    assert len(texts) == 1 or flaw in ("outside", "offset", "slow")


def test_too_few_steps_give_no_verdict(capsys):
    assert (
        main(["check", f"{__file__}:Flawed", "--env-kwargs", "flaw=slow", "--seconds", "0.02"]) == 0
    )
    said = capsys.readouterr().out
    assert "too little" in said
    assert not any(verdict in said for verdict in ("(reward)", "(seeding)", "can be trained"))


def test_a_sound_environment(capsys):
    status, result = check(capsys, f"{__file__}:Flawed")
    assert (status, result["findings"]) == (0, [])
    starts = [np.random.default_rng(seed).uniform(-1, 1, 2)[0] for seed in range(20)]
    assert result["midpoint_return"] == pytest.approx(np.mean(starts), abs=1e-3)
    assert result["random_return"] != result["midpoint_return"]
    assert result["steps_per_second"] > 100
    words = "--env-kwargs", "flaw=endless", "--max-episode-steps", "9"
    assert check(capsys, f"{__file__}:Flawed", *words)[1]["findings"] == []


@pytest.mark.parametrize(
    "env",
    [
        "Pendulum-v1", "MountainCarContinuous-v0", "CartPole-v1", "Taxi-v4", "BipedalWalker-v3",
        "CarRacing-v3", "Hopper-v5", "Humanoid-v5", "FetchReach-v4", "mpe/simple_tag-v4",
    ],
)  # fmt: skip
def test_standard_tasks_draw_warnings_at_most(capsys, env):
    status, result = check(capsys, env)
    assert status == 0
    assert not {each["name"] for each in result["findings"]} & {
        "time limit as termination",
        "seeding",
    }


def test_spaces_that_are_not_understood(capsys):
    Flawed.observation_space, kept = spaces.Text(3), Flawed.observation_space
    try:
        assert main(["check", f"{__name__}:Flawed"]) == 2
    finally:
        Flawed.observation_space = kept
    assert "Training would stop" in capsys.readouterr().out
