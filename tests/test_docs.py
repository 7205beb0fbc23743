"""The docs are held to the code."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import EXAMPLES, ROOT

DOCS = ROOT / "docs"


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(DOCS / "make_settings.py"))["pages"]().items():
        assert (DOCS / name).read_text(encoding="utf-8") == text


def test_the_results_are_the_stored_ones():
    page = runpy.run_path(str(ROOT / "benchmarks" / "stored.py"))["page"]()
    assert (DOCS / "results.md").read_text(encoding="utf-8") == page


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_tutorial_runs_as_written():
    said = followed("tutorial.md")
    assert "The policy beats the baseline" in said
    alone, corrected = re.search(r"(\d+) with the PID, and (\d+)", said).groups()
    assert 0 < int(corrected) < int(alone)


@pytest.mark.slow
def test_the_tutorial_from_a_log_runs_as_written():
    assert "The policy beats the baseline" in followed("tutorial-log.md")
    assert Path("heater/plant.html").exists()


def followed(page):
    shutil.copytree(EXAMPLES / "tutorial", "examples/tutorial")
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-e", "-c", "".join(blocks)],
        env=os.environ | {"PATH": path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
