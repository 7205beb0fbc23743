"""Margins and step responses, against those of transfer functions."""

import csv
import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from linear_loops import PID, Loop, Plant, probe_of, probe_of_loops

from trimtab.cli.main import main
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import evaluate
from trimtab.monitor.margins import find_margins, margin_notes, margin_rows
from trimtab.monitor.probing import Probe
from trimtab.monitor.references import no_correction
from trimtab.monitor.responses import step_responses
from trimtab.monitor.stability import Twin

LAG, UNSTABLE = Loop(0.95, 0.05, 4, 2.0, 0.2), Loop(1.05, 0.1, 2, 1.5, 0.03)
QUICK, TANK = Loop(0.8, 0.2, 1, 2.5, 0.4, 0.5), Loop(1, 0.1, 3, 1.0)
BUSY = {"noise": 0.3, "steps": 10, "load": 2}


def margins_of(probing):
    with probing as probe:
        return find_margins(probe)


def require_analytic(found, loops, tolerance):
    right = min(x.edge(20) for x in loops), max(x.edge(0.1) for x in loops)
    assert (found.gain, found.lower_gain) == pytest.approx(right, rel=tolerance)
    assert found.delay_steps == pytest.approx(min(x.delay_margin for x in loops), rel=tolerance)
    assert found.beyond == ("lower_gain",) * bool(right[1] <= 0.1001)


@pytest.mark.parametrize(
    ("loops", "plant"),
    [
        ([LAG], {"length": 50}),
        ([LAG], BUSY | {"rest": 6, "steps": 30}),
        ([UNSTABLE], BUSY | {"rest": 80}),
        ([QUICK], BUSY),
        ([TANK], {"length": 60, "noise": 1}),
        ([LAG, UNSTABLE], BUSY | {"length": 150}),
    ],
)
def test_a_linear_loop_has_its_analytic_margins(loops, plant):
    require_analytic(margins_of(probe_of_loops(loops, **plant)).stability, loops, 0.04)


@pytest.mark.parametrize("loop", [UNSTABLE, QUICK])
def test_playing_each_gain_and_delay_finds_them_too(loop, monkeypatch):
    monkeypatch.setattr(Twin, "as_linear", lambda _: None)
    require_analytic(margins_of(probe_of_loops([loop], length=150, **BUSY)).stability, [loop], 0.08)


@pytest.mark.parametrize("plant", [{}, BUSY])
def test_an_unstable_loop_has_no_margins(plant):
    loops = [replace(LAG, p=9)]
    found = margins_of(probe_of(partial(Plant, loops, **plant), PID(loops), follow={"obs[0]": 0}))
    assert (found.stability, found.by_return) == (None, None)
    assert "unstable" in found.note
    assert margin_rows({"policy": found}) == []


def test_a_margin_beyond_the_search_is_said_to_be():
    found = margins_of(probe_of_loops([Loop(0.5, 0.5, 0, 0.1)], length=40, dt=2))
    cells = [row[1] for row in margin_rows({"policy": found})]
    assert cells == ["over 20 (26.0 dB)", "under 0.1", "over 80 s"]


def test_discrete_actions_have_only_a_delay():
    def balance(observation):
        return int(observation @ [0.1, 0.5, 10, 2] > 0)

    found = margins_of(probe_of("CartPole-v1", balance, max_episode_steps=100))
    assert (found.stability, found.by_return.gain) == (None, None)
    assert 0 < found.by_return.delay_steps < 10
    assert "Discrete actions" in margin_notes({"baseline": found})[0]
    assert "does not hold" in margins_of(probe_of("CartPole-v1", lambda _: 0)).note


def test_what_may_be_a_real_plant_is_not_upset():
    class Unseeded(Plant):
        def measure(self):
            return super().measure() + np.r_[0.05 * rng.normal(), 0]

    rng, rig = np.random.default_rng(0), Plant([LAG])
    assert "real plant" in margins_of(probe_of(rig, PID([LAG]))).note
    assert not hasattr(rig, "time")
    unseeded = partial(probe_of, partial(Unseeded, [LAG], 60, steps=10), PID([LAG]))
    unasked, asked = margins_of(unseeded(seconds=60)), margins_of(unseeded())
    assert (unasked.by_return, asked.stability) == (None, None)
    assert "real plant" in unasked.note
    assert 1.3 < asked.by_return.gain < 1.5 * LAG.edge(20)


