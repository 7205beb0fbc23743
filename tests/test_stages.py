"""The stages of a policy by hand, and one that only this file knows."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import COMMAND, ROOT, flags, replay
from toy_plants import PI, Tank, episode
from toys import Reach, box

import trimtab
from trimtab.core.backend import jax
from trimtab.core.types import Transition
from trimtab.envs.goals import GoalTask
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import evaluate
from trimtab.nets.layers import Dense
from trimtab.policy.chain import LOG_CHUNK, Chain
from trimtab.policy.loaded import Policy
from trimtab.policy.stages import Correction, Filters, LastAction, RateLimit, with_stages
from trimtab.policy.stages.screen import with_stand_ins
from trimtab.policy.stored import known_extremes
from trimtab.replay.hindsight import Hindsight
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field

PLAIN = Interface((Field((), (2,)),), Bounds((0.0,), (10.0,), (1,), "float32"))
REMEMBERING = with_stages(PLAIN, [LastAction(), Filters(memory=True)])


def by_hand(interface, **ranges):
    """Trained on 20 to 80, and on 0 to 1."""
    layer = Dense("out", 1, scale=1e-3)
    weights = layer.init(np.random.default_rng(0), interface.observation_size)[0]
    for name, ends in (
        {"low": [20, 0], "high": [80, 1], "min": [20, 0], "max": [80, 1]} | ranges
    ).items():
        frame = np.float32([*ends, *[0] * interface.added])
        weights[f"observation.{name}"] = np.tile(frame, interface.stack)
    return Policy(interface, [layer], weights, {"algorithm": "td3", "step": 1})


def played(policy, readings):
    policy.reset()
    return [(policy(each)[0], policy.outside, policy.rejected) for each in readings]


def test_a_correction_and_a_rate_limit_by_hand():
    stages = [LastAction(), RateLimit(rate_limit=(1.0,)), Correction(True, residual_limit=0.25)]
    chain = Chain(with_stages(PLAIN, stages))
    seen, state = chain.observe(chain.start(), np.float32([7, 8, 0.25]))
    assert seen.tolist() == [7, 8, 0.25, 0.25]
    first = chain.act(state, np.float32([3]))  # The correction is cut to 1, and no limit applies.
    assert first.tolist() == [0.75]
    seen, state = chain.observe(chain.track(state, first), np.float32([7, 8, -0.5]))
    assert seen.tolist() == [7, 8, 0.75, -0.5]
    assert chain.act(state, np.float32([0])) == pytest.approx(0.75 - 0.2)
    assert chain.undo(state, np.float32([0.0])).tolist() == [1]


def test_numpy_and_jax_run_the_same_chain_over_a_long_log():
    chain, rng = Chain(replace(REMEMBERING, stack=2)), np.random.default_rng(0)
    readings = rng.normal(size=(LOG_CHUNK + 9, 2)).astype(np.float32)
    applied = rng.uniform(-1, 1, (len(readings) - 1, 1)).astype(np.float32)
    state, frames = chain.start(), []
    for reading, action in zip(readings, [*applied, applied[0]], strict=True):
        stacked, state = chain.observe(state, reading)
        state, (earlier, frame) = chain.track(state, action), np.split(stacked, 2)
        np.testing.assert_array_equal(earlier, frames[-1] if frames else frame)
        frames.append(frame)
    np.testing.assert_allclose(chain.along(readings, applied), frames, atol=1e-5)


@pytest.mark.parametrize(
    "interface", [REMEMBERING, replace(PLAIN, stack=3)], ids=["memory", "stack"]
)
@pytest.mark.parametrize("glitch", [9999, -999, 1e300])
def test_an_impossible_reading_is_replaced_by_the_last_good_one(interface, glitch):
    policy = by_hand(interface)
    held = played(policy, [[30, 0.1], [40, 0.2], [40, 0.3], [50, 0.4], [60, 0.5]])
    hit = played(policy, [[30, 0.1], [40, 0.2], [glitch, 0.3], [50, 0.4], [60, 0.5]])
    assert hit == [*held[:2], (held[2][0], 1, 1), *held[3:]]
    typical = played(policy, [[30, 0.5], [40, 0.2]])
    assert played(policy, [[30, glitch], [40, 0.2]]) == [(typical[0][0], 2, 2), typical[1]]


def test_a_baseline_is_not_shown_an_impossible_reading():
    class Watching:
        def reset(self):
            seen.clear()

        def __call__(self, observation):
            seen.append(list(observation))
            return [5.0]

    seen, policy = [], by_hand(with_stages(PLAIN, [LastAction(), Correction(True)]))
    with pytest.warns(UserWarning, match=r"observation\[0\] is impossibly far"):
        played(policy.correcting(Watching), [[30, 0.5], [9999, 0.25], [100, 0.5]])
    assert seen == [[30, 0.5], [30, 0.25], [100, 0.5]]
    assert played(policy, [[30, 0.5]] + [[500, 0.5]] * 6)[-1][1:] == (1, 1)
    assert [level for level, _ in seen] == [30] * 5 + [500] * 2  # It may be a new setpoint.


def test_stand_ins_leave_the_rest_of_an_observation_as_it_is():
    interface = replace(PLAIN, fields=(Field(("sensors", 1), (2,)),))
    given = {"secret": "kept", "sensors": (7, [9999, 1])}
    shown = with_stand_ins(interface, given, np.float32([5, 1]))
    np.testing.assert_equal(shown, {"secret": "kept", "sensors": (7, np.float32([5, 1]))})
    assert given["sensors"][1] == [9999, 1]


def test_an_evaluation_counts_the_steps_at_which_the_policy_was_blind():
    policy = by_hand(REMEMBERING, low=[0, 0], high=[1, 0.01], min=[0, 0], max=[1e3, 0.01])
    env = type("OneValve", (Tank,), {"action_space": box(1), "metadata": {}})
    found = evaluate(policy, Source(env, stages=(Filters(True),)).open(2), [0, 1, 2], 99)
    assert found.rejections == [30] * 3
    assert "At 90 steps the policy ignored" in found.endings


def test_a_reading_that_is_not_finite_changes_nothing():
    policy = by_hand(REMEMBERING)
    clean = played(policy, [[30, 0.1], [40, 0.2]])
    played(policy, [[30, 0.1]])
    with pytest.raises(trimtab.UsageError, match=r"observation\[1\] is nan"):
        policy([35, np.nan])
    assert policy([40, 0.2])[0] == clean[1][0]


def test_only_what_is_far_beyond_all_of_training_is_impossible():
    def flags_at(policy, value):
        return played(policy, [[50, 0.5], [value, 0.5]])[1][1:]

    usual, with_placeholders = by_hand(REMEMBERING), by_hand(REMEMBERING, max=[9999, 1])
    assert [flags_at(usual, x) for x in (94, 96, 379, 381)] == [(0, 0), (1, 0), (1, 0), (1, 1)]
    assert flags_at(with_placeholders, 9999) == (1, 0)
    assert flags_at(by_hand(PLAIN), 9999) == (1, 0)  # It has no state to protect.


def test_an_old_range_that_was_cut_screens_nothing_on_that_side():
    weights = {"mean": [0, 0], "scale": [1, 1], "low": [-3, -10], "high": [10, 4]}
    weights = {f"observation.{name}": np.float32(each) for name, each in weights.items()}
    least, most = known_extremes(weights, [{"type": "Standardize", "limit": 10}]).values()
    assert (least[0], most[1]) == (-3, 4)
    assert min(-least[1], most[0]) > 1e20


def test_a_glitch_costs_a_trained_policy_nothing_in_evaluation(train):
    class Glitching(Tank):
        def observe(self):
            return np.float32([super().observe()[0], 9999 if self.t == 5 else self.target])

    run = train("sac", Tank, memory=True)
    assert run.evaluate(3, env=Glitching).returns == run.evaluate(3).returns
    seen, actions, _ = episode(Glitching(), run.policy(), 0)
    np.testing.assert_array_equal(actions, episode(Tank(), run.policy(), 0)[1])
    assert seen.max() == 9999


def test_a_relabeled_goal_has_no_trend():
    source = Source(env=Reach, stages=(Filters(memory=True),), stack=2)
    interface = source.describe(env := source.make()).interface
    goals = GoalTask(env, interface).goals()
    rows = Transition(*[np.ones((1, 1, interface.observation_size), np.float32)] * 8)
    rows = rows._replace(position=np.zeros((1, 1), int), info=np.zeros((1, 1, 0)))
    relabeled = jax.device_get(Hindsight(goals).as_achieved(rows).observation).reshape(2, -1, 8)
    # A frame is [achieved, desired, observed, last action], and then that for each filter.
    assert (relabeled[:, 1:, 2:4] == 0).all()
    assert relabeled.sum() == relabeled.size - 2 * 5 * 2


@pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)
def test_each_copy_in_a_vector_has_its_own_baseline_and_state(train, mode):
    def vector():
        return SyncVectorEnv([partial(Tank, length=n) for n in (7, 11)], autoreset_mode=mode)

    run = train(env=vector, baseline=PI, residual=True, rate_limit=1, stack=2)
    rows, interface = replay(run.path), run.policy().interface
    chain = Chain(interface)
    for column in 0, 1:
        own = {name: each[rows["position"][:, column] >= 0, column] for name, each in rows.items()}
        assert (own["position"] == 0).sum() > 5
        for n, position in enumerate(own["position"]):
            if not position:
                (baseline := PI()).reset()
                state, reading = chain.start(), own["observation"][n, :2]
                given = interface.bounds.encode(np.array(baseline(reading)))
                seen, state = chain.observe(state, np.append(reading, given))
            np.testing.assert_array_equal(own["observation"][n], seen)
            state = chain.track(state, chain.act(state, own["action"][n]))
            reading = own["next_observation"][n, interface.frame_size :][:2]
            given = interface.bounds.encode(np.array(baseline(reading)))
            seen, state = chain.observe(state, np.append(reading, given))
            np.testing.assert_array_equal(own["next_observation"][n], seen)


LEAKY = '''
from dataclasses import dataclass

from trimtab.core.fields import setting
from trimtab.core.types import namespace
from trimtab.spaces.stage import Stage


@dataclass(frozen=True)
class Leaky(Stage):
    """Shows a leaky sum of the first reading, and pulls the action toward its own mean."""

    leak: float = setting(0.0, "The share of the sum that is kept.", least=0, most=1)
    switch = "leak"
    sources = (0,)

    @property
    def sizes(self):
        return {"total": 1, "mean": self.bounds.size}

    def observe(self, state, signals):
        total = self.leak * state["total"] + signals[..., :1]
        return namespace(signals).concatenate([signals, total], axis=-1), {"total": total}

    def act(self, state, action):
        return (action + state["mean"]) / 2

    def track(self, state, applied):
        return {"mean": 0.9 * state["mean"] + 0.1 * applied}
'''
AGREES = """
import numpy as np, trimtab
from controllers import InC, InOnnx
from toy_plants import Tank, episode

