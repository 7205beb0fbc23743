"""Grids and searches, here and on a real Ray cluster."""

import json
import math
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil
import pytest
from helpers import COMMAND, EXAMPLES, assert_same_agent, learning_metrics, wait_until

import trimtab
from trimtab.cli.main import main
from trimtab.monitor.interruption import Interruption
from trimtab.monitor.progress import Display
from trimtab.store.folder import RunFolder
from trimtab.sweep.cluster import _rewrite_config
from trimtab.sweep.dispatch import Dispatcher
from trimtab.sweep.plan import SweepPlan
from trimtab.sweep.trials import Trial, _is_behind, run_search

SIMULATOR = '''
import os, pathlib, time
import gymnasium, numpy as np
from beside import LENGTH

class Dial(gymnasium.Env):
    """Pays about `pay`. With a `gate`, a run waits at its step 100 for that file."""
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=0.0, gate=None):
        self.pay, self.gate, self.total = pay, gate, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.uniform(-1, 1, 1), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + 1
        if self.gate and self.total == 100:
            pathlib.Path(f"{self.gate}-{os.getpid()}").write_text(__file__)
            while not os.path.exists(self.gate):
                time.sleep(0.05)
        time.sleep(0.002 * bool(self.gate))
        reward = np.nan if self.pay < -90 else self.pay - abs(action[0]) / 100
        return self.np_random.uniform(-1, 1, 1), reward, False, self.t == LENGTH, {}
'''
BASE = """
algorithm = "td3"
env = "code/dial.py:Dial"
steps = 400
warmup = 40
hidden = [8]
batch_size = 8
eval_every = 0
eval_episodes = 1
log_every = 100
seeds = 2
"""


def write(text, base=BASE):
    Path("code").mkdir(exist_ok=True)
    Path("code/dial.py").write_text(SIMULATOR)
    Path("code/beside.py").write_text("LENGTH = 7")
    Path("sweep.toml").write_text(base + text)


def sweep(out="out", *words):
    return subprocess.Popen([*COMMAND, "sweep", "sweep.toml", "--out", out, "--quiet", *words])


def record(out="out"):
    return json.loads(Path(out, "sweep.json").read_text())


@pytest.mark.slow
def test_a_search_lists_failures_and_survives_its_drivers_death():
    write(
        'eval_env = "code/dial.py:Dial"\n[sweep]\ntrials = 6\nconfirm_seeds = 1\n'
        "[sweep.search]\nenv_kwargs.pay = {low = -200.0, high = 0.0}\nhidden = [[8]]"
    )

    def finished():
        logs = {path: path.read_text() for path in Path().glob("out/runs/*/*/log.txt")}
        return {path: text for path, text in logs.items() if "Finished at step" in text}

    driver = sweep()
    wait_until(lambda: len(finished()) >= 3)
    driver.kill()
    before = finished()
    assert sweep().wait() == 0
    assert before.items() <= finished().items()
    trials, (best,) = record()["trials"], record()["best"]
    assert [trial["name"] for trial in trials] == [f"trial-{n}" for n in range(6)]
    for trial in trials:
        pay, made = trial["point"]["env_kwargs.pay"], os.listdir(f"out/runs/{trial['name']}")
        assert (
            (trial["state"] == "failed") == (pay < -90) == ("reward is nan" in str(trial["cause"]))
        )
        assert len(made) == (2 if trial["state"] == "complete" else 1)
        assert pay < -90 or -0.1 < trial["score"] <= 0
    assert "failed" in {trial["state"] for trial in trials}
    assert (
        best["name"]
        == max((t for t in trials if t["state"] == "complete"), key=lambda t: t["score"])["name"]
    )
    confirmed = trimtab.Run(f"out/confirmation/{best['name']}/seed-10000")
    assert best["score"] == confirmed.record["eval_return"]
    again = trimtab.train(config="out/best.toml", seed=10_000, out="again", quiet=True)
    assert_same_agent(again.path, confirmed.path)
    assert "reward is nan" in Path("out/report.html").read_text()


