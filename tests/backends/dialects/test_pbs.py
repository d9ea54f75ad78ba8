import shlex

import pytest

from backends.dialects.base import Ending, Phase, Refusal, Request, Submission
from backends.dialects.pbs import Pbs


def record(id, state, name="g1", **more):
    attributes = {"Job_Name": name, "job_state": state, **more}
    return f"Job Id: {id}.head.example.org\n" + "".join(f"    {k} = {v}\n" for k, v in attributes.items())


def command(flavour, count=1, folder="/work", **request):
    return " ".join(
        shlex.split(Pbs({"flavour": flavour}).submit(Submission("g1", folder, count, Request(**request))))
    )


@pytest.mark.parametrize(
    ("flavour", "expected"),
    [
        ("pro", "-l select=2:ncpus=4:mem=100mb:ngpus=1 -l place=scatter -l walltime=25:01:01 -q long -A p"),
        ("torque", "-l nodes=2:ppn=4:gpus=1 -l mem=200mb -l walltime=25:01:01 -q long -A p"),
    ],
)
def test_resources(flavour, expected):
    request = {"cpus": 4, "nodes": 2, "memory_mb": 100, "gpus": 1, "seconds": 90061, "queue": "long"}
    assert expected in command(flavour, project="p", **request)


def test_the_users_own_select_wins():
    assert command("pro", options=("-l", "select=1:ncpus=2")).count("select=") == 1


def test_a_folder_that_pbs_would_expand_gets_no_log():
    assert command("torque", folder="/work/$(id)").endswith("-o /dev/null script")


def test_a_queue_on_another_server_is_refused():
    with pytest.raises(ValueError, match="PBS_DEFAULT"):
        command("pro", queue="main@other")


def test_the_id_is_found_among_other_text():
    assert Pbs().parse_submit("12 jobs left\n345[].head.example.org\nnote\n", 2) == ["345[1]", "345[2]"]
    assert Pbs().parse_submit("345\n", 1) == ["345"]
    assert Pbs().parse_submit("qsub: Unknown queue\n", 1) is None


@pytest.mark.parametrize(
    ("phase", "states"), [(Phase.PENDING, "QHWT"), (Phase.RUNNING, "RESUMZ"), (Phase.ENDED, "CFX")]
)
def test_states(phase, states):
    entries = Pbs().parse_query("\n".join(record(n, state) for n, state in enumerate(states)))
    assert [(entry.state, entry.phase) for entry in entries] == [(state, phase) for state in states]


def test_tasks_take_the_wrapped_comment_of_their_array():
    comment = "Job Array Held, too many fai\n\tled attempts to run subjob 7[2]"
    output = (
        record("7[]", "H", comment=comment) + record("7[10]", "R") + record("7[2]", "H") + record("?", "R")
    )
    held, running = Pbs().parse_query(output)
    assert (held.id, held.phase, held.reason) == ("7[2]", Phase.STUCK, comment.replace("\n\t", ""))
    assert (running.id, running.phase, running.reason) == ("7[10]", Phase.RUNNING, "")


def test_an_exit_status_is_read_by_flavour():
    output = record("7[1]", "C", name="g1-1", exit_status=-11)
    [entry] = Pbs({"flavour": "torque"}).parse_query(output)
    assert (entry.name, entry.ending) == ("g1", Ending.TIME_LIMIT)
    assert Pbs().parse_query(output)[0].ending is None


def test_a_table_is_not_an_empty_list():
    with pytest.raises(ValueError, match="no list of jobs"):
        Pbs().parse_query("Job id   Name  S\n7.hea*   g1    R\n")


@pytest.mark.parametrize(
    ("output", "refusal"),
    [
        ("qsub: Maximum number of jobs for user ann already in queue workq", Refusal.BUSY),
        ("qsub: Array job exceeds server or queue size limit", Refusal.ARRAY),
        ("qsub: submit error (Bad Job Array Request MSG=Requested array size too large)", Refusal.ARRAY),
        ("qsub: Queue is not enabled", Refusal.CLOSED),
        ("qsub: Resource temporarily unavailable", Refusal.UNSURE),
        ("qsub: the accounts database is being rebuilt", Refusal.UNKNOWN),
        ("qsub: Job violates queue and/or server resource limits", Refusal.INVALID),
        ("qsub: End of File", Refusal.UNSURE),
        ("", Refusal.UNSURE),
    ],
)
def test_refusals(output, refusal):
    assert Pbs().refusal(output) is refusal


@pytest.mark.parametrize(
    "log",
    [
        "=>> PBS: job killed: vmem 9kb exceeded limit 8kb",
        "Cgroup mem limit exceeded: oom-kill:constraint=CONSTRAINT_MEMCG",
        "Cgroup memsw limit exceeded: Killed process 7 (a.out)",
    ],
)
def test_explain_reads_a_memory_kill(log):
    assert Pbs().explain(f"{log}\n") is Ending.MEMORY_LIMIT


def test_describe_counts_torque_cores():
    nodes = "a\n     state = free\n     np = 8\n     jobs = 0-2,5/17.head,4/18.head\n"
    nodes += "b\n     state = down\n     np = 4\n"
    facts = Pbs().parse_describe(f"Version: 6.1.3\n{nodes}")
    assert (facts["PbsFlavour"], facts["TotalCpus"], facts["IdleCpus"]) == ("torque", 12, 3)


def test_cancel_passes_on_only_ids():
    assert Pbs().cancel(["7[1]", "all"]) == "qdel '7[1]'"
