"""`eval` and `report` beside a baseline: the paired difference, traces, responses and grids."""

import csv
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from helpers import ROOT
from scipy import stats
from toy_plants import PI, Tank, episode

import trimtab
from trimtab.cli.main import main
from trimtab.monitor.traces import Response, Trace, travel

PLANTS = ROOT / "tests" / "toy_plants.py"


def evaluated(capsys, *words):
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "4", "--json", *words]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


@pytest.mark.slow
def test_the_difference_is_paired_and_every_step_is_written(train, capsys):
    seeds = train(env=Tank).evaluate(4).seeds
    watched = ["--limits", "level<4", "--follow", "Level=target", "--log-info", "spill"]
    result, text = evaluated(capsys, "--baseline", f"{PLANTS}:PI", "--trace", "t.csv", *watched)
    played = [episode(Tank(), PI(), seed) for seed in seeds]
    theirs = [rewards.sum() for _, _, rewards in played]
    assert result["baseline"]["returns"] == pytest.approx(theirs, rel=1e-5)
    low, high = stats.ttest_rel(result["returns"], theirs).confidence_interval()
    mean = result["mean"] - np.mean(theirs)
    assert result["advantage"] == pytest.approx({"mean": mean, "low": low, "high": high}, rel=1e-4)
    assert "baseline: the difference in return" in text
    assert "overshoot of level (m)" in text

    with Path("t.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2 * 4 * 30
    last = rows[-30:]
    names = ["level (m)", "target (m)", "inflow (l/s)", "'=stirrer */", "reward"]
    written = [[float(row[name]) for name in names] for row in last]
    np.testing.assert_allclose(written, np.column_stack(played[-1]), atol=1e-5)
    spilled = np.mean([float(row["info.spill"]) > 0 for row in rows[120:]])
    assert 0 < result["baseline"]["breach_rate"] == spilled


def test_a_step_response_by_hand():
    target = np.repeat([10.0, 6], 20)
    rising = [0, 5, 12, 11, 10.4] + [10.1] * 15
    level = np.array(rising + [10 - 0.4 * x for x in rising])
    moves = {"u": np.array([1, 3, 2.5])}
    trace = Trace(0, np.arange(40), {"y": level, "r": target}, moves, level, {}, False, (), ())
    assert Response.of([trace], "y", "r") == pytest.approx((0.2, 4, 0.07))
    assert Response.of([trace], "y", 100.0).settling_time is None
    assert Response.of([trace], "r", "y").offset == pytest.approx(0.07)
    assert travel([trace]) == {"u": 2.5}


def test_a_start_on_target_is_no_step():
    level = np.array([10.01, 10, 9, 9.5] + [10.1] * 16 + [10, 7, 5] + [6.1] * 17)
    for length, expected in (40, (0.25, 3, 0.1)), (20, (None, None, 0.1)):
        signals = {"y": level[:length], "r": np.repeat([10.0, 6], 20)[:length]}
        trace = Trace(0, np.arange(length), signals, {}, level[:length], {}, False, (), ())
        assert Response.of([trace], "y", "r") == pytest.approx(expected)


@pytest.mark.slow
def test_a_grid_and_the_report(train, capsys):
    settings = {"randomize": {"gain": [0.5, 1.5]}, "follow": {"level": "target"}}
    run = train(env=Tank, baseline=PI, memory=True, limits=["spill<1"], eval_episodes=8, **settings)
    closing = (run.path / "log.txt").read_text(encoding="utf-8").splitlines()[-2]
    assert "The policy loses to the baseline" in closing
    grid = evaluated(capsys, "--grid")[0]["grid"]
    assert [point["env_kwargs"] for point in grid] == [{"gain": n} for n in (0.5, 1, 1.5)]
    alone = [episode(Tank(0.5), PI(), seed)[2].sum() for seed in run.evaluate(4).seeds]
    assert grid[0]["baseline"]["returns"] == pytest.approx(alone, rel=1e-5)
    assert grid[1]["returns"] == run.evaluate(4).returns

    assert main(["report", "run", "--figures", "f", "--grid", "gain=1,2", "length=20,30"]) == 0
    assert {"traces", "grid", "saturation", "states"} <= {path.stem for path in Path("f").iterdir()}
    page = Path("report.html").read_text(encoding="utf-8")
    for text in "loses to the baseline", "settling time of level (m)", "baseline&#x27;s breaches":
        assert text in page
    assert main(["eval", "run", "--grid", f"gain={list(range(251))}"]) == 2


def test_a_baseline_starts_each_episode_afresh(train):
    class Forgetful:
        integral, __call__ = 0.0, PI.__call__

    run = train(env=Tank, action_repeat=2)
    right = [episode(Tank(), PI(), seed)[2].sum() for seed in run.evaluate(3).seeds]
    for baseline in PI(), PI().__call__, Forgetful, Forgetful(), Forgetful().__call__:
        assert run.evaluate_baseline(3, baseline=baseline).returns == pytest.approx(right, rel=1e-5)


def test_ranges_of_a_registered_id_and_of_an_argument_with_no_default(train, monkeypatch, capsys):
    def make(gain, length: int = 30):
        assert type(length) is int
        return Tank(gain, length)

    monkeypatch.setitem(gymnasium.registry, "Tank-v0", EnvSpec("Tank-v0", make))
    run = train(env="Tank-v0", randomize={"gain": [1, 2], "length": [20, 21]})
    assert run.evaluate(2).returns == run.evaluate(2, env_kwargs={"gain": 1.5}).returns
    assert len(evaluated(capsys, "--grid")[0]["grid"]) == 6


def test_check_tries_the_baseline_and_the_limits(capsys):
    words = ["check", f"{PLANTS}:Tank", "--seconds", "0.2"]
    assert main([*words, "--baseline", f"{PLANTS}:PI"]) == 0
    assert "The baseline: return -" in capsys.readouterr().out
    assert main([*words, "--limits", "spil<1"]) == 2


@pytest.mark.slow
def test_a_strangers_baseline_is_not_run_and_a_lost_one_can_be_named(train, capsys):
    run = train(env=Tank, baseline=lambda: PI(), residual=True)
    assert main(["eval", "run"]) == 2
    assert evaluated(capsys, "--baseline", f"{PLANTS}:PI")[0]["returns"] == run.evaluate(4).returns
    Path("theirs.py").write_text("open('ran', 'w')")
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace(run._folder.config()["baseline"], "theirs.py:PI"))
    for call in trimtab.Run("run").evaluate, trimtab.Run("run").policy:
        with pytest.raises(trimtab.UsageError, match="trust"):
            call()
    assert not Path("ran").exists()
