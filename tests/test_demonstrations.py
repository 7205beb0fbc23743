from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import metrics
from toys import Aim, Spelling

import trimtab
from trimtab.envs.source import Source
from trimtab.store.datasets.controller_log import read_log
from trimtab.store.datasets.minari_dataset import read_dataset
from trimtab.store.datasets.recordings import load_recordings

CLEAN = """\
obs,action,reward,terminated,truncated
0.5,0,1.5,0,0
1.5,10,2,1,0
2.5,7.5,3,0,1
3.5,,,,
"""
EXPECTED = [([0.5, 1.5], [-1, 1], [1.5, 2], True), ([2.5, 3.5], [0.5], [3], False)]


def interface_of(env, **env_kwargs):
    return Source(env, env_kwargs).open(1).description.interface


def read(text, encoding="utf-8", **columns):
    Path("log.csv").write_bytes(text.encode(encoding))
    recordings = read_log(Path("log.csv"), interface_of(Aim, low=[0], high=[10]), **columns)
    return [
        (r.frames[:2, 0].tolist(), r.actions[:, 0].tolist(), r.rewards.tolist(), r.terminated)
        for r in recordings
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("truncated\n", "truncated\n°C,kW,-,-,-\n"), "utf-8"),
        (CLEAN.replace(",", ";").replace(".", ","), "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        ("Kessel 3, März\n\n" + CLEAN.upper().replace("\n", "\n,,,,\n"), "cp1252"),
        (
            CLEAN.replace("obs,action", '"Obs [°C]", Action (kW)').replace(",1,0", ",TRUE,no"),
            "utf-8",
        ),
        ("\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()), "utf-8"),
        (
            "obs,action,reward,next_obs,terminated\n.5,0,1.5,1.5,0\n1.5,10,2,9,1\n2.5,7.5,3,3.5,0",
            "ascii",
        ),
    ],
)
def test_logs_as_people_save_them(text, encoding):
    assert read(text, encoding) == EXPECTED


def test_columns_can_be_named():
    text = CLEAN.replace("obs,action,reward", "level,valve,profit")
    names = {"observation_columns": ["level"], "action_columns": ["valve"]}
    assert read(text, reward_column="profit", **names) == EXPECTED


def trials(marker, labels):
    return f"{marker},obs,action,reward\n" + "".join(f"{k},{i},5,1\n" for i, k in enumerate(labels))


@pytest.mark.parametrize(
    ("marker", "labels"),
    [
        ("episode", [1, 1, 2, 2]),
        ("episode", ["a", "", "b", ""]),
        ("time", [-0.5, 1e-05, 0, 0.5]),
        ("Time", ["9:59:59", "10:00:00"] * 2),
        ("time", ["2026-01-31 23:59:59", "2026-02-01 00:00:00"] * 2),
    ],
)
def test_no_transition_joins_two_trials(marker, labels):
    assert read(trials(marker, labels)) == [([0, 1], [0], [1], False), ([2, 3], [0], [1], False)]


@pytest.mark.parametrize(
    ("times", "message"), [([3, 2, 1, 0], "newest row first"), (["1/2/26"] * 2, "line 2: time is")]
)
def test_times_that_cannot_order_the_rows_are_refused(times, message):
    with pytest.raises(trimtab.UsageError, match=message):
        read(trials("time", times))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5,10", "1.5,11", r"line 3: action is 11, not within \[0, 10\]"),
        ("2.5,", "NaN,", "line 4: obs is 'NaN', not a finite number"),
        ("2.5,", ",", "line 4: observation is empty"),
        ("0,1.5,", "0,,", "line 2: reward is empty"),
        ("10,2,1,0", "10,2", "line 3: it has 3 cells"),
        ("2,1,0", "2,2,0", "line 3: terminated is 2"),
        ("obs,", "level,", "no column observation.*observation_columns"),
        ("terminated,truncated", "done,other", "could mean two things"),
        ("obs,action,reward,terminated,truncated\n", "", "no header"),
    ],
)
def test_a_bad_row_is_named(old, new, message):
    with pytest.raises(trimtab.UsageError, match=message):
        read(CLEAN.replace(old, new))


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


def test_batches_take_their_share_from_a_log(train):
    """Only the log holds the reward 100, so the mean value tells its share."""
    Path("log.csv").write_text("obs,action,reward,terminated\n" + "5,0,100,1\n" * 3)
    run = train(
        env=Aim, demonstrations={"load": "log.csv", "share": 0.25}, steps=1_000, log_every=200,
        learning_rate=0.03,
    )  # fmt: skip
    assert metrics(run.path)[-1]["q"] == pytest.approx(25, abs=1)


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
