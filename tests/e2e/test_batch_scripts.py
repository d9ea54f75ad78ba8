"""The same scripts go through real `sbatch` or `qsub`, and through `grid`. All that they leave must agree."""

import contextlib
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.researcher import Researcher, until
from tests.testbeds import Cluster, GridEngine, Missing, Slurm
from tests.testbeds.machine import find_program, make_folder, write_file

LMOD = "/usr/share/lmod/lmod/init/bash"
SLURM = {
    "config": "GresTypes=gpu\nLicenses=matlab:2\nPartitionName=long Nodes=ALL\nFirstJobId=70001",
    "nodes": 2,
    "node_config": ["RealMemory=16000 Gres=gpu:a100:1", "RealMemory=16000 Features=fast,big"],
    "files": {"gres.conf": "NodeName=node1 Name=gpu Type=a100 File=/dev/null\n"},
}
ALLOCATED = """Account Features Licenses MailType MailUser MinCPUsNode MinMemoryCPU MinMemoryNode Nice NumCPUs
NumNodes NumTasks CPUs/Task NtasksPerN:B:S:C CpusPerTres MemPerTres ExcNodeList Partition Requeue TimeLimit
TresPerJob TresPerNode TresPerTask ExitCode"""
ASKED_OF_GRID_ENGINE = "account|hard_queue_list|.... resource_list|parallel environment|mail_options|priority"


class Case(NamedTuple):
    command: str
    files: dict[str, str]


def cases(system):
    text = (Path(__file__).parent / "scripts" / f"{system}.txt").read_text()
    found = {}
    for section in re.split(r"\n+^=== ", text, flags=re.M)[1:]:
        head, _, body = section.partition("\n")
        script, *others = re.split(r"^--- (.*)\n?", body.rstrip("\n") + "\n", flags=re.M)
        name, _, command = head.partition(" ")
        files = {"job.sh": script} if script.strip() else {}
        found[name] = Case(command, files | dict(zip(others[::2], others[1::2], strict=True)))
    return found


class Comparison:
    """Submits every case both ways at once."""

    def __init__(self, system, cluster, grid):
        self.system, self.cluster, self.grid, self.cases = system, cluster, grid, cases(system)
        self.by_hand, self.through_grid = {}, {}
        grid.env["FROM_THE_SHELL"] = "exported"
        grid.add_site("north", cluster)
        for name, case in self.cases.items():
            self._write(cluster.sshd.workdir / name, case, cluster.sshd.account)
            self._write(grid.root / name, case, None)

    def submit(self):
        program = {"slurm": "sbatch --parsable", "sge": "qsub -terse"}[self.system]
        lines = [
            f"cd {self.cluster.sshd.workdir / n} && {program} {c.command}" for n, c in self.cases.items()
        ]
        script = shlex.quote("\n".join(["set -e; export FROM_THE_SHELL=exported", *lines]))
        ids = self.cluster.sshd.run(f"bash -lc {script}").stdout.split()
        self.by_hand = {name: id.partition(".")[0] for name, id in zip(self.cases, ids, strict=True)}
        for name, case in self.cases.items():
            self.grid.folder = self.grid.root / name
            self.through_grid[name] = self._submit(case.command.replace("$PWD", str(self.grid.folder)), case)

    def _submit(self, command, case):
        command, redirected, _ = command.partition(" <job.sh")
        first, *rest = shlex.split(command)
        if first in case.files:
            return str(json.loads(self.grid("submit", first, "--json", "--", *rest).stdout)["cluster"])
        script = case.files["job.sh"] if redirected else None
        return self.grid("sbatch", "--parsable", first, *rest, input=script).stdout.strip()

    def files(self, name):
        """By hand, with our id in the place of the scheduler's in their paths; and through `grid`."""
        theirs, ours = self.by_hand[name], self.through_grid[name]

        def with_our_id(path):
            return re.sub(f"(0*){theirs}", lambda id: ours.zfill(len(id[0]) * bool(id[1])), path)

        by_hand = {with_our_id(path): text for path, text in _files(self.cluster.sshd.workdir / name).items()}
        return by_hand, _files(self.grid.root / name)

    def finish(self):
        def is_over():
            if self.system == "slurm":
                self.cluster.batch.repair()  # which spares a requeued job its wait
            listed = self.cluster.batch.run(
                *{"slurm": ["squeue", "-h"], "sge": ["qstat", "-u", "*"]}[self.system]
            )
            return not listed.stdout and all(ad["JobStatus"] > 2 for ad in self.grid.jobs())

        until(is_over, 240, "all the jobs to end")

    @staticmethod
    def _write(folder, case, owner):
        for name, text in case.files.items():
            write_file(make_folder((folder / name).parent, owner) / Path(name).name, text, 0o666)
        make_folder(folder, owner)


