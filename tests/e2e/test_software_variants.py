"""Software on the routes, and from the kinds of file, that test_software.py leaves out."""

import platform
import re
import shutil
import subprocess

import pytest
from uv import find_uv_bin

from gahp.store import Store
from gridmanager.software.kits import Kits
from gridmanager.software.locks import Locks, Resolvers
from gridmanager.software.model import Platform
from tests.e2e.pool_members import configure_pool, desktop
from tests.e2e.pool_user import Site
from tests.e2e.test_examples import copy_example
from tests.e2e.test_script_sites import LMOD
from tests.e2e.test_software import sweep, write_project
from tests.researcher import until
from tests.testbeds.index import PackageIndex, with_public_indexes
from tests.testbeds.machine import make_folder, write_file

pytestmark = [pytest.mark.testbed, pytest.mark.soak]

PROJECT = "software = pyproject.toml"


@pytest.fixture
def grid(grid):
    with_public_indexes(grid.env)
    write_project(grid)
    return grid


def add(grid, name, cluster, settings=""):
    scratch = cluster.sshd.workdir / f"{grid.root.name}-{name}-scratch"
    return Site(grid, name, cluster, f'scratch = "{scratch}"\n{settings}')


def test_one_lock_for_an_old_glibc_and_another_processor(tmp_path):
    old, arm = Platform("Linux", (2, 17), "x86_64"), Platform("Linux", (2, 28), "aarch64")
    (file := tmp_path / "requirements.txt").write_text("numpy\n")
    store, resolvers = Store(tmp_path / "store"), Resolvers()
    locks, kits = Locks(store, resolvers, lambda: [old, arm]), Kits(store, resolvers, tmp_path / "downloads")
    lock, versions = locks.read(locks.lock(str(file))), set()
    for each, wheel, installer in ((old, "manylinux_2_17_x86_64", "x86-64"), (arm, "aarch64", "aarch64")):
        item, urls = kits.get(str(file), lock, each)
        names = {member.name: member for member in store.tree(store.root(item["root"])[item["source"]])}
        (numpy,) = (name for name in names if name.startswith("/wheels/"))
        (python,) = (name for name in names if re.match(r"/conda/python-3", name))
        assert wheel in numpy and f"/{each.subdir}/" in urls[names[python].content]
        said = subprocess.check_output(["file", "-z", store.path(names["/micromamba.gz"].content)], text=True)
        assert installer in said
        versions.add((numpy.split("-")[1], python.split("-")[1]))
    assert len(versions) == 1


def test_uv_lock_with_a_repository_and_setuptools_offline(grid, offline_slurm):
    north = add(grid, "north", offline_slurm)
    grid.write(
        "../library/setup.py", "import setuptools; setuptools.setup(name='library', py_modules=['library'])"
    )
    grid.write("../library/library.py", "WORD = 'cloned'")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first"
    subprocess.run(commit, shell=True, cwd=grid.root / "library", check=True)
    needs = f'["numpy<2", "docopt", "library @ git+file://{grid.root}/library"]'
    grid.write("pyproject.toml", grid.read("pyproject.toml").replace('["numpy"]', needs))
    subprocess.run([find_uv_bin(), "lock"], cwd=grid.folder, env=grid.env, check=True)
    script = 'study $1; python -c "import docopt, library, numpy; print(library.WORD, numpy.__version__[0])"'
    assert sweep(grid, script, "software = uv.lock", "north") == ["first 1\ncloned 1"]

    grid.write(
        "job.sbatch", "#!/bin/bash\n#SBATCH --array=1-2\n#SBATCH -o said.%a\nstudy $SLURM_ARRAY_TASK_ID"
    )
    grid("submit", "job.sbatch", "software=uv.lock", "--wait")
    assert (grid.read("said.1"), grid.read("said.2")) == ("first 3\n", "first 6\n")

    north.cluster.batch.run("scontrol", "update", "partition=main", "state=down")
    grid("glidein", "start", "north", "--cpus", 2, "--idle", "5s")
    parked = grid.submit("study $1", "software = uv.lock", count=2)
    assert "2 jobs parked" in grid("glidein", "park", "north").stdout
    north.cluster.batch.run("scontrol", "update", "partition=main", "state=up")
    grid("wait", parked)
    assert grid.read(f"out.{parked}.1") == "first 3\n"


