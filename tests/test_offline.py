import json
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_agent, metrics, replay
from toy_plants import PI, Tank, episode
from toys import Aim

import trimtab
from trimtab.agent.forgetting import Forgetting
from trimtab.assembly.offline import held_out
from trimtab.cli.main import main
from trimtab.core.backend import jax
from trimtab.core.files import load_tensors
from trimtab.core.types import Batch, Spec
from trimtab.learners import TD3
from trimtab.spaces.stage import FROM_ACTIONS
from trimtab.store.datasets.recordings import Recording

BRIEF = {
    "offline": True,
    "model_based": False,
    "steps": 60,
    "hidden": [16],
    "batch_size": 16,
    "quiet": True,
}
COLUMNS = {"observation_columns": ["level", "target"], "action_columns": ["inflow", "stirrer"]}
TANK = {
    "demonstrations": {"load": "tank.csv", **COLUMNS},
    "action_low": [0, -1],
    "action_high": [10, 3],
}


def write_tank_log(noise=0.3):
    rng, pi, lines = np.random.default_rng(0), PI(), ["trial,level,target,inflow,stirrer,reward"]
    for trial in range(20):
        pi.reset()
        played = episode(Tank(), lambda x: pi(x) + noise * rng.normal(size=2), trial)
        lines += [",".join(map(str, [trial, *row])) for row in np.column_stack(played)]
    Path("tank.csv").write_text("\n".join(lines))


def write_aim_log(rows):
    """Its controller aims 0.3 too high, with noise of 0.2. It returns -0.13, and its mean -0.09."""
    rng = np.random.default_rng(0)
    cue = rng.uniform(-1, 1, rows)
    action = (cue / 2 + 0.3 + 0.2 * rng.normal(size=rows)).clip(-1, 1)
    table = np.column_stack([cue, action, -((action - cue / 2) ** 2), np.ones(rows)])
    np.savetxt("aim.csv", table, delimiter=",", header="obs,action,reward,terminated")
    return {"load": "aim.csv"}


@pytest.mark.parametrize(("fade", "share"), [(None, 0.6), (0.5, 0.6), (1 / 3, 0.3), (0.2, 0)])
def test_the_gradient_through_an_anchored_action(fade, share):
    learner = TD3(spec=Spec(1, 2), imitation=0.6, imitation_fade=fade)
    rng = np.random.default_rng(0)
    unsquashed, slope = rng.normal(size=(2, 8, 2))
    action = np.tanh(unsquashed)
    error = rng.normal(size=(8, 2)) * [0.5, 0.01]  # The second action is below the least spread.
    inputs = np.float32(action - error), 0.25
    value, pull_back = jax.vjp(lambda u: learner.anchored(u, *inputs), np.float32(unsquashed))
    seen = np.sqrt((error**2).mean(0))
    spread, size = np.array([seen[0], 0.05]), np.sqrt(((slope * seen) ** 2).mean())
    toward_q = slope * (1 - action**2) * seen / spread
    toward_log = size * error / spread**2 * np.maximum(1 - action**2, abs(error))
    np.testing.assert_allclose(value, action, 1e-5)
    expected = (1 - share) * toward_q + share * toward_log
    np.testing.assert_allclose(pull_back(np.float32(slope))[0], expected, 1e-3, 1e-5)


def test_past_actions_come_from_another_row_and_now_and_then_trends_do():
    # A privileged number, an observed one, the last action, and the trend of each of the last two.
    rows = np.repeat(np.arange(4.0)[:, None], 5, 1)
    batch = Batch(*[rows] * (len(Batch._fields) - len(Batch._field_defaults)))
    mixed = Forgetting((0, 1, FROM_ACTIONS, 1, FROM_ACTIONS))(batch)
    expected = [[0, 0, 3, 3, 3], [1, 1, 0, 1, 0], [2, 2, 1, 2, 1], [3, 3, 2, 2, 2]]
    assert mixed.observation.tolist() == mixed.next_observation.tolist() == expected


