"""Several agents: what reaches replay, scores, policies and resumption."""

import json
import subprocess

import numpy as np
import pytest
from helpers import COMMAND, ROOT, assert_same_agent, metrics, replay
from toy_teams import Chase, Game, Shifts, Sides
from toys import box

import trimtab
from trimtab.envs.multi_agent.team import Teamwork
from trimtab.envs.source import Source

RETURNS = {"worker_0": 3, "worker_1": 81, "worker_2": 75, "boss": 99}
OBSERVATIONS = {"worker_0": [0, 1, 5], "worker_2": [2, 3, 5], "boss": {"note": [3, 1, 5]}}


def group_replay(run, index):
    rows = replay(run.path)
    return {name[2:]: field for name, field in rows.items() if name.startswith(f"{index}/")}


@pytest.mark.slow
def test_shared_replay_keeps_last_transitions_and_masks_the_absent(train):
    run = train(env=Shifts, steps=60, stack=2, team={"identity": True}, log_info=["number"])
    workers, boss = group_replay(run, 0), group_replay(run, 1)
    assert workers["position"][6:12].T.tolist() == [
        [0, 1, -1, -1, -1, -1],
        [0, 1, 2, 3, 4, 5],
        [-1, -1, -1, 0, 1, 2],
    ]
    assert boss["position"][6:12, 0].tolist() == [-1, 0, 1, 2, -1, -1]
    real = workers["position"] >= 0
    number, step = (workers["observation"][real][:, column] for column in (6, 7))
    assert (workers["reward"][real] == 10 * number + step + 1).all()
    assert (workers["next_observation"][real][:, [1, 7]] == step[:, None] + [0, 1]).all()
    assert (workers["observation"][real][:, 1] == step - (workers["position"][real] > 0)).all()
    assert (workers["observation"][real][:, 9:].argmax(1) == number).all()
    assert (workers["terminated"][real] == ((number == 0) & (step == 1))).all()
    assert (workers["truncated"][real] == (step == 5)).all()
    last = metrics(run.path)[-1]
    assert {name: last[f"return.{name}"] for name in RETURNS} == RETURNS
    assert last["return"] == last["eval_return"] == 64.5
    assert (last["length"], last["updates"], last["info.number.final"]) == (6, 20, 1.5)


def test_joint_replay(train):
    rows = {
        k: v[6:12, 0] for k, v in group_replay(train("maddpg", Shifts, envs=1, steps=60), 0).items()
    }
    present = [[1, 1, 0, 0], [1, 1, 0, 1], [0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 1, 0], [0, 1, 1, 0]]
    assert rows["extras"].tolist() == rows["observation"][:, -4:].tolist() == present
    assert (rows["reward"] == (10 * np.arange(4) + np.arange(1, 7)[:, None]) * present).all()
    assert np.argwhere(rows["terminated"]).tolist() == [[1, 0]]
    assert rows["next_observation"][:, 4].tolist() == [1, 2, 3, 4, 5, 6]
    assert rows["next_observation"][3, [9, 10, -1]].tolist() == [3, 4, 1]  # The boss's last.


@pytest.mark.parametrize(
    ("team", "mean", "score", "length"),
    [({"score": "sum"}, 64.5, 258, 6), ({"score": "max", "ends": "any"}, 58 / 3, 32, 2)],
)
def test_scores(train, team, mean, score, length):
    run = train(env=Shifts, team=team, solve_at=score, solve_window=3, solve_episodes=2)
    evaluation = run.evaluate(2)
    assert (evaluation.mean, evaluation.score) == pytest.approx((mean, score))
    assert evaluation.lengths == [length] * 2
    assert (run.record["status"], run.record["steps"]) == ("solved", 3 * length)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["td3", "maddpg"])
