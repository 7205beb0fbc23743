"""Names, units and sampling periods are compared wherever both sides state them."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import trimtab
from trimtab.assembly.datasets import Reader
from trimtab.config.request import Config
from trimtab.config.resolve import job_of, resolve
from trimtab.envs.source import Source
from trimtab.spaces.stated import Stated

NAMES = "temperature (°C)", "setpoint (°C)"
BRIEF = {"steps": 60, "hidden": [16], "batch_size": 16, "quiet": True}


class Room(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, (2,), float), Box(0, 100, (1,), float)

    def __init__(self, names=NAMES, dt=1):
        self.metadata = {"observation_names": names, "action_names": ["valve"], "dt": dt}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(15, 25, 2), 0
        return self.state.copy(), {}

    def step(self, action):
        self.state[0] += 0.1 * (0.4 * action[0] - self.state[0])
        self.steps += 1
        return self.state.copy(), -(np.ptp(self.state) ** 2), False, self.steps == 10, {}


class Keyed(Room):
    observation_space = Dict(temperature=Box(-99, 99, ()), setpoint=Box(-99, 99, ()))


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        ("level|flow", "flow|level", False),
        ("Flow_rate (l/s)|LT1", "LT2|flow rate", False),
        ("v|V", "V|v", False),
        ("v|V", "v|V", True),
        ("TT101|SP", "temperature (°C)|setpoint", True),
        ("TT101 [°F]|SP", "temperature (°C)|setpoint", False),
        ("T (degC)|T2 (℃)|T3 (Celsius)", "T (°C)|T2 (deg C)|T3 (ºC)", True),
        ("q (m³/h)|a (deg)|u (percent)", "q (m^3/hr)|a (°)|u (%)", True),
        ("T (K)", "T (°C)", False),
        ("P (mW)", "P (MW)", False),
        ("P (KW)", "P (kW)", True),
        ("x[0]|x[1]", "x[1]|x[0]", False),
    ],
)
def test_names_and_units(ours, theirs, agree):
    first, second = (Stated(tuple(side.split("|"))) for side in (ours, theirs))
    assert bool(first.disagreement(second, "A", "B")) != agree
    assert bool(second.disagreement(first, "B", "A")) != agree


def test_a_simulator_states_its_period_and_an_attribute_of_a_user_is_not_taken_for_one():
    assert Stated.of_env(Room(dt=0.5), 4).period == 2
    assert Stated.of_env(gymnasium.make("Pendulum-v1"), 1).period == 0.05
    room = Room(dt=None)
    room.dt, room.frame_skip = 0.01, 10
    assert Stated.of_env(room, 1).period is None


def log(name="a.csv", header="time,temperature,setpoint", period=1):
    rows = [f"{n * period:g},{20 + n % 3},21,{n},-1" for n in range(30)]
    title, *units = header.split("\n")
    Path(name).write_text("\n".join([f"{title},valve,reward", *units, *rows]))
    return name


def gathered(*logs, env=Room, columns=("temperature", "setpoint"), repeat=1, **own):
    data = {"load": logs, "observation_columns": columns, "action_columns": ["valve"], **own}
    description = Source(env, action_repeat=repeat).describe(env())
    asked = Config.gather(None, {"algorithm": "td3", "env": env, "demonstrations": data})
    return Reader(resolve(asked, job_of(asked, description, False)), None).gather(description)


def unnamed():
    return Room((), None)


@pytest.mark.parametrize(
    ("written", "own", "message"),
    [
        ({}, {"columns": ["setpoint", "temperature"]}, "same order"),
        ({}, {"env": Keyed}, "keys of a Dict are sorted"),
        ({"header": "time,temperature [°F],setpoint"}, {}, "°F"),
        ({"header": "time,temperature,setpoint\ns,degF,degF,%,-"}, {}, "degF"),
        ({"period": 10}, {}, "period of 10, but the simulator has 1"),
        ({"header": "time (min),temperature,setpoint"}, {}, "period of 60"),
        ({"period": 10}, {"repeat": 4, "steps_per_row": 4}, "period of 10, but .* has 4"),
    ],
)
def test_a_log_that_contradicts_the_simulator_is_refused(written, own, message):
    with pytest.raises(trimtab.UsageError, match=message):
        gathered(log(**written), **own)


@pytest.mark.parametrize(
    ("written", "own", "period"),
    [
        ({"header": "time,TT101 (degC),SP"}, {"columns": ["TT101", "SP"]}, 1),
        ({"header": "time_ms,temperature,setpoint", "period": 1_000}, {}, 1),
        ({"header": "step,temperature,setpoint", "period": 5}, {}, 1),
        ({"period": 10}, {"repeat": 10, "steps_per_row": 10}, 10),
        ({"period": 60}, {"steps_per_row": 1}, 1),
    ],
)
def test_a_log_that_only_says_it_otherwise_is_taken(written, own, period):
    assert gathered(log(**written), **own).stated == Stated(NAMES, ("valve",), period)


@pytest.mark.parametrize(
    "written", [{"header": "time,temperature (°F),setpoint"}, {"period": 10}, {"period": 1.2}]
)
def test_logs_that_contradict_one_another_are_refused(written):
    silent = log("silent.csv", "step,temperature,setpoint")
    first = log("first.csv", "time,temperature (°C),setpoint")
    with pytest.raises(trimtab.UsageError, match=r"last\.csv has .*, but .*first\.csv has"):
        gathered(silent, first, log("last.csv", **written), env=unnamed)


OTHER_ROOMS = [
    ({"names": NAMES[::-1]}, "same order"),
    ({"names": ["temperature (K)", "setpoint (K)"]}, r"\(K\)"),
    ({"dt": 10}, "sampling period"),
]


def test_a_policy_from_logs_is_held_to_what_they_stated():
    columns = {"observation_columns": ["temperature", "setpoint"], "action_columns": ["valve"]}
    data = {"load": log(header="time,temperature (°C),setpoint"), **columns}
    bounds = {"action_low": 0, "action_high": 100}
    run = trimtab.train("auto", offline=True, demonstrations=data, out="run", **bounds, **BRIEF)
    assert run.policy().about["period"] == 1
    assert run.evaluate(1, env=Room, env_kwargs={"names": ["TT101", "SP"]}).mean < 0
    for arguments, message in OTHER_ROOMS:
        with pytest.raises(trimtab.UsageError, match=message):
            run.evaluate(1, env=Room, env_kwargs=arguments)
    assert run.evaluate(1, env=Room, env_kwargs={"dt": 10}, accept_changed_env=True).mean < 0


@pytest.mark.slow
def test_another_run_is_held_to_what_its_simulator_stated(train):
    first = train(env=Room, elite={"episodes": 2}, max_episode_steps=10, out="first").path
    uses = [
        {"init_from": first},
        {"init_from": first / "policy.safetensors"},
        {"demonstrations": {"load": first}, "offline": True},
        {"demonstrations": {"load": first / "elite.safetensors"}},
    ]
    for (arguments, message), use in zip(OTHER_ROOMS * 2, uses, strict=False):
        with pytest.raises(trimtab.UsageError, match=message):
            train(env=Room, env_kwargs=arguments, **use)
    with pytest.raises(trimtab.UsageError, match="eval_env has 10"):
        train(env=Room, eval_env_kwargs={"dt": 10})
    again = train(env=Room, env_kwargs={"dt": 10}, init_from=first, accept_changed_env=True)
    assert again.policy().about["period"] == 10


def test_a_log_is_held_to_the_step_of_a_plant():
    control = pytest.importorskip("control")
    room = control.ss(-0.1, 0.04, 1, 0, inputs="valve", outputs="temperature")
    plant = {"reward": "-(temperature - setpoint)^2", "vary": {"setpoint": [15, 25]}, "step": 1}
    columns = {"observation_columns": ["temperature", "setpoint"], "action_columns": ["valve"]}
    own = {"plant": plant, "action_low": 0, "action_high": 100, "offline": True, "out": "run"}
    with pytest.raises(trimtab.UsageError, match="period of 10, but the simulator has 1"):
        trimtab.train("auto", room, demonstrations={"load": log(period=10), **columns}, **own)