@pytest.mark.parametrize(("episodes", "judged"), [(20, [100, 100]), (2, [10, 10])])
def test_no_step_is_both_learned_from_and_held_out(episodes, judged):
    steps = np.arange(100.0 * episodes).reshape(episodes, 100)
    whole = [Recording(np.zeros((101, 1)), each[:, None], each, True) for each in steps]
    learned, kept = held_out(whole)
    assert [len(each.rewards) for each in kept] == judged
    assert sorted(np.concatenate([each.rewards for each in learned + kept])) == [*steps.flat]
    assert sum(each.terminated for each in learned + kept) == episodes


@pytest.mark.slow
def test_at_its_defaults_it_betters_a_log_that_no_model_suits():
    """The actor settles 0.42 deviations of the noise from the log: 0.085 of the 0.3."""
    settings = {"demonstrations": write_aim_log(3_000), "action_low": -1, "action_high": 1}
    run = trimtab.train("auto", offline=True, steps=2_000, out="run", quiet=True, **settings)
    real, estimate = run.evaluate(200, env=Aim).mean, run.record["estimate"]
    assert real == pytest.approx(-((0.3 - 0.085) ** 2), abs=0.015)
    assert estimate["estimated_return"] is None
    assert "terminations" in estimate["why_no_estimate"]
    assert estimate["logged_return"] == pytest.approx(-0.13, abs=0.02)
    assert estimate["stray"] == pytest.approx(np.hypot(0.2, 0.085) / 2, abs=0.02)
    assert metrics(run.path)[-1]["stray"] == pytest.approx(estimate["stray"], 1e-4)

    agent = trimtab.Agent("auto", Aim().observation_space, Aim().action_space, init_from="run")
    assert agent.policy()([0.5]) == pytest.approx(run.policy()([0.5]))
    later = trimtab.train("auto", Aim, init_from="run", steps=600, out="later", quiet=True)
    assert later.evaluate(200).mean > real


@pytest.mark.slow
def test_logs_in_which_episodes_terminate_are_followed_more_closely():
    def imitation(out, **settings):
        trimtab.train("auto", out=out, **BRIEF | TANK | settings)
        files = Path(out).rglob("config.toml")
        return {tomllib.loads(file.read_text())["imitation"] for file in files}

    write_tank_log()
    assert imitation("lasting") == {0.72}
    header, *rows, last = Path("tank.csv").read_text().splitlines()
    lines = [f"{header},terminated", *(f"{row},0" for row in rows), f"{last},1"]
    Path("tank.csv").write_text("\n".join(lines))
    assert imitation("ending", seeds=2) == imitation("ending", seeds=2, steps=70) == {0.8}
    old = {"steps": 70, "accept_changed_env": True}
    assert imitation("own", imitation=0.72) == imitation("lasting", **old) == {0.72}


def test_a_full_imitation_clones():
    settings = BRIEF | {"steps": 1_500, "imitation": 1, "learning_rate": 0.01, "batch_size": 64}
    run = trimtab.train("td3", Aim, demonstrations=write_aim_log(3_000), out="run", **settings)
    assert [run.policy()([cue])[0] for cue in (-0.5, 0.5)] == pytest.approx([0.05, 0.55], abs=0.04)


@pytest.mark.slow
def test_with_no_simulator_a_run_continues_exactly_and_every_tool_takes_it(capsys):
    write_tank_log()
    settings = BRIEF | TANK | {"memory": True, "smoothness": 1}
    whole = trimtab.train("auto", out="whole", **settings)
    trimtab.train("auto", out="run", **settings | {"steps": 25, "horizon": 60})
    Path("tank.csv").unlink()
    assert main(["resume", "run", "--steps", "60"]) == 0
    assert_same_agent(Path("run"), whole.path)
    said = " ".join(capsys.readouterr().err.split())
    assert "no estimate, as" in said
    assert "goes on with its own copy" in said
    assert main(["export", "run", "policy.c"]) == main(["report", "run"]) == 0
    assert "level" in Path("policy.h").read_text()
    assert main(["eval", "run"]) == 2
    assert main(["eval", "run", "--env", "toy_plants:Tank", "--episodes", "1"]) == 0


