"""Each dialect's commands, run over SSH on real Grid Engine and HTCondor, and on the fakes of PBS and LSF."""

import dataclasses
import secrets
import shlex
from pathlib import Path

import pytest

from backends.dialects.base import Ending, Phase, Refusal, Request, Submission
from backends.dialects.condor import HTCondor
from backends.dialects.lsf import Lsf
from backends.dialects.pbs import Pbs
from backends.dialects.sge import GridEngine
from tests.patience import slack
from tests.testbeds import wait_until

DIALECTS = {dialect.name: dialect for dialect in (GridEngine, HTCondor, Pbs, Lsf)}
SYSTEMS = ["sge", "condor", "pbs", "torque", "lsf"]


def on(*systems):
    return pytest.mark.parametrize("cluster", systems, indirect=True)


class Site:
    """A dialect, and the I/O that it leaves to others."""

    def __init__(self, cluster, **settings):
        self.cluster = cluster
        self.run = cluster.sshd.run
        self.dialect = DIALECTS[cluster.dialect](settings)
        self.dialect.facts = self.describe()

    def describe(self):
        return self.dialect.parse_describe(self.run(self.dialect.describe()).stdout)

    def offer(self, body="", count=1, label="", **request):
        """Submit a script that records its id in N.id, runs `body`, and waits until the file `go` exists."""
        self.name = "g" + secrets.token_hex(6)
        self.folder = Path(self.cluster.sshd.workdir, "submissions", self.name + label)
        folder = shlex.quote(str(self.folder))
        script = f"""#!/bin/sh
            cd {folder} || exit
            number="{self.dialect.task_number}"
            {body}
            echo "{self.dialect.task_id}" >"$number.part" && mv "$number.part" "$number.id"
            until [ -e go ]; do sleep 0.2; done
        """
        command = self.dialect.submit(Submission(self.name, str(self.folder), count, Request(**request)))
        prepare = f"mkdir -p {folder} && cd {folder} && printf %s {shlex.quote(script)} >script"
        return self.run(f"{prepare} && ({command}) 2>&1", check=False).stdout

    def submit(self, body="", count=1, label="", **request):
        output = self.offer(body, count, label, **request)
        ids = self.dialect.parse_submit(output, count)
        assert ids, output
        return ids

    def started(self, number=1):
        record = self.folder / f"{number}.id"
        wait_until(record.exists, f"task {number} to start")
        return record.read_text().strip()

    def entries(self):
        entries = self.dialect.parse_query(self.run(self.dialect.query([])).stdout)
        return [entry for entry in entries if entry.name == self.name]

    def wait_for(self, phases):
        """Wait until exactly these ids are listed as not ended, each in its phase."""

        def reached():
            return {e.id: e.phase for e in self.entries() if e.phase is not Phase.ENDED} == phases

        wait_until(reached, phases)

    def cancel(self, ids):
        self.run(self.dialect.cancel(ids), check=False)

    def finish(self):
        (self.folder / "go").touch()
        self.wait_for({})


@pytest.fixture
def site(cluster):
    return Site(cluster)


def test_each_system_is_detected_as_itself_alone(cluster):
    found = [
        name
        for name, dialect in DIALECTS.items()
        if not cluster.sshd.run(dialect.detect, check=False).returncode
    ]
    assert found == [name for name in DIALECTS if name == cluster.dialect]


@on(*SYSTEMS)
def test_describe(site):
    facts, batch = site.dialect.facts, site.cluster.batch
    assert facts["BatchVersion"][0].isdigit()
    assert facts["TotalCpus"] == 16
    assert facts["Cpus"] >= 1
    assert facts["Memory"] > 1000
    assert facts.get("Queues", [None])[0] == batch.queue
    site.submit(cpus=3)
    site.started()
    wait_until(lambda: site.describe()["IdleCpus"] == 13, "three cores to show as busy")
    site.finish()


@on(*SYSTEMS)
@pytest.mark.parametrize(
    ("count", "label"), [(1, ' it\'s "é" a,b:c'), (3, ' it\'s "é" a,b:c'), (2, " $HOME $(id) `id` %J\\")]
)
def test_submit_query_and_the_job_agree_on_ids(site, count, label):
    ids = site.submit(count=count, label=label)
    assert [site.started(number + 1) for number in range(count)] == ids
    site.wait_for(dict.fromkeys(ids, Phase.RUNNING))
    assert [entry.id for entry in site.entries()] == ids
    site.finish()


