"""An input that never varied in training: the run says so, and the policy flags another value."""

import ctypes
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from test_export import STRICT

import trimtab
from trimtab.export import export
from trimtab.monitor.advice import Advisor
from trimtab.nets.layers import Dense
from trimtab.policy.loaded import Policy
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import Field
from trimtab.spaces.signals import Signals

NAMES = ["time", "level", "setpoint", "gear", "mode"]
FIELDS = (
    Field(("a",), (1,), origin=(1.7e9,)),
    Field(("b",), (2,)),
    Field(("c",), (2,), choices=(3, 2), starts=(1, 0)),
)
USUAL = [1.7e9, 5, 0.1, 1, 0]


def small_policy(stack=1):
    """Gear 2 was rare, and neither gear 3 nor mode 1 ever came up."""
    interface = Interface(FIELDS, Bounds((-1.0,), (1.0,), (1,), "float32"), stack)
    weights = Dense("out", 1).init(np.random.default_rng(0), 8 * stack)[0]
    weights["observation.low"] = np.float32([-50, 4, 0.1, 0.6, 0, 0, 1, 0] * stack)
    weights["observation.high"] = np.float32([50, 8, 0.1, 1, 0.4, 0, 1, 0] * stack)
    about = {"algorithm": "td3", "step": 1, "observation_names": NAMES}
    return Policy(interface, [Dense("out", 1)], weights, about)


def as_observation(numbers):
    return {"a": np.array(numbers[:1]), "b": np.array(numbers[1:3]), "c": np.array(numbers[3:])}


@pytest.mark.filterwarnings("ignore:setpoint was always")
@pytest.mark.parametrize("stack", [1, 2])
def test_python_and_c_flag_the_same_readings(stack):
    export(policy := small_policy(stack), Path("policy.c"), overwrite=False)
    subprocess.run([*STRICT, "-shared", "-fPIC", "policy.c", "-o", "p.so", "-lm"], check=True)
    library = ctypes.CDLL(Path("p.so").absolute())
    state = (ctypes.c_int * (sum(policy.chain.sizes.values()) + 2))()
    assert "[2] setpoint, trained only on 0.1\n" in Path("policy.h").read_text()
    readings = {
        0: [(0, 1.7e9 + 74), (1, 8.9), (2, 0.1), (3, 2)],
        1: [(0, 1.7e9 + 76), (1, 2.9), (2, 0.1001), (3, 3), (4, 1)],
    }
    for is_far, each in readings.items():
        for index, value in each:
            numbers = [*USUAL[:index], value, *USUAL[index + 1 :]]
            given, action = (ctypes.c_double * 5)(*numbers), (ctypes.c_float * 1)()
            assert not library.policy_act(state, given, action)
            policy(as_observation(numbers))
            assert policy.outside == state[-1] == is_far * (index + 1)
    policy.reset()
    assert not policy.outside


def test_python_warns_once_of_another_value():
    policy, moved = small_policy(), as_observation([1.7e9, 5, 0.2, 1, 0])
    with warnings.catch_warnings(action="error"):
        policy(as_observation([1.7e9, 500, 0.1, 2, 0]))
    with pytest.warns(UserWarning, match="setpoint was always 0.1 in training") as caught:
        policy(moved), policy(moved)
    assert [each.filename for each in caught] == [__file__]
    with pytest.warns(UserWarning, match="setpoint"):
        small_policy().batch({key: part[None] for key, part in moved.items()})


def test_online_only_a_followed_setpoint_is_named():
    policy = small_policy()
    agent = SimpleNamespace(learner=SimpleNamespace(on_policy=True))
    advisor = Advisor(agent, policy.interface, {"reward_scale": 1, "standardize_rewards": True})
    find = Signals(policy.interface, NAMES).find

    def said(*follows):
        return advisor.at_end(policy, SimpleNamespace(follows=follows))

    assert not said()
    assert not said((find("level"), 3.0), (find("level"), find("time")), (find("level"), find("x")))
    (text,) = said((find("level"), find("setpoint")))
    assert "In training, setpoint was always 0.1." in text


@pytest.mark.parametrize("normalizes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_setpoint_that_never_moved_in_a_log(normalizes):
    level, valve = np.random.default_rng(0).normal(23, 1, (2, 300))
    rows = np.column_stack([level, np.full(300, 23.1), valve, -abs(level - 23.1)])
    np.savetxt("log.csv", rows, "%.2f", ",", header="level,setpoint,valve,reward", comments="")
    log = {"load": "log.csv", "observation_columns": ["level", "setpoint"]}
    run = trimtab.train(
        "td3", offline=True, demonstrations=log | {"action_columns": ["valve"]}, action_low=0,
        action_high=50, steps=2, hidden=[8], batch_size=8, normalize_observations=normalizes,
        out="run", quiet=True,
    )  # fmt: skip
    assert "Warning: In training, setpoint was always 23.1. " in Path("run/log.txt").read_text()
    policy = run.policy()
    policy([23, 23.1])
    assert not policy.outside
    with pytest.warns(UserWarning, match="setpoint was always 23.1"):
        policy([23, 24])
    assert policy.outside == 2