def _files(folder):
    """Slurm's own word on a job that it signals goes to our log, and not to the job's stream."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): re.sub("slurmstepd-.*\n", "", path.read_text()) for path in paths}


@contextlib.contextmanager
def comparing(system, batch):
    try:
        find_program(LMOD.replace("init/bash", "libexec/lmod"), "Lmod")
        cluster = Cluster(batch())
    except Missing as missing:
        pytest.skip(str(missing))
    with cluster, Researcher() as grid:
        home = cluster.sshd.home
        for version in ("1.0", "2.1"):
            write_file(
                make_folder(home / "modules/solver") / f"{version}.lua", f'setenv("SOLVER", "{version}")\n'
            )
        write_file(home / ".profile", f"{(home / '.profile').read_text()}. {LMOD}; module use ~/modules\n")
        yield Comparison(system, cluster, grid)


@pytest.fixture(scope="module")
def on_slurm():
    with comparing("slurm", lambda: Slurm(**SLURM)) as comparison:
        comparison.submit()
        comparison.finish()
        shown = comparison.cluster.batch.run("scontrol", "show", "job", "-o").stdout
        # Slurm's backfill gives a year to a job with no limit, if it happens to be the one that starts it.
        rows = shown.replace("TimeLimit=365-00:00:00", "TimeLimit=UNLIMITED").splitlines()
        yield comparison, [dict(re.findall(r"(\S+?)=(\S*)", row)) for row in rows]


@pytest.fixture(scope="module")
def on_grid_engine():
    with comparing("sge", GridEngine) as comparison:
        batch, grid = comparison.cluster.batch, comparison.grid
        batch.run("qmod", "-d", "all.q")  # it tells of a job's requests only until the job ends
        comparison.submit()
        ids = {}
        for name, cluster in comparison.through_grid.items():
            ids[name] = grid.await_state(f"{cluster}.0", "queued")["GridJobId"].partition(".")[0]
        asked = {
            id: batch.run("qstat", "-j", id).stdout for id in (*ids.values(), *comparison.by_hand.values())
        }
        batch.run("qmod", "-e", "all.q")
        comparison.finish()
        yield comparison, {name: (asked[comparison.by_hand[name]], asked[id]) for name, id in ids.items()}


@pytest.mark.parametrize("name", cases("slurm"))
def test_a_script_does_the_same_as_under_sbatch(on_slurm, name):
    comparison, listed = on_slurm
    ads = comparison.grid.jobs(comparison.through_grid[name])
    assert [ad.get("HoldReason") for ad in ads] == [None] * len(ads)
    by_hand, through_grid = comparison.files(name)
    assert through_grid == by_hand

    def allocation(job):
        return {key: job.get(key) for key in ALLOCATED.split()}

    theirs = [job for job in listed if job.get("ArrayJobId", job["JobId"]) == comparison.by_hand[name]]
    by_id = {
        f"{job['ArrayJobId']}_{job['ArrayTaskId']}" if "ArrayJobId" in job else job["JobId"]: job
        for job in listed
    }
    ours = [by_id[ad["GridJobId"]] | {"ExitCode": f"{ad['ExitCode']}:0"} for ad in ads]
    assert list(map(allocation, ours)) == list(map(allocation, theirs))


@pytest.mark.parametrize("name", cases("sge"))
def test_a_script_does_the_same_as_under_qsub(on_grid_engine, name):
    comparison, asked = on_grid_engine
    ads = comparison.grid.jobs(comparison.through_grid[name])
    assert [ad.get("HoldReason") for ad in ads] == [None] * len(ads)
    assert comparison.through_grid[name] == comparison.by_hand[name], "so no number in a name is mistaken"
    by_hand, through_grid = comparison.files(name)
    assert through_grid == by_hand

    def requests(text):
        fields = re.findall(rf"^({ASKED_OF_GRID_ENGINE}): +(.*)", text, re.M)
        return {name: sorted(value.split(",")) for name, value in fields}

    theirs, ours = map(requests, asked[name])
    assert ours == theirs
