"""The messages, states and reasons here are Slurm's own, from its source."""

import shlex
import subprocess

import pytest

from backends.dialects.base import OVERTIME, Ending, Phase, Refusal, Request, Submission
from backends.dialects.slurm import Slurm

FAILED = "sbatch: error: Batch job submission failed: "
POLICY = FAILED + "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def words(count=1, **request):
    return shlex.split(Slurm().submit(Submission("g1", "/work", count, Request(**request))))


def entry(state, reason="None", asks="main normal 1 1"):
    dialect = Slurm()
    dialect.facts = dialect.parse_describe(
        "partition|main|1-2|9|0/72/0/72\npartition|big|1-infinite|4|0/0/64/64"
    )
    [entry] = dialect.parse_query(f"gm|7|{state}|{reason}|asks {asks}|g1\n")
    return entry


def test_a_full_request():
    request = {"cpus": 4, "nodes": 2, "memory_mb": 500, "gpus": 1, "seconds": 61, "avoid": ("n1", "n2")}
    assert set(words(3, queue="a $(b)", project="it's", **request)) >= {
        *("--cpus-per-task=4", "--nodes=2", "--ntasks-per-node=1", "--mem=500M", "--gres=gpu:1", "--time=2"),
        *("--partition=a $(b)", "--account=it's", "--exclude=n[1-2]", "--array=1-3"),
    }


def test_the_users_own_way_to_ask_for_memory_wins():
    assert "--mem=500M" not in words(memory_mb=500, options=("--mem-per-cpu=1G",))


@pytest.mark.parametrize(
    ("options", "gres"),
    [
        ("--gpus=a100:1", None),
        ("-G 1", None),
        ("--gpus-per-node 1", None),
        ("--tres-per-task=gres/gpu=1", None),
        ("--gres gpu:a100:1", None),
        ("--gres=scratch:5", "--gres=scratch:5,gpu:2"),
        ("--gres-flags=enforce-binding", "--gres=gpu:2"),
    ],
)
def test_the_users_own_way_to_ask_for_gpus_wins(options, gres):
    assert (
        next((word for word in words(gpus=2, options=tuple(options.split())) if "gpu:2" in word), None)
        == gres
    )


@pytest.mark.parametrize("option", ["-o", "-elog", "--output=log", "--error", "--out=log"])
def test_options_that_would_get_no_stream_are_refused(option):
    with pytest.raises(ValueError, match="`output` and `error`"):
        words(options=(option,))
    assert words(options=("--overcommit", "-O", "--exclusive", "--export=NONE"))


@pytest.mark.parametrize("option", ["--array=1-9", "-a", "-a1-9", "--wrap", "--wait", "-W", "--test-only"])
def test_options_that_change_what_runs_are_refused(option):
    with pytest.raises(ValueError, match="batch_extra_submit_args"):
        words(options=(option,))
    assert words(options=("--wait-all-nodes=1", "-A", "physics", "-w", "node1"))


@pytest.mark.parametrize(("size", "most"), [(1001, 1000), (4_000_001, 1000), (11, 10), (0, 1)])
def test_arrays_stay_below_the_sites_limit(size, most):
    dialect = Slurm()
    dialect.facts = {"MaxArraySize": size}
    assert dialect.max_array == most


@pytest.mark.parametrize(
    ("output", "count", "ids"),
    [
        ("123\n", 1, ["123"]),
        ("sbatch: Warning: can't run 1 processes on 2 nodes\n123;north\r\n", 1, ["123;north"]),
        ("Submitted batch job 123 on cluster north\n9 hours left\n", 2, ["123_1;north", "123_2;north"]),
        (FAILED + "Invalid qos specification\n", 1, None),
    ],
)
def test_ids(output, count, ids):
    assert Slurm().parse_submit(output, count) == ids


