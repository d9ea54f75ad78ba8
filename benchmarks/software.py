"""A job's software on a plain host over SSH, beside what its user would do there by hand."""

import contextlib
import itertools
import os
import shutil
import sys
from pathlib import Path

from uv import find_uv_bin

from tests.researcher import Researcher
from tests.testbeds import Cluster
from tests.testbeds.index import with_public_indexes

REQUIREMENTS = "numpy\nscipy\n"
TRUST = {name: value for name, value in os.environ.items() if name == "SSL_CERT_FILE"}
PROGRAM = "import numpy"


@contextlib.contextmanager
def start():
    """Starting a job whose software is installed"""
    with Cluster(environment=TRUST) as cluster, _researcher(cluster) as grid:
        own = cluster.sshd.workdir / "by-hand"
        cluster.sshd.run(_by_hand(cluster, own))
        grid.write("requirements.txt", REQUIREMENTS)

        def ours():
            grid("run", "--software", "requirements.txt", "sh", "-c", f"python -c '{PROGRAM}'")

        def activating():
            grid("run", "sh", "-c", f". {own}/env/bin/activate && python -c '{PROGRAM}'")

        ours(), activating()
        yield {"gridmanager": ours, "a job that activates": activating}


@contextlib.contextmanager
def first_build():
    """A first job with NumPy and SciPy, with empty caches"""
    with Cluster(environment=TRUST) as cluster, contextlib.ExitStack() as users:
        folders = (cluster.sshd.workdir / f"by-hand{number}" for number in itertools.count())
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        shutil.copy(shutil.which("micromamba"), cluster.sshd.bin)
        ready = []

        def next_user():
            users.close()
            ready[:] = [users.enter_context(_researcher(cluster))]
            ready[0].write("requirements.txt", REQUIREMENTS)

        def ours():
            ready[0]("run", "--software", "requirements.txt", "python", "-c", PROGRAM)
            return next_user

        def by_hand(with_python):
            own = next(folders)
            conda = (
                f"micromamba create -qy --no-rc -r {own}/root -p {own}/python -c conda-forge python={version}"
            )
            before, python = (f"{conda} && ", f"{own}/python/bin/python") if with_python else ("", "python3")
            cluster.sshd.run(
                f"{before}{_by_hand(cluster, own, python)} && {own}/env/bin/python -c '{PROGRAM}'"
            )
            return lambda: shutil.rmtree(own)

        next_user()
        yield {
            "gridmanager": ours,
            "uv, with a Python there": lambda: by_hand(False),
            "micromamba and uv": lambda: by_hand(True),
        }


@contextlib.contextmanager
def _researcher(cluster):
    with Researcher() as grid:
        with_public_indexes(grid.env)
        workdir = grid.add_site("north", cluster)
        grid.configure("north", f'scratch = "{workdir}/scratch"')
        grid("run", "true")  # the site is connected before the clock starts
        yield grid
        shutil.rmtree(workdir)


def _by_hand(cluster, folder, python="python3"):
    if not (uv := Path(cluster.sshd.bin, "uv")).exists():
        shutil.copy(find_uv_bin(), uv)
    return (
        f"export UV_CACHE_DIR={folder}/cache && uv venv -q -p {python} {folder}/env && "
        f"uv pip install -q -p {folder}/env {' '.join(REQUIREMENTS.split())}"
    )