class Oracle:
    """Knows each run's result without training: tau, less a little for each later seed."""

    slots = 1

    def train(self, config, display, stop):
        score = config.given["tau"] - config.run.seed / 1000
        RunFolder(Path(config.out)).update_record(status="finished", eval_return=score)


def test_trials_below_the_median_are_dropped_after_a_seed():
    write(
        "[sweep]\ntrials = 20\n"
        "[sweep.search]\ntau = {low = 0.01, high = 1}\nn_step = {low = 1, high = 3}\n"
        "discount = {low = 0.9995, high = 0.99999}"
    )
    plan = SweepPlan.read(Path("sweep.toml"))
    dispatcher = Dispatcher(plan, Oracle(), Display(), Interruption())
    with closing(dispatcher.pool):
        trials = run_search(plan, dispatcher, Path.cwd(), lambda trial: None)
    kept = []
    for trial in trials:
        tau = trial.point["tau"]
        poor = len(kept) >= 3 and tau < median(kept)
        assert (trial.state, len(trial.scores)) == (("pruned", 1) if poor else ("complete", 2))
        assert isinstance(trial.point["n_step"], int)
        kept += [] if poor else [tau]
    assert 3 < len(kept) < 20
    discounts = {trial.point["discount"] for trial in trials}
    assert len(discounts) > 15
    assert 0.9995 <= min(discounts) < max(discounts) <= 0.99999


