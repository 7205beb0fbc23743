"""Memory, a residual, smoothness, a rate limit, limits and drawn plants, in training."""

import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same_agent, learning_metrics, metrics, replay
from toy_plants import PI, Stepping, Tank, episode, shut

import trimtab
from trimtab.agent.penalties import CORRECTION_COST, FIRST, TRAVEL_COST, Penalties
from trimtab.core.types import Transition
from trimtab.learners import TD3
from trimtab.monitor.shortfall import best_standing, shortfall
from trimtab.policy.chain import Chain
from trimtab.policy.stages import Filters, LastAction, with_stages
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field
from trimtab.spaces.signals import Limit, Signal

EVERYTHING = {
    "baseline": PI,
    "residual": True,
    "memory": True,
    "smoothness": 1,
    "rate_limit": [1.5, 0.1],
    "limits": ["spill < 1", "level > -1"],
    "randomize": {"gain": [0.8, 1.2]},
}


def test_the_memory_is_a_cascade_of_lags():
    plain = Interface((Field((), (1,)),), Bounds((-1,), (1,), (1,), "float32"))
    chain = Chain(with_stages(plain, [LastAction(), Filters(rates=(1.0, 0.5))]))
    seen, taken = np.float32([[2], [6], [7], [7]]), np.float32([[0.5], [-1], [-1]])
    assert chain.along(seen, taken)[:, 1:].tolist() == [
        [0, 0, 0, 0, 0],
        [0.5, 4, 0.5, 0, 0],
        [-1, 1, -1.5, 4, 0.5],
        [-1, 0, 0, 3, -1.25],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["auto", "td3", "ppo"])
def test_everything_at_once_resumes_exactly_and_is_in_the_file(train, algorithm):
    def stop(event):
        if event.kind == "step" and event.step > 100:
            raise KeyboardInterrupt

    whole = train(algorithm, Tank, out="whole", **EVERYTHING)
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, Tank, callback=stop, **EVERYTHING)
    assert 0 < trimtab.Run("run").record["steps"] < 200
    resumed = trimtab.resume("run", quiet=True)
    assert_same_agent(whole.path, resumed.path)
    assert learning_metrics(whole.path)[-1] == learning_metrics(resumed.path)[-1]

    played, policy = whole.evaluate(2), trimtab.load_policy(whole.path, baseline=PI())
    for seed, total in zip(played.seeds, played.returns, strict=True):
        _, actions, rewards = episode(Tank(), policy, seed)
        assert rewards.sum() == pytest.approx(total, rel=1e-5)
        assert abs(np.diff(actions, axis=0)).max(0)[0] <= 1.5 + 1e-5
    with pytest.raises(trimtab.UsageError, match="baseline=PID"):
        trimtab.load_policy(whole.path)([1, 2])


def test_a_residual_starts_as_the_baseline_and_stays_near_it(train):
    run = train("sac", Tank, baseline=PI, residual=True, residual_limit=0.1, eval_every=100)
    first = metrics(run.path)[0]
    assert first["step"] == 0
    assert first["eval_return"] == first["eval_baseline"]
    policy = run.policy()
    policy.weights["action.bias"] = np.float32([50, -50])
    observations, actions, _ = episode(Tank(), policy, 0)
    alone = PI()
    alone.reset()
    theirs = np.clip([alone(each) for each in observations], [0, -1], [10, 3])
    np.testing.assert_allclose(actions, theirs + np.array([1, -0.4]), atol=1e-5)


def test_exploration_keeps_the_rate_limit_and_plants_are_drawn(train):
    taken, gains = [], set()

    class Watched(Tank):
        def pay(self, action):
            if self.t > 1:
                taken.append(abs(action - self.before))
            self.before = action.copy()
            gains.add(self.gain)
            return super().pay(action)

    train(env=Watched, rate_limit=[1.5, 0.1], randomize={"gain": [2, 3]})
    np.testing.assert_allclose(np.max(taken, 0), [1.5, 0.1], rtol=1e-4)
    assert len(gains) > 6
    assert 2 <= min(gains) < max(gains) <= 3


