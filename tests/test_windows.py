"""What Windows does differently, as far as it can be acted out elsewhere."""

import errno
import shlex
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from trimtab.cli.main import main
from trimtab.core.errors import RunError
from trimtab.core.shell import expanded, quoted
from trimtab.store.checkpoint import Checkpoint
from trimtab.store.metrics import MetricsFile, read_rows


def refuse(patch, method, name):
    """As Windows does while another program holds that file."""
    usual = getattr(Path, method)

    def refusing(path, *arguments, **options):
        if name in path.name:
            raise PermissionError(errno.EACCES, "Permission denied")
        return usual(path, *arguments, **options)

    patch.setattr(Path, method, refusing)


def test_report_expands_patterns(capsys):
    for name in "runs/b", "runs/a", "runs/[a]":
        Path(name).mkdir(parents=True)
    found = expanded(map(Path, ["runs/?", "runs/[a]", "none/*"]))
    assert [path.as_posix() for path in found] == ["runs/a", "runs/b", "runs/[a]", "none/*"]
    assert main(["report", "runs/?"]) == 2
    assert str(Path("runs/a")) in capsys.readouterr().err


def test_hints_are_quoted_for_the_shell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert shlex.split(quoted("my $runs/it's")) == ["my $runs/it's"]
    monkeypatch.setattr(sys, "platform", "win32")
    assert quoted(r"C:\runs\p-1") == r"C:\runs\p-1"
    assert quoted(r"C:\my runs\R&D") == r'"C:\my runs\R&D"'
    assert quoted(r"runs\$(it's)") == r"'runs\$(it''s)'"


def test_metrics_that_are_locked_are_named_and_kept(monkeypatch):
    path = Path("metrics.csv")
    path.write_text("step\n1\n2\n")
    with monkeypatch.context() as patch:
        refuse(patch, "open", path.name)
        with pytest.raises(RunError, match=r"metrics\.csv.*Excel"):
            MetricsFile(path, ["step"], 7)
    assert path.read_text() == "step\n1\n2\n"


def test_metrics_gain_a_column_while_they_are_being_read(monkeypatch):
    metrics = MetricsFile(path := Path("metrics.csv"), ["step"], 0)
    refuse(monkeypatch, "replace", path.name)
    for row in (rows := [{"step": 1}, {"step": 2, "own.x": 0.5}, {"step": 3}]):
        metrics.write(row)
    metrics.close()
    assert read_rows(path)[0] == rows


def test_a_piece_that_is_open_elsewhere_goes_at_a_later_save(monkeypatch):
    checkpoint, rows = Checkpoint(Path("checkpoint")), {"x": np.arange(8, dtype=np.float32)}
    checkpoint.save({}, {}, rows, 2)
    with monkeypatch.context() as patch:
        refuse(patch, "unlink", "replay-0-2")
        checkpoint.save({}, {}, rows, 4)
    kept = Checkpoint(checkpoint.folder).read_rows()
    assert kept["x"].tolist() == [0, 1, 2, 3]
    process = psutil.Process()
    assert "replay-0-" not in str([process.open_files(), process.memory_maps()])
    checkpoint.save({}, {}, rows, 6)
    assert [path.stem for path in checkpoint.folder.glob("replay-*")] == ["replay-0-6"]
