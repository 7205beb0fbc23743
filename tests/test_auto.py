"""`auto` picks a learner by the job, records it, and keeps to it."""

import tomllib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import assert_same_agent
from toys import Toy

import trimtab
from trimtab.assembly.environment import open_job
from trimtab.config.request import Config
from trimtab.store.folder import RunFolder


def resolved(env, algorithm="auto", defaults=3, **settings):
    asked = Config.gather(None, {"algorithm": algorithm, "env": env, **settings})
    asked = replace(asked, defaults=defaults)
    with ExitStack() as stack:
        return open_job(asked, RunFolder(Path("run")), None, False, stack).config


def stored(run):
    return tomllib.loads((run.path / "config.toml").read_text("utf-8"))


@pytest.mark.parametrize(
    ("env", "settings", "learner"),
    [
        ("Pendulum-v1", {}, "sac"),
        ("Pendulum-v1", {"steps": 5e6}, "sac"),
        ("trimtab/Pendulum-v0", {}, "sac"),
        ("trimtab/Pendulum-v0", {"steps": 5e6}, "ppo"),
        ("trimtab/Pendulum-v0", {"steps": 5e6, "n_step": 2}, "sac"),  # PPO has no such setting.
        ("toys:Spot", {}, "td3"),
        ("toy_teams:Chase", {}, "maddpg"),
        ("toy_teams:Chase", {"temperature": 0.1}, "sac"),
    ],
)
def test_the_choice_gets_that_learners_own_defaults(env, settings, learner):
    config = resolved(env, **settings)
    assert config.algorithm == learner
    assert config.given | {"adapt": None} == resolved(env, learner, **settings).given


def test_choices_get_a_short_warmup_and_longer_returns():
    configs = resolved("CartPole-v1"), resolved("HalfCheetah-v5")
    assert [(each["warmup"], each["n_step"]) for each in configs] == [(1_000, 2), (5_000, 1)]
    assert resolved("CartPole-v1", smoothness=0.1)["n_step"] == 1
    assert resolved("toys:Spot", smoothness=0.1)["n_step"] == 3


@pytest.mark.parametrize("algorithm", ["auto", "ppo"])
def test_a_target_is_looked_for_twice_as_often(algorithm):
    def period(**settings):
        return resolved("Pendulum-v1", algorithm, **settings)["eval_every"]

    assert period(solve_at=0) == period() / 2
    assert period(solve_at=0, eval_every=300) == 300
    for unchanged in {"preset": "paper"}, {"defaults": 1}:
        assert period(solve_at=0, **unchanged) == period(**unchanged)


@pytest.mark.slow
def test_a_larger_budget_keeps_the_first_choice(train):
    run = train("AUTO", "trimtab/Pendulum-v0")
    assert stored(run)["algorithm"] == "sac"
    longer = {"steps": 5e6, "log_every": 10, "callback": lambda event: event.stop()}
    assert stored(train("auto", "trimtab/Pendulum-v0", **longer))["algorithm"] == "sac"


@pytest.mark.slow
def test_it_continues_exactly(train):
    train("auto", Toy, steps=100, horizon=200)
    assert_same_agent(train("auto", Toy).path, train("sac", Toy, out="whole").path)


@pytest.mark.slow
def test_a_warm_start_takes_the_other_runs_learner_and_networks(train):
    first = train("td3", Toy, out="first", layer_norm=False)
    second = stored(trimtab.train("auto", Toy, init_from=first.path, steps=8, quiet=True))
    assert (second["algorithm"], second["hidden"], second["layer_norm"]) == ("td3", [16], False)


def test_an_agent_saves_the_choice():
    trimtab.Agent("auto", Toy().observation_space, Toy().action_space).save("agent")
    assert tomllib.loads(Path("agent/config.toml").read_text("utf-8"))["algorithm"] == "sac"
    assert trimtab.Agent.load("agent").steps == 0


@pytest.mark.parametrize(
    "settings",
    [{"priority.kind": "lap"}, {"value_range": [-9, 0]}, {"standardize_rewards": False}],
)
def test_settings_for_a_plain_critic_get_one(settings):
    assert resolved("Pendulum-v1")["critic.atoms"]
    assert resolved("Pendulum-v1", **settings)["critic.atoms"] is None


@pytest.mark.parametrize(("discount", "reach"), [(0.5, 1e3), (0.99, 1e3), (0.998, 5e3), (1, 1e4)])
def test_the_atoms_reach_as_far_as_the_discount_needs(discount, reach):
    agent = trimtab.Agent("auto", Toy().observation_space, Toy().action_space, discount=discount)
    assert agent._core.learner.critic._atoms.values[[0, -1]].tolist() == [-reach, reach]


@pytest.mark.parametrize(
    ("env", "hold"), [("Pendulum-v1", 8), ("HalfCheetah-v5", 1), ("CartPole-v1", 1)]
)
def test_noise_is_held_only_for_a_few_continuous_actions(env, hold):
    assert resolved(env)["noise.hold"] == hold


@pytest.mark.parametrize(
    ("env", "pessimism"),
    [
        ("CartPole-v1", "never"),
        ("Acrobot-v1", "never"),
        ("InvertedDoublePendulum-v5", "never"),
        ("Hopper-v5", "terminations"),
    ],
)
def test_only_a_larger_job_gets_pessimistic_critics(env, pessimism):
    assert resolved(env)["critic.pessimism"] == pessimism


@pytest.mark.parametrize(
    ("env", "steps", "actor", "critic"),
    [
        ("Pendulum-v1", 1e4, 64, 64),
        ("Pendulum-v1", 1e6, 128, 128),
        ("Hopper-v5", 3e5, 128, 128),
        ("Ant-v5", 3e5, 128, 256),
    ],
)
def test_networks_grow_with_the_inputs_and_the_budget(env, steps, actor, critic):
    config = resolved(env, steps=steps)
    assert (config["actor.hidden"], config["critic.hidden"]) == ((actor,) * 2, (critic,) * 2)
    earlier = resolved(env, steps=steps, defaults=2)  # As in a sweep of 0.2.0.
    assert earlier["critic.hidden"] == ((64, 64) if env == "Pendulum-v1" else (128, 128))
    assert (earlier["n_step"], earlier["final_entropy"]) == (1, None)


def test_your_own_schedule_or_noise_means_what_it_does_for_any_learner():
    config = resolved("Pendulum-v1", **{"actor.rate_schedule": "linear", "noise.kind": "ou"})
    assert (config["actor.final_rate"], config["critic.final_rate"]) == (0, 0.1)
    assert config["noise.hold"] == 1 < resolved("Pendulum-v1")["noise.hold"]
