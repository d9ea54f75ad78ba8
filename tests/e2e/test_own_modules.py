"""A user's modules that have the names of our packages."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.researcher import until

CHECKOUT = Path(__file__).parents[2]
WRONG = "raise SystemExit('the module of the user was run')"


def python(grid, program):
    command = [sys.executable, grid.write("program.py", program)]
    return subprocess.run(command, env=grid.env, cwd=grid.folder, capture_output=True, text=True)


def test_jobs_run_whatever_is_on_pythonpath(grid):
    for name in ("gahp.py", "classads.py", "glidein.py", "credentials.py", "backends/__init__.py"):
        grid.write(name, WRONG)
    grid.env["PYTHONPATH"] = str(grid.folder)
    grid.write("token", "secret", 0o600)
    script, token = 'cat "$BEARER_TOKEN_FILE"', "scitokens_file = token\n"
    ids = grid.submit(script, token), grid.submit(script, token + "grid_resource = batch fork")
    grid("wait", *ids)
    assert [grid.read(f"out.{id}.0").strip() for id in ids] == ["secret"] * 2
    helper = Path(sys.executable).with_name("grid-gahp")
    assert "GahpVersion" in subprocess.check_output([helper], env=grid.env, input="QUIT\n", text=True)


@pytest.mark.parametrize("first", ["", "import gahp"])
def test_a_program_is_told_which_file_to_rename(grid, first):
    path = grid.write("gahp.py", "")
    said = python(grid, f"{first}\nimport gridmanager.submit").stderr
    assert said.endswith(f"{path} hides gridmanager's own package gahp; rename it\n")


def test_a_program_keeps_its_own_backends_and_credentials(grid):
    grid.write("backends.py", "NAME = 'mine'")
    grid.write("credentials.py", "NAME = 'mine too'")
    program = "import gridmanager.executor, backends, credentials; print(backends.NAME, credentials.NAME)"
    assert python(grid, program).stdout == "mine mine too\n"


@pytest.fixture
def installed(grid):
    """A copy of our packages, which `grid` then uses."""
    for name in ("gridmanager", "backends", "classads", "credentials", "gahp", "glidein"):
        shutil.copytree(CHECKOUT / name, grid.root / "packages" / name)
    grid.env["PYTHONPATH"] = str(grid.root / "packages")
    return grid.root / "packages"


def test_a_package_that_overwrote_ours_is_named(grid, installed):
    (installed / "credentials/__init__.py").write_text("def require(keys): ...")
    said = grid("token", "info", code=2).stderr
    assert f"another package has overwritten {installed}/credentials/__init__.py" in said


def test_a_helper_that_cannot_start_is_no_secret(grid, installed):
    (installed / "backends/main.py").write_text("raise SystemExit(1)")
    id = grid.submit("true", "grid_resource = batch fork")
    until(lambda: "its helper fails as it starts" in grid("why", id).stdout)
