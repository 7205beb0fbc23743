"""Learning on a plant through a model, by `train` and by an `Agent`."""

import time

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_agent
from test_auto import resolved
from toy_process import PI, Process

import trimtab
from trimtab.envs.simulators.base import Outcome
from trimtab.envs.source import Source
from trimtab.fitting.fit import Fit
from trimtab.monitor.standing import Standing
from trimtab.policy.loaded import Policy
from trimtab.training.on_plant import coach, rehearsal
from trimtab.training.on_plant.pilot import Orders, Pilot

TINY = {"hidden": [16], "batch_size": 16, "warmup": 64}


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(coach, "EARLY_STEPS", 128)
    monkeypatch.setattr(coach, "LATE_STEPS", 128)


def log(run):
    return (run.path / "log.txt").read_text("utf-8")


def test_auto_takes_a_model_only_for_an_instance_with_few_steps():
    assert resolved(Process(), steps=2_000)["model_based"]
    for env, settings in (
        (Process, {}),
        (Process(), {"model_based": False}),
        (Process(), {"steps": 9_000}),
    ):
        assert not resolved(env, **{"steps": 2_000} | settings)["model_based"]
    assert not resolved(gymnasium.make("CartPole-v1"), steps=2_000)["model_based"]
    with pytest.raises(trimtab.UsageError, match="model_based does not apply to a task with pic"):
        resolved("toys:Spot", model_based=True)


class WideOpen(Policy):
    def __init__(self, interface):
        self.interface = interface

    def unit_actions(self, observation):
        return np.ones(1, np.float32)


def flown(orders=None, **settings):
    plant, source = Process(300), Source(env=Process, baseline=PI, **settings)
    task, baseline, theirs = source.describe(plant), PI(), []
    pilot, observation = Pilot(task, PI, 0), plant.reset(seed=0)[0]
    if orders:
        pilot.give(orders._replace(policy=WideOpen(task.interface)))
    for _ in range(300):
        theirs.append(baseline(observation)[0])
        action = task.interface.bounds.decode(pilot.decide(np.float32(observation)))
        observation, reward, *ends, info = plant.step(action)
        numbers = [[np.nan, *map(info.get, task.info_keys)]]
        pilot.record(Outcome(np.float32([observation]), reward, *ends, np.array(numbers)))
    return plant, pilot, np.array(theirs)


def test_it_begins_as_the_baseline_with_a_small_test_signal():
    plant, _, theirs = flown()
    np.testing.assert_allclose(abs(plant.actions - theirs), 5, atol=1e-2)
    assert 100 < (plant.actions > theirs).sum() < 200


@pytest.mark.parametrize("limit", ["level < 62", "true < 62"])
def test_a_reckless_policy_is_handed_back_before_the_limit(limit):
    assert flown(Orders())[0].highest > 75
    journal, interface = (first := flown(limits=(limit,))[1]).journal, first._interface
    hidden = ("true",) * limit.startswith("true")
    model = Fit(journal.recordings(interface, 300), interface, hidden=hidden).model()
    plant, pilot, _ = flown(Orders(lead=5, model=model), limits=(limit,))
    assert 55 < plant.highest < 62
    assert 0.1 < pilot.journal.between(0, 300).by_policy.mean() < 0.9


def test_a_policy_that_falls_far_behind_is_withdrawn_at_once():
    _, pilot, _ = flown(Orders(floor=(0, 3_000)))
    in_charge = pilot.journal.between(0, 300).by_policy
    assert in_charge[:5].all()
    assert not in_charge[20:].any()


@pytest.mark.slow
def test_at_its_defaults_it_beats_the_baseline_and_takes_just_its_budget(monkeypatch):
    monkeypatch.setattr(coach, "EARLY_STEPS", 8_000)
    monkeypatch.setattr(coach, "LATE_STEPS", 12_000)
    plant, task = Process(300), {"baseline": PI, "limits": ["level < 60"], "rate_limit": 30}
    run = trimtab.train("auto", plant, steps=900, quiet=True, **task)
    assert "takes 900 real steps" in log(run)
    assert len(plant.actions) == run.record["steps"] == 900
    assert plant.highest < 60
    assert abs(np.diff(np.reshape(plant.actions, (3, -1)))).max() < 30.001
    np.testing.assert_allclose(run.transitions()["action"].ravel(), plant.actions, atol=1e-3)
    assert run.record["trials"][0]["held_up"]
    assert run.evaluate(env=Process).mean > 0.8 * run.evaluate_baseline(env=Process).mean
    assert trimtab.Run(run.path).evaluate(2, env=str(run.path / "plant.safetensors")).mean < 0


