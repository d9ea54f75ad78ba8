"""Faults around the submit command, on real Slurm and Grid Engine. Shims inject them."""

import psutil
import pytest

from tests.researcher import until
from tests.testbeds.machine import kill_all
from tests.testbeds.witness import Witness

SUBMIT = {"slurm": "sbatch", "sge": "qsub"}
TIMEOUT = {
    "slurm": "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation",
    "sge": "error: failed receiving gdi request response (got syncron message receive timeout error).",
}
REAL = pytest.mark.parametrize("cluster", ["slurm", "sge"], indirect=True)
SLURM = pytest.mark.parametrize("cluster", ["slurm"], indirect=True)


@pytest.fixture
def jobs(regular, cluster):
    return Witness(regular, cluster)


def finish_once(grid, jobs, id, count):
    grid("wait", id)
    assert jobs.starts(id) == [1] * count
    assert [grid.read(f"out.{id}.{n}") for n in range(count)] == [f"{n}\n" for n in range(count)]
    assert {(ad["NumJobStarts"], ad.get("NumHolds", 0)) for ad in grid.jobs(id)} == {(1, 0)}


@REAL
def test_a_job_that_was_accepted_despite_a_timeout_is_found(regular, cluster, jobs):
    program = SUBMIT[cluster.dialect]
    before = cluster.calls(program)
    with cluster.replace(program, f'"$real" "$@" >/dev/null; echo "{TIMEOUT[cluster.dialect]}" >&2; exit 1'):
        finish_once(regular, jobs, jobs.submit("echo $1", count=3), 3)
    assert cluster.calls(program) == before + 1


@REAL
def test_a_job_that_arrives_after_its_replacement_does_nothing(regular, cluster, jobs):
    program, late = SUBMIT[cluster.dialect], jobs.folder / "late"
    delay = f"""[ ! -e {late} ] || exec "$real" "$@"
        mkdir {late}; cp script {late}; echo "{TIMEOUT[cluster.dialect]}" >&2; exit 1"""
    with cluster.replace(program, delay):
        id = jobs.submit("pause; echo $1")
        jobs.await_starts(id)
    variables = "SLURM_JOB_ID=999999 JOB_ID=999999 SGE_TASK_ID=1"
    cluster.sshd.run(f"{variables} timeout 20 sh {late}/script")
    jobs.go()
    finish_once(regular, jobs, id, 1)


@pytest.mark.parametrize(
    ("cluster", "victim", "moment"),
    [
        ("slurm", "manager", "after"),
        pytest.param("slurm", "helper", "before", marks=pytest.mark.no_fork),
        ("slurm", "connection", "after"),
        ("sge", "manager", "before"),
        pytest.param("sge", "helper", "after", marks=pytest.mark.no_fork),
    ],
    indirect=["cluster"],
)
def test_a_crash_around_the_submit_command_is_survived(grid, cluster, make_relay, victim, moment):
    relay = make_relay(cluster.sshd)
    grid.add_site("north", cluster, via=relay)
    jobs, program = Witness(grid, cluster), SUBMIT[cluster.dialect]
    stall = f"touch {jobs.folder}/stalled; until [ -e {jobs.folder}/go ]; do sleep 0.1; done"
    script = f'{stall}; "$real" "$@"' if moment == "before" else f'id=$("$real" "$@"); {stall}; echo "$id"'
    before = cluster.calls(program)
    with cluster.replace(program, script):
        id = jobs.submit("echo $1", count=3)
        until((jobs.folder / "stalled").exists)
        if victim == "manager":
            grid.kill_manager()
        elif victim == "helper":
            kill_all(psutil.Process(grid.manager()["pid"]).children())
        else:
            relay.cut()
            relay.restore()
        jobs.go()
        finish_once(grid, jobs, id, 3)
    assert cluster.calls(program) == before + 1


@REAL
def test_an_id_amid_warnings_means_accepted(regular, cluster, jobs):
    noisy = 'echo "warning: quota at 97"; echo 2024 ends soon >&2; "$real" "$@"; echo "42 hours left"; exit 1'
    program = SUBMIT[cluster.dialect]
    before = cluster.calls(program)
    with cluster.replace(program, noisy):
        finish_once(regular, jobs, jobs.submit("echo $1", count=2), 2)
    assert cluster.calls(program) == before + 1


@SLURM
def test_a_job_on_another_cluster_is_followed_and_cancelled_there(regular, cluster, jobs):
    """`-M` needs accounting, so shims make this Slurm the other cluster, and show an empty one without it."""
    only_there = """case " $* " in *" -M south "*) ;; *) exit 0 ;; esac
        for word; do shift; case $word in -M | south) ;; *) set -- "$@" "$word" ;; esac; done
        echo "CLUSTER: south"; exec "$real" "$@"
    """
    with (
        cluster.replace("sbatch", 'echo "$("$real" "$@");south"'),
        cluster.replace("squeue", only_there),
        cluster.replace("scancel", only_there),
    ):
        id = jobs.submit("pause", count=2)
        jobs.await_starts(id, 2)
        assert regular.await_state(f"{id}.0", "running")["GridJobId"].endswith("_1;south")
        regular("rm", f"{id}.0")
        regular.await_state(f"{id}.0", "removed")
        assert len(jobs.running(id)) == 1
        jobs.go()
        regular("wait", f"{id}.1")


