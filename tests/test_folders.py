"""Jobs that name no folder each get their own."""

from pathlib import Path

import pytest
from helpers import SMALL
from toys import Toy

import trimtab
from trimtab.training import launch


@pytest.mark.slow
def test_a_job_that_starts_while_another_is_preparing_gets_its_own_folder(monkeypatch):
    prepare, runs = launch.prepare, []

    def start():
        runs.append(trimtab.train("td3", Toy, quiet=True, **SMALL["off-policy"] | {"steps": 8}))

    def with_a_rival(*arguments):
        monkeypatch.setattr(launch, "prepare", prepare)
        start()
        return prepare(*arguments)

    monkeypatch.setattr(launch, "prepare", with_a_rival)
    start()
    assert [run.path.name for run in runs] == ["td3-Toy", "td3-Toy-2"]
    assert len(list(Path("runs").glob("*/policy.safetensors"))) == 2
