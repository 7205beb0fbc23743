"""`trimtab.Agent` with the stages of a control task, limits and screening."""

import threading
import warnings
from itertools import pairwise
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_agent, replay
from toys import Aim, box

import trimtab
from trimtab.envs.source import Source
from trimtab.policy import baseline as baselines
from trimtab.policy.baseline import RewindingBaseline
from trimtab.policy.chain import Chain
from trimtab.training import agent_api

SMALL = {"hidden": [8], "batch_size": 8, "steps": 1_000, "warmup": 10}
CONTROL = {"residual": True, "rate_limit": 0.2, "smoothness": 1}
LEVELS = np.sin(np.arange(200.0))[:, None]


class Summing:
    def __init__(self):
        self.reset()

    def reset(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += 0.1 * observation[0]
        return [np.nan if observation[0] == 0.125 else self.total]


class Locked(Summing):
    def __init__(self):
        self.lock, self.total = threading.Lock(), 0.0


def closure():
    inner = Summing()
    return lambda observation: inner(observation)


def make(algorithm="td3", **settings):
    return trimtab.Agent(algorithm, box(1), box(1), **SMALL | settings)


def drive(agent, levels, **told):
    actions = []
    for now, later in pairwise(levels):
        actions.append(agent.act(now))
        agent.observe(later, -abs(later[0]), False, False, **told)
        agent.learn()
    return np.array(actions)


def rows_of(agent):
    agent.learn()
    agent.save("rows")
    return {name: field[:, 0] for name, field in replay(Path("rows")).items()}


@pytest.mark.parametrize("kind", ["class", "instance", "the same", "locked", "closure"])
def test_the_baseline_advances_once_a_step(kind):
    own = Summing()
    kinds = {"instance": own, "the same": lambda: own, "locked": Locked, "closure": closure}
    interface = Source().interface(box(1), box(1))
    baseline = RewindingBaseline(kinds.get(kind, Summing), interface)
    for _ in range(2):
        for position, total in enumerate(np.cumsum(0.1 * LEVELS[:6], 0)):
            baseline.at(position, [0.7])
            with pytest.raises(trimtab.UsageError, match="finite"):
                baseline.at(position, [0.125])
            for _ in range(2):
                assert baseline.at(position, LEVELS[position]) == pytest.approx(total)
    assert own.total == 0


def test_replay_holds_the_rows_of_the_chain_and_exploring_keeps_the_bounds():
    names = {"observation_names": ["level (m)"], "action_names": ["valve"]}
    agent = make(baseline=Summing(), stack=2, **CONTROL, **names)
    actions = drive(agent, LEVELS[:31])
    policy, rows = agent.policy(), rows_of(agent)
    own = np.cumsum(0.1 * LEVELS[:31], 0)
    assert abs(np.diff(actions, axis=0)).max() == pytest.approx(0.2)
    assert 0.2 < abs(actions - own[:30]).max() <= 0.5 + 1e-6
    frames = Chain(policy.interface).along(np.hstack([LEVELS[:31], own]), actions)
    np.testing.assert_allclose(
        rows["observation"][1:], np.hstack([frames[:29], frames[1:30]]), 0, 1e-6
    )

    loaded = trimtab.load_policy("rows", baseline=Summing)
    assert [policy(x) for x in LEVELS[:5]] == [loaded(x) for x in LEVELS[:5]]
    assert (loaded.about["smoothness"], loaded.about["action_names"]) == (1, ["valve"])

    # The policy's calls have not moved the agent's baseline, and an operator's action is tracked.
    agent.act(LEVELS[30])
    agent.observe(LEVELS[31], 0, False, False, action=-1)
    assert agent.act(LEVELS[31]) <= -0.8 + 1e-6
    agent.reset()
    assert rows_of(agent)["action"][30] == pytest.approx((-1 - own[30]) / 0.5)
    assert abs(agent.act([0.5]) - 0.05) <= 0.5 + 1e-6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*impossibly far")
def test_a_load_goes_on_exactly_despite_refused_calls(monkeypatch):
    monkeypatch.setattr(agent_api, "RANGE_STEPS", 20)
    levels = LEVELS[:60].astype(np.float32)
    levels[33:45] += 500
    whole, part = (make(baseline=Summing, **CONTROL) for _ in range(2))
    expected = drive(whole, levels)
    drive(part, levels[:35])
    for bad in [np.nan], [0.125]:
        with pytest.raises(trimtab.UsageError):
            part.act(bad)
    part.act(levels[34])
    for bad in ([np.nan], 0), ([0.125], 0), ([0.5], np.nan):
        with pytest.raises(trimtab.UsageError):
            part.observe(*bad, False, False)
    part.observe(levels[35], -abs(levels[35, 0]), False, False)
    part.learn()
    part.save("part")
    assert part.rejected
    loaded = trimtab.Agent.load("part")
    assert (drive(loaded, levels[35:]) == expected[35:]).all()
    whole.save("whole")
    loaded.save("part")
    assert_same_agent(Path("whole"), Path("part"))
    monkeypatch.setattr(baselines, "MOST_STEPS", 5)
    trimtab.Agent.load("part").save("cut")
    with pytest.warns(UserWarning, match="too long to keep"):
        trimtab.Agent.load("cut")


@pytest.mark.parametrize(
    "settings", [{"memory": True}, {"baseline": Summing, "residual": True}], ids=["memory", "pid"]
)
def test_a_glitch_is_kept_out_and_a_lasting_change_is_believed(monkeypatch, settings):
    monkeypatch.setattr(agent_api, "RANGE_STEPS", 20)
    agent, levels, flags = make(observation_names=["level"], **settings), LEVELS[:45].copy(), []
    levels[[25, 28]], levels[34:], levels[42] = 9999, levels[34:] + 100, 1e9
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(44):
            drive(agent, levels[step : step + 2])
            flags.append((agent.outside, agent.rejected))
    assert [str(each.message)[:20] for each in caught] == ["level was impossibly"]
    rejected = [25, 28, 34, 35, 36, 37, 42]
    assert (np.flatnonzero(np.array(flags)[:, 1]) + 1).tolist() == rejected
    assert flags[37] == (1, 0)
    for step in rejected:
        levels[step] = levels[step - 1]
    rows = rows_of(agent)["observation"]
    np.testing.assert_allclose(rows[:, 0], levels[:44, 0], 1e-6)
    if "baseline" in settings:
        np.testing.assert_allclose(rows[:34, 2], np.cumsum(0.1 * levels[:34]), 0, 1e-6)


@pytest.mark.filterwarnings("ignore:.*impossibly")
def test_a_stuck_sensor_does_not_make_its_value_possible(monkeypatch):
    monkeypatch.setattr(agent_api, "RANGE_STEPS", 20)
    agent, levels = make(memory=True), np.tile(LEVELS[:45], (2, 1))
    levels[30:38] = levels[-1] = 9999
    drive(agent, levels[:38])
    assert (agent.outside, agent.rejected) == (1, 0)
    drive(agent, levels[37:])
    assert agent.rejected == 1


@pytest.mark.parametrize(("bound", "memory"), [(np.inf, False), (100, True)])
def test_a_brief_event_is_learned_from_if_it_is_declared_or_harmless(monkeypatch, bound, memory):
    monkeypatch.setattr(agent_api, "RANGE_STEPS", 20)
    agent, levels = (
        trimtab.Agent("td3", box(1, bound), box(1), memory=memory, **SMALL),
        LEVELS[:30].copy(),
    )
    levels[25] = 90
    drive(agent, levels)
    assert rows_of(agent)["observation"][25, 0] == 90


def test_limits_read_the_observation_and_info():
    agent = make(observation_names=["level"], limits=["level < 0.5", "heat < 3"])
    agent.act([0])
    for info in None, {"haet": 1}, {"heat": np.nan}:
        with pytest.raises(trimtab.UsageError, match="limits names heat"):
            agent.observe([0], 0, False, False, info=info)
    agent.reset()
    drive(agent, LEVELS[:21], info={"heat": 1})
    kept = agent._engine._backlog.train_step.state.multipliers.share
    drive(agent, LEVELS[20:41], info={"heat": 4})
    assert kept[0] > 0.01 > kept[1]
    assert agent._engine._backlog.train_step.state.multipliers.share[1] > 0.05


def test_origins_are_found_beside_stages():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), float)
    with pytest.warns(UserWarning, match="never calls the baseline"):
        agent = trimtab.Agent("td3", space, box(1), memory=True, baseline=Summing, **SMALL)
    drive(agent, 1.7e9 + LEVELS[:12])
    rows = rows_of(agent)["observation"]
    np.testing.assert_allclose(np.diff(rows[:, 0]), np.diff(LEVELS[:11, 0]), 0, 1e-5)
    assert abs(rows).max() < 3