def test_values_pass_a_time_limit(train, algorithm):
    own = {"discount": 0.8, "tau": 0.2, "learning_rate": 0.01, "n_step": 3, "envs": 2}
    settings = {"env_kwargs": {"length": 4, "terminates": False}, "updates_per_step": 1, **own}
    run = train(algorithm, Game, steps=600, log_every=100, team={"groups": "none"}, **settings)
    assert metrics(run.path)[-1]["q"] == pytest.approx(7.5, abs=0.2)  # The mean of 5 and 10.


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_shared_policy_learns_by_identity(train, algorithm):
    own = {"steps": 2_000} if algorithm == "ppo" else {"steps": 600}
    run = train(algorithm, Sides, team={"identity": True}, learning_rate=0.01, **own)
    actions = run.policy()({"player_0": [0], "player_1": [0]})
    assert [actions[name][0] for name in actions] == pytest.approx([0.5, -0.5], abs=0.15)
    assert trimtab.load_policy(run.path, agent="player_1")([0]) == actions["player_1"]


@pytest.mark.slow
def test_each_actor_serves_its_own_reward(train):
    own = {"updates_per_step": 1, "learning_rate": 0.01, "hidden": [32], "batch_size": 64}
    policy = train("matd3", Chase, steps=1_500, envs=2, **own).policy()
    actions = policy({"player_0": [0.8], "player_1": [0]})
    assert [actions[name][0] for name in actions] == pytest.approx([0.4, -0.5], abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "own"),
    [
        ("ppo", {}),
        ("wolpertinger", {"grid": 100, "noise.kind": "ou"}),
        ("matd3", {"priority.kind": "per", "parameter_noise.distance": 0.2, "noise.kind": "ou"}),
    ],
)
def test_resume_is_exact_and_agents_load_alone(train, algorithm, own):
    own = own | {"envs": 2, "horizon": 200, "stack": 2}
    whole = train(algorithm, Shifts, out="whole", **own)
    train(algorithm, Shifts, steps=106, **own)
    assert_same_agent(whole.path, train(algorithm, Shifts, workers=2, **own).path)
    actions = trimtab.load_policy(whole.path)(OBSERVATIONS | {"__all__": None})
    assert actions.keys() == OBSERVATIONS.keys()
    assert Shifts().action_space("boss").contains(actions["boss"])
    for name, observation in OBSERVATIONS.items():
        assert (whole.policy(agent=name)(observation) == actions[name]).all()


@pytest.mark.slow
def test_separated_actors_act_as_they_did_in_training(train):
    still = {"noise.kind": "none", "random.during_warmup": False, "normalize_observations": True}
    run = train("maddpg", Shifts, envs=1, steps=100, updates_per_step=1, block=1, **still)
    policy = run.policy()
    trimtab.resume(run.path, steps=101, quiet=True)
    row = {name: field[-1, 0] for name, field in group_replay(run, 0).items()}
    for index in 1, 2:
        seen = row["observation"][3 * index : 3 * index + 3]
        assert policy.agents[f"worker_{index}"](seen) == pytest.approx(
            row["action"][index], abs=1e-6
        )


@pytest.mark.slow
def test_seeds_and_eval_from_the_command_line():
    env = f"{ROOT}/tests/toy_teams.py:Shifts"
    words = f"train maddpg {env} --steps 100 --warmup 40 --batch-size 8 --seeds 2 --out run"
    subprocess.run([*COMMAND, *words.split()], check=True)
    result = json.loads(subprocess.check_output([*COMMAND, "eval", "run", "--json"]))
    assert (result["mean"], result["agents"], len(result["returns"])) == (64.5, RETURNS, 40)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "maddpg"}, "needs several agents"),
        ({"team.score": "max"}, "the environment has one agent"),
        ({"env": Game, "elite.episodes": 2}, "does not apply"),
        ({"env": "mpe2.simple_spread_v4:env"}, "take turns"),
        ({"env": "mpe2.simple_spread_v4:parallel_env"}, "TD3 needs continuous actions"),
        ({"env": "mpe/simple_spreed-v4"}, "simple_spreed"),
    ],
)
def test_refusals(train, settings, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(**settings)


def test_a_nan_names_the_agent(train):
    broken = type("Broken", (Game,), {"pay": lambda *_: (0, np.nan)})
    with pytest.raises(trimtab.RunError, match="player_1: reward is nan"):
        train(env=broken)


def test_only_names_that_differ_in_a_final_number_are_one_role():
    alike = Source().interface(box(1), box(1))
    team = Teamwork().interface(dict.fromkeys(["fox", "hare", "crow_0", "crow_1"], alike)).team
    assert [member.group for member in team] == [0, 1, 2, 2]
