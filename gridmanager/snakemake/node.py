"""Runs one of a workflow's jobs in its sandbox. It is sent along, and imports nothing of ours.

The folder TREE stands for the root of the computer at home, so that every relative path holds. Snakemake
reads the workflow there, and runs the job that ORDER names. Its products then go to RESULTS, by number.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from snakemake.io import is_flagged

TREE, RESULTS, ORDER, SOURCES = "tree", "results", "order.json", "sources.tar"


class Order(TypedDict):
    """Paths are absolute ones at home."""

    arguments: list[str]
    targets: list[tuple[str, dict[str, str]]]
    """Rules with their wildcards, which the command line cannot carry if they have such marks as a comma."""
    start: str
    """Where Snakemake starts to read the workflow."""
    workdir: str
    inputs: list[list[str]]
    """Those of each job of the group."""
    sent: list[str]
    checkpoints: list[str]
    """The outputs of checkpoints that it may look at, as their rules name them."""
    products: list[str]


def plain(files: Any) -> list[Any]:
    """Without those that Snakemake brings to the node by itself."""
    return [file for file in files if not (file.is_storage or is_flagged(file, "sourcecache_entry"))]


class Sandbox:
    def __init__(self) -> None:
        self._order: Order = json.loads(Path(ORDER).read_text())
        self._tree, self._results = os.path.abspath(TREE), Path(RESULTS).absolute()
        self._left_at_home: set[str] = set()

    def run(self) -> None:
        self._unpack()
        os.chdir(self._tree + self._order["start"])  # Snakemake notes this as it is imported
        from snakemake.cli import main

        self._confine()
        for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
            setattr(owner, name, self._as_at_home(getattr(owner, name)))
        try:
            main(self._order["arguments"])
        finally:
            self._gather()

    def _at_home(self, path: str) -> str:
        return os.path.abspath(path).removeprefix(self._tree)

    def _unpack(self) -> None:
        """The sources are older than the job's own files, and so add nothing to those."""
        own = set(map(Path, self._order["sent"] + self._order["products"]))
        with tarfile.open(SOURCES) as archive:
            archive.extraction_filter = lambda member, _: member  # it has links that lead nowhere
            for member in archive:
                path = Path("/", member.name)
                if own.isdisjoint([path, *path.parents]):
                    archive.extract(member, self._tree)
                    self._left_at_home |= {str(path)} if member.issym() else set()
        for folder in (self._order["start"], self._order["workdir"]):
            os.makedirs(self._tree + folder, exist_ok=True)

    def _as_at_home(self, is_there: Callable[..., bool]) -> Callable[..., bool]:
        """To the workflow's own code, but not to Snakemake, a file that came only by name is there."""

        def answer(path: Any, **options: Any) -> bool:
            if is_there(path, **options):
                return True
            is_own = os.path.abspath(sys._getframe(1).f_code.co_filename).startswith(self._tree)
            return is_own and os.path.islink(path) and self._at_home(path) in self._left_at_home

        return answer

    def _confine(self) -> None:
        """Snakemake would work out anew how the inputs are made, from files that are not here."""
        from snakemake import cli
        from snakemake.dag import DAG
        from snakemake.jobs import Job
        from snakemake.workflow import Workflow
        from snakemake_interface_executor_plugins.utils import TargetSpec

        order, collect, prepare = self._order, DAG.collect_potential_dependencies, Job.prepare
        made_here = set(order["products"])

        def producers(dag: Any, job: Any, known_producers: dict[str, Any]) -> Any:
            given = (file for file in plain(job.input) if self._at_home(file) not in made_here)
            known_producers.update(dict.fromkeys(given))
            return collect(dag, job, known_producers)

        async def checked(job: Any) -> None:
            self._check(job)
            await prepare(job)
            self._share_logs(job)

        def start(workflow: Any, *arguments: Any, **options: Any) -> None:
            make(workflow, *arguments, **options)
            workflow.checkpoints.created_output.update(order["checkpoints"])

        make, Workflow.__init__ = Workflow.__init__, start
        cli.parse_target_jobs_cli_args = lambda _: [TargetSpec(*each) for each in order["targets"]]
        Workflow.workdir = lambda *_: os.chdir(self._tree + order["workdir"])
        DAG.collect_potential_dependencies, Job.prepare = producers, checked

    def _check(self, job: Any) -> None:
        """A workflow that looks at other files could give the job other inputs here, and a wrong result."""
        from snakemake.exceptions import WorkflowError

        here = {self._at_home(file) for file in plain(job.input)}
        if odd := min((here.symmetric_difference(each) for each in self._order["inputs"]), key=len):
            raise WorkflowError(
                f"rule {job.name} has other inputs at the site than at home, such as {min(odd)}. "
                "What chooses them may read only small files, names of files and checkpoints."
            )

    def _share_logs(self, job: Any) -> None:
        """So they come home even if this process is killed."""
        for log in plain(job.log):
            with contextlib.suppress(OSError, ValueError):
                number = self._order["products"].index(self._at_home(log))
                if not job.is_shadow and os.path.splitext(log)[1] in (".log", ".txt", ".out", ".err"):
                    Path(log).touch()
                    os.link(log, self._results / str(number))

    def _gather(self) -> None:
        made = {number: Path(self._tree + path) for number, path in enumerate(self._order["products"])}
        for path in made.values():
            _replace_links(path)
        for number, path in made.items():
            (place := self._results / str(number)).unlink(missing_ok=True)
            if path.is_file() or path.is_dir():
                path.rename(place)


def _replace_links(path: Path) -> None:
    """By what they lead to, which stays behind. A protected folder could not be moved."""
    if path.is_symlink():
        target = Path(os.path.realpath(path))
        path.unlink()
        if target.is_dir():
            shutil.copytree(target, path, ignore_dangling_symlinks=True)
        elif target.is_file():
            shutil.copy2(target, path)
    if path.is_dir():
        path.chmod(path.stat().st_mode | 0o700)
        for inside in list(path.iterdir()):
            _replace_links(inside)


if __name__ == "__main__":
    Sandbox().run()