def test_a_slow_simulator_is_given_up_on():
    class Slow(Plant):
        def step(self, action):
            time.sleep(0.002)
            return super().step(action)

    found = margins_of(probe_of(partial(Slow, [LAG]), PID([LAG]), seconds=0.3))
    assert found.stability is None
    assert "--margins" in found.note


class ShowsError(Plant):
    """Its second observation is the error, and its third the setpoint."""

    def __init__(self, loops, **options):
        super().__init__(loops, **options)
        self.observation_space = type(self.observation_space)(-np.inf, np.inf, (3,), float)

    def measure(self):
        measured, target = super().measure()
        return np.array([measured, target - measured, target])


class OnError(PID):
    def __call__(self, observation):
        return super().__call__(np.array([0, observation[1]]))


@pytest.mark.parametrize(
    ("kind", "plant", "controller", "target"),
    [
        ("target", partial(Plant, **BUSY), PID, "obs[1]"),
        ("target", partial(ShowsError, **BUSY), OnError, "obs[2]"),
        ("measurement", partial(Plant, noise=0.3, load=2), PID, 0),
        ("measurement", partial(Plant, noise=0.3, load=2), PID, "obs[1]"),
        ("episodes", partial(Plant, noise=1, steps=20), PID, "obs[1]"),
    ],
)
def test_a_step_response_is_that_of_the_transfer_function(kind, plant, controller, target):
    make = partial(plant, [LAG], length=200, dt=0.5)
    with probe_of(make, controller([LAG]), follow={"obs[0]": target}) as probe:
        opened = probe._loop._inner
        traces = evaluate(no_correction(opened), opened, range(12), 999, record=True).traces
        (found,) = step_responses(traces, None if kind == "episodes" else probe, traces).values()
    right, error = LAG.step_response(200), 0.15 if kind == "episodes" else 0.001
    settling = 1 + np.flatnonzero(abs(right - 1) > 0.05)[-1]
    assert found.kind == kind
    assert found.overshoot == pytest.approx(right.max() - 1, rel=error)
    assert 2 * found.settling_seconds == found.settling_steps == pytest.approx(settling, rel=error)


def timed_plant():
    return Plant([LAG], length=120, dt=0.5, **BUSY)


def timed_pid():
    return PID([LAG])


def evaluated(capsys, *words):
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "2", "--json", *words]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


@pytest.mark.slow
def test_eval_and_python_give_margins_in_seconds(train, capsys):
    # With almost no room for its correction, the policy is its baseline.
    settings = {"residual": True, "residual_limit": 1e-6, "follow": {"obs[0]": "obs[1]"}}
    run = train(env=timed_plant, baseline=timed_pid, **settings)
    result, text = evaluated(capsys, "--margins", "--trace", "t.csv")
    for each in result, result["baseline"]:
        found = each["margins"]["stability"]
        right = LAG.edge(20), LAG.delay_margin / 2
        assert (found["gain"], found["delay_seconds"]) == pytest.approx(right, rel=0.04)
        overshoot = each["step_responses"]["observation[0]"]["overshoot"]
        assert overshoot == pytest.approx(LAG.step_response(99).max() - 1, rel=0.01)
    assert f"{found['delay_seconds']:.3g} s" in text
    assert "a clean step of" in text
    assert run.margins(baseline=True).stability.gain == found["gain"]
    with Path("t.csv").open(encoding="utf-8") as file:
        assert [row["seconds"] for row in csv.DictReader(file)][:3] == ["0", "0.5", "1"]

    result, text = evaluated(capsys, "--no-margins")
    assert "margins" not in result
    assert "the episodes' own steps" in text


def test_a_repeated_action_counts_in_the_delay():
    class Holding:
        """The P controller of `held`, as a policy."""

        chain = None

        def act_in(self, theirs, stacked):
            return np.float32(-0.4 - stacked[:, :1] / 50)

    source = Source(env=partial(Plant, [Loop(1, 0.1, 0, 1)], dt=0.5), action_repeat=3)
    found = find_margins(Probe(Holding(), source.open(1), source, 0, 999, np.inf)).stability
    held = Loop(1, 0.3, 0, 1)
    right = 3 * held.delay_margin, 1.5 * held.delay_margin
    assert (found.delay_steps, found.delay_seconds) == pytest.approx(right, rel=0.03)
