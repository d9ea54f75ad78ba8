"""A project's launch on real Slurm. Both give the job a copy of the folder as it was at the submit."""

import contextlib
import itertools
import os
import subprocess
import time
from unittest import mock

from tests.researcher import Researcher
from tests.testbeds import Cluster, Slurm

FILES = 1000
COMMAND = ["cat", "src/version"]


@contextlib.contextmanager
def launch():
    """A job in a project of 1,000 files, after an edit"""
    from submitit import SlurmExecutor, helpers

    with Cluster(Slurm()) as cluster, Researcher() as grid:
        grid.add_site("north", cluster)
        versions = ("1" * n for n in itertools.count(1))  # submitit's rsync can miss an edit of the same size

        def edit():
            grid.write("src/version", version := next(versions))
            return version

        def ours():
            version = edit()
            assert grid("run", "--project-dir", ".", "--", *COMMAND).stdout == version

        @mock.patch.dict(os.environ, cluster.batch.environment)
        def theirs():
            folder = grid.root / f"submitit{(version := edit())}"
            with helpers.RsyncSnapshot(folder / "copy", grid.folder):
                executor = SlurmExecutor(folder / "logs")
                job = executor.submit(helpers.CommandFunction(COMMAND, verbose=False))
            while not job.done():  # its own wait looks only once a second, which would flatter us
                time.sleep(0.01)
            assert job.result() == version

        for number in range(FILES):
            grid.write(f"src/{number // 100}/{number}.py", f"# {os.urandom(2000).hex()}\n")
        ours()
        commit = "git init -q && git add . && git -c user.name=me -c user.email=me@example.org commit -qm all"
        subprocess.run(commit, shell=True, cwd=grid.folder, check=True)
        yield {"gridmanager": ours, "submitit": theirs}
