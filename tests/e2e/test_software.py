"""Jobs' software, from the real PyPI and conda-forge. The tests share one manager, and so its downloads."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.e2e.terminal import Terminal
from tests.e2e.web_user import builds
from tests.researcher import Researcher, until
from tests.testbeds.index import PASSWORD, PackageIndex, with_public_indexes
from tests.testbeds.machine import make_folder
from tests.testbeds.relay import Relay

pytestmark = pytest.mark.testbed

PYPROJECT = """
[project]
name = "study"
version = "1.0"
description = "A study"
dependencies = ["numpy"]
[project.scripts]
study = "study:main"
[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"
"""
MAIN = """
import sys, numpy
def main():
    print({word!r}, int(numpy.arange(int(sys.argv[1]) + 2).sum()))
"""
SMALL = 300_000
"""Bytes. More than the jobs themselves take to send, and less than any environment."""


def write_project(grid, word="first"):
    grid.write("pyproject.toml", PYPROJECT)
    grid.write("src/study/__init__.py", MAIN.format(word=word))


def sweep(grid, script, commands, site, count=1):
    """Each job's output, once all have succeeded."""
    cluster = grid.submit(script, commands, "--site", site, count=count)
    grid("wait", cluster)
    return [grid.read(f"out.{cluster}.{number}").strip() for number in range(count)]


@pytest.fixture(scope="module")
def lab(offline_slurm):
    """The site `north` is Slurm with no route out and no Python, behind a link that counts its bytes."""
    cluster = offline_slurm
    with Relay(cluster.sshd) as link, PackageIndex() as index, Researcher() as grid:
        with_public_indexes(grid.env)
        scratch = make_folder(cluster.sshd.folder / "scratch", cluster.sshd.account)
        north = Site(grid, "north", cluster, f'scratch = "{scratch}"', via=link)
        assert "Python" not in grid.site("north")
        assert cluster.sshd.run("ip route").stdout == ""
        yield SimpleNamespace(grid=grid, north=north, link=link, index=index, scratch=scratch)
        assert "Traceback" not in grid.log(), grid.log()


@pytest.fixture
def grid(lab):
    with lab.grid.turn() as grid:
        yield grid


@pytest.fixture(scope="module")
def study(lab):
    """A project that needs NumPy, and from the private index a package whose build waits for the test."""
    notes = lab.north.notes
    on_build = f"""if True:
        import time
        print("built", file=open("{notes}/builds", "a"), flush=True)
        print("compiling the solver", flush=True)
        while not os.path.exists("{notes}/go"):
            time.sleep(0.1)
    """
    lab.index.add_source("solver", "1.0", on_build)
    lab.grid.env["INDEX_SECRET"] = PASSWORD
    (folder := lab.grid.root / "study").mkdir()

    def enter(grid, word="first"):
        grid.folder = folder
        write_project(grid, word)
        grid.write(
            "requirements.txt", f"--extra-index-url {lab.index.url('${INDEX_SECRET}')}\nsolver\n-e .\n"
        )
        return "software = requirements.txt\nproject_dir = ."

    return enter


def environments(lab):
    return [path for path in lab.scratch.glob("*/*.??????") if (path / "env").is_dir()]


def test_a_sweep_from_requirements_with_no_network_and_no_python(lab, grid, study):
    commands, north = study(grid), lab.north
    script = 'study $1; python -c "import solver; print(solver.VERSION)"'
    cluster = grid.submit(
        script, f"{commands}\nenvironment = PATH=/usr/bin:/bin\nmax_idle = 4", "--site", "north", count=6
    )
    for id in (f"{cluster}.3", f"{cluster}.5"):  # one has been given to the site, and the other is idle
        until(lambda id=id: "compiling the solver" in str(grid.client.why(id)["reasons"]), 240)
    assert f"It waits for its software, which is built at north as {cluster}.0" in grid("why", cluster).stdout
    assert f"the software of batch {cluster} is built at north" in "".join(
        vars(grid("q"))[s] for s in ("stdout", "stderr")
    )
    assert builds(grid)[0] == ("building", f"It is built at north as {cluster}.0 starts.")
    assert len(north.batch_jobs()) == 1

    north.restart_manager()
    north.open("go")
    grid("wait", cluster)
    assert [grid.read(f"out.{cluster}.{n}") for n in range(6)] == [
        f"first {sum(range(n + 2))}\n1.0\n" for n in range(6)
    ]
    assert (north.marks("builds"), len(environments(lab))) == (["built"], 1)
    assert not [path for path in grid.folder.rglob("*") if path.name in ("build", "dist", ".grid-software")]

    # The lock holds although the index has moved on, and the edit reaches the jobs with no new environment.
    lab.index.add_source("solver", "2.0")
    study(grid, "second")
    before = lab.link.sent
    assert sweep(grid, script, commands, "north", 2) == ["second 1\n1.0", "second 3\n1.0"]
    assert lab.link.sent - before < SMALL
    assert (north.marks("builds"), len(environments(lab))) == (["built"], 1)

    shown = grid("submit", "job0.sub", "--dry-run", "--json").stdout + grid("history", "--json").stdout
    search = ["grep", "-rlF", PASSWORD, grid.home, north.workdir, "--exclude-dir=run"]
    assert PASSWORD not in shown and subprocess.run(search, capture_output=True).stdout == b""


@pytest.mark.soak
def test_what_is_purged_or_half_built_is_made_again(lab, grid, study):
    commands, north = study(grid), lab.north
    north.open("go")
    assert sweep(grid, "study $1", commands, "north") == ["first 1"]
    builds, before = len(north.marks("builds")), lab.link.sent

    # The node loses one file, and a job that was installing it again was killed: the site's pack serves.
    (link,) = (path for path in lab.scratch.glob("*/*") if (path / "layers").is_dir() and path.is_symlink())
    next(link.glob("env/lib/python3.*/site-packages/numpy/version.py")).unlink()
    north.cluster.sshd.run(
        f"mkdir {link}.halfwa && touch -d yesterday {link}.halfwa; ln -s 4194305 {link}.lock"
    )
    assert sweep(grid, "study $1", commands, "north", 3) == ["first 1", "first 3", "first 6"]
    assert len(north.marks("builds")) == builds and not list(lab.scratch.glob("*/*.halfwa"))

    # The node loses all, and the pack is damaged in a way that only a job can see.
    shutil.rmtree(link.parent)
    (pack,) = north.workdir.glob(f"*/store/{link.name}-*")
    with pack.open("r+b") as file:
        file.write(b"damage")
    assert sweep(grid, "study $1", commands, "north", 2) == ["first 1", "first 3"]
    assert len(north.marks("builds")) == builds + 1 and lab.link.sent - before < 2 * SMALL


@pytest.mark.soak
def test_a_glidein_brings_its_python_and_runs_jobs_with_software(lab, grid, study):
    commands, north = study(grid), lab.north
    north.open("go")
    north.start("--cpus", 2)
    try:
        assert sweep(grid, "study $1", f"{commands}\n{ONLY_IN_POOL}", "north", 2) == ["first 1", "first 3"]
        assert sweep(grid, "command -v python3 || echo none", ONLY_IN_POOL, "north") == ["none"]
    finally:
        grid("glidein", "stop")
        north.await_nothing_left()


def test_a_dependent_and_its_shell_have_its_software(lab, grid, study):
    commands = study(grid)
    lab.north.open("go")
    first = grid.submit("echo 3 >number", commands, "--site", "north")
    script = "study `cat number` >sum; until [ -e enough ]; do sleep 0.2; done; exit 1"
    second = grid.submit(script, f"{commands}\ndependency = afterok:{first}", "--site", "north")
    for last_line in ("touch enough", "exit"):  # beside it, and in its stand-in once it has failed
        with Terminal(grid, "shell", second) as terminal:
            terminal.prompt()
            assert terminal.ask("study `cat number`") == "first 10"
            terminal.type(f"{last_line}\r")
            terminal.exit_code()
        grid.await_state(second, "failed")


def test_a_sweep_from_environment_yml(lab, grid):
    write_project(grid)
    grid.write(
        "environment.yml",
        """
        name: study
        channels: [conda-forge]
        dependencies:
          - python=3.11
          - numpy
          - pip:
            - -e .
        variables:
          GREETING: it's 3.10
        """,
    )
    script = 'study $1; echo "$GREETING"; cat "$CONDA_PREFIX"/lib/python3.11/site-packages/numpy-*/INSTALLER'
    said = sweep(grid, script, "software = environment.yml", "north", 2)
    assert said == ["first 1\nit's 3.10\nconda", "first 3\nit's 3.10\nconda"]


def test_a_broken_build_holds_its_jobs_once(lab, grid):
    north = lab.north
    mark = f'print("tried", file=open("{north.notes}/tries", "a"), flush=True)'
    lab.index.add_source("brittle", "1.0", f'{mark}; raise SystemExit("no Fortran compiler was found")')
    grid.write("requirements.txt", f"--extra-index-url {lab.index.url()}\nbrittle\n")
    cluster = grid.submit(
        "python -c 'import brittle'", "software = requirements.txt", "--site", "north", count=20
    )
    until(lambda: all(ad["GridState"] == "held" for ad in grid.jobs(cluster)), 240)
    for ad in grid.jobs(cluster):
        assert "no Fortran compiler was found" in ad["HoldReason"]
        assert (ad["NumHolds"], ad["NumJobStarts"]) == (1, 0)
    assert north.marks("tries") == ["tried"]
    assert "log:\n  installing" in grid("why", f"{cluster}.19").stdout
    state, detail = builds(grid)[0]
    assert state == "failed" and "no Fortran compiler was found" in detail

    grid.write("requirements.txt", f"--extra-index-url {lab.index.url()}\nbrittle>=9\n")
    refusal = grid("submit", "job0.sub", code=2).stderr
    assert "cannot lock" in refusal and "brittle>=9" in refusal and PASSWORD not in refusal


@pytest.mark.soak
def test_a_site_that_can_download_does_so_itself(grid, plain_host, make_relay):
    write_project(grid)
    link = make_relay(plain_host.sshd)
    workdir = grid.add_site("south", plain_host, via=link)
    grid.configure("south", f'scratch = "{workdir}/scratch"')
    run = grid("run", "--site", "south", "--software", "pyproject.toml", "study", "3")
    assert run.stdout == "first 10\n"
    stored = sum(
        path.stat().st_size for path in workdir.glob("*/store/*") if len(path.name.split("-")[0]) != 32
    )
    assert link.sent < stored / 4
    grid("site", "clean", "south")
    assert not list(workdir.glob("*/store/*"))
    grid("site", "remove", "south")
