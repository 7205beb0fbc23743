from dataclasses import replace
from pathlib import Path

import pytest
from helpers import SMALL

import trimtab
from trimtab.config.request import Config
from trimtab.config.resolve import resolve
from trimtab.core.types import Job


def resolved(text=None, **keywords):
    file = None
    if text is not None:
        (file := Path("settings.toml")).write_text(text, encoding="utf-8")
    return resolve(Config.gather(file, keywords), Job(3, 1, 100_000, 1, False)).given


def test_keywords_beat_the_file_which_beats_the_preset():
    text = 'algorithm = "td3"\nhidden = [7]\ntau = 0.5\n[critic]\nhidden = [9, 9]'
    given = resolved(text, tau=0.25)
    assert (given["actor.hidden"], given["critic.hidden"]) == ((7,), (9, 9))
    assert (given["tau"], given["batch_size"]) == (0.25, 128)


@pytest.mark.parametrize(
    "text",
    [
        "steps = 1e6\nbatch_size = 32\nhidden = [8, 8]\nnoise.kind = 'ou'",
        "steps = 1_000_000\nbatch-size = 32.0\nhidden = '8, 8'\n[noise]\nkind = 'OU'",
        "\ufeff# Title\r\n\r\nSteps = '1e6'\r\nBATCH_SIZE=32\r\nhidden='8 8'\r\n'noise.kind'='ou'",
    ],
)
def test_files_as_people_type_them(text):
    given = resolved(text, algorithm="TD3")
    names = "steps", "batch_size", "actor.hidden", "noise.kind"
    assert [given[name] for name in names] == [1_000_000, 32, (8, 8), "ou"]


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("td3", {"warmup": 25_000, "tau": 0.005, "policy_delay": 2, "noise.scale": 0.1}),
        ("ddpg", {"critic.critics": 1, "policy_delay": 1, "target_noise": 0, "block": 1}),
        ("sac", {"warmup": 10_000, "critic.hidden": (256, 256), "noise.kind": "none"}),
        ("naf", {"updates_per_step": 5, "tau": 0.001, "network.hidden": (128, 128)}),
        ("ppo", {"block": 2048, "batch_size": 64, "epochs": 10, "actor.final_rate": 0}),
    ],
)
def test_the_paper_presets_are_the_published_settings(algorithm, expected):
    given = resolved(algorithm=algorithm, preset="paper")
    assert {name: given[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 3}, "no setting batchsize. Did you mean batch_size"),
        ({"actor": {"prediction": 1}}, r"Did you mean critic.prediction\?$"),
        ({"gamma": 0.9}, "Did you mean discount"),
        ({"noise": {"steps": 9}}, "Did you mean steps. In TOML, put it above"),
        ({"clip_range": 0.1}, "does not apply to TD3, only to ppo"),
        ({"algorithm": "ppo", "noise": {"kind": "ou"}}, "noise.kind does not apply to PPO"),
        ({"algorithm": "td4"}, "Did you mean td3"),
        ({"steps": 1.5}, "steps should be a whole number"),
        ({"steps": True}, "steps should be a whole number"),
        ({"discount": 1.1}, "discount should be at most 1"),
        ({"learning_rate": float("nan")}, "should be a number"),
        ({"preset": "slow"}, "preset should be fast or paper"),
        ({"env": "Pendulum-v9"}, "v9"),
        ({"env": "missing.py:Env"}, "no file missing.py"),
        ({"env": "toys:Tyo"}, "It defines: .*Toy"),
        ({"preset": "paper", "priority": {"alpha": 0.5}}, "no effect while priority.kind is"),
        ({"priority": {"kind": "lap"}, "atoms": 5, "value_range": [0, 1]}, "lap needs the Huber"),
        ({"atoms": 5, "preset": "paper"}, "need a value_range"),
        ({"hindsight": {"kind": "future"}}, "needs a Dict observation"),
        ({"elite": {"episodes": 2, "share": 1}}, "no row of a batch"),
        ({"env": "toys:Toy", "elite": {"episodes": 2}}, "known time limit"),
        ({"noise": {"kind": "ou", "dt": 20}}, "grows without bound"),
        ({"loop": "device"}, "written in JAX"),
    ],
)
def test_mistakes_are_refused_by_name_before_a_folder_is_made(settings, message):
    with pytest.raises(trimtab.UsageError, match=message):
        trimtab.train(**{"algorithm": "td3", "env": "Pendulum-v1", "out": "run"} | settings)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = ", "not valid TOML"),
        ("batch_size = 1\nbatch-size = 2", "set twice"),
        ("format = 99", "Upgrade trimtab"),
    ],
)
def test_bad_files(text, message):
    with pytest.raises(trimtab.UsageError, match=message):
        resolved(text, algorithm="td3")


@pytest.mark.slow
def test_a_setting_without_effect_is_warned_of(capsys):
    job = SMALL["off-policy"] | {"noise": {"scale": 0.5}, "steps": 8}
    trimtab.train("sac", "Pendulum-v1", **job)
    assert "noise.scale has no effect, as noise.kind is none" in capsys.readouterr().err
    trimtab.train("td3", "Pendulum-v1", **job)
    assert "no effect" not in capsys.readouterr().err


def test_tuned_settings_follow_the_job_and_give_way():
    def chosen(job, defaults=2, **settings):
        config = Config.gather(None, {"algorithm": "td3"} | settings)
        given = resolve(replace(config, defaults=defaults), job).given
        return [given[name] for name in ("envs", "critic.atoms", "priority.kind", "priority.alpha")]

    plain = Job(3, 1, 100_000, 4, False)
    assert chosen(plain) == [4, 63, "none", 0.6]
    assert chosen(replace(plain, steps=20_000, envs=1)) == [1, 63, "none", 0.6]
    assert chosen(replace(plain, is_plain=False)) == [1, None, "none", 0.6]
    assert chosen(plain, priority={"kind": "lap"}) == [4, None, "lap", 0.4]
    assert chosen(plain, defaults=1) == [4, None, "lap", 0.4]
    assert chosen(plain, defaults=1, atoms=11, value_range=[0, 1]) == [4, 11, "none", 0.6]


def test_the_first_releases_critics_predict_only_normalized_observations():
    def weight(algorithm="td3", **settings):
        config = replace(Config.gather(None, {"algorithm": algorithm} | settings), defaults=1)
        return resolve(config, Job(3, 1, 100_000, 4, False)).given["critic.prediction"]

    assert weight() > 0
    assert weight(normalize_observations=False) == 0
    assert weight(normalize_observations=False, prediction=2) == 2
    assert weight(preset="paper") == weight("sac") == 0