@pytest.mark.slow
def test_a_grid_scored_by_steps_with_a_run_from_an_array_job(capsys):
    base = BASE.replace("seeds = 2", "seeds = 1\nsolve_at = -1")
    write(
        '[sweep]\nscore = "steps"\nconfirm_seeds = 1\n[sweep.grid]\nsolve_window = [4, 2, 99]', base
    )
    assert main(["sweep", "sweep.toml", "--out", "out", "--only", "1"]) == 0
    (log,) = Path("out/runs").glob("*/seed-0/log.txt")
    text, kept = log.read_text(), Path("sweep.toml").read_text()
    Path("sweep.toml").write_text(kept.replace("400", "500"))
    assert main(["sweep", "sweep.toml", "--out", "out"]) == 2
    assert "steps: 400 there, 500 now" in capsys.readouterr().err
    Path("sweep.toml").write_text(kept)
    assert main(["sweep", "sweep.toml", "--out", "out", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [trial["score"] for trial in result["trials"]] == [28, 14, 400]
    assert tomllib.loads(Path("out/best.toml").read_text())["solve_window"] == 2
    assert log.read_text() == text


@pytest.mark.parametrize(
    ("score", "scores", "others", "is_behind"),
    [
        ("return", [9, -9], [[1, 1, 1]] * 3, True),  # Its first seed alone was ahead.
        ("return", [2], [[1, 9, 9]] * 3, False),
        ("steps", [math.inf], [[5, 5], [6, 6], [math.inf, 7]], True),
        ("steps", [9], [[5, 5], [math.inf, 6], [math.inf, 7]], False),
        ("return", [0], [[1, 1]] * 2, False),
    ],
)
def test_pruning_compares_like_with_like(score, scores, others, is_behind):
    import optuna

    write(f'solve_at = 0\n[sweep]\nscore = "{score}"\n[sweep.search]\ntau = [0.1]')
    study = optuna.create_study()
    for own in others:
        study.ask().set_user_attr("trial", {"state": "complete", "scores": own})
    assert (
        _is_behind(Trial("", {}, scores=scores), SweepPlan.read(Path("sweep.toml")), study)
        == is_behind
    )


def test_paths_move_in_a_config_that_has_quotes_in_it():
    folder = RunFolder(Path("run"))
    folder.path.mkdir()
    settings = {"env_kwargs": {"pipe": '2" \\ steel'}, "env": "/here/sim.py:Pipe"}
    folder.write_config({"Yours": settings})
    _rewrite_config(folder, lambda text: text.replace("/here/", '/"there"/'))
    assert folder.config() == {"format": 3, **settings, "env": '/"there"/sim.py:Pipe'}
    assert "# Yours" in Path("run/config.toml").read_text()


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps every port on loopback.
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    health = {"health_check_period_ms": 1_000, "health_check_initial_delay_ms": 1_000}
    head = node | {"include_dashboard": False, "_system_config": health}
    made = Cluster(initialize_head=True, head_node_args=head)
    try:
        yield made, made.add_node(**node)
    finally:
        made.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Ray has clusters on Linux only")
def test_ray_loses_a_node_and_gives_the_same_runs(cluster, tmp_path, monkeypatch):
    cluster, doomed = cluster
    monkeypatch.setenv("WANDB_MODE", "offline")  # The cluster has started without it.
    grid = "[sweep]\nconfirm_seeds = 1\nleg_seconds = 0.8\n[sweep.grid]\ntau = [0.01]"
    write(f'env_kwargs.gate = "{tmp_path}/gate"\ntrack = "wandb"\n{grid}')
    driver = sweep("there", "--ray", cluster.address)
    raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)

    def waiting_there():
        return [p for p in raylet.children(recursive=True) if Path(f"gate-{p.pid}").exists()]

    try:
        wait_until(waiting_there)
        for process in raylet.children(recursive=True):
            process.send_signal(signal.SIGKILL)
        cluster.remove_node(doomed, allow_graceful=False)
        Path("gate").touch()
        assert driver.wait(300) == 0
    finally:
        driver.kill()
    assert all(
        path.read_text() != str(tmp_path / "code" / "dial.py") for path in Path().glob("gate-*")
    )
    assert sweep("here").wait() == 0
    runs = [path.parent.relative_to("here") for path in Path("here").glob("*/*/*/run.json")]
    assert len(runs) == 3
    for run in runs:
        here, there = "here" / run, "there" / run
        assert_same_agent(here, there)
        assert learning_metrics(here) == learning_metrics(there)
        for name in "policy.safetensors", "config.toml":
            assert (here / name).read_bytes() == (there / name).read_bytes()
    assert all(any(Path("there", run).glob("wandb/offline-run-*")) for run in runs)
    assert any("from step" in log.read_text() for log in Path("there").rglob("log.txt"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs one of the tables"),
        ("[sweep.grid]\ntua = [0.1]", "Did you mean tau"),
        ("[sweep.grid]\ntau = [0.1, 7]", "tau should be at most 1"),
        ("[sweep.grid]\ntau = 0.1", "should be a list"),
        ("[sweep.grid]", "varies no setting"),
        ("[sweep.grid]\nhidden = [64, 64]", "a list of lists"),
        ('[sweep.grid]\nwrappers = [[], ["nope.py:X"]]', "nope.py"),
        ("[sweep.search]\nmax_episode_steps = [5, 9]", "cannot be compared"),
        ("[sweep.search]\nenv_kwargs.g = [5, 9]", "eval_env_kwargs"),
        ("[sweep.grid]\nseed = [1, 2]", "Set seeds"),
        ('[sweep.grid]\nalgorithm = ["td3", "ppo"]', "warmup does not apply to PPO"),
        ('[sweep.grid]\nenv = ["Pendulum-v1", "Pendulun-v1"]', "Pendulun"),
        ("[sweep.search]\ntau = {low = 0, high = 1, log = true}", "with log above 0"),
        ("[sweep]\ntrails = 3\n[sweep.search]\ntau = [0.1]", "Did you mean trials"),
        ("[sweep]\ntrials = 1e9\n[sweep.search]\ntau = [0.1]", "limited to 10,000 runs"),
        ('[sweep]\nscore = "seconds"\n[sweep.grid]\ntau = [0.1]', "set solve_at"),
    ],
)
def test_a_bad_file_is_refused_before_any_run(capsys, text, message):
    write(text)
    assert main(["sweep", "sweep.toml", "--out", "out"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_example_is_valid():
    plan = SweepPlan.read(EXAMPLES / "sweep.toml")
    assert (list(plan.seeds), len(plan.search)) == ([0, 1], 3)
