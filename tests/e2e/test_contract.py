"""What every batch system must do, through the `grid` command. PBS, Torque and LSF are fakes."""

import pytest

from classads.arguments import join_arguments, join_environment
from tests.patience import slack
from tests.testbeds.witness import Witness

AWKWARD = "a  b 'c' \"d\" $HOME `id` \\ %j * ; é"


@pytest.fixture
def grid(regular):
    return regular


@pytest.fixture
def jobs(grid, cluster):
    return Witness(grid, cluster)


def test_the_site_passes_its_own_test(grid, cluster):
    report = grid.json("site", "test", "north", "--timeout", slack(120), code=None)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert len(report["checks"]) == 9
    assert report["site"]["BatchSystem"] == cluster.dialect


def test_a_sweep_reports_every_ending_and_brings_back_every_output(grid, jobs):
    endings = ["exit 0", "exit 3", "exit 99", "exit 100", "exit 137", "kill -s SEGV $$", "kill -s KILL $$"]
    grid.write("shared", "shared\n")
    for n, ending in enumerate(endings):
        grid.write(f"in.{n}", f"{ending}\n")
    script = 'cat shared in.$1 >result.$1; echo out $1; echo err $1 >&2; ulimit -c 0; eval "$(cat in.$1)"'
    id = jobs.submit(script, "transfer_input_files = shared, in.$(Process)", count=len(endings))
    grid("wait", id, code=1)

    ads = grid.jobs(id)
    assert [ad.get("ExitCode") for ad in ads] == [0, 3, 99, 100, 137, None, None]
    assert [ad.get("ExitSignal") for ad in ads] == [None] * 5 + [11, 9]
    assert [ad["GridState"] for ad in ads] == ["completed"] + ["failed"] * 6
    for n, ending in enumerate(endings):
        folder = f"unfinished/{id}.{n}" if n else "."
        assert grid.read(f"{folder}/result.{n}") == f"shared\n{ending}\n"
        assert (grid.read(f"out.{id}.{n}"), grid.read(f"err.{id}.{n}")) == (f"out {n}\n", f"err {n}\n")
    assert jobs.starts(id) == [1] * len(endings)


@pytest.mark.parametrize("cluster", ["slurm"], indirect=True)
def test_slurm_expands_nothing_in_a_workdir(grid, cluster):
    check_awkward_text(grid, cluster, "100% %j %%a")


def test_awkward_text_arrives_unchanged(grid, cluster):
    # In a workdir, $NAME is a variable.
    check_awkward_text(grid, cluster, AWKWARD.replace("$HOME", "$(id),x"))


def check_awkward_text(grid, cluster, label):
    workdir = cluster.sshd.workdir / f"{grid.root.name} {label}"
    sshd = cluster.sshd
    grid("site", "add", "odd", sshd.alias, "--ssh-config", sshd.ssh_config, "--workdir", workdir)
    words = [AWKWARD, "", "-n", "two\nlines", "#SBATCH --bad\n#$ -bad\n#PBS -bad\n#BSUB -bad"]
    grid.write(f"{AWKWARD}/-in {AWKWARD}", "data")
    script = '#!/bin/sh\nprintf "%s|" "$@" "$VALUE"; cp ./-in* "./-made $1"\n'
    grid.write(f"{AWKWARD}/run {AWKWARD}", script, 0o755)
    lines = [
        f"initialdir = {AWKWARD}",
        f"executable = {AWKWARD}/run {AWKWARD}",
        f"transfer_input_files = -in {AWKWARD}",
        f"output = out $(Process) {AWKWARD}",
        "hold = true",
        "queue 2",
    ]
    grid.write("job.sub", "\n".join(lines))
    id = str(grid.json("submit", "job.sub", "--site", "odd")["cluster"])
    # No submit file can hold a line break.
    text = {"Arguments": join_arguments(words), "Environment": join_environment({"VALUE": f"\n{AWKWARD}"})}
    grid.client.act("edit", [id], attributes=text)
    grid("release", id)
    grid("wait", id)
    for n in range(2):
        assert grid.read(f"{AWKWARD}/out {n} {AWKWARD}") == "|".join([*words, f"\n{AWKWARD}", ""])
    assert grid.read(f"{AWKWARD}/-made {AWKWARD}") == "data"
    assert workdir.is_dir()
    grid.client.remove_site("odd")


REQUESTS = {
    "slurm": (
        "scontrol show job $SLURM_JOB_ID",
        ["CPUs/Task=2", "MinMemoryNode=300M", "TimeLimit=00:10:00"],
    ),
    "sge": ("qstat -j $JOB_ID", ["smp range: 2", "mem_free=300M", "h_rt=600"]),
    "condor": ('cat "$_CONDOR_JOB_AD"', ["RequestCpus = 2", "RequestMemory = 300", "Status > 600"]),
}
FAKE_REQUESTS = {
    "Professional": ("qsub", ["select=1:ncpus=2:mem=300mb", "walltime=00:10:00", "-q long", "-A physics"]),
    "Torque": ("qsub", ["nodes=1:ppn=2", "mem=300mb", "walltime=00:10:00", "-q long", "-A physics"]),
    "Lsf": ("bsub", ["-n 2", "-M 300MB", "-W 10", "-q long", "-P physics"]),
}
WITH_A_SCHEDULER = pytest.mark.parametrize(
    "cluster", ["slurm", "sge", "condor", "pbs", "torque", "lsf"], indirect=True
)


@WITH_A_SCHEDULER
def test_a_bad_queue_is_held_and_a_mended_request_reaches_the_scheduler(grid, cluster, jobs):
    script, expected = REQUESTS.get(cluster.dialect, ("true", None))
    request = "request_cpus = 2\nrequest_memory = 300\nbatch_runtime = 600\nbatch_queue = nowhere\n"
    if cluster.dialect == "sge":
        script = f"SGE_ROOT={cluster.batch.folder} {cluster.batch.programs['qstat']} -j $JOB_ID"
    id = jobs.submit(script, request + ("" if cluster.real else "batch_project = physics"))
    grid("wait", id, code=1)
    said = {
        "slurm": "invalid partition specified: nowhere",
        "sge": 'unknown queue "nowhere"',
        "condor": "HTCondor has no queues",
        "pbs": "Unknown queue",
        "lsf": "No such queue",
    }
    assert said[cluster.dialect] in grid.job(id)["HoldReason"]
    assert jobs.starts(id) == [0]

    grid("edit", id, f"batch_queue={(cluster.batch.queue or '') if cluster.real else 'long'}")
    grid("release", id)
    grid("wait", id)
    if cluster.real:
        seen = grid.read(f"out.{id}.0")
    else:
        program, expected = FAKE_REQUESTS[cluster.batch.kind]
        seen = cluster.arguments(program)[-1]
    assert [text for text in expected if text not in seen] == [], seen