@pytest.mark.slow
def test_a_residual_that_never_holds_up_stays_the_baseline(brief, monkeypatch):
    def spoiled(*arguments, real=rehearsal.trained):
        state = yield from real(*arguments)
        weights = state.learner.actor.weights
        actor = state.learner.actor._replace(weights=weights | {"action.bias": np.float32([5])})
        return state._replace(learner=state.learner._replace(actor=actor))

    monkeypatch.setattr(rehearsal, "trained", spoiled)
    run = trimtab.train(
        "auto", Process(), steps=200, baseline=PI, residual=True, quiet=True, **TINY
    )
    assert [trial["held_up"] for trial in run.record["trials"]] == [False]
    assert "no policy has done better than the baseline" in log(run)
    ours, theirs = run.evaluate(2, env=Process), run.evaluate_baseline(2, env=Process)
    np.testing.assert_allclose(ours.returns, theirs.returns, 1e-4)


@pytest.mark.slow
def test_a_slow_simulator_resumes_exactly_in_the_middle_of_a_trial(brief):
    def stop(event):
        if event.kind == "step" and event.step == 130:
            event.stop()

    settings = {"model_based": True, "baseline": PI, "steps": 200, "quiet": True, **TINY}
    whole = trimtab.train("auto", Process, out="whole", **settings)
    assert (
        trimtab.train("auto", Process, out="part", callback=stop, **settings).record["steps"] == 130
    )
    part = trimtab.resume("part", quiet=True)
    assert_same_agent(whole.path, part.path)
    assert whole.record["trials"] == part.record["trials"] != []
    np.testing.assert_array_equal(whole.transitions()["action"], part.transitions()["action"])


def drive(agent, plant, steps, observation=None, between=lambda: None):
    observation = plant.reset(seed=0)[0] if observation is None else observation
    for _ in range(steps):
        action = agent.act(observation)
        between()
        observation, reward, *ends, _ = plant.step(action)
        agent.observe(observation, reward, *ends)
    return observation


@pytest.mark.slow
def test_an_agent_makes_a_round_in_pieces_and_goes_on_alike_when_loaded(brief):
    plant, spaces = Process(999), (Process.observation_space, Process.action_space)
    agent = trimtab.Agent("auto", *spaces, steps=300, baseline=PI, **TINY)
    seen = drive(agent, plant, 110)
    assert not agent.learn(seconds=0)
    with pytest.warns(match="untrained"):
        assert not agent.policy().interface.has_state
    assert "critic_loss" in agent.learn()
    with pytest.warns(match="No policy has done better"):
        policy = agent.policy()
    assert policy.interface.has_state
    seen = drive(agent, plant, 10, seen)
    agent.save("agent")
    loaded = trimtab.Agent.load("agent")
    assert loaded.steps == 120
    np.testing.assert_array_equal(loaded.act(seen), agent.act(seen))
    np.testing.assert_array_equal(trimtab.load_policy("agent")(seen), policy(seen))


@pytest.mark.slow
def test_a_policy_that_has_held_up_outlasts_a_brief_trial_but_not_a_breach_in_a_round(
    brief, monkeypatch
):
    trial = {"earned": 0.0, "by_baseline": -1.0, "held_up": True, "text": ""}
    monkeypatch.setattr(coach, "judged", lambda *_: trial)
    monkeypatch.setattr(Standing, "outranks", lambda *_: False)
    monkeypatch.setattr(coach.Coach, "_orders", lambda _, latest, *__: Orders(latest.policy()))
    plant, spaces = Process(999), (Process.observation_space, Process.action_space)
    agent = trimtab.Agent("auto", *spaces, steps=202, baseline=PI, limits=["obs[0] < 99"], **TINY)
    seen, own = None, agent._engine._coach
    for steps in 100, 100, 2:
        seen = drive(agent, plant, steps, seen)
        agent.learn()
    assert (len(own.trials), own.result.tried_to, own.caveat) == (1, 200, None)
    seen = drive(agent, plant, 205, seen)
    agent.learn(seconds=0)
    agent.act(seen)
    agent.observe(seen + np.array([70, 0, 0]), 0, False, False)
    agent.learn()
    assert (own.pilot.orders.policy, own.caveat[:9]) == (None, "no policy")


def test_learning_between_act_and_observe_keeps_to_a_time_budget():
    agent = trimtab.Agent("td3", Process.observation_space, Process.action_space, **TINY)
    seen = drive(agent, plant := Process(999), 100)
    agent.learn(seconds=0)
    assert agent._engine.counters.step == 1
    drive(agent, plant, 5, seen, agent.learn)
    assert (agent.steps, agent._engine.counters.step) == (105, 104)


def test_in_the_background_it_learns_and_saves_and_tells_of_errors(tmp_path):
    spaces = Process.observation_space, Process.action_space
    with trimtab.Agent("td3", *spaces, background=True, **TINY) as agent:
        drive(agent, Process(999), 100)
        while agent._engine.counters.updates < 36:
            time.sleep(0.01)
        saved = agent.save("agent")
    assert saved.done()
    other = trimtab.Agent("td3", *spaces, background=True, **TINY)
    with pytest.warns(match="was not saved"), pytest.raises(trimtab.UsageError, match="another"):
        other.save("agent"), other.close()
    assert trimtab.Agent.load("agent").steps == 100