@on(*SYSTEMS)
def test_a_full_request_is_accepted_and_each_task_has_its_log(site):
    cores = {
        "sge": "$NSLOTS",
        "condor": "$OMP_NUM_THREADS",
        "pbs": "$NCPUS$PBS_NP",
        "lsf": "$LSB_DJOB_NUMPROC",
    }
    site.submit(
        f"echo {cores[site.dialect.name]} >$number.cores",
        count=2,
        cpus=2,
        memory_mb=500,
        seconds=3700,
        queue=site.cluster.batch.queue,
        project=None if site.dialect.name == "sge" else "physics",
        avoid=("node7", "node8"),
    )
    site.finish()
    for number in 1, 2:
        assert (site.folder / f"{number}.cores").read_text() == "2\n"
        assert site.dialect.explain((site.folder / f"{number}.log").read_text()) is None


@on(*SYSTEMS)
def test_cancel_takes_only_the_named_tasks(site):
    ids = site.submit(count=4, cpus=8)
    site.wait_for(dict(zip(ids, [Phase.RUNNING] * 2 + [Phase.PENDING] * 2, strict=True)))
    site.cancel([ids[2], ids[0]])
    site.wait_for({ids[1]: Phase.RUNNING, ids[3]: Phase.RUNNING})
    site.cancel(ids)
    site.wait_for({})
    assert not (site.folder / "3.id").exists()


@on("sge", "pbs", "torque", "lsf")
def test_an_unknown_queue_is_invalid(site):
    output = site.offer(queue="no $(such) queue")
    assert site.dialect.parse_submit(output, 1) is None
    assert site.dialect.refusal(output) is Refusal.INVALID
    assert "queue" in output


@on("condor")
def test_htcondor_takes_a_queue_only_as_an_attribute(site):
    with pytest.raises(ValueError, match="queue_attribute"):
        site.offer(queue="espresso")
    site = Site(site.cluster, queue_attribute="Flavour", project_attribute="Project", time_attribute="Limit")
    [id] = site.submit(queue="espresso", project="dark matter", seconds=90, gpus=1)
    ad = site.run(f"condor_q {id} -af:, Flavour Project Limit RequestGpus").stdout
    assert ad == "espresso, dark matter, 90, 1\n"
    site.cancel([id])
    assert site.dialect.refusal(site.offer(options=("-append", "request_disk = 1 +"))) is Refusal.INVALID


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_job_limit_is_busy_and_an_outage_is_unsure(make_cluster, system):
    limit = {"sge": {"max_u_jobs": 1}, "condor": {"config": "MAX_JOBS_PER_OWNER = 1"}}
    site = Site(make_cluster(system, **limit.get(system, {"max_jobs": 1})))
    site.name = None
    assert site.entries() == []
    [id], name = site.submit(cpus=2), site.name
    assert site.dialect.refusal(site.offer()) is Refusal.BUSY

    site.cluster.batch.kill_controller()
    assert site.run(site.dialect.query([id]), check=False).returncode != 0
    output = site.offer()
    assert site.dialect.parse_submit(output, 1) is None
    assert site.dialect.refusal(output) is Refusal.UNSURE

    site.cluster.batch.start_controller()
    site.name = name
    assert [entry.id for entry in site.entries()] == [id]


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_time_limit_ends_a_job(request, make_cluster, system):
    seconds = slack(6)  # the limit runs while a busy machine is still starting the script
    site = Site(make_cluster("lsf", minute=seconds) if system == "lsf" else request.getfixturevalue(system))
    site.submit(count=2, seconds=seconds)
    site.started()
    site.wait_for({})
    # Grid Engine tells only its accounting file.
    expected = None if system == "sge" else Ending.TIME_LIMIT
    assert site.dialect.explain((site.folder / "1.log").read_text()) is expected
    listed = [entry.ending for entry in site.entries()]
    assert listed == ([expected] * 2 if system in ("torque", "lsf") else [])


@on(*SYSTEMS)
def test_a_requeued_job_runs_again_under_its_id(site):
    [id] = site.submit("echo >>starts")
    site.started()
    site.wait_for({id: Phase.RUNNING})
    requeue = {
        "sge": ["qmod", "-rj"],
        "condor": ["condor_vacate_job"],
        "pbs": ["qrerun"],
        "lsf": ["brequeue"],
    }
    (site.folder / "1.id").unlink()
    site.run(shlex.join([*requeue[site.dialect.name], id]))
    assert site.started() == id
    site.wait_for({id: Phase.RUNNING})
    assert (site.folder / "starts").read_text() == "\n\n"
    site.finish()