def test_penalties_by_hand():
    limit = Limit(Signal("x", 0), True, 1.0)
    penalties = Penalties(2.0, slice(1, 2), (limit,), 2, False, patience=40)
    before = np.float32([[0, 0.9], [0, 0.5], [0, 0], [0, 0]])
    after = np.float32([[0, 0.1], [0, 0.25], [2, 0], [4, 0]])
    rows = Transition(before, (), np.zeros(4), after, (), (), np.arange(4), ())
    state = penalties.init()
    costs = np.array([0, 2 * TRAVEL_COST / 4, FIRST * 1.5 / 2, FIRST * 2.5 / 2])
    charged = penalties.charged(state, rows, True).reward
    np.testing.assert_allclose(charged, costs.mean() - costs, rtol=1e-5)
    assert penalties.observe(state, rows).log_cost == pytest.approx(np.log(FIRST) + 0.1)
    residual = replace(penalties, smoothness=0, limits=(), is_residual=True)
    corrected = rows._replace(action=np.float32([[0], [0], [-0.5], [3]]))
    costs = CORRECTION_COST * np.array([0, 0, 0.5, 1])
    np.testing.assert_allclose(residual.charged((), corrected, True).reward, costs.mean() - costs)
    kept = rows._replace(next_observation=before)
    assert penalties.observe(state, kept).log_cost < state.log_cost


@pytest.mark.parametrize(
    ("settings", "found"),
    [({}, True), ({"anticipate": True}, False), ({"env_kwargs": {"has_clock": True}}, False)],
)
def test_only_a_setpoint_that_cannot_be_foreseen_is_left_out(train, settings, found):
    log = train(env=Stepping, memory=True, horizon=8_000, **settings).path / "log.txt"
    named = re.findall(r"(\S+) is taken for a setpoint", log.read_text(encoding="utf-8"))
    assert named == ["observation[1]"] * found


def test_a_row_in_which_a_setpoint_steps_teaches_no_value(train):
    class Weighing(TD3):
        metrics = (*TD3.metrics, "weight", "holds")

        def update(self, state, batch, key, clock):
            state, errors, figures = super().update(state, batch, key, clock)
            holds = batch.observation[:, 1] == batch.next_observation[:, 1]
            weight = (batch.weight * ~holds).mean()
            return (
                state,
                errors,
                figures | {"weight": weight, "holds": (batch.weight * holds).mean()},
            )

    row = metrics(train(Weighing, Stepping, memory=True, horizon=8_000).path)[-1]
    assert row["weight"] == 0
    assert 0.8 < row["holds"] < 1


@pytest.mark.slow
def test_training_learns_to_keep_a_limit_that_the_reward_pulls_against():
    run = trimtab.train("auto", Tank, steps=6_000, limits=["spill < 0"], quiet=True)
    played = run.evaluate()
    assert played.breach_rate < 0.01
    assert played.mean > -150  # Shut, it gets -600.
    free = run.evaluate_baseline(baseline=PI)
    assert free.breach_rate > 0.4
    assert np.allclose(
        replay(run.path)["info"][..., 0],
        replay(run.path)["next_observation"][..., 0] - 4,
        atol=1e-5,
    )


def test_the_best_policy_is_one_that_keeps_the_limits(train):
    class Worsening(Tank):
        is_late = False

        def pay(self, action):
            return float(self.is_late)

        def info(self):
            return {"spill": float(self.is_late)}

    def watch(event):
        Worsening.is_late |= event.kind == "evaluation" and event.step > 0

    run = train(env=Worsening, limits="spill <= 0.5", eval_every=100, callback=watch)
    assert (run.record["eval_return"], best_standing(run.path)[0][:2]) == (30, (0, 0))
    assert "breached a limit in 100.00% of steps" in shortfall(run.path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"residual": True}, "needs a baseline"),
        ({"baseline": lambda x: [1, 2, 3]}, "should return 2 finite"),
        ({"baseline": lambda x: 1 / 0}, "baseline raised ZeroDivisionError"),
        ({"baseline": shut, "residual": True, "action_repeat": 2}, "action_repeat = 1"),
        ({"rate_limit": [1, 2, 3]}, "one for each action"),
        ({"limits": ["spil < 1"]}, "spil is no number in the info"),
        ({"limits": ["level < 1"], "action_repeat": 2}, "limits needs action_repeat = 1"),
        ({"limits": ["level = 1"]}, "should read like"),
        ({"limits": ["obs[2] < 1"]}, r"only level \(m\), target"),
        ({"observation_names": ["a"]}, "needs 2 names"),
        ({"randomize": {"gain": [2, 1]}}, "a lower and a higher"),
        ({"randomize": {"gian": [1, 2]}}, "gian"),
    ],
)
def test_mistakes_are_named(train, settings, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(env=Tank, **settings)


@pytest.mark.slow
def test_memory_in_workers_and_for_an_environment_in_jax(train):
    settings = {"memory": True, "envs": 2, "baseline": PI, "residual": True}
    here, apart = (train(env=Tank, out=f"w{n}", workers=n, **settings) for n in (0, 2))
    assert_same_agent(here.path, apart.path)
    in_jax = train(env="trimtab/Pendulum-v0", memory=True)
    assert in_jax.policy().interface.has_state
    assert 'loop = "device"' in (in_jax.path / "config.toml").read_text()