REFUSALS = {
    Refusal.BUSY: [
        f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}",
        f"sbatch: error: AssocGrpSubmitJobsLimit\n{POLICY}",
        f"sbatch: error: MaxSubmitJobsPerAccount\n{POLICY}",
        POLICY,
        "sbatch: error: Slurm temporarily unable to accept job, sleeping and retrying",
        f"sbatch: error: Slurm job queue full, sleeping and retrying\n{FAILED}MaxJobCount limit reached",
        FAILED + "System submissions disabled",
    ],
    Refusal.UNSURE: [
        FAILED + "Transport endpoint is not connected",
        "",
        FAILED + "Socket timed out on send/recv operation",
        FAILED + "Unable to contact slurm controller (connect failure)",
        FAILED + "Zero Bytes were transmitted or received",
        FAILED + "Message receive failure",
        FAILED + "Unexpected missing socket error",
        FAILED + "Rate limit exceeded, please retry later",
        FAILED + "Slurm backup controller in standby mode",
        FAILED + "Invalid authentication credential",
        FAILED + "I/O error writing script/environment to file",
    ],
    Refusal.ARRAY: [FAILED + "Invalid job array specification"],
    Refusal.CLOSED: [FAILED + "Required partition not available (inactive or drain)"],
    Refusal.UNKNOWN: [f"sbatch: error: the allocation database is away\n{FAILED}Unspecified error"],
    Refusal.INVALID: [
        FAILED + "Requested node configuration is not available",
        FAILED + "Invalid generic resource (gres) specification",
        FAILED + "Node count specification invalid",
        FAILED + "User's group not permitted to use this partition",
        "sbatch: error: Invalid --time specification",
        f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}",
        f"sbatch: error: AssocGrpCPUMinutesLimit\n{POLICY}",
        f"sbatch: error: MaxCpuPerAccount\n{POLICY}",
        f"sbatch: error: QOSMinGRES\n{POLICY}",
        FAILED + "Invalid partition name specified",
        FAILED + "Invalid account or account/partition combination specified",
        FAILED + "Requested time limit is invalid (missing or exceeds some limit)",
        "sbatch: unrecognized option '--bad'\nTry \"sbatch --help\" for more information",
    ],
}


@pytest.mark.parametrize(
    ("refusal", "output"), [(r, text) for r, texts in REFUSALS.items() for text in texts]
)
def test_refusals(refusal, output):
    assert Slurm().refusal(output + "\n") is refusal


@pytest.mark.parametrize("kind", [Refusal.BUSY, Refusal.UNSURE])
def test_the_sites_shell_judges_refusals_alike(kind, tmp_path):
    for refusal, texts in REFUSALS.items():
        for text in filter(None, texts):
            (tmp_path / "said").write_text(text + "\n")
            judged = subprocess.run(["sh", "-c", Slurm().refusal_test(kind), "sh", tmp_path / "said"])
            assert (judged.returncode == 0) == (refusal is kind), text


@pytest.mark.parametrize(
    ("states", "phase", "ending"),
    [
        ("PENDING CONFIGURING REQUEUED REQUEUE_HOLD SPECIAL_EXIT EXPEDITING", Phase.PENDING, None),
        ("RUNNING SUSPENDED STOPPED COMPLETING STAGE_OUT SIGNALING RESIZING NOVEL", Phase.RUNNING, None),
        ("COMPLETED FAILED", Phase.ENDED, None),
        ("CANCELLED", Phase.ENDED, Ending.CANCELLED),
        ("TIMEOUT DEADLINE", Phase.ENDED, Ending.TIME_LIMIT),
        ("OUT_OF_MEMORY", Phase.ENDED, Ending.MEMORY_LIMIT),
        ("PREEMPTED NODE_FAIL BOOT_FAIL", Phase.ENDED, Ending.EVICTED),
    ],
)
def test_states(states, phase, ending):
    assert {(e.phase, e.ending) for e in map(entry, states.split())} == {(phase, ending)}


def test_only_a_reason_that_waiting_cannot_mend_is_stuck():
    hopeless = """PartitionTimeLimit BadConstraints QOSNotAllowed QOSMaxWallDurationPerJobLimit QOSMinGRES
        AssocMaxMemPerNode DependencyNeverSatisfied JobHoldMaxRequeue"""
    passing = """Priority Resources JobHeldAdmin PartitionDown InvalidAccount QOSMaxJobsPerUserLimit
        QOSMaxCpuPerUserLimit AssocGrpCpuLimit AssocMaxJobsLimit MaxJobsPerAccount ReqNodeNotAvail,
        InvalidQOS PartitionConfig PartitionNodeLimit"""
    assert {entry("PENDING", reason).phase for reason in hopeless.split()} == {Phase.STUCK}
    assert {entry("PENDING", reason).phase for reason in passing.split()} == {Phase.PENDING}
    parked = entry("PENDING", "launch failed requeued held")
    assert (parked.phase, parked.ending) == (Phase.STUCK, Ending.EVICTED)


