"""What the tests of Snakemake, joblib and Dask share. Those tools are imported only by other processes."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.e2e.pool_user import Site
from tests.patience import slack

TOP = Path(__file__).parents[2]


def example(guide):
    return re.search(r"^```python\n(.*?)^```", (TOP / f"docs/guides/{guide}.md").read_text(), re.M | re.S)[1]


def equipped_site(grid, cluster, via=None):
    """A trusted site whose Python has the tests' packages, but not gridmanager."""
    folder = cluster.sshd.workdir / f"{grid.root.name}-python"
    cluster.sshd.run(f"python3 -m venv --without-pip {folder}")
    packages = Path(sysconfig.get_path("purelib"))
    if cluster.sshd.run(f"test -r {packages}", check=False).returncode:
        packages = shutil.copytree(packages, folder / "packages")
    (library,) = folder.glob("lib/python*/site-packages")
    (library / "tests.pth").write_text(str(packages))
    return Site(grid, "north", cluster, f'trusted = true\npython = "{folder}/bin/python"', via)


def installed(folder, *packages, extra):
    """The Python of a new environment, as a user would install it."""
    uv, python = Path(sys.executable).with_name("uv"), folder / "bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", python, f"{TOP}[{extra}]", *packages], check=True)
    return python


def run(grid, *arguments, python=sys.executable, folder=None, code=0):
    done = subprocess.run(
        [python, *arguments],
        cwd=folder or grid.folder,
        env=grid.env,
        capture_output=True,
        text=True,
        timeout=slack(200),
    )
    logs = "".join(path.read_text() for path in grid.folder.glob(".snakemake/grid/*/*/log"))
    print(done.stdout, done.stderr, logs[-8000:])
    assert done.returncode == code
    return done
