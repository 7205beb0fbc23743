import numpy as np
import pytest
from helpers import assert_same_agent, replay
from scipy import stats
from toys import Aim, DeviceToy

import trimtab
from trimtab.training import launch


@pytest.fixture
def _in_one_vmap(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(launch, "_shares_a_program", lambda opened, setup: True)


@pytest.mark.slow
def test_each_seed_is_a_whole_run_and_equals_itself_trained_alone(train):
    runs, alone = train(env=Aim, seeds=2, seed=5), train(env=Aim, seed=6, out="alone")
    assert [run.path.name for run in runs.seeds] == ["seed-5", "seed-6"]
    assert_same_agent(runs.seeds[1].path, alone.path)
    scores = [run.record["eval_return"] for run in runs.seeds]
    interval = stats.t.interval(0.95, 1, np.mean(scores), stats.sem(scores))
    assert runs.record["interval"] == pytest.approx(interval)
    assert runs.evaluate(3).returns[3:] == alone.evaluate(3).returns
    assert trimtab.resume(runs.seeds[0].path, steps=300, quiet=True).record["steps"] == 300
    with pytest.raises(trimtab.UsageError, match="Name one"):
        runs.policy()


@pytest.mark.slow
@pytest.mark.usefixtures("_in_one_vmap")
def test_a_seed_in_a_vmap_matches_itself_alone_and_continues(train):
    settings = {"env": "trimtab/Pendulum-v0", "max_episode_steps": 25, "replay.capacity": 100}
    settings["envs"] = 1  # The preset would choose by the budgets, which differ.
    alone = train(seed=1, out="alone", **settings)
    train(seeds=2, steps=10**4, horizon=200, log_every=80, callback=lambda e: e.stop(), **settings)
    together = trimtab.resume("run", steps=200, quiet=True)
    assert_same_agent(together.seeds[1].path, alone.path, tolerance=1e-3)
    assert [run.record["steps"] for run in together.seeds] == [200, 200]


@pytest.mark.slow
@pytest.mark.usefixtures("_in_one_vmap")
def test_a_seed_that_fails_in_a_vmap_spares_the_others(train):
    with pytest.raises(trimtab.RunError, match=r"(?s)Failed seeds.*reward of environment 0"):
        train(env=DeviceToy, env_kwargs={"nan_below": 0.03}, seeds=6)
    runs = trimtab.Run("run").seeds
    assert {run.record["status"] for run in runs} == {"failed", "finished"}
    for run in (run for run in runs if run.record["status"] == "finished"):
        assert run.record["eval_return"] == 8
        assert (replay(run.path)["reward"] == 1).all()
