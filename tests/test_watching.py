"""Videos, the window, and the trackers with their real clients."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import ROOT, assert_same_agent, metrics, wait_until
from toys import Spot

import trimtab
from trimtab.cli.main import main


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path / "wandb-cache",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, str(value))


def frames(path):
    with imageio.get_reader(path) as reader:
        return np.array([frame[..., :3] for frame in reader])


@pytest.mark.slow
def test_play(train, capsys, monkeypatch):
    run = train(env="trimtab/Pendulum-v0", max_episode_steps=12, action_repeat=2)
    for name in "p.mp4", "p.GIF":
        assert main(["play", "run", "--video", name, "--episodes", "2", "--json"]) == 0
        video = frames(name)
        assert video.shape == (14, 256, 256, 3)
        assert abs(video[0].astype(int) - video[6]).mean() > 1
    assert len(json.loads(capsys.readouterr().out.splitlines()[0])["returns"]) == 2
    assert main(["play", "run"]) == 0
    for words, message in (["--video", "p.mp4"], "overwritten"), (["--video", "p.avi"], ".mp4 or"):
        assert main(["play", str(run.path), *words]) == 2
        assert message in capsys.readouterr().err
    assert not list(Path().glob(".*partial*"))


class Crashing(Spot):
    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def reset(self, **arguments):
        if self.render_mode:
            os.abort()
        return super().reset(**arguments)


class Telling(Spot):
    """Leaves a file when it is drawn for a viewer."""

    def __init__(self, render_mode=None):
        super().__init__(length=3)
        if render_mode:
            Path("watched").touch()


@pytest.mark.slow
def test_videos_and_the_window_change_nothing_and_a_crash_in_them_loses_nothing(train):
    own = {"eval_every": 100, "encoder.depth": 1}

    def wait_for_the_window(event):
        assert event.step >= 150 or not Path("watched").exists()
        if event.step == 190:
            wait_until(Path("watched").exists)

    plain = train(env=Telling, out="plain", **own)
    watched = train(env=Telling, out="seen", watch_from=150, callback=wait_for_the_window, **own)
    filmed = train(env=Telling, out="filmed", video="gif", **own)
    assert_same_agent(plain.path, watched.path)
    assert_same_agent(plain.path, filmed.path)
    assert sorted(os.listdir(filmed.path / "videos")) == [f"step-{n}.gif" for n in (0, 100, 200)]
    assert frames(filmed.path / "videos" / "step-200.gif").shape[1:] == (16, 24, 3)
    crashed = train(env=Crashing, video="mp4", **own)
    assert crashed.record["status"] == "finished"
    assert "video is off, and the run is not affected: it was killed by SIGABRT" in (
        (crashed.path / "log.txt").read_text()
    )


def from_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "tensorboard"), purge_orphaned_data=False).Reload()
    text = str([events.Tensors(tag) for tag in events.Tags()["tensors"]])
    histograms = events.Histograms("weights/action.weight")
    assert histograms[-1].histogram_value.num == 16
    return [(each.step, each.value) for each in events.Scalars("critic_loss")], text


def from_wandb(run):
    from wandb.proto.wandb_internal_pb2 import Record

    curve, text, ids = [], "", set()
    for path in sorted(run.path.glob("wandb/offline-run-*/*.wandb")):
        data, place, parts = path.read_bytes(), 7, b""
        while place + 7 <= len(data):  # LevelDB's log: blocks of 32 KB, and records in pieces.
            if -place % 2**15 in range(1, 7):
                place += -place % 2**15
                continue
            size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            parts, place = parts + data[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                record, parts = Record.FromString(parts), b""
                row = defaultdict(
                    lambda: "null",
                    {
                        "/".join([*i.nested_key] or [i.key]): i.value_json
                        for i in record.history.item
                    },
                )
                if json.loads(row["critic_loss"]):
                    curve.append((json.loads(row["step"]), json.loads(row["critic_loss"])))
                text, ids = text + str(record), ids | {record.run.run_id}
    assert len(ids - {""}) == 1
    assert "weights/action.weight" in text
    return curve, text


def from_mlflow(run):
    from mlflow import MlflowClient

    client = MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("trimtab").experiment_id])
    assert (found.info.status, found.data.tags["now.steps"]) == ("FINISHED", "300")
    assert len(client.list_artifacts(found.info.run_id, "histograms")) == 4
    history = client.get_metric_history(found.info.run_id, "critic_loss")
    return [(each.step, each.value) for each in history], str(found.data)


@pytest.mark.slow
def test_trackers_mirror_a_continued_run_as_one_curve(train):
    own = {"track": ["tensorboard", "wandb", "mlflow"], "histograms": True, "eval_every": 100}
    own |= {"log_every": 20, "max_episode_steps": 10, "horizon": 300}
    run = train(steps=100, **own)
    shutil.copytree("run/checkpoint", "earlier")
    train(steps=200, **own)
    shutil.rmtree("run/checkpoint")  # As if it had been killed before it saved again.
    shutil.move("earlier", "run/checkpoint")
    train(steps=300, **own)
    assert "is off" not in (run.path / "log.txt").read_text()
    expected = [(row["step"], row["critic_loss"]) for row in metrics(run.path) if "q" in row]
    assert len(expected) == 13
    for read in from_tensorboard, from_wandb, from_mlflow:
        curve, text = read(run)
        np.testing.assert_allclose(sorted(curve), expected, rtol=1e-6)
        assert all(word in text for word in ("batch_size", "versions.jax"))


@pytest.mark.slow
def test_a_failing_tracker_does_not_stop_training(train, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    run = train(track="mlflow")
    assert run.record["status"] == "finished"
    assert "mlflow is off" in (run.path / "log.txt").read_text()
    with pytest.raises(trimtab.UsageError, match="unless track is set"):
        train(histograms=True, out="other")


@pytest.mark.slow
def test_seeds_share_a_new_mlflow_store_and_find_it_from_elsewhere(train, monkeypatch, tmp_path):
    from mlflow import MlflowClient

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    train("ddpg", seeds=2, steps=60, track="mlflow")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    trimtab.resume(tmp_path / "run" / "seed-1", steps=80, quiet=True)
    assert not any("is off" in log.read_text() for log in tmp_path.rglob("log.txt"))
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("trimtab").experiment_id])
    assert sorted(run.data.metrics["updates"] for run in runs) == [20, 40]


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_trackers_mark_never_runs_ahead_of_its_data(name):
    shutil.copytree(ROOT / "tests" / "formats" / "1", "run")
    code = f"""
import os, pathlib
from trimtab.store.trackers import Mirror, Subject
Mirror("{name}", Subject(pathlib.Path("run").absolute(), "p")).catch_up()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    marked = json.loads(Path(f"run/{name}.json").read_text())["step"]
    if name == "wandb":
        assert marked == -1
    else:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        assert (
            EventAccumulator("run/tensorboard").Reload().Scalars("updates")[-1].step == marked == 82
        )
