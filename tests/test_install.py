"""The package works from a wheel and from a git URL, in a new environment away from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
PROJECT = Path(__file__).parent.parent


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_after_a_plain_install(source, tmp_path):
    requirement = f"git+{PROJECT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=PROJECT)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env" / "bin"
    run(programs / "pip", "install", "--quiet", "--no-compile", "torch==2.13.0", requirement, cwd=tmp_path)

    assert json.loads(run(programs / "batchloom", "demo", "--json", cwd=tmp_path))["correct"] == 51
    assert list(tmp_path.glob("env/lib/*/site-packages/batchloom/py.typed"))
