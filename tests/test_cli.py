import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, EXAMPLES, TOYS, flags

from trimtab.cli.main import main


@pytest.mark.slow
def test_train_resume_and_eval_print_only_json(capfd):
    def run(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    assert run("train", "td3", f"{TOYS}:Telling", "--out", "r", *flags())["steps"] == 200
    assert run("resume", "r", "--steps", "3e2")["steps"] == 300
    result = run("eval", "r", "--episodes", "4", "--best", "--csv", "episodes.csv")
    assert [result[key] for key in ("mean", "std", "success_rate")] == [8, 0, 0.5]
    with open("episodes.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["return"]) for row in rows] == result["returns"]
    assert [row["success"] for row in rows] == ["0", "1", "0", "1"]
    assert run("eval", "r", "--env", "toys:Toy", "--env-kwargs", "length=3")["mean"] == 3

    assert main(["eval", "r", "--csv", "episodes.csv"]) == 2
    assert main(["eval", "r", "--env", "Pendulum-v1"]) == 2
    assert "The policy takes observation of shape (1,)" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["trian"], 2, "Did you mean train?"),
        (["train", "td3"], 2, "Name an environment"),
        (["train", "td3", "Pendulum-v1", "--noise.knd", "ou"], 2, "Did you mean noise.kind?"),
        (["train", "--config", "absent.toml"], 2, "Could not read absent.toml"),
        (["resume", "absent"], 2, "There is no run in absent"),
        (
            ["train", "td3", "toys:Faulty", "--env-kwargs", "fault=raises", "at=1", *flags()],
            1,
            "solver",
        ),
    ],
)
def test_errors_have_a_status_and_no_traceback(capsys, words, status, message):
    assert main(words) == status
    said = capsys.readouterr()
    assert message in said.err
    assert "Traceback" not in said.err
    assert not said.out


def test_help_lists_your_own_settings(capsys):
    with pytest.raises(SystemExit):
        main(["train", f"{EXAMPLES}/own_algorithm.py:Cautious", "--help"])
    assert "--caution X" in capsys.readouterr().out


def test_jax_is_restrained_before_the_users_file_can_start_it():
    Path("sim.py").write_text(
        "import os\nraise Exception(os.environ['PJRT_NPROC'],"
        "os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    )
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PJRT", "XLA"))}
    done = subprocess.run(
        [*COMMAND, "train", "td3", "sim.py:Env"],
        env=inherited | {"SLURM_CPUS_PER_TASK": "1"},
        capture_output=True,
    )
    assert b"('1', 'false')" in done.stderr


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "trimtab", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--batch-size N" in done.stdout
    assert "jax" not in {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no pty")
def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(capsys):
    import pty

    words = ["train", "td3", f"{TOYS}:Toy", *flags(steps=3_000, **{"replay.capacity": 200})]
    assert main(words) == 0
    piped = capsys.readouterr().err
    assert "Compiling" in piped
    assert "\x1b" not in piped

    leader, follower = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen([*COMMAND, *words], stderr=follower, env=environment):
        while b"The run is in" not in shown:
            shown += os.read(leader, 4096)
    assert all(part in shown.decode() for part in ("━", "return 8.0", "left"))
    assert sorted(path.name for path in Path("runs").iterdir()) == ["td3-Toy", "td3-Toy-2"]


def test_the_tools_start_without_the_extras():
    code = "import sys, trimtab.cli.tools; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "onnx", "optuna", "ray", "imageio", "pygame"} & set(loaded)
