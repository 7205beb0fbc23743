"""Action masks: the arithmetic, and that no forbidden action is ever sent."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from toy_teams import Game
from toys import DeviceToy, Toy, box

import trimtab
from trimtab.core.types import Batch, Clock, Spec
from trimtab.envs import masks
from trimtab.envs.checks.preflight import Preflight
from trimtab.envs.checks.trials import Trials
from trimtab.envs.source import Source
from trimtab.learners.sac import CHOICE_ENTROPY, SAC
from trimtab.monitor.references import evaluate_baseline
from trimtab.nets.hybrid import Choose, Hybrid
from trimtab.nets.network import Network

PLACES = "observation", "nested", "info", "method"
MIXED = spaces.Dict(a=spaces.Discrete(2, start=-1), b=box(1), c=spaces.MultiDiscrete([3]))


class Forbidden(BaseException):
    """No code that outlasts a simulator's errors catches this one."""


class Gated(Toy):
    """Opens two of five gates, and pays the number of the one that is taken."""

    action_space = spaces.Discrete(5, start=2)

    def __init__(self, where, last="usual", is_strict=True, **toy):
        super().__init__(**toy)
        self.where, self.last, self.is_strict = where, last, is_strict
        inner = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(5))
        nested = spaces.Dict(state=inner, z=box(1))
        self.observation_space = {"observation": inner, "nested": nested}.get(where, box(1))
        if where == "method":
            self.action_masks = self.given

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def given(self):
        if self.t < self.length or self.last == "usual":
            return self.open
        return 0 * self.open if self.last == "empty" else None

    def observe(self):
        self.open = self.np_random.permutation(np.int8([1, 1, 0, 0, 0]))
        x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        inner = {"x": x} | ({} if self.given() is None else {"action_mask": self.given()})
        return {"observation": inner, "nested": {"state": inner, "z": x}}.get(self.where, x)

    def pay(self, action):
        if self.is_strict and not self.open[action - 2]:
            raise Forbidden
        return float(action)

    def info(self):
        is_given = self.where == "info" and self.given() is not None
        return {"action_masks": self.given()} if is_given else {}


class Fixed(Toy):
    """Gives one mask at a reset and another after a step, and keeps the actions that it gets."""

    def __init__(self, space, first, later=...):
        super().__init__()
        self.action_space, self.sent = space, []
        self.first, self.later = first, first if later is ... else later

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": self.first}

    def pay(self, action):
        self.sent.append(tuple(spaces.flatten(self.action_space, action).tolist()))
        return 0.0

    def info(self):
        return {"action_mask": self.later}


class GatedTeam(Game):
    """`player_1` has a mask. `player_0` has one too, unless masks come in `info`."""

    def __init__(self, where):
        super().__init__(length=4, terminates=False)
        self.where = where
        if where == "method":
            self.action_masks = lambda: self.open

    def observation_space(self, agent):
        inner = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(3))
        return inner if self.where == "observation" else box(1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return super().reset(seed)[0], self.infos()

    def step(self, actions):
        if not all(mask[actions[name]] for name, mask in self.open.items()):
            raise Forbidden
        return *super().step({name: [own] for name, own in actions.items()})[:4], self.infos()

    def pay(self, *actions):
        return actions

    def observe(self):
        names = self.possible_agents[self.where == "info" :]
        self.open = {name: self.rng.permutation([1, 1, 0]) * bool(self.agents) for name in names}
        if self.where != "observation":
            return super().observe()
        return {name: {"x": [0.0], "action_mask": mask} for name, mask in self.open.items()}

    def infos(self):
        own = self.open if self.where == "info" else {}
        return {n: {"action_mask": own[n]} if n in own else {} for n in self.possible_agents}


class GatedDevice(DeviceToy):
    """Forbids one action in turn, and stops a run with a NaN for it. A share of episodes jams."""

    action_space = spaces.Discrete(3)

    def __init__(self, where, jams=0.0):
        self.where, self.jams = where, jams
        if where == "observation":
            self.observation_space = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(3))
        if where == "method":
            self.action_masks = self.mask

    def mask(self, state):
        return (jnp.arange(3) != state[1] % 3) & (state[0] >= self.jams)

    def shown(self, state):
        given = {"action_mask": self.mask(state)}
        seen = given | {"x": state[:1]} if self.where == "observation" else state
        return seen, given if self.where == "info" else {}

    def reset(self, key):
        state = super().reset(key)[0]
        return state, *self.shown(state)[: 1 + (self.where == "info")]

    def step(self, state, action, key):
        reward = jnp.where(self.mask(state)[action] | (self.jams > 0), 1.0, np.nan)
        seen, info = self.shown(state := state.at[1].add(1))
        return state, seen, reward, False, info


