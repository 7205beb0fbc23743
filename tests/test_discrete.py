"""Actions that are discrete, or that mix discrete and continuous parts."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from by_hand import Adam, assert_close, doubled, head
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import assert_same_agent, replay
from scipy import special, stats
from test_export import compiled, session
from test_updates import ACTOR, CRITIC, EPSILON, B, D, q_values, random_batch
from toy_teams import Shifts
from toys import Toy, box

import trimtab
from trimtab.assembly import from_spaces
from trimtab.assembly.machine import limits
from trimtab.cli.main import main
from trimtab.core.types import Clock, Spec
from trimtab.envs.checks.trials import Trials
from trimtab.envs.source import Source
from trimtab.envs.spaces import action_set
from trimtab.learners import PPO, SAC
from trimtab.learners.ppo import Extras
from trimtab.nets.hybrid import Choose, Hybrid, with_gumbel

SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([[2, 4]], start=[[5, 0]]),
    "binary": spaces.MultiBinary(3),
    "dict": spaces.Dict({"valve": spaces.Box(0, 100, (2,)), "pump": spaces.Discrete(3, start=1)}),
    "nested": spaces.Tuple([spaces.MultiBinary(2), spaces.Dict({"fan": spaces.Box(-5, 1, ())})]),
    "boxes": spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Box(2, 3, (2,))]),
    "counts": spaces.Box(np.array([-7, 0]), np.array([20, 1_000]), dtype=np.int16),
    "order": spaces.Tuple([spaces.Box(0, 255, (2,), np.uint8), box(1), spaces.Discrete(2)]),
}
SPEC = Spec(D, 7, choices=(2, 3))
GROUPS = [0, 1], [2, 3, 4]


class Panel(Toy):
    observation_space = box(2, np.inf)

    def __init__(self, kind):
        super().__init__()
        self.action_space = SPACES[kind]

    def observe(self):
        return np.float32(self.np_random.normal(size=2))

    def pay(self, action):
        assert self.action_space.contains(action)
        return float(spaces.flatten(self.action_space, action)[0])


class Pumps(Toy):
    """The best return is 1. Each pump needs its own valve, and the first is safe but poor."""

    action_space = spaces.Dict({"pump": spaces.Discrete(3), "valve": box(1)})

    def __init__(self):
        super().__init__(1, terminates=True)

    def observe(self):
        self.cue = self.np_random.choice([-1.0, 1.0])
        return np.float32([self.cue])

    def pay(self, action):
        pay, wanted = [(0.3, 0), (self.cue > 0, 0.4), (self.cue < 0, -0.4)][action["pump"]]
        return float(pay - 4 * (action["valve"][0] - wanted) ** 2)


class Switches(Shifts):
    def action_space(self, agent):
        return SPACES["dict" if agent == "boss" else "discrete"]


def leaves(action):
    return np.concatenate([np.ravel(part) for part in jax.tree.leaves(action)])


def parts(actor, observation):
    """Log chances [B, 5], and the means [B, 2] that each pair of options leads to."""
    x = head(actor, "action", observation)
    chances = np.hstack([special.log_softmax(x[:, group], 1) for group in GROUPS])
    shares = x[:, 5:].reshape(B, 5, 2)
    return chances, lambda picks: shares[np.arange(B)[:, None], picks].mean(1)


def picked(scores):
    return np.stack([group[0] + scores[:, group].argmax(1) for group in GROUPS], 1)


def batch_with_choices():
    batch, scores = random_batch(0), np.random.default_rng(1).normal(size=(B, 5))
    chosen = np.eye(5, dtype=np.float32)[picked(scores)].sum(1)
    return batch._replace(action=np.hstack([batch.action, chosen])), picked(scores)


def test_options_are_drawn_with_their_chances():
    scores = np.float32([0, 1, 2, -1, 0.5])
    noise = with_gumbel(
        jax.random.normal(jax.random.key(0), (20_000, 5)), Spec(1, 5, choices=(2, 3))
    )
    drawn = Hybrid(Choose(0, (2, 3), True), np.tile(scores, (20_000, 1)), np.zeros(1)).sample(
        np.array(noise)
    )
    expected = np.concatenate([special.softmax(scores[group]) for group in GROUPS])
    np.testing.assert_allclose(drawn.mean(0), expected, atol=0.01)


def test_an_update_of_sac():
    sac = SAC(SPEC, actor=ACTOR, critic=CRITIC, temperature=0.4, temperature_rate=0.1)
    first, (batch, _) = sac.init(np.random.default_rng(0)), batch_with_choices()
    first.log_temperature.weights[1] = np.log(0.7)
    state, errors, metrics = jax.jit(
        lambda: sac.update(first, batch, jax.random.key(0), Clock(0, 0, 0.0))
    )()
    next_noise, noise = np.array(jax.random.normal(jax.random.key(0), (2, B, 7)), float)
    actor, critics = doubled(first.actor.weights), doubled(first.critics.weights)

    def drawn(observation, noise):
        return picked(parts(actor, observation)[0] - np.log(-stats.norm.logcdf(noise[:, 2:])))

    def cost(observation, picks, noise, chances):
        """The entropy's cost less the value, and the continuous part's log density."""
        mean, std = parts(actor, observation)[1](picks), np.exp(head(actor, "log_std", observation))
        u = mean + std * noise[:, :2]
        log_pi = (stats.norm.logpdf(u, mean, std) - np.log(1 - np.tanh(u) ** 2)).sum(1)
        action = np.hstack([np.tanh(u), np.eye(5)[picks].sum(1)])
        of_choices = np.take_along_axis(chances, picks, 1).sum(1)
        return 0.4 * log_pi + 0.7 * of_choices - q_values(critics, observation, action).min(
            0
        ), log_pi

    ahead = batch.next_observation
    soft = -cost(ahead, drawn(ahead, next_noise), next_noise, parts(actor, ahead)[0])[0]

    def td_errors():
        return (
            q_values(critics, batch.observation, batch.action)
            - batch.reward
            - batch.discount * soft
        )

    assert_close(errors, abs(td_errors()).max(0))
    Adam(critics, 0.08, EPSILON).minimize(lambda: (batch.weight * td_errors() ** 2).sum() / B)
    before, picks = parts(actor, batch.observation)[0], drawn(batch.observation, noise)

    def each_option():
        forced = (np.where(np.arange(2) == (n > 1), n, picks) for n in range(5))
        return np.stack([cost(batch.observation, each, noise, before) for each in forced], -1)

    def actor_loss():
        by_chance = (np.exp(parts(actor, batch.observation)[0]) * costs).sum(1)
        alike = np.mean([each_option()[0][:, group].mean(1) for group in GROUPS], 0)
        return (batch.actor_weight * (by_chance + alike)).mean()

    (costs, log_pi), chances = each_option(), np.exp(before)
    Adam(actor, 0.05, EPSILON).minimize(actor_loss)
    assert_close(state.actor.weights, actor)
    entropy = np.array([-(chances * log_pi).sum() / 2, -(chances * before).sum()]) / B
    assert_close(metrics["entropy"], entropy.sum())
    assert_close(metrics["actor_loss"], (batch.actor_weight * (chances * costs).sum(1)).mean() / 2)
    surplus = entropy - [-2, 0.3 * np.log(6)]
    assert_close(state.log_temperature.weights, np.log([0.4, 0.7]) - 0.1 * np.sign(surplus))


def test_an_update_of_ppo():
    ppo = PPO(SPEC, actor=ACTOR, critic=ACTOR, entropy_bonus=0.1, initial_std=0.7, clip_range=0.2)
    first, (batch, picks) = ppo.init(np.random.default_rng(0)), batch_with_choices()
    actor, advantage = doubled(first.actor.weights), stats.zscore(batch.reward)

    def log_density():
        chances, means = parts(actor, batch.observation)
        own = stats.norm.logpdf(batch.action[:, :2], means(picks), np.exp(actor["log_std"]))
        return own.sum(1) + np.take_along_axis(chances, picks, 1).sum(1)

    def actor_loss():
        ratio, chances = np.exp(log_density() - old), np.exp(parts(actor, batch.observation)[0])
        entropy = stats.norm.entropy(scale=np.exp(actor["log_std"])).sum()
        entropy += special.entr(chances).sum() / B
        gain = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
        return -gain - 0.1 * entropy

    old = log_density() + np.linspace(-0.4, 0.4, B)
    batch = batch._replace(extras=Extras(np.float32(old), advantage, advantage))
    state = jax.jit(ppo.update)(first, batch, None, Clock(0, 0, 0.0))[0]
    Adam(actor, 0.05, EPSILON).minimize(actor_loss)
    assert_close(state.actor.weights, actor)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [*zip(SPACES, ["sac", "ppo", "sac", "sac", "ppo", "td3", "td3", "sac"], strict=True)],
)
def test_the_policy_file_onnx_and_c_agree(train, kind, algorithm):
    run = train(algorithm, Panel, env_kwargs={"kind": kind}, actor={"output_scale": 1.0})
    seen = np.float32(3 * np.random.default_rng(0).normal(size=(200, 2)))
    policy, act = trimtab.load_policy(run.path), compiled(run)
    assert SPACES[kind].contains(policy(seen[0]))
    ours = np.array([leaves(policy(each)) for each in seen])
    assert len(np.unique(ours, axis=0)) > 1
    np.testing.assert_allclose([act(*each) for each in seen], ours, atol=1e-3)
    *in_onnx, _outside, _rejected = session(run).run(None, {"observation": seen})
    for each in in_onnx, jax.tree.leaves(policy.batch(seen)):
        np.testing.assert_allclose(np.hstack([x.reshape(200, -1) for x in each]), ours, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("auto", 2_000), ("ppo", 60_000)])
def test_at_its_defaults_it_finds_the_valve_for_each_pump(algorithm, steps):
    run = trimtab.train(algorithm, Pumps, steps=steps, out="run", quiet=True)
    assert run.evaluate().mean > 0.9


@pytest.mark.slow
def test_a_run_with_memory_and_a_baseline_continues_exactly_and_every_tool_takes_it(train):
    def steady(observation):
        return {"pump": 2, "valve": [30, 40]}

    own = {"env": Panel, "env_kwargs": {"kind": "dict"}, "memory": True, "horizon": 200}
    whole = train("auto", out="whole", **own)
    train("auto", steps=90, **own)
    run = train("auto", **own)
    assert_same_agent(run.path, whole.path)
    assert {tuple(row) for row in replay(run.path)["action"][:, 0, 2:]} == {*map(tuple, np.eye(3))}
    (trace,) = run.evaluate_baseline(1, baseline=steady, trace=True).traces
    assert [values[0] for values in trace.actions.values()] == pytest.approx([2, 30, 40])
    policy, act = run.policy(), compiled(run)
    for seen in itertools.product([-1.0, 2.0], repeat=2):
        np.testing.assert_allclose(act(*seen), leaves(policy(seen)), atol=1e-3)
    assert main(["export", "run", "policy.onnx"]) == main(["report", "run"]) == 0
    assert main(["check", "test_discrete:Pumps", "--seconds", "1"]) == 0


@pytest.mark.slow
def test_a_team_and_a_vector_environment(train):
    policy = train("auto", Switches).policy()
    actions = policy({"boss": {"note": [3, 1, 0]}, "worker_0": [0, 1, 0]})
    assert all(Switches().action_space(name).contains(own) for name, own in actions.items())
    vector = SyncVectorEnv([lambda: Panel("nested")] * 2)
    assert train("ppo", vector, envs=2, out="vector").record["status"] == "finished"


def test_a_box_of_integers_is_rounded_to_the_nearest():
    bounds = action_set(SPACES["counts"], None, None, None)
    every = np.column_stack([np.arange(1_001) % 28 - 7, np.arange(1_001)])
    for decode in bounds.decode, jax.jit(bounds.decode):
        for offset in -0.4, 0, 0.4:
            sent = decode(bounds.encode(every + offset))
            assert sent.dtype == np.int16
            assert (sent == every).all()
    assert not bounds.matches(replace(bounds, dtype="float32"))
    assert action_set(SPACES["counts"], None, (0,), (5,)).decode(np.ones(2)).tolist() == [5, 5]
    with pytest.raises(trimtab.UsageError, match="action_low must be too"):
        action_set(SPACES["counts"], None, (0.5,), None)


def test_rounding_may_not_pass_a_rate_limit(train):
    with pytest.raises(trimtab.UsageError, match="needs a Box of floats"):
        train(env=Panel, env_kwargs={"kind": "counts"}, rate_limit=1.5)


def test_a_team_takes_tuples_of_actions():
    class Nested(Shifts):
        def action_space(self, agent):
            return SPACES["nested" if agent == "boss" else "order"]

    trials = Trials(Source(Nested).open(1), math.inf)
    assert trials.play(0, trials.random(0)).ended  # Each step asserts that the spaces hold.


@pytest.mark.parametrize(("algorithm", "measured"), [("sac", 70), ("ppo", 8.4)])
def test_options_count_toward_the_memory_of_an_update(monkeypatch, algorithm, measured):
    """`measured` is the GB of temporary buffers that XLA reports for the update."""
    actions = spaces.Tuple([box(2_000), spaces.MultiBinary(128)])
    config, interface = from_spaces.describe(algorithm, box(4), actions, {"steps": 200})
    monkeypatch.setattr(limits, "free_memory", lambda: 1.5e9 * measured)
    limits.require_fitting(config, interface)
    monkeypatch.setattr(limits, "free_memory", lambda: 1e9 * measured)
    with pytest.raises(trimtab.UsageError, match="Lower batch_size or the number of options"):
        limits.require_fitting(config, interface)


@pytest.mark.slow
def test_an_agent_learns_from_a_log_and_from_the_action_that_was_applied():
    Path("log.csv").write_text("obs,action_0,action_1,reward,terminated\n1,2,0.5,7,1\n")
    own = {"warmup": 100, "block": 1, "demonstrations": {"load": "log.csv"}}
    agent = trimtab.Agent("auto", Pumps.observation_space, Pumps.action_space, **own)
    assert Pumps.action_space.contains(agent.act([1.0]))
    with pytest.raises(trimtab.UsageError, match="not a whole number from 0 to 2"):
        agent.observe([1.0], 0, True, False, action={"pump": 0.5, "valve": [0]})
    agent.observe([1.0], 0, True, False, action={"pump": 1, "valve": [-0.25]})
    agent.learn()
    agent.save("agent")
    assert replay(Path("agent"))["action"].ravel().tolist() == [-0.25, 0, 1, 0]


@pytest.mark.parametrize(
    ("algorithm", "own", "message"),
    [
        ("td3", {}, "TD3 needs continuous actions.*auto, sac or ppo"),
        ("sac", {"rate_limit": 1}, "rate_limit needs actions that are one Box"),
        ("sac", {"residual": True, "baseline": dict}, "residual needs actions that are one Box"),
        ("sac", {"action_low": 0}, "apply to a Box"),
    ],
)
def test_refusals(train, algorithm, own, message):
    with pytest.raises(trimtab.UsageError, match=message):
        train(algorithm, Pumps, **own)
