"""Which arguments are drawn as whole numbers, and at which values a policy is evaluated."""

from collections import deque
from pathlib import Path

import control
import numpy as np
import pytest
from plant_tools import respond, source_of
from toy_plants import Tank

from trimtab import UsageError
from trimtab.config.request import Config
from trimtab.envs.source import Source

TASK = {"plant": {"reward": "y", "step": 0.1}}


def lags(gain=1, order=2):
    return control.tf([gain], np.poly([-1] * order), outputs="y")


def annotated(gain: float = 1, delay: int = 2, stages: "int | None" = None, mass=1):
    return Tank()


class Delayed(Tank):
    def __init__(self, delay=2):
        super().__init__()
        self.delay = delay

    def pay(self, action):
        return len(deque(maxlen=self.delay))


def whole(source):
    return [name for name, ends in source.ranges.items() if type(ends[0]) is int]


def test_whole_numbers_only_where_a_type_or_the_user_says_so():
    ranges = {name: [1, 3] for name in ("gain", "delay", "stages", "mass")}
    assert whole(source_of(annotated, randomize=ranges)) == ["delay", "stages"]
    asked = source_of(annotated, randomize=ranges, randomize_whole=["mass"])
    assert whole(asked) == ["delay", "stages", "mass"]
    assert whole(asked.with_env(None, {"mass": 2})) == ["delay", "stages"]
    assert whole(source_of(annotated, randomize={"delay": [0.5, 3]})) == []
    for name in "mass", "mas":
        with pytest.raises(UsageError, match=f"needs two whole numbers for it, as in {name}=1,3"):
            whole(source_of(annotated, randomize={"mass": [0.5, 3]}, randomize_whole=[name]))


@pytest.mark.parametrize(("env", "name", "task"), [(lags, "order", TASK), (Delayed, "delay", {})])
def test_an_argument_that_must_be_whole_says_how_to_ask(env, name, task):
    with pytest.raises(UsageError, match=rf"real numbers for {name}\. .*randomize_whole"):
        respond(source_of(env, randomize={name: [1, 3]}, **task).make(), [[1, 1]])
    asked = source_of(env, randomize={name: [1, 3]}, randomize_whole=[name], **task).make()
    assert len(respond(asked, [np.ones(asked.action_space.shape)])[1]) == 1


def test_a_run_of_an_earlier_release_draws_as_it_did():
    lines = ["format = 2", 'algorithm = "td3"', 'env = "test_randomizing:annotated"']
    lines += ["randomize = {mass = [1, 3], stages = [1, 3]}"]
    for more, expected in ([], ["mass"]), (["randomize_whole = []"], ["stages"]):
        Path("config.toml").write_text("\n".join(lines + more))
        assert whole(Config.gather(Path("config.toml"), {}).build(Source)) == expected


NONLINEAR = control.nlsys(
    lambda t, x, u, p: p["gain"] * u - x, inputs=1, states=1, outputs="y", params={"gain": 1}
)


@pytest.mark.parametrize("system", [lags, NONLINEAR], ids=["factory", "params"])
def test_a_system_is_evaluated_at_its_defaults(system):
    usual = source_of(system, randomize={"gain": [0.9, 3.0]}, **TASK).usual()
    assert respond(usual.make(), [1] * 200)[1][-1] == pytest.approx(1, abs=1e-4)
