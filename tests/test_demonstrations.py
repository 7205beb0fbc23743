import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import metrics
from toys import Aim, Spelling

import trimtab
from trimtab.envs.source import Source
from trimtab.store.datasets.minari_dataset import read_dataset
from trimtab.store.datasets.recordings import load_recordings


def interface_of(env):
    return Source(env).open(1).description.interface


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_by_id_and_by_folder(monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gymnasium.make("Pendulum-v1")
    frames = np.arange(12, dtype=np.float32).reshape(4, 3) / 12
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=frames, actions=np.float32([[-2], [0], [1]]), rewards=[1.0, 2.0, 3.0],
            terminations=[False, False, terminated], truncations=[False] * 3,
        )
        for terminated in (True, False)
    ]  # fmt: skip
    minari.create_dataset_from_buffers("swing-v0", buffers, env=env)
    interface = interface_of("Pendulum-v1")
    for name in "swing-v0", str(tmp_path / "swing-v0"):
        ended, cut = (recording.rows(interface) for recording in read_dataset(name, interface))
        assert (cut.observation == frames[:-1]).all()
        assert (cut.next_observation == frames[1:]).all()
        assert cut.action.ravel().tolist() == [-1, 0, 0.5]
        assert (ended.terminated[-1], cut.terminated[-1], cut.truncated[-1]) == (True, False, True)
    with pytest.raises(trimtab.UsageError, match=r"episode 0: observation should be"):
        read_dataset("swing-v0", interface_of(Aim))


@pytest.mark.parametrize("name", ["theirs-v0", "datasets/theirs-v0"])
def test_a_minari_dataset_with_no_spaces_runs_no_code(name, monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    (folder := Path("datasets/theirs-v0/data")).mkdir(parents=True)
    spec = gymnasium.envs.registration.EnvSpec("Trap-v0", "os:mkdir", kwargs={"path": "ran"})
    stored = {"env_spec": spec.to_json(), "data_format": "hdf5"}
    (folder / "metadata.json").write_text(json.dumps(stored))
    with pytest.raises(trimtab.UsageError, match="does not state its spaces"):
        read_dataset(name, interface_of(Aim))
    assert not Path("ran").exists()


@pytest.mark.slow
def test_batches_take_their_share_from_a_log(train):
    """Only the log holds the reward 100, so the mean value tells its share."""
    Path("log.csv").write_text("obs,action,reward,terminated\n" + "5,0,100,1\n" * 3)
    run = train(
        env=Aim, demonstrations={"load": "log.csv", "share": 0.25, "check_range": False},
        steps=1_000, log_every=200, learning_rate=0.03,
    )  # fmt: skip
    assert metrics(run.path)[-1]["q"] == pytest.approx(25, abs=1)


@pytest.mark.slow
def test_the_elite_archive_holds_the_best_episodes_and_later_runs_load_several(train):
    returns = []

    def note(event):
        if event.kind == "episode":
            returns.append(event.data["return"])

    def archived(run):
        return [each.rewards.sum() for each in load_recordings(run.path, interface_of(Aim))]

    settings = {"env": Aim, "env_kwargs": {"length": 4}, "max_episode_steps": 4, "callback": note}
    runs = [train(seed=n, out=f"{n}", elite={"episodes": 3}, **settings) for n in (0, 1)]
    assert archived(runs[0]) == pytest.approx(sorted(returns[:50])[:-4:-1])
    last = train(seed=2, elite={"episodes": 3, "load": [run.path for run in runs]}, **settings)
    assert archived(last) == pytest.approx(sorted(returns)[:-4:-1])
    with pytest.raises(trimtab.UsageError, match="takes observation of shape"):
        train(env=Spelling, elite={"episodes": 3, "load": last.path}, out="other")