policy = trimtab.load_policy("run")
assert "Leaky(leak=0.8)" in policy.interface.describe_stages()
seen, ours, rewards = episode(Tank(), policy, (played := trimtab.Run("run").evaluate(1)).seeds[0])
assert np.isclose(rewards.sum(), played.mean) and np.ptp(ours, axis=0).min() > 1e-3
for exported in InC(), InOnnx(policy):
    np.testing.assert_allclose([exported(each) for each in seen], ours, atol=1e-4)
"""


@pytest.mark.slow
def test_a_new_stage_needs_only_its_file_and_the_table():
    package = shutil.copytree(Path(trimtab.__file__).parent, Path("copy/trimtab"))
    (package / "policy/stages/leaky.py").write_text(LEAKY)
    table = package / "policy/stages/__init__.py"
    table.write_text(f"{table.read_text()}\nfrom .leaky import Leaky\nSTAGES += (Leaky(),)\n")
    paths = os.pathsep.join([str(Path("copy").absolute()), str(ROOT / "tests")])
    run = partial(subprocess.run, check=True, env=os.environ | {"PYTHONPATH": paths})
    run([*COMMAND, "train", "sac", "toy_plants:Tank", *flags(leak=0.8, out="run"), "--memory"])
    for file in "policy.c", "policy.onnx":
        run([*COMMAND, "export", "run", file])
    run([sys.executable, "-c", AGREES])