@pytest.mark.parametrize(
    ("reason", "asks", "phase"),
    [
        ("PartitionTimeLimit", "main,big normal 1 1", Phase.PENDING),
        ("QOSMaxWallDurationPerJobLimit", "main short,long 1 1", Phase.PENDING),
        ("DependencyNeverSatisfied", "main,big normal 1 1", Phase.STUCK),
        ("PartitionNodeLimit", "big (null) 4 4", Phase.PENDING),
        ("PartitionNodeLimit", "main (null) 3 3", Phase.STUCK),
        ("PartitionNodeLimit", "main,big (null) 3 3", Phase.PENDING),
        ("PartitionConfig", "main,big (null) 1 73", Phase.STUCK),
        ("PartitionConfig", "new (null) 1 73", Phase.PENDING),
    ],
)
def test_a_job_is_stuck_only_if_none_of_its_partitions_could_run_it(reason, asks, phase):
    assert entry("PENDING", reason, asks).phase is phase


def test_a_refused_request_is_no_job():
    assert Slurm().parse_query("gm|7|FAILED|BadConstraints|g1\n") == []


def test_rows_are_ordered_and_keep_their_cluster():
    rows = (
        "gm|7_10|RUNNING|None|a|b\ngm|7_9|RUNNING|None|a|b\ngm|x|?\non|north\nCLUSTER: north\ngm|8|FAILED||c"
    )
    assert [(e.id, e.name) for e in Slurm().parse_query(rows)] == [
        ("7_9", "a|b"),
        ("7_10", "a|b"),
        ("8;north", "c"),
    ]


def test_each_cluster_is_asked_and_told_once():
    ids = ["7_1", "8;north", "9;north"]
    assert Slurm().query(ids).count("squeue") == 2
    assert Slurm().cancel(ids) == "scancel -- 7_1; scancel -M north -- 8 9"
    assert Slurm().claimant("12_1", "8_1;north") == "12_1;north"


CANCELLED = "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2024-01-01T10:00:00"


@pytest.mark.parametrize(
    ("log", "ending"),
    [
        (f"{CANCELLED} DUE TO TIME LIMIT ***", Ending.TIME_LIMIT),
        (f"{CANCELLED} DUE TO PREEMPTION ***", Ending.EVICTED),
        (f"{CANCELLED} DUE TO JOB REQUEUE ***\n{OVERTIME}", Ending.EVICTED),
        (f"{CANCELLED} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***", Ending.EVICTED),
        (f"{CANCELLED} ***", Ending.CANCELLED),
        (f"{CANCELLED} DUE to SIGNAL Terminated ***", Ending.CANCELLED),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", Ending.MEMORY_LIMIT),
        (
            f"error: StepId=7.batch exceeded virtual memory limit (9 > 8)\n{CANCELLED} ***",
            Ending.MEMORY_LIMIT,
        ),
        (OVERTIME, Ending.TIME_LIMIT),
        ("", None),
    ],
)
def test_logs(log, ending):
    assert Slurm().explain(log) is ending


def test_a_node_in_two_partitions_counts_once():
    facts = Slurm().parse_describe(
        "slurm-wlm 22.05.8\nnode|n1|main*|2/6/0/8|16000|(null)\nnode|n1|long|2/6/0/8|16000|(null)\n"
        "node|g1|gpu|0/32/0/32|500000|gpu:a100:4(S:0-1),gpu:t4:1\nMaxArraySize            = 501\n"
    )
    assert facts == {
        "BatchVersion": "22.05.8",
        "MaxArraySize": 501,
        "Queues": ["main", "long", "gpu"],
        "DefaultQueue": "main",
        "TotalCpus": 40,
        "IdleCpus": 38,
        "Cpus": 32,
        "Memory": 500000,
        "GPUs": 5,
        "NodeGroups": [
            {"Cpus": 8, "Memory": 16000, "GPUs": 0, "Names": "n1"},
            {"Cpus": 32, "Memory": 500000, "GPUs": 5, "Names": "g1"},
        ],
    }
