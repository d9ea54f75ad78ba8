"""Batch jobs on real Slurm. Ours go over SSH and come home; the peers run on the cluster itself."""

import contextlib
import datetime
import itertools
import os
import re
import tempfile
import time
from unittest import mock

from tests.researcher import Researcher
from tests.testbeds import Cluster, HTCondor, Relay, Slurm
from tests.testbeds.htcondor import QUICK, RELEASE
from tests.testbeds.machine import account, make_folder, write_file

PROGRAM = "#!/bin/sh\necho done\n"
ROUND_TRIP = 0.05


@contextlib.contextmanager
def one_job():
    """One trivial job on Slurm"""
    with Cluster(Slurm()) as cluster, _ours(cluster, 1) as ours, _condor_g(cluster, 1) as condor_g:
        yield {"gridmanager": ours, "sbatch": _sbatch(cluster, 1), "Condor-G": condor_g}


@contextlib.contextmanager
def array(count=200):
    """200 trivial jobs on 16 Slurm slots"""
    with (
        Cluster(Slurm()) as cluster,
        Relay(cluster.sshd, delay=ROUND_TRIP / 2) as relay,
        _ours(cluster, count) as near,
        _ours(cluster, count, relay) as far,
        _condor_g(cluster, count) as condor_g,
    ):
        yield {
            "gridmanager": near,
            "gridmanager, 50 ms away": far,
            "sbatch --array": _sbatch(cluster, count),
            "PSI/J": _psij(cluster, count),
            "Condor-G": condor_g,
        }


@contextlib.contextmanager
def tiny_jobs(count=300):
    """300 trivial jobs on 16 Slurm slots"""
    with Cluster(Slurm()) as cluster, _ours(cluster, count) as ours:
        yield {"gridmanager": ours, "sbatch --array": _sbatch(cluster, count)}


@contextlib.contextmanager
def array_script(count=2000):
    """An array script of 2,000 one-second tasks on 16 Slurm slots"""
    script = f"#!/bin/sh\n#SBATCH --array=1-{count}\nsleep 1\necho done\n"
    with Cluster(Slurm(f"MaxArraySize={count + 1}")) as cluster, Researcher() as grid:
        grid.add_site("north", cluster)
        grid.write("job.sbatch", script)
        grid("run", "--", "true")

        def ours():
            id = grid.json("submit", "job.sbatch", "--wait", timeout=1800)["cluster"]
            assert [path.read_text() for path in grid.folder.glob(f"slurm-{id}_*.out")] == ["done\n"] * count

        yield {"gridmanager": ours, "sbatch --array": _sbatch(cluster, count, script)}


@contextlib.contextmanager
def tiny_jobs_cost(count=300):
    """The core-seconds that 300 trivial jobs hold

    Slurm has as many slots as this machine has cores. With more, jobs would be charged for waiting for one.
    """
    with tempfile.NamedTemporaryFile("r") as log:
        batch = Slurm(cpus=os.cpu_count(), config=f"SlurmctldLogFile={log.name}")
        with Cluster(batch) as cluster, _ours(cluster, count) as ours:
            array = _sbatch(cluster, count)
            yield {"gridmanager": _held(cluster, log, ours), "sbatch --array": _held(cluster, log, array)}


def _held(cluster, log, work):
    """From each allocation to its completion, by the controller's log. Its accounting has whole seconds."""

    def new_lines():
        while cluster.batch.run("squeue", "-h").stdout:
            time.sleep(0.2)
        return log.read()

    def measure():
        new_lines()
        work()
        text = new_lines()
        starts, ends = (
            {id: datetime.datetime.fromisoformat(when) for when, id in re.findall(rf"\[(\S+)\] {line}", text)}
            for line in (r"sched\S*:.* (?:Allocate|Started) JobId=(\S+)", r"_job_complete: JobId=(\S+) done")
        )
        assert starts and starts.keys() >= ends.keys()
        return sum((ends[id] - starts[id]).total_seconds() for id in ends)

    return measure


@contextlib.contextmanager
def _ours(cluster, count, relay=None):
    with Researcher() as grid:
        grid.add_site("north", cluster, via=relay)
        grid.write("job.sh", PROGRAM, 0o755)
        grid.write("job.sub", f"executable = job.sh\noutput = out.$(Cluster).$(Process)\nqueue {count}\n")
        grid("run", "--", "true")  # the site is connected before the clock starts

        def work():
            id = grid.json("submit", "job.sub", "--wait")["cluster"]
            assert all(grid.read(f"out.{id}.{n}") == "done\n" for n in range(count))

        yield work


def _folders(cluster, name):
    return (make_folder(cluster.sshd.workdir / f"{name}{n}", account()) for n in itertools.count())


def _sbatch(cluster, count, script=None):
    folders = _folders(cluster, "bare")

    def work():
        folder, tasks = next(folders), [f"--array=1-{count}"] * (count > 1)
        words = [write_file(folder.with_suffix(".sh"), script)] if script else [*tasks, "--wrap", "echo done"]
        cluster.batch.run("sbatch", *words, user=True, cwd=folder)
        # `sbatch --wait` looks only every few seconds, which would flatter us.
        while sum(entry.stat().st_size > 0 for entry in os.scandir(folder)) < count:
            time.sleep(0.2 if script else 0.01)

    return work


def _psij(cluster, count):
    from psij import Job, JobExecutor, JobSpec
    from psij.executors.batch.slurm import SlurmExecutorConfig

    folders = _folders(cluster, "psij")
    polling = {"queue_polling_interval": 1, "initial_queue_polling_delay": 1}
    config = SlurmExecutorConfig(work_directory=next(folders), **polling)

    @mock.patch.dict(os.environ, cluster.batch.environment)
    def work():
        folder, executor = next(folders), JobExecutor.get_instance("slurm", config=config)
        specs = (JobSpec("/bin/echo", ["done"], stdout_path=folder / str(n)) for n in range(count))
        jobs = [Job(spec) for spec in specs]
        for job in jobs:
            executor.submit(job)
        assert all(job.wait(datetime.timedelta(minutes=10)).exit_code == 0 for job in jobs)

    return work


@contextlib.contextmanager
def _condor_g(cluster, count):
    """With its own blahpd, and every timer at a second."""
    folders, scripts = _folders(cluster, "condor"), RELEASE / "libexec/blahp"
    settings = [
        (RELEASE.parent / "etc/blah.config").read_text(),
        f"blah_libexec_directory={scripts}\nblah_bin_directory={scripts}",
        f"export SLURM_CONF={cluster.batch.environment['SLURM_CONF']}\n",
    ]
    blah = write_file(next(folders) / "blah.config", "\n".join(settings))
    config = f"BATCH_GAHP = {RELEASE}/bin/blahpd\nGRIDMANAGER_JOB_PROBE_RATE = 1000\n{QUICK}"
    environment = {"BLAHPD_CONFIG_LOCATION": str(blah), **cluster.batch.environment}
    lines = ["universe = grid", "grid_resource = batch slurm", "executable = job.sh", "log = log"]
    with HTCondor(config, cpus=1, environment=environment) as condor:

        def work():
            folder = next(folders)
            write_file(folder / "job.sh", PROGRAM, 0o755)
            write_file(folder / "job.sub", "\n".join([*lines, "output = out.$(Process)", f"queue {count}\n"]))
            condor.run("condor_submit", "job.sub", user=True, cwd=folder)
            condor.run("condor_wait", "log", user=True, cwd=folder, timeout=1800)
            assert all((folder / f"out.{n}").read_text() == "done\n" for n in range(count))

        yield work