def test_a_simulator_changes_nothing_that_is_learned():
    write_tank_log()
    alone = trimtab.train("auto", out="alone", **BRIEF | TANK)
    beside = trimtab.train("auto", Tank, demonstrations=TANK["demonstrations"], out="run", **BRIEF)
    assert_same_agent(alone.path, beside.path)
    assert (alone.record["eval_return"] is None) != (beside.record["eval_return"] is None)


def test_a_continued_run_refuses_a_changed_log_or_reward_and_a_moved_one_goes_on():
    def train(steps, **more):
        data = {"load": "tank.csv", "reward": "cost.py:reward", **COLUMNS}
        settings = BRIEF | TANK | {"demonstrations": data, "steps": steps}
        return trimtab.train("auto", out="run", **settings | more)

    write_tank_log()
    Path("cost.py").write_text("def reward(now, after): return after['level']")
    logged = train(60).record["estimate"]["logged_return"]
    Path("cost.py").write_text("def reward(now, after): return -after['level']")
    with pytest.raises(trimtab.UsageError, match="reward function, has changed"):
        train(61)
    assert train(61, accept_changed_env=True).record["estimate"]["logged_return"] == logged
    Path("cost.py").write_text("# A comment.\ndef reward(now, after): return after['level']")
    Path("run").rename("moved")
    assert trimtab.resume("moved", steps=62, quiet=True).record["steps"] == 62
    write_tank_log(noise=0.31)
    with pytest.raises(trimtab.UsageError, match=r"tank\.csv, or its reward function, has changed"):
        trimtab.resume("moved", steps=63, quiet=True)


@pytest.mark.slow
def test_the_replay_of_an_earlier_run(train):
    first = train(envs=2, max_episode_steps=30)
    rows = replay(first.path)
    run = trimtab.train("auto", demonstrations={"load": first.path}, seeds=2, out="next", **BRIEF)
    kept = load_tensors(run.path / "seed-1" / "inputs" / "demonstrations.safetensors", "episodes")[
        0
    ]
    assert kept["lengths"].tolist() == [30, 30, 30, 10] * 2
    assert (kept["rewards"] == rows["reward"].T.ravel()).all()
    assert "estimate" in json.loads((run.path / "seed-1" / "run.json").read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_brings_its_spaces(monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffer = minari.data_collector.EpisodeBuffer(
        observations=np.eye(4, 3, dtype=np.float32), actions=np.float32([[-2], [0], [1]]),
        rewards=[1.0, 2.0, 3.0], terminations=[False] * 3, truncations=[False] * 3,
    )  # fmt: skip
    minari.create_dataset_from_buffers("swing-v0", [buffer], env=gymnasium.make("Pendulum-v1"))
    run = trimtab.train("auto", demonstrations={"load": "swing-v0"}, out="run", **BRIEF)
    assert run.evaluate(1, env="Pendulum-v1").mean < 0


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"algorithm": "ppo"}, "offline"),
        ({"demonstrations": {}}, "offline needs data"),
        ({"action_low": None, "action_high": None}, "give the actions' bounds"),
        ({"action_high": [5, 3]}, r"inflow is .*, not within \[0, 5\]"),
        ({"baseline": PI}, "baseline needs a simulator"),
    ],
)
def test_refusals(own, message):
    write_tank_log()
    with pytest.raises(trimtab.UsageError, match=message):
        trimtab.train(**{"algorithm": "auto", "out": "run"} | BRIEF | TANK | own)
    assert not Path("run").exists()