def test_a_dag_on_this_computer_keeps_the_lock_and_package_of_its_submit(grid):
    grid.write("wait.sub", f"shell = until [ -e {grid.folder}/go ]; do sleep 0.1; done\nqueue")
    grid.write("study.sub", f"shell = study 1 >said\nuniverse = local\n{PROJECT}\nqueue")
    grid.write("both.dag", "JOB wait wait.sub\nJOB study study.sub\nPARENT wait CHILD study")
    dag = grid.json("dag", "submit", "both.dag")["cluster"]
    write_project(grid, "second")
    grid.write("pyproject.toml", grid.read("pyproject.toml").replace("numpy", "six"))
    grid.write("go", "")
    grid("wait", dag)
    assert grid.read("said") == "first 3\n" and not (grid.folder / ".grid-software").exists()


def test_a_release_locks_the_mended_file_again(grid):
    with PackageIndex() as index:
        index.add_source("brittle", "1.0", "raise SystemExit('no compiler')")
        grid.write("requirements.txt", f"--extra-index-url {index.url()}\nbrittle\n")
        cluster = grid.submit("python -c 'import brittle'", "software = requirements.txt", count=2)
        assert "no compiler" in grid("wait", cluster, code=1).stderr
        index.add_source("brittle", "1.1")
        grid.write("requirements.txt", f"--extra-index-url {index.url()}\nbrittle>=1.1\n")
        grid("release", cluster)
        grid("wait", cluster)


def test_modules_reach_the_build_and_the_job_and_hide_none_of_its_software(grid, make_cluster):
    cluster = make_cluster("slurm")
    home = cluster.sshd.home
    write_file(make_folder(home / "tools") / "python", "#!/bin/sh\necho of the module\n", 0o755)
    for name in ("gcc", "icc"):
        text = f'setenv("COMPILER", "{name}")\nprepend_path("PATH", "{home}/tools")\n'
        write_file(make_folder(home / "modules") / f"{name}.lua", text)
    write_file(home / ".profile", f"{(home / '.profile').read_text()}. {LMOD}; module use ~/modules\n")
    north = add(grid, "north", cluster)
    with PackageIndex() as index:
        note = f'print(os.environ["COMPILER"], file=open("{north.notes}/builds", "a"), flush=True)'
        index.add_source("solver", "1.0", note)
        grid.write("requirements.txt", f"--extra-index-url {index.url()}\nsolver\n")
        script = 'echo $COMPILER $(python -c "import solver; print(solver.VERSION)")'
        for name in ("gcc", "icc"):
            commands = f"software = requirements.txt\nmodules = {name}"
            assert sweep(grid, script, commands, "north") == [f"{name} 1.0"]
    assert north.marks("builds") == ["gcc", "icc"]


def test_an_invited_computer(grid):
    configure_pool(grid)
    grid("glidein", "invite", "lab", "--cpus", 2)
    with desktop(grid, "lab.pyz"):
        until(grid.client.slots)
        cluster = grid.submit("study $1", f'{PROJECT}\nrequirements = Site == "lab"', count=3)
        grid("wait", cluster)
        assert grid.read(f"out.{cluster}.2") == "first 6\n"
        assert len(list(grid.root.glob("gridmanager-software-*/*.??????"))) == 1


def test_a_site_that_cannot_have_it_leaves_the_jobs_to_another(grid, plain_host, slurm):
    other = "aarch64" if platform.machine() == "x86_64" else "X86_64"
    add(grid, "odd", plain_host, f'attributes = {{ Arch = "{other}" }}')
    add(grid, "north", slurm)
    cluster = grid.submit("study $1", f'{PROJECT}\nrank = Site == "odd"', count=4)
    grid("wait", cluster)
    assert {(ad["AssignedSite"], ad.get("NumHolds", 0)) for ad in grid.jobs(cluster)} == {("north", 0)}
    assert grid.job(f"{cluster}.0")["RefusedBy"] == "odd"


def test_the_example_as_the_guide_runs_it(grid, slurm, sge):
    shutil.rmtree(grid.folder / "src")
    copy_example(grid, "software")
    here = grid("run", "--software", "pyproject.toml", "--", "walk", 1).stdout
    add(grid, "north", slurm), add(grid, "south", sge)
    for site in ("north", "south"):
        assert "warning" not in grid("submit", "sweep.sub", "--wait", "--site", site).stderr
        assert grid.read("walk.1.out") == here and 90 < float(here) < 110
        (grid.folder / "walk.1.out").unlink()


def test_two_nodes_see_one_environment(grid, make_cluster):
    add(grid, "north", make_cluster("slurm", nodes=2, cpus=2))
    commands = f"{PROJECT}\nuniverse = parallel\nmachine_count = 2"
    (said,) = sweep(grid, "srun study $1; command -v study", commands, "north")
    assert said.startswith("first 1\nfirst 1\n") and "/attempts/" in said