@pytest.mark.parametrize(
    ("cluster", "wish", "reason"),
    [
        ("sge", {"options": ("-i", "/no/such/input")}, "/no/such/input"),
        ("condor", {"options": ("-append", "periodic_hold = true")}, "PeriodicHold"),
        ("pbs", {"cpus": 64}, "Insufficient amount of server resource: ncpus (R: 64 A: 16 T: 16)"),
    ],
    indirect=["cluster"],
)
def test_a_parked_job_is_stuck_with_its_reason(site, wish, reason):
    ids = site.submit(count=2, **wish)
    site.wait_for(dict.fromkeys(ids, Phase.STUCK))
    assert [reason in entry.reason for entry in site.entries()] == [True, True]
    site.cancel(ids)
    site.wait_for({})


@on("pbs")
def test_a_pbs_job_may_end_in_mid_query_but_no_other_error_passes(site):
    [id] = site.submit()
    with site.cluster.replace("qselect", 'echo 7.headnode; "$real" "$@"'):
        assert [entry.id for entry in site.entries()] == [id]
    for fault in ("echo 'qstat: End of File' >&2; exit 1", "exit 1"):
        with site.cluster.replace("qstat", f'"$real" "$@"; {fault}'):
            assert site.run(site.dialect.query([id]), check=False).returncode != 0
    site.finish()


@on("lsf")
def test_lsf_can_take_the_script_as_a_command(site):
    site = Site(site.cluster, script_on_stdin=False)
    assert site.submit() == [site.started()]
    site.finish()


def test_grid_engine_is_asked_in_the_sites_own_resources(make_cluster):
    cluster = make_cluster("sge")
    batch = cluster.batch
    table = [line for line in batch.run("qconf", "-sc").stdout.splitlines() if not line.startswith("h_vmem")]
    table += ["h_vmem h_vmem MEMORY <= YES YES 0 0", "ngpus ngpus INT <= YES YES 0 0", ""]
    (batch.folder / "resources").write_text("\n".join(table))
    batch.run("qconf", "-Mc", "resources")
    batch.run("qconf", "-mattr", "queue", "complex_values", "ngpus=1,h_vmem=8G", batch.queue)
    site = Site(cluster, project_option="-A")

    ids = site.submit(
        'echo "$PE $(ulimit -v) $SGE_ACCOUNT" >seen', count=2, cpus=3, memory_mb=900, gpus=1, project="p"
    )
    site.started()
    assert (site.folder / "seen").read_text() == f"smp {900 * 1024} p\n"
    site.wait_for({ids[0]: Phase.RUNNING, ids[1]: Phase.PENDING})
    site.finish()


@on("sge", "condor")
def test_a_job_runs_only_on_the_nodes_that_it_names(site):
    ((node,),) = (group["Names"].split(",") for group in site.dialect.facts["NodeGroups"])
    [elsewhere], name = site.submit(only=("node7",)), site.name
    site.submit(only=("node7", node))
    site.started()
    site.finish()
    site.name = name
    assert [entry.phase for entry in site.entries()] == [Phase.PENDING]
    site.cancel([elsewhere])


@on("sge", "condor")
def test_a_job_waits_rather_than_run_on_a_node_that_it_avoids(site):
    node = site.cluster.batch.host if site.dialect.name == "sge" else "localhost"
    [avoiding], name = site.submit(avoid=("node7", node)), site.name
    site.submit()
    site.started()
    site.finish()
    site.name = name
    assert [entry.phase for entry in site.entries()] == [Phase.PENDING]
    site.cancel([avoiding])


@on(*SYSTEMS)
def test_a_job_is_known_by_more_than_its_name(site):
    """A site may rename it. LSF heeds our name, which comes last."""
    naming = {"condor": "-batch-name", "lsf": "-J"}.get(site.dialect.name, "-N")
    ids = site.submit(options=(naming, "mine"))
    site.started()
    (entry,) = (e for e in site.dialect.parse_query(site.run(site.dialect.query(ids)).stdout) if e.id in ids)
    assert dataclasses.replace(entry, name="mine").submission == site.name
    (site.folder / "go").touch()
