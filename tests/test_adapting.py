"""`auto` changes a run that is posed badly, says so, and still repeats and resumes exactly."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from controllers import InC, InOnnx
from helpers import ROOT, assert_same_agent, replay
from test_auto import resolved
from toys import DeviceToy, Reach, Toy

import trimtab
from trimtab.adapt.progress import Progress
from trimtab.adapt.remedies import Remedies, Remedy
from trimtab.agent.rewards import RewardScaler
from trimtab.cli.main import main
from trimtab.core.backend import jax
from trimtab.core.types import Goals, Transition
from trimtab.monitor.verdict import Advantage
from trimtab.replay.hindsight import Hindsight
from trimtab.replay.returns import Returns
from trimtab.replay.rows import Store
from trimtab.training.adapting import Adapter

POSED = f"{ROOT / 'benchmarks' / 'posed_tasks.py'}:"
TINY = {"steps": 6_400, "hidden": [16], "batch_size": 16, "updates_per_step": 0.1, "quiet": True}


def outcomes(run):
    return [(choice["remedy"], choice["outcome"]) for choice in run.record["choices"]]


def log(run):
    return (run.path / "log.txt").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "remedy", "least", "has_state"),
    [
        ("Puck", "memory", 80, True),
        ("Oven", "clock", -20, True),
        ("Orchard", "pace", 110, False),
        ("Dosing", "focus", 25, False),
        ("Solar", "horizon", 40, False),
    ],
)
def test_a_task_is_learned_as_it_is_posed(task, remedy, least, has_state):
    steps = 30_000 if task in ("Orchard", "Solar") else 12_000  # Their episodes are long.
    run = trimtab.train("auto", POSED + task, steps=steps, out="run", quiet=True)
    assert outcomes(run)[0] == (remedy, "kept")
    assert run.evaluate().mean > least
    assert run.policy().interface.has_state == has_state == ("policy.reset()" in log(run))
    assert trimtab.Run("run/policy.safetensors").evaluate(2).returns == run.evaluate(2).returns
    assert np.isfinite(run.evaluate(2, best=True).mean)
    assert abs(run.transitions()["action"]).max() <= 500
    assert main(["report", "run"]) == 0
    assert "auto at step" in Path("report.html").read_text("utf-8")
    later = trimtab.train("auto", POSED + task, steps=100, init_from="run", out="on", quiet=True)
    assert later.evaluate().mean > least
    assert ("policy.reset()" in log(later)) == has_state


@pytest.mark.slow
def test_a_run_that_does_well_is_left_alone():
    runs = [
        trimtab.train(name, "Pendulum-v1", steps=12_000, out=name, quiet=True)
        for name in ("auto", "sac")
    ]
    assert outcomes(runs[0]) == []
    assert_same_agent(runs[0].path, runs[1].path)


@pytest.fixture
def trial(monkeypatch):
    """Call for a trial of memory at the first review, and decide it by this lead."""

    def rig(lead, incumbent=-0.1):
        remedy = Remedy("memory", "A test asks for it", {"memory": True, "block": 8})
        monkeypatch.setattr(Adapter, "_called_for", lambda self: called_for(self) and [remedy])
        advantage = Advantage(lead, lead, lead, "beats" if lead > 0 else "loses")
        monkeypatch.setattr(Adapter, "_lead", lambda _: (advantage, [incumbent + lead, incumbent]))

    def called_for(adapter, real=Adapter._called_for):
        return [next(real(adapter), None)]

    return rig


@pytest.mark.parametrize(
    ("env", "lead", "outcome"),
    [
        (Toy, 1e9, "kept"),
        (Toy, -1e-9, "dropped"),
        pytest.param(Toy, -1e9, "dropped", marks=pytest.mark.slow),
        pytest.param(DeviceToy, 1e9, "kept", marks=pytest.mark.slow),
        pytest.param(DeviceToy, -1e-9, "dropped", marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly_before_during_and_after_a_trial(trial, env, lead, outcome):
    trial(lead)
    settings = TINY | {"horizon": 6_400, "warmup": 320, "max_episode_steps": 30}
    whole = trimtab.train("auto", env, out="whole", **settings)
    assert outcomes(whole) == [("memory", outcome)]
    assert whole.policy().interface.has_state == (outcome == "kept")
    assert not (whole.path / "checkpoint" / "trial").exists()
    # The incumbent learns from a close challenger's rows, but not from a bad one's.
    assert (replay(whole.path)["reward"].size > 6_000) == (lead > -1)

    def until(steps):
        return trimtab.train(
            "auto", env, out="run", **settings | {"steps": steps, "eval_every": 700}
        )

    before = until(2_000).policy().weights
    during = until(3_000)
    assert outcomes(during) == [("memory", "on trial")]
    for name, array in during.policy().weights.items():
        np.testing.assert_array_equal(array, before[name])
    assert during.transitions()["reward"].size <= 2_016
    until(4_500)
    assert_same_agent(whole.path, until(6_400).path)


@pytest.mark.parametrize(("lead", "outcome"), [(0.03, "kept"), (0.02, "dropped")])
def test_a_memory_has_to_save_a_quarter_of_a_small_cost(trial, lead, outcome):
    trial(lead, incumbent=-0.1)
    run = trimtab.train("auto", Toy, max_episode_steps=30, **TINY)
    assert outcomes(run) == [("memory", outcome)]
    assert ("too small a gain" in log(run)) == (outcome == "dropped")


def test_no_trial_starts_that_a_budget_of_episodes_would_cut_short(trial):
    trial(1e9)
    settings = TINY | {"steps": None, "warmup": 100, "episodes": 100, "max_episode_steps": 30}
    assert outcomes(trimtab.train("auto", Toy, horizon=100_000, **settings)) == []


def test_a_config_repeats_the_choices_and_a_callback_sees_plain_steps(trial):
    trial(1e9)
    shapes = set()

    def watch(event):
        shapes.add(event.kind == "step" and event.data["observation"].shape)

    first = trimtab.train("auto", "toys:Toy", out="a", callback=watch, max_episode_steps=30, **TINY)
    assert shapes == {False, (1, *Toy().observation_space.shape)}
    assert not tomllib.loads((first.path / "config.toml").read_text("utf-8"))["memory"]
    assert "A test asks for it. auto tries memory = true, block = 8." in log(first)
    again = trimtab.train(config="a/config.toml", out="b", quiet=True)
    assert_same_agent(first.path, again.path)


@pytest.mark.slow
def test_an_instance_changes_agents_between_episodes_and_within_its_budget():
    env = trimtab.core.references.load(POSED + "Puck")()
    steps, step = [], env.step
    env.step = lambda action: steps.append(1) or step(action)
    run = trimtab.train("auto", env, steps=20_000, out="run", quiet=True)
    assert outcomes(run)[0] == ("memory", "kept")
    assert run.record["choices"][0]["step"] % 100 == 0
    assert len(steps) <= 20_000


def test_a_given_setting_is_never_open_to_change(trial):
    for name, value in {"discount": 0.99, "focus.on": "zero"}.items():
        assert name in resolved("toys:Toy")["adapt"]
        assert name not in resolved("toys:Toy", **{name: value})["adapt"]
    assert resolved("toys:Toy", "sac")["adapt"] is None
    assert resolved("toys:Toy", adapt="none")["adapt"] is None
    assert resolved("toys:Toy", defaults=2)["adapt"] is None
    with pytest.raises(trimtab.UsageError, match="adapt does not apply to a run with pictures"):
        resolved("toys:Spot", adapt=["memory"])
    trial(1e9)
    run = trimtab.train("auto", "toys:Toy", out="run", memory=False, max_episode_steps=30, **TINY)
    assert outcomes(run) == []


@pytest.mark.parametrize(
    ("given", "held", "summed"), [({}, 4, 6), ({"n_step": 50}, 2, 50), ({"decide_every": 1}, 1, 25)]
)
def test_a_longer_horizon_fits_around_what_was_given(given, held, summed):
    config = resolved("toys:Toy", **given)
    settings = Remedies(config, None, None, Progress(None, None, 1_000))._farther | given
    assert (settings["decide_every"], settings["n_step"]) == (held, summed)


def test_a_setting_that_is_edited_or_typed_beside_a_config_counts_as_given():
    first = trimtab.train("auto", "toys:Toy", out="a", **TINY | {"steps": 100})
    path = first.path / "config.toml"
    path.write_text(path.read_text("utf-8").replace("discount = 0.99", "discount = 0.9"), "utf-8")
    again = trimtab.train(config=path, out="b", memory=False, quiet=True)
    adapt = tomllib.loads((again.path / "config.toml").read_text("utf-8"))["adapt"]
    assert "clock" in adapt
    assert not {"discount", "memory"} & set(adapt)


class Shaped(Reach):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 0.5, *rest


def test_goals_bring_hindsight_unless_it_would_learn_wrong_rewards():
    def kind(env, **settings):
        run = trimtab.train("auto", env, **TINY | {"steps": 100} | settings)
        config = tomllib.loads((run.path / "config.toml").read_text("utf-8"))
        return config["hindsight"]["kind"], log(run)

    assert kind(Reach)[0] == "future"
    assert kind(Reach, hindsight={"kind": "none"})[0] == "none"
    found, said = kind(Shaped)
    assert found == "none"
    assert "auto uses no hindsight: step() gave the reward" in said
    found, said = kind(Reach, recurrent=True, recurrent_width=2)
    assert found == "none"
    assert "recurrent keeps auto from using hindsight" in said


def test_a_floor_lifts_only_terminations_and_a_clock_ends_the_task_at_its_limit():
    flags = np.array([False, True, True, False]), np.array([False, False, False, True])
    rows = Transition((), (), np.float32([-9, -9, 5, -9]), (), *flags, (), ())
    bold = RewardScaler(0.99, (), is_finite=True, terminal_floor=-1.0).scaled((), rows)
    assert bold.reward.tolist() == [-9, -1, 5, -9]
    assert bold.terminated.tolist() == [False, True, True, True]
    assert RewardScaler(0.99, ()).scaled((), rows).terminated.tolist() == flags[0].tolist()


def test_a_clock_and_a_focus_act_alike_in_python_c_and_onnx(train):
    run = train("sac", Toy, clock=True, focus={"scale": 0.01})
    policy, size = run.policy(), Toy().observation_space.shape
    assert [main(["export", "run", name]) for name in ("policy.c", "policy.onnx")] == [0, 0]
    others = InC(), InOnnx(policy)
    reading = np.full(size, 0.1, np.float32)
    actions = [policy(reading) for _ in range(5)]
    assert len({tuple(action) for action in actions}) == 5
    for other in others:
        np.testing.assert_allclose([other(reading) for _ in range(5)], actions, 1e-4, 1e-6)
    assert np.median(abs(replay(run.path)["action"][:40])) < 0.2  # The warm-up's.
    policy.weights["log_std.bias"][...] = -99
    policy.reset()
    np.testing.assert_allclose(policy.sample(reading, 0), actions[0], 1e-4)


@pytest.mark.parametrize("env", [Toy, DeviceToy])
def test_training_holds_each_action_for_as_long_as_it_is_learned_from(train, env):
    rows = replay(
        train("sac", env, decide_every=3, max_episode_steps=8, envs=2, noise={"hold": 1}).path
    )
    is_held = (rows["action"][1:] == rows["action"][:-1]).all(-1)
    np.testing.assert_array_equal(is_held, rows["position"][1:] % 3 > 0)
    store = Store.full(jax.device_put(Transition(**rows)))
    returns = Returns(0.5, n_step=1, decide_every=3)
    batch, _ = returns.fold(returns.window(store, 2 * np.arange(8)))
    rewards, firsts = rows["reward"][:8, 0], np.arange(8) // 3 * 3
    sums = [rewards[t : t + 3] @ 0.5 ** np.arange(min(3, 8 - t)) for t in firsts]
    np.testing.assert_allclose(batch.reward, sums, 1e-5)
    np.testing.assert_array_equal(batch.observation, rows["observation"][firsts, 0])
    assert batch.discount.tolist() == [0.125] * 6 + [0.25] * 2


def test_hindsight_favors_the_rows_in_which_the_goal_moves():
    before = np.zeros((100, 1, 2), np.float32)
    after = before + (np.arange(100) == 50)[:, None, None]
    position = np.arange(100)[:, None]
    store = Store.full(jax.device_put(Transition(before, (), (), after, (), (), position, ())))
    hindsight = Hindsight(Goals(slice(0, 1), (slice(1, 2),), None), moving=0.5)
    candidates = np.tile([7, 46, 9], (1, 4, 1))
    picked = hindsight.favoring_moves(store, candidates, jax.random.key(0))
    assert picked.tolist() == [[46, 46, 7, 7]]
