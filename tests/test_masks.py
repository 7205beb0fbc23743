"""A new run refuses a task with an action mask, before it sends a forbidden action."""

from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from toy_teams import Game
from toys import DeviceToy, Toy, box

import trimtab
from trimtab.envs import masks
from trimtab.envs.source import Source

MASK = np.int8([1, 1, 0])
OBSERVED = spaces.Dict(observation=box(1), action_mask=spaces.MultiBinary(3))


class Gated(Toy):
    action_space = spaces.Discrete(3)

    def __init__(self, where, is_strict=True):
        super().__init__()
        self.where, self.is_strict = where, is_strict
        if where == "observation":
            self.observation_space = OBSERVED
        if where == "method":
            self.action_masks = MASK.copy

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info() if self.where == "info" else {}

    def observe(self):
        return {"observation": [0], "action_mask": MASK} if self.where == "observation" else [0]

    def pay(self, action):
        if self.is_strict and (self.t > 1 or self.where != "later info"):
            pytest.fail("An action was sent although there was a mask.")
        return float(MASK[action])

    def info(self):
        return {"action_mask": MASK} if "info" in self.where else {}


class GatedTeam(Game):
    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], {"player_1": {"action_mask": MASK}}


class GatedDevice(DeviceToy):
    action_space = spaces.Discrete(3)

    def step(self, state, action, key):
        return *super().step(state, action, key)[:4], {"action_mask": MASK}


class Hidden(gymnasium.Wrapper):
    action_masks = None


def two_steps(env):
    with closing(Source(env, refuses_masks=True).open(1)) as simulators:
        count, size = simulators.count, simulators.description.interface.bounds.sent_size
        simulators.reset(list(range(count)), [0] * count)
        for _ in range(2):
            simulators.step(np.zeros((count, size), np.float32))


@pytest.mark.parametrize("where", ["observation", "info", "method"])
def test_train_refuses_a_mask_before_it_makes_a_folder(train, where):
    single = partial(gymnasium.wrappers.TimeLimit, Gated(where), 5)
    for env in single(), SyncVectorEnv([partial(Gated, where)] * 2):
        with pytest.raises(trimtab.UsageError, match=r"has an action mask.*with a wrapper"):
            train("sac", env)
        assert not Path("run").exists()


@pytest.mark.parametrize("env", [partial(Gated, "later info"), GatedTeam, GatedDevice])
def test_a_mask_in_any_info_is_refused(env):
    with pytest.raises(trimtab.UsageError, match=r"action mask, info\['action_mask'\]"):
        two_steps(env)


def test_an_agent_refuses_one():
    with pytest.raises(trimtab.UsageError, match="has an action mask"):
        trimtab.Agent("auto", OBSERVED, spaces.Discrete(3))


def test_a_hint_a_hidden_mask_and_continuous_actions_pass():
    (taxi,) = (name for name in gymnasium.registry if name.startswith("Taxi"))
    two_steps(taxi)
    two_steps(gymnasium.make_vec(taxi, 2))
    two_steps(Hidden(Gated("method", is_strict=False)))
    Source(refuses_masks=True).interface(OBSERVED, box(1))


def test_a_stored_run_with_a_mask_goes_on(train, monkeypatch):
    own = {"env": Gated, "env_kwargs": {"where": "info", "is_strict": False}}
    with monkeypatch.context() as earlier:
        earlier.setattr(masks, "KEYS", ())
        train("ppo", steps=8, **own)
    run = train("ppo", steps=16, **own)
    assert run.record["steps"] == 16
    assert run.evaluate(1).lengths == [8]
