"""The examples, from the checkout and from installations outside it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def copy_example(grid, name):
    shutil.copytree(CHECKOUT / "examples" / name, grid.folder, dirs_exist_ok=True)


def test_the_sweep_over_ssh(grid, plain_host):
    copy_example(grid, "sweep")
    grid.add_site("far", plain_host)
    assert "warning" not in grid("submit", "sweep.sub", "--wait").stderr
    assert len(list((grid.folder / "results").iterdir())) == 6
    assert grid.read("results/10-10.txt") == "hares 2594\nlynxes 104\n"


def test_the_slurm_script_as_the_readme_runs_it(grid, slurm):
    copy_example(grid, "slurm")
    grid.add_site("north", slurm)
    assert "warning" not in grid("submit", "job.sbatch", "--wait").stderr
    assert [grid.read(f"results/{10**power}.txt") for power in (2, 3, 4, 5)] == [
        "25\n",
        "168\n",
        "1229\n",
        "9592\n",
    ]
    assert grid.read("logs/primes-2.out") == "counted the primes below 1000\n"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, less what git ignores, in a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    git = ("git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email=test@example.org")
    run("git", "init", folder)
    run(*git, f"--work-tree={CHECKOUT}", "add", ".", cwd=CHECKOUT)
    run(*git, f"--work-tree={CHECKOUT}", "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=CHECKOUT)
    run("git", "checkout", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Empty at first. The second installation finds there the dependencies that the first brought."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


@pytest.mark.soak
@pytest.mark.testbed
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_hello_from_a_fresh_installation(grid, repository, environment, source):
    """Needs a package index, for the dependencies that the project declares."""
    pip = (sys.executable, "-m", "pip")
    if (environment / "bin/grid").exists():
        run(*pip, "--python", environment / "bin/python", "uninstall", "--yes", "gridmanager")
    wanted = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", grid.root, repository)
        (wanted,) = grid.root.glob("*.whl")
    run(*pip, "--python", environment / "bin/python", "install", "--no-compile", wanted)
    copy_example(grid, "hello")
    grid.env.pop("PYTHONPATH", None)
    run(environment / "bin/grid", "submit", "hello.sub", "--wait", cwd=grid.folder, env=grid.env)
    assert grid.read("hello.out").startswith("Hello, world, from ")
    assert "return value 0" in grid.read("hello.log")
    assert "GRID_SUBMIT" in run(environment / "bin/grid-gahp", input="COMMANDS\nQUIT\n", cwd=grid.folder)