class Hidden(gymnasium.Wrapper):
    action_masks = None


def opened(env, **settings):
    preflight = Preflight(Source(env, refuses_masks=True, **settings))
    preflight.find_masks()
    return closing(preflight.source.open(1))


def play_randomly(env, episodes=3, **settings):
    with opened(env, **settings) as simulators:
        trials = Trials(simulators, 60)
        for seed in range(episodes):
            trials.play(seed, trials.random(seed), 20)
        return trials.interface


MASK = np.float32([[1, 0, 1, 1, 1], [0, 1, 0, 0, 1], [1, 1, 1, 1, 0]])
"""Rows for a choice of three options and one of two."""


def chances_by_hand(scores):
    weights = np.exp(scores.astype(float)) * MASK
    return np.hstack([part / part.sum(1, keepdims=True) for part in np.hsplit(weights, [3])])


def test_chances_densities_and_entropy_count_only_allowed_options():
    scores = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32) + 30 * (1 - MASK)
    policy = partial(Hybrid, Choose(0, (3, 2), False), log_std=jnp.zeros(0), mask=jnp.array(MASK))
    chances, action = (
        chances_by_hand(scores),
        np.float32([[0, 0, 1, 0, 1], MASK[1], [1, 0, 0, 1, 0]]),
    )
    found = np.exp(policy(scores).log_chances)
    assert (found[MASK == 0] == 0).all()
    np.testing.assert_allclose(found, chances, 1e-5)
    logs = np.log(np.where(MASK, chances, 1))
    np.testing.assert_allclose(policy(scores).log_density(action), (action * logs).sum(1), 1e-5)
    np.testing.assert_allclose(policy(scores).entropy(), -(chances * logs).sum(1).mean(), 1e-5)
    slope = jax.grad(lambda x: policy(x).entropy() + policy(x).log_density(action).sum())(scores)
    assert np.isfinite(slope).all()
    assert (slope[MASK == 0] == 0).all()
    noise = np.random.default_rng(1).gumbel(size=(20_000, 3, 5))
    drawn = Hybrid(Choose(0, (3, 2), False), scores, np.zeros(0), MASK).sample(noise).mean(0)
    assert not drawn[MASK == 0].any()
    np.testing.assert_allclose(drawn, chances, atol=0.015)


def test_sac_expects_over_allowed_options():
    losses, scores = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(np.float32)
    policy = Hybrid(Choose(0, (3, 2), True), scores, jnp.zeros(1), jnp.array(MASK))
    expected = (chances_by_hand(scores) * losses).sum(1) / 2
    np.testing.assert_allclose(policy.expected(np.where(MASK, losses, -1e20).T), expected, 1e-4)
    slope = jax.grad(lambda losses: policy.expected(losses).sum())(losses.T).T
    evenly = chances_by_hand(0 * scores) / 2
    np.testing.assert_allclose(slope, evenly, 1e-6)


def test_sac_aims_at_an_entropy_within_reach_and_outlasts_an_empty_mask():
    sac = SAC(Spec(5, 6, choices=(3, 2), mask=0), actor=Network(hidden=(4,)))
    action = np.float32([[0, 1, 0, 0, 1, 0], [0, *MASK[1]], [0, 1, 0, 0, 1, 0]])
    batch = Batch(MASK, action, np.ones(3), 0 * MASK, np.ones(3))
    most = np.log([2 * 2, 1, 3]).mean()
    np.testing.assert_allclose(sac._entropy_target(batch, None), [-1, CHOICE_ENTROPY * most], 1e-6)
    state = sac.init(np.random.default_rng(0))
    after = jax.jit(lambda own: sac.update(own, batch, jax.random.key(0), Clock(0, 0, 0.0)))(state)
    assert all((abs(leaf) < 100).all() for leaf in jax.tree.leaves(after))


@pytest.mark.parametrize("last", ["empty", "absent"])
@pytest.mark.parametrize("where", PLACES)
def test_random_trials_obey_a_mask_that_the_last_observation_may_lack(where, last):
    env = gymnasium.wrappers.RecordEpisodeStatistics(Gated(where, last))
    assert play_randomly(env, stack=2).mask_is_beside == (where in ("info", "method"))


@pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
@pytest.mark.parametrize("where", ["observation", "info", "method"])
def test_a_vector_environment_obeys_in_every_row(where, mode):
    copies = [partial(Gated, where, "empty", length=n) for n in (9, 2, 3)]
    assert play_randomly(SyncVectorEnv(copies, autoreset_mode=mode)).mask


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.Discrete(3, start=-1), [True, False, True], [-1, 1]),
        (spaces.MultiDiscrete([2, 3]), np.array([0.0, 1, 1, 0, 1]), [[1, 0], [1, 2]]),
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), [[1, 0], [1, 2]]),
        (spaces.MultiBinary(2), np.array([[0, 1], [1, 1]]), [[1, 0], [1, 1]]),
    ],
    ids=["Discrete", "flat", "tuple", "MultiBinary"],
)
def test_each_form_of_mask_leaves_just_its_options(space, mask, allowed):
    wanted = {tuple(spaces.flatten(space, np.array(each)).tolist()) for each in allowed}
    copies = [Fixed(space, mask) for _ in range(3)]
    play_randomly(copies[0])
    play_randomly(SyncVectorEnv([lambda: copies[1], lambda: copies[2]]))
    assert all(set(env.sent) == wanted for env in copies)


@pytest.mark.parametrize("mask", [[0, 1, 0, 0, 1], {"c": ([0, 0, 1],), "b": None, "a": [0, 1]}])
def test_a_mask_of_mixed_actions_covers_the_options_in_order(mask):
    play_randomly(env := Fixed(MIXED, mask))
    assert {(*sent[:2], *sent[3:]) for sent in env.sent} == {(0, 1, 0, 0, 1)}


@pytest.mark.parametrize(
    ("first", "later", "words"),
    [
        ([1, 1], ..., "a 0 or 1 for each of the 3 options"),
        ([1, 2, 0], ..., r"a 0 or 1 .* got \[+1, 2, 0\]"),
        ([1, np.nan, 0], ..., "a 0 or 1"),
        ("110", ..., "a 0 or 1"),
        ([0, 0, 0], ..., "allows no option"),
        ([1, 1, 0], [0, 0, 0], "allows no option"),
        ([1, 1, 0], None, "is missing"),
        (None, [1, 1, 0], "turned up"),
    ],
)
def test_a_faulty_mask_is_explained(first, later, words):
    make = partial(Fixed, spaces.Discrete(3), first, later)
    for env in make(), SyncVectorEnv([make] * 2):
        with pytest.raises(trimtab.UsageError, match=words):
            play_randomly(env)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"action_repeat": 2}, "action_repeat = 1"), ({"privileged": ("state",)}, "privileged")],
)
def test_settings_that_would_break_a_mask_are_refused(settings, words):
    with pytest.raises(trimtab.UsageError, match=words):
        play_randomly(Gated("nested"), **settings)


@pytest.mark.parametrize("where", ["observation", "info", "method"])
def test_trials_obey_in_a_team_and_on_a_device(where):
    team = play_randomly(partial(GatedTeam, where))
    assert [bool(agent.mask) for agent in team.each] == [where != "info", True]
    assert play_randomly(partial(GatedDevice, where)).mask


@pytest.mark.parametrize("where", ["info", "method"])
def test_a_randomized_environment_in_jax_has_the_mask_of_its_draw(where):
    class Drawn(GatedDevice):
        def __init__(self, shut=0):
            super().__init__(where)
            self.shut = shut

        def mask(self, state):
            return jnp.arange(3) != self.shut

    with opened(Drawn, randomize={"shut": (0, 2)}, randomize_whole=("shut",)) as simulators:
        trials = Trials(simulators)
        played = [trials.play(seed, trials.random(seed), 8) for seed in range(6)]
    assert len({each.frames[0, -3:].argmin() for each in played}) > 1


def test_a_baseline_may_not_break_the_mask():
    source = Source(Gated, {"where": "observation"}, baseline=lambda seen: 2, refuses_masks=True)
    with pytest.raises(trimtab.UsageError, match="baseline chose an option"):
        evaluate_baseline(source, [0], 99)
    obeying = replace(source, baseline=lambda seen: 2 + seen["action_mask"].argmax())
    assert evaluate_baseline(obeying, [0], 99).lengths == [8]


def test_taxi_is_obeyed_but_not_a_hidden_mask_or_one_of_continuous_actions():
    (taxi,) = (name for name in gymnasium.registry if name.startswith("Taxi"))
    assert play_randomly(taxi).mask
    assert not play_randomly(Hidden(Gated("method", is_strict=False))).mask
    assert not play_randomly(Fixed(box(1), [1, 0])).mask


