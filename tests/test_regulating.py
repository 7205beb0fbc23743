"""Integral action, taking over, and the flag for unseen combinations and near limits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from toy_plants import PI, Tank, episode

import trimtab
from trimtab.agent.observation_statistics import SAMPLED, ObservationStatistics
from trimtab.core.backend import jax
from trimtab.nets.kernels import loading
from trimtab.nets.layers import Dense
from trimtab.policy.envelope import envelope
from trimtab.policy.file import save_policy
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import TRAINED, TrainedRanges
from trimtab.policy.stages import Clock, Correction, Filters, LastAction, RateLimit, with_stages
from trimtab.policy.stages.handover import FADING
from trimtab.policy.stages.integral import Integral
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field

PLAIN = Interface((Field((), (2,)),), Bounds((0.0,), (10.0,), (1,), "float32"))
FOLLOWS = {"follow": [["level", "target"]], "integral_time": 30.0}


def proportional(stages=(), targets=(2, 8), sample=None, **about):
    """A policy whose action is target + (target − level), for a plant whose gain is 1."""
    interface = with_stages(PLAIN, stages)
    weight, zeros = np.zeros((interface.observation_size, 1), np.float32), [0] * interface.added
    weight[:2, 0] = -0.2, 0.4 * (targets[0] < targets[1])
    bias = np.float32([-1 + 0.4 * targets[0] * (targets[0] == targets[1])])
    weights = {"out.weight": weight, "out.bias": bias}
    for names, ends in (("low", "min"), (0, targets[0])), (("high", "max"), (10, targets[1])):
        weights |= {f"observation.{name}": np.float32([*ends, *zeros]) for name in names}
    about |= {"algorithm": "td3", "step": 1, "observation_names": ["level", "target"]}
    if sample is not None:
        weights |= envelope(np.float32(sample), TrainedRanges(interface, weights, about), about)
    return Policy(interface, [Dense("out", 1)], weights, about)


def levels(policy, targets, gain=1.0, level=5.0):
    found = []
    for target in targets:
        level += 0.2 * (gain * policy([level, target])[0] - level)
        found.append(level)
    return np.array(found)


@pytest.mark.parametrize(
    ("targets", "to"), [((2, 8), "target"), ((5, 5), "target"), ((2, 8), 5.0)], ids=str
)
def test_integral_action_removes_the_offset_of_a_wrong_gain(targets, to):
    assert levels(proportional((), targets), [5] * 500, 0.8)[-1] == pytest.approx(8 / 1.8)
    policy = proportional((), targets, **FOLLOWS | {"follow": [["level", to]]})
    assert levels(policy, [5] * 800, 0.8)[-1] == pytest.approx(5, abs=1e-3)
    policy.reset()
    assert policy([5, 5]) == pytest.approx(5)
    assert policy._stepping._steps or not loading.library_or_none()  # It is one call to C.


def test_a_step_that_the_network_follows_by_itself_adds_little_overshoot():
    assert 7 < levels(proportional(**FOLLOWS), [5] * 50 + [7] * 200).max() < 7.03


def test_a_target_out_of_reach_winds_nothing_up():
    found = levels(proportional(**FOLLOWS), [8] * 1_000 + [3] * 100, gain=0.5)
    plain = levels(proportional(), [8] * 1_000 + [3] * 100, gain=0.5)
    assert found[999] == pytest.approx(5)
    assert found[1_010] == pytest.approx(plain[1_010], abs=0.05)


def test_a_trim_does_not_push_against_a_limit():
    limited = FOLLOWS | {"limits": [["level", "<", 6.0]]}
    assert levels(proportional(**limited), [7] * 500, 0.7, 5.7)[-1] == pytest.approx(9.8 / 1.7)
    assert levels(proportional(**limited), [5.4] * 500, 1.2, 5.7)[-1] == pytest.approx(
        5.4, abs=0.01
    )
    blind = proportional(**FOLLOWS | {"binding": ["info.spill"]})
    assert levels(blind, [7] * 900, 0.7)[-1] == pytest.approx(1.4 * 7.3 / 1.7)


def test_an_observed_error_moves_with_its_setpoint():
    interface = Interface((Field((), (4,)),), PLAIN.bounds)
    level, target, other = np.random.default_rng(0).uniform(0, 9, (3, 500))
    sample = np.float32(np.c_[level, target, 2 * (target - level), other + target])
    weights = dict(zip(TRAINED, (sample.min(0), sample.max(0)), strict=True))
    about = FOLLOWS | {"observation_names": ["level", "target", "error", "other"]}
    weights |= envelope(sample, TrainedRanges(interface, weights, about), about)
    integral = Integral.of(about, TrainedRanges(interface, weights, about), PLAIN.bounds)
    np.testing.assert_allclose(integral.shifts, [[0, 1, 2, 0]], atol=1e-4)


def test_taking_over_starts_from_the_applied_action_and_the_gap_fades():
    policy = proportional()
    policy.track([5, 5], [7.5])
    actions = [policy([5, 5])[0] for _ in range(3)]
    assert actions == pytest.approx(5 + 2.42 * FADING ** np.arange(3))
    assert policy([4, 5])[0] == pytest.approx(6 + 2.42 * FADING**3)  # Its feedback is whole.
    policy.reset()
    assert policy([5, 5])[0] == pytest.approx(5)


def test_a_rate_limit_holds_while_taking_over():
    policy = proportional([LastAction(), RateLimit(rate_limit=(0.5,))])
    policy.track([5, 5], [9])
    assert [policy([level, 5])[0] for level in (5, 9, 9)] == pytest.approx([8.92, 8.42, 7.92])


def test_tracking_keeps_the_memory_that_acting_would_and_holds_the_integral():
    stages = [LastAction(), Filters(memory=True), Clock(clock=True)]
    acting, tracking, shadowing = (proportional(stages) for _ in range(3))
    integrating = proportional(stages, **FOLLOWS)
    for level in np.linspace(2, 4, 40):
        action = acting([level, 5])
        shadowing([level, 5])
        for policy in tracking, shadowing, integrating:
            policy.track([level, 5], action)
    for policy in tracking, shadowing, integrating:
        for name in "filters", "last", "steps":
            np.testing.assert_allclose(policy._state[name], acting._state[name], atol=1e-6)
    assert integrating._state["trim"] == 0


@pytest.mark.parametrize("stages", [[], [LastAction()]], ids=["stateless", "with a state"])
def test_a_limiter_is_in_charge_only_when_it_changes_the_action(stages):
    policy = proportional(stages)
    policy.track([5, 5], policy([5, 5]) + 0.04)
    assert policy([3, 5])[0] == pytest.approx(7)
    policy.track([3, 5], [6])
    assert policy([2.9, 5])[0] == pytest.approx(6.08)
    for action in np.arange(6, 7.01, 0.02):  # An operator who creeps is in charge all the same.
        policy.track([2.9, 5], [action])
    assert policy([5, 5])[0] == pytest.approx(6.92)


def test_a_policy_that_is_asked_and_overruled_at_every_step_is_always_ready():
    policy, rng = proportional([LastAction()], **FOLLOWS), np.random.default_rng(0)
    policy.track([3, 5], [2])
    for level in rng.normal(3, 0.3, 50):
        assert policy([level, 5])[0] == pytest.approx(2.08)
        policy.track([level, 5], [2])
    assert policy._state["trim"] == 0
    for _ in range(100):  # A limiter that lets everything pass gives the plant back.
        policy.track([5, 5], action := policy([5, 5]))
    assert action == pytest.approx(5, abs=0.2)


def test_a_residuals_baseline_takes_each_step_once():
    seen = []

    class Counting:
        def __call__(self, observation):
            seen.append(observation[0])
            return [5]

    policy = proportional([LastAction(), Correction(residual=True)]).correcting(Counting)
    policy([1, 5])
    for level in 1, 2, 2:
        policy.track([level, 5], [4])
    assert seen == [1, 2, 2]
    with pytest.raises(trimtab.UsageError, match=r"track\(\) needs an action of 1 finite"):
        policy.track([2, 5], [np.nan])


def flags(policy, readings):
    policy.reset()
    return [(policy(each), policy.outside)[1] for each in readings]


def test_readings_that_were_never_seen_together_are_outside():
    rng = np.random.default_rng(0)
    targets = rng.uniform(2, 8, 1_000)
    policy = proportional(sample=np.c_[targets + rng.uniform(-1, 1, 1_000), targets])
    assert flags(policy, [[3, 2], [7, 8], [5, 6.05]]) == [0, 0, 0]
    assert all(flags(policy, [[2, 8], [8, 2], [5, 6.3]]))
    apart = proportional(sample=rng.uniform([0, 2], [10, 8], (1_000, 2)))
    assert flags(apart, [[0, 8], [10, 2]]) == [0, 0]


def test_a_limit_that_is_near_or_about_to_be_passed_is_outside():
    sample = np.random.default_rng(0).uniform([0, 2], [7, 8], (1_000, 2))
    limits = {"limits": [["level", "<", 9.0], ["info.spill", "<", 1.0]], "sample": sample}
    assert flags(proportional(**limits), [[8.6, 5], [8.7, 5], [9.5, 5]]) == [0, 1, 1]
    remembering = proportional([LastAction()], **limits)
    assert flags(remembering, [[6, 5], [7, 5], [8.1, 5], [8.1, 5]]) == [0, 0, 1, 0]


def test_the_sample_holds_every_part_of_training_evenly():
    statistics, merge = ObservationStatistics.empty(1), jax.jit(ObservationStatistics.merge)
    valid = np.arange(64)[:, None] != 3
    for block in range(400):
        statistics = merge(statistics, np.where(valid, block, -1)[..., None].astype("f"), valid)
    counts, _ = np.histogram(statistics.sample, 4, (0, 400))
    assert counts.sum() == SAMPLED
    assert counts / SAMPLED == pytest.approx([0.25] * 4, abs=0.05)


@pytest.mark.parametrize(
    "damage", [{"limits": [["level", "=", 1]]}, {"follow": [["level"]]}, {"integral_time": 0}]
)
def test_a_file_with_impossible_aims_is_refused(damage):
    save_policy(Path("policy.safetensors"), proportional(**FOLLOWS), **damage)
    with pytest.raises(trimtab.UsageError, match="damaged"):
        trimtab.load_policy("policy.safetensors")


def test_at_its_defaults_a_run_with_a_baseline_is_calm_and_has_no_offset():
    options = {"baseline": PI, "follow": {"level": "target"}, "limits": ["level < 9", "spill < 9"]}
    options["env_kwargs"] = {"length": 15}
    run = trimtab.train("auto", Tank, steps=2_000, out="run", quiet=True, **options)
    _, actions, _ = episode(Tank(length=15), PI(), 0)
    move = (abs(np.diff(actions, axis=0)) / [10, 4]).mean()
    policy = trimtab.load_policy("run")
    assert policy.about["smoothness"] == pytest.approx(0.02 / move, abs=0.05)
    assert (
        json.dumps(policy.about["limits"]) == '[["level (m)", "<", 9.0], ["info.spill", "<", 9.0]]'
    )
    assert "info.spill" not in policy.about["binding"]
    observations, *_ = episode(Tank(gain=0.8, length=600), policy, 0)
    assert abs(np.subtract(*observations[-100:].T).mean()) < 0.005
    bare = trimtab.resume(run.path, steps=2_001, integral_time=None, quiet=True).policy()
    observations, *_ = episode(Tank(gain=0.8, length=600), bare, 0)
    assert abs(np.subtract(*observations[-100:].T).mean()) > 0.05


def test_ppo_a_bare_file_and_whatever_starts_from_it_keep_the_aims(train):
    aims = {"follow": {"level": "target"}, "limits": ["level < 9", "spill < -9"]}
    shutil.copy(
        train("ppo", Tank, baseline=PI, **aims).path / "policy.safetensors", "p.safetensors"
    )
    assert trimtab.load_policy("p.safetensors").about["smoothness"] == 1
    assert "info.spill" in trimtab.load_policy("p.safetensors").about["binding"]
    played = trimtab.Run("p.safetensors").evaluate(1, env=Tank, trace=True)
    assert played.breaches == [0]
    assert played.traces[0].follows == (("level (m)", "target (m)"),)
    assert train("ppo", Tank, "again", init_from="p.safetensors").policy().chain.integral
    agent = trimtab.Agent("ppo", Tank.observation_space, Tank.action_space, init_from="run")
    assert agent.policy().chain.integral