def test_a_limit_that_other_jobs_fill_is_waited_out_on_grid_engine(grid, make_cluster):
    cluster = make_cluster("sge", max_u_jobs=1)
    grid.add_site("north", cluster)
    other = cluster.sshd.run("qsub -terse -b y -o /dev/null -j y sleep 300").stdout.strip()
    jobs = Witness(grid, cluster)
    id = jobs.submit("echo $1", "max_retries = 0", count=3)
    until(lambda: cluster.calls("qsub") >= 4)
    assert {ad["JobStatus"] for ad in grid.jobs(id)} == {1}
    cluster.sshd.run(f"qdel {other}")
    finish_once(grid, jobs, id, 3)


POLICY = (
    "echo 'sbatch: error: {}' >&2; echo \"sbatch: error: Batch job submission failed: Job violates "
    "accounting/QOS policy (job submit limit, user's size and/or time limits)\" >&2; exit 1"
)


@SLURM
def test_a_sweep_trickles_through_a_limit_on_slurm(grid, cluster):
    """Limits need accounting, so a shim keeps one: five tasks, of which other jobs take two."""
    grid.add_site("north", cluster)  # not the shared one, whose arrays would stay small afterwards
    jobs = Witness(grid, cluster)
    limit = f"""tasks=1; for word; do case $word in --array=1-*) tasks=${{word#*1-}} ;; esac; done
        [ $(($({cluster.batch.programs["squeue"]} -h -r | wc -l) + tasks + 2)) -gt 5 ] || exec "$real" "$@"
        {POLICY.format("QOSMaxSubmitJobPerUserLimit")}"""
    with cluster.replace("sbatch", limit):
        finish_once(grid, jobs, jobs.submit("echo $1", "max_retries = 0", count=10), 10)


@SLURM
def test_a_request_that_can_never_fit_is_held_with_the_sites_words(regular, cluster, jobs):
    def listed():
        return set(cluster.batch.run("squeue", "-h", "-o", "%F").stdout.split())

    earlier = listed()  # the cluster is shared
    with cluster.replace("sbatch", POLICY.format("AssocGrpCPUMinutesLimit")):
        spent = jobs.submit()
        assert "AssocGrpCPUMinutesLimit" in regular.await_state(spent, "held")["HoldReason"]
    large = jobs.submit("", "batch_extra_submit_args = --mem=1T")
    assert "Memory specification can not be satisfied" in regular.await_state(large, "held")["HoldReason"]
    # Slurm accepts this one, and would leave it pending for ever.
    wide = jobs.submit("", "batch_extra_submit_args = -c 64")
    assert "PartitionConfig" in regular.await_state(wide, "held")["HoldReason"]
    assert listed() <= earlier


@SLURM
def test_a_manager_inside_an_allocation_passes_none_of_it_on(grid, cluster):
    """The first job has `getenv`, and so carries the allocation's variables itself."""
    grid.env |= cluster.batch.environment | {"SQUEUE_PARTITION": "other", "SLURM_MEM_PER_CPU": "123"}
    grid.env |= {"SLURM_JOB_ID": "777777", "SLURM_ARRAY_JOB_ID": "777770", "SLURM_ARRAY_TASK_ID": "7"}
    script = 'echo "$SLURM_JOB_ID|$SLURM_ARRAY_TASK_ID|$SLURM_MEM_PER_CPU|$SLURM_CONF"'
    for getenv in ("true", "false"):
        id = grid.submit(script, f"universe = grid\ngrid_resource = batch slurm\ngetenv = {getenv}")
        grid("wait", id)
        conf = cluster.batch.environment["SLURM_CONF"]
        assert grid.read(f"out.{id}.0") == f"{grid.job(id)['GridJobId']}|||{conf}\n"


@REAL
def test_options_that_rename_the_job_do_not_lose_it(regular, cluster, jobs):
    """Not even when the id is lost too, and the name was the way to find the job."""
    options = {"slurm": "-J mine -D /tmp", "sge": "-N mine"}[cluster.dialect]
    options = f"batch_extra_submit_args = {options}"
    removed = jobs.submit("sleep 300", options)
    jobs.await_starts(removed)
    regular("rm", removed)
    once = f"""mkdir {jobs.folder}/failed 2>/dev/null || exec "$real" "$@"
        "$real" "$@" >/dev/null; echo "{TIMEOUT[cluster.dialect]}" >&2; exit 1"""
    with cluster.replace(SUBMIT[cluster.dialect], once):
        finish_once(regular, jobs, jobs.submit("echo $1", options, count=2), 2)
    regular.await_state(removed, "removed")
    assert not jobs.running(removed)