@pytest.mark.parametrize("where", ["observation", "info", "method"])
def test_wolpertinger_refuses_a_mask(train, where):
    with pytest.raises(trimtab.UsageError, match="wolpertinger cannot obey"):
        train("wolpertinger", partial(Gated, where))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "where", "settings"),
    [
        ("sac", "info", {"noise.kind": "gaussian", "stack": 2, "memory": True, "smoothness": 1}),
        ("sac", "nested", {"privileged": ("z",), "stack": 2}),
        ("ppo", "method", {"workers": 1}),
        ("ppo", "info", {}),
    ],
)
def test_training_and_its_policy_obey(train, algorithm, where, settings):
    own = {"where": where, "last": "empty"}
    run = train(algorithm, Gated, env_kwargs=own, **settings)
    assert np.isfinite(run.evaluate(2).returns).all()
    policy, env = trimtab.load_policy(run.path), Gated(**own, length=40)
    observation = env.reset(seed=0)[0]
    for act in [policy, policy.sample] * 19:
        given = {} if where == "nested" else {"action_mask": env.open}
        observation = env.step(act(observation, **given))[0]
    if where == "nested":
        return
    with pytest.raises(trimtab.UsageError, match="action_mask is needed"):
        policy(observation)
    with pytest.raises(trimtab.UsageError, match="allows no option"):
        policy(observation, action_mask=np.zeros(5))
    if not policy.interface.has_state:
        assert policy.batch(np.zeros((5, 1)), action_mask=np.eye(5)).tolist() == [2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "where"), [("sac", "info"), ("ppo", "observation")])
def test_a_team_trains_and_obeys(train, algorithm, where):
    policy = trimtab.load_policy(train(algorithm, GatedTeam, env_kwargs={"where": where}).path)
    for option, mask in enumerate(np.eye(3)):
        seen = {"player_1": [0] if where == "info" else {"x": [0], "action_mask": mask}}
        given = {"player_1": mask} if where == "info" else None
        assert policy(seen, action_mask=given) == {"player_1": option}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "where"), [("sac", "observation"), ("ppo", "info")])
def test_the_device_loop_obeys(train, algorithm, where):
    assert train(algorithm, GatedDevice, env_kwargs={"where": where}).evaluate(1).returns == [8]


@pytest.mark.slow
def test_the_device_loop_explains_an_empty_mask(train):
    with pytest.raises(trimtab.RunError, match=r"At step .* allows no option"):
        train("ppo", GatedDevice, env_kwargs={"where": "method", "jams": 0.1}, steps=2_000)


@pytest.mark.slow
def test_a_method_is_called_in_the_processes_of_a_vector_environment():
    copies = [partial(Gated, "method")] * 2
    with closing(AsyncVectorEnv(copies, shared_memory=False, context="spawn")) as env:
        assert play_randomly(env).mask


@pytest.mark.slow
@pytest.mark.parametrize("where", ["observation", "info"])
def test_a_run_that_ignored_its_mask_goes_on_but_starts_no_other(train, monkeypatch, where):
    own = {"env": Gated, "env_kwargs": {"where": where, "is_strict": False}}
    with monkeypatch.context() as earlier:
        earlier.setattr(masks, "KEYS", ())
        train("ppo", steps=8, **own)
    run = train("ppo", steps=16, **own)
    assert run.record["steps"] == 16
    assert run.evaluate(1).lengths == [8]
    assert not trimtab.load_policy(run.path).interface.mask
    with pytest.raises(trimtab.UsageError, match="made without an action mask"):
        train("ppo", out="other", init_from=str(run.path), **own)


@pytest.mark.parametrize(("algorithm", "where"), [("sac", "info"), ("ppo", "observation")])
def test_an_agent_obeys_and_is_saved_with_its_mask(algorithm, where):
    env, is_beside = Gated(where, last="absent"), where == "info"
    small = {"warmup": 10} if algorithm == "sac" else {"block": 8, "epochs": 1}
    spaces_of = algorithm, env.observation_space, env.action_space
    agent = trimtab.Agent(*spaces_of, action_mask=is_beside, hidden=[8], batch_size=8, **small)
    for episode in range(4):
        (observation, info), ends = env.reset(seed=episode), []
        while not any(ends):
            action = agent.act(observation, action_mask=info.get("action_masks"))
            observation, reward, *ends, info = env.step(action)
            agent.observe(observation, reward, *ends, action_mask=info.get("action_masks"))
            agent.learn()
    agent.save("agent")
    agent, observation = trimtab.Agent.load("agent"), env.reset(seed=9)[0]
    assert agent.act(observation, action_mask=[0, 0, 0, 1, 0]) == 5
    assert agent.policy()(observation, action_mask=[0, 1, 0, 0, 0]) == 3
    agent.reset()
    with pytest.raises(trimtab.UsageError, match="allows no option"):
        agent.act(observation, action_mask=np.zeros(5))


def test_an_agent_explains_a_mask_that_it_was_not_made_for():
    with pytest.raises(trimtab.UsageError, match="discrete part"):
        trimtab.Agent("sac", box(1), box(1), action_mask=True)
    with pytest.raises(trimtab.UsageError, match="action_mask=True"):
        trimtab.Agent("sac", box(1), spaces.Discrete(2), hidden=[4]).act([0], action_mask=[0, 1])