@pytest.mark.slow
def test_a_run_goes_on_in_an_agent(train):
    names = {"observation_names": ["target"], "randomize": {"length": [5, 9]}}
    run = train(env=Aim, baseline=Summing, memory=True, **CONTROL, **names)
    for start in run.path, run.path / "policy.safetensors":
        env = Aim()
        spaces = env.observation_space, env.action_space
        agent = trimtab.Agent("td3", *spaces, init_from=start, baseline=Summing)
        ours, theirs = agent.policy(), run.policy()
        np.testing.assert_allclose(*([p(x) for x in LEVELS[:9]] for p in (ours, theirs)), 0, 1e-6)
        assert (ours.about["smoothness"], ours.about["observation_names"]) == (1, ["target"])
        with pytest.warns(UserWarning, match="target was impossibly far"):
            agent.act([9999])
    agent.reset()
    agent.save("agent")
    assert trimtab.Run("agent").evaluate(1, env=Aim).returns == pytest.approx(
        run.evaluate(1).returns
    )


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_stages_combine_with_pictures_and_mixed_actions(algorithm):
    spaces = gymnasium.spaces
    observed = spaces.Dict(view=spaces.Box(0, 255, (16, 16, 1), np.uint8), level=box(1), seed=0)
    acted = spaces.Dict(gear=spaces.Discrete(3), valve=box(1))
    own = {"block": 8, "epochs": 1} if algorithm == "ppo" else {"warmup": 8}
    own |= {"memory": True, "smoothness": 1, "stack": 2, "encoder.depth": 1, "hidden": [8]}
    agent = trimtab.Agent(algorithm, observed, acted, batch_size=8, steps=100, **own)
    seen = [observed.sample() for _ in range(16)]

    def play(agent, observations):
        actions = []
        for now, later in pairwise(observations):
            actions.append(agent.act(now))
            agent.observe(later, 1, False, False, action={"gear": 2, "valve": [0.5]})
            agent.learn()
        return actions

    play(agent, seen[:11])
    assert agent._engine._collector.observation[0, -agent._interface.frame_size :][
        1:5
    ].tolist() == [
        0.5,
        *agent._interface.bounds.groups.one_hot(np.array([2])),
    ]
    agent.save("agent")
    assert play(trimtab.Agent.load("agent"), seen[10:]) == play(agent, seen[10:])
