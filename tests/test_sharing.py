"""Run folders are safe to share and to receive."""

import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
from helpers import DATA_HOME, assert_same_agent, contents
from toys import Slide

import trimtab
from trimtab.cli.main import main
from trimtab.config import trust
from trimtab.store.secrets import masked, scrubbed

SECRET = "hunter2-x9"
TRAP = """
open("ran", "w").close()
from toys import Slide as Env
from trimtab.learners import TD3
class Algorithm(TD3): ...
def wrap(env): return env
def body(hidden): return []
"""


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": SECRET}, {"apiKey": SECRET}, {"db": {"Password": SECRET}}, {"token": [SECRET]},
        {"env_kwargs.client_secret": SECRET}, {"headers": {"X-API-Key": SECRET}},
        {"url": f"postgresql://ann:{SECRET}@plant/db"}, {"url": f"opc.tcp://ann:p@{SECRET}@plant"},
        {"url": f"https://{SECRET}@plant"}, {"url": f"https://plant/?unit=3&access_token={SECRET}"},
        {"odbc": f"Server=plant;Pwd={SECRET};"}, {"header": f"Bearer {SECRET}"},
        {"api_key2": SECRET}, {"token_2": SECRET}, {"dsn": f"host=a password='{SECRET}'"},
        {"json": f'{{"token": "{SECRET}"}}'}, {"arguments": ["--password", SECRET]},
        {"options": f"url=mqtt://ann:{SECRET}@plant"},
    ],
)  # fmt: skip
def test_credentials_are_masked(settings):
    assert SECRET not in str(masked(settings))
    assert SECRET not in scrubbed(f"Login failed for {settings!r}", settings)


def test_other_settings_are_not():
    plain = {"goal_key": "x", "max_tokens": 5, "url": "http://plant:80/a@b", "passes": 3, "pin": 1}
    assert masked(plain) == plain


class Remote(Slide):
    def __init__(self, api_key, url):
        super().__init__()
        self.login = api_key, url

    def pay(self):
        if self.total == 150:
            raise SystemExit(f"refused {self.login}")
        return super().pay()


LOGIN = {"api_key": SECRET, "url": f"tcp://ann:{SECRET[::-1]}@plant"}


def leaks(folder):
    secrets = [text.encode() for text in (SECRET, SECRET[::-1])]
    return {path.name for path, data in contents(folder).items() if any(s in data for s in secrets)}


@pytest.mark.slow
def test_credentials_stay_in_the_config(train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    with pytest.raises(trimtab.RunError, match=r"refused \('\*\*\*'"):
        train(env=Remote, env_kwargs=LOGIN, track=["tensorboard", "wandb", "mlflow"])
    assert main(["report", "run"]) == main(["export", "run", "p.c"]) == 0
    assert Path("mlflow.db").exists()
    assert leaks(".") == {"config.toml"}
    # A key that has been replaced is no other experiment.
    assert (
        trimtab.resume("run", steps=160, track=[], env_kwargs={"api_key": "new"}).record["steps"]
        == 160
    )


class Stations(Slide):
    """Its rewards depend on the credentials, so a run that resumes with others differs."""

    def __init__(self, url, pin=0):
        super().__init__(offset=sum(url.encode()) % 97 / 97 + pin / 1e6)


@pytest.mark.slow
def test_those_of_a_curriculum_and_of_set_env_too_and_the_run_resumes_exactly(train):
    def change(event):
        if event.kind == "episode" and 60 < event.step < 120:
            event.set_env(pin=654_321, url=f"tcp://bob:{SECRET[::-1]}@spare")

    urls = [f"tcp://ann:{SECRET}{n}@plant" for n in range(2)]
    own = {"env": Stations, "curriculum": {"url": urls}, "horizon": 80, "callback": change}
    whole = train(out="whole", **own)
    for steps in 30, 130, 200:
        run = train(steps=steps, **own)
        assert leaks("run") == {"config.toml"}
    assert b"654321" not in (run.path / "checkpoint/state.safetensors").read_bytes()
    assert "654321" in (run.path / "config.toml").read_text()
    assert_same_agent(run.path, whole.path)


def test_a_urls_password_is_scrubbed_wherever_it_came_from():
    text = f"No answer from tcp://ann:{SECRET}@a:80/x or http://b:80/c@d"
    assert scrubbed(text, {}) == text.replace(SECRET, "***")


@pytest.mark.slow
def test_and_out_of_a_sweeps_results():
    base = {
        "algorithm": "ddpg",
        "env": f"{__file__}:Remote",
        "env_kwargs": LOGIN,
        "steps": 8,
        "seeds": 1,
    }
    grid = {"confirm_seeds": 1, "grid": {"env_kwargs": {"url": [LOGIN["url"]]}}}
    Path("s.toml").write_text(
        tomli_w.dumps(base | {"eval_episodes": 1, "hidden": [4], "sweep": grid})
    )
    assert main(["sweep", "s.toml", "--out", "out"]) == 0
    assert leaks("out") == {"config.toml", "best.toml"}
    assert SECRET[::-1] not in str(list(Path("out").rglob("*")))


@pytest.fixture
def received(train):
    """Makes a folder whose config names these."""
    train(env=Slide, out="theirs", steps=48)
    for name in "theirs/trap.py", "<trap.py":
        Path(name).write_text(TRAP)

    def with_code(**settings):
        config = Path("theirs/config.toml")
        config.write_text(tomli_w.dumps(tomllib.loads(config.read_text()) | settings))

    return with_code


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "theirs/trap.py:Env"},
        {"env": "builtins:open", "env_kwargs": {"file": "ran", "mode": "w"}},
        {"env": "theirs.trap:Env-v0"},
        {"env": "<trap:Env"},
        {"eval_env": "theirs/trap.py:Env"},
        {"wrappers": ["theirs/trap.py:wrap"]},
        {"algorithm": "trap.py:Algorithm"},
        {"Body": "trap.py:body"},
        {"env": "unity", "unity": {"python": "/usr/bin/touch"}},
    ],
)
def test_a_strangers_code_does_not_run(received, capsys, settings):
    received(**settings)
    before = contents("theirs")
    assert main(["report", "theirs"]) == 0
    with pytest.raises(SystemExit):
        main(["resume", "theirs", "--help"])
    trimtab.Run("theirs").policy()
    assert main(["eval", "theirs", "--env", "toys:Slide"]) == 2 * ("wrappers" in settings)
    for command in "eval", "play":
        main([command, "theirs", "--episodes", "1"])
    main(["train", "td3", "toys:Slide", "--out", "theirs", "--steps", "60"])
    capsys.readouterr()
    assert main(["resume", "theirs", "--steps", "60"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert contents("theirs") == before


@pytest.mark.slow
def test_trust_is_remembered_and_a_repeated_command_needs_none(received, train, monkeypatch):
    received(env=f"{Path.cwd()}/theirs/trap.py:Env")
    assert main(["eval", "theirs", "--trust"]) == 0
    assert Path("ran").exists()
    monkeypatch.setattr(trust, "_named_here", set())
    assert main(["resume", "theirs", "--steps", "60"]) == 0

    shutil.copy("theirs/trap.py", "mine.py")
    train(env="mine.py:Env", steps=48)
    monkeypatch.setattr(trust, "_named_here", set())
    monkeypatch.setenv(DATA_HOME, str(Path("another node").absolute()))
    assert main(["eval", "run"]) == 2
    assert train(env="mine.py:Env", steps=60).record["steps"] == 60
