import shlex

import pytest

from backends.dialects.base import Phase, Request, Submission
from backends.dialects.sge import GridEngine


def listing(*rows, details=""):
    jobs = "".join(
        f"<job_list><JB_job_number>{job}</JB_job_number><JB_name>g1</JB_name><state>{state}</state>"
        + (f"<tasks>{tasks}</tasks>" if tasks else "")
        + "</job_list>"
        for job, state, tasks in rows
    )
    return f"<?xml version='1.0'?>\n<job_info><job_info>{jobs}</job_info></job_info>\n{details}"


def command(facts=None, settings=None, **request):
    dialect = GridEngine(settings)
    dialect.facts = facts or {}
    return " ".join(shlex.split(dialect.submit(Submission("g1", "/work", 2, Request(**request)))))


@pytest.mark.parametrize(
    ("phase", "states"),
    [
        (Phase.PENDING, "qw hqw hRwq Rq"),
        (Phase.RUNNING, "r t Rr Rt s S T dr dRr novel"),
        (Phase.STUCK, "Eqw Ehqw EhRqw"),
    ],
)
def test_states(phase, states):
    entries = GridEngine().parse_query(listing(*((n, state, "1") for n, state in enumerate(states.split()))))
    assert [(entry.state, entry.phase) for entry in entries] == [(state, phase) for state in states.split()]


def test_ranges_are_expanded_in_order_and_bad_rows_skipped():
    rows = (7, "r", "10"), (7, "qw", "1-5:2,8,9"), ("x", "r", "1"), (8, "r", None)
    ids = [entry.id for entry in GridEngine().parse_query(listing(*rows))]
    assert ids == ["7.1", "7.3", "7.5", "7.8", "7.9", "7.10", "8"]


def test_a_huge_array_is_not_expanded():
    assert len(GridEngine().parse_query(listing((7, "qw", "1-999999999:1")))) == 1000


def test_each_task_gets_its_own_error_reason():
    details = (
        "job_number:                 7\n"
        "error reason    1:          01/02/2026 10:00:00 [1002:51]: error: can't chdir to /a\n"
        "error reason    2:          01/02/2026 10:00:01 [1002:52]: error: disk full\n"
    )
    entries = GridEngine().parse_query(listing((7, "Eqw", "1,2"), (7, "r", "3"), details=details))
    assert [entry.reason for entry in entries] == ["error: can't chdir to /a", "error: disk full", ""]


@pytest.mark.parametrize("output", ["", "error: commlib error", listing((7, "r", "1"))[:-15]])
def test_anything_but_a_whole_list_is_refused(output):
    with pytest.raises(ValueError, match="no list of jobs"):
        GridEngine().parse_query(output)


@pytest.mark.parametrize(
    "output", ["warning: 3 days left\n12.1-2:1\n", 'Your job-array 12.1-2:1 ("g1") has been']
)
def test_the_id_is_found_among_other_text(output):
    assert GridEngine().parse_submit(output, 2) == ["12.1", "12.2"]


@pytest.mark.parametrize(
    ("facts", "settings", "expected"),
    [
        ({}, {}, "mem_free=4000M"),
        ({"SlotResources": ["h_vmem", "mem_free"]}, {}, "mem_free=1000M"),
        ({"JobResources": ["h_vmem"]}, {}, "h_vmem=4000M"),
        ({}, {"memory_resource": "h_rss"}, "h_rss=1000M"),
    ],
)
def test_memory_is_divided_where_grid_engine_multiplies_it(facts, settings, expected):
    assert f"-l {expected} " in command(
        facts, {"parallel_environment": "smp", **settings}, cpus=4, memory_mb=4000
    )


def test_the_parallel_environment_must_give_the_shape_asked_for():
    facts = {"ParallelEnvironments": ["mpi=$fill_up", "mpi8=8", "threads=$pe_slots"]}
    assert "-pe threads 4" in command(facts, cpus=4)
    assert "-pe mpi8 16" in command(facts, cpus=8, nodes=2)
    tight = {"ParallelEnvironments": ["loose=8", "tight=8"], "TightEnvironments": ["tight"]}
    assert "-pe tight 16" in command(tight, cpus=8, nodes=2)
    assert "-pe mpi 8" in command(facts, {"multi_node_environment": "mpi"}, cpus=4, nodes=2)
    assert command(cpus=4, options=("-pe", "mine", "4")).count("-pe") == 1
    with pytest.raises(ValueError, match="multi_node_environment"):
        command(facts, cpus=4, nodes=2)


def test_describe_reads_hosts_without_topology_or_load():
    output = "host a lx24-amd64 8 0.02 31.4G 1.1G 2.0G 0.0\n"
    output += "host b lx24-amd64 64 - 1.0T - 2.0G -\nhost c - - - - - - -\n"
    facts = GridEngine().parse_describe(output)
    assert (facts["Cpus"], facts["Memory"]) == (64, 1024**2)
    assert [group["Names"] for group in facts["NodeGroups"]] == ["a", "b", "c"]


def test_cancel_passes_on_only_ids():
    assert GridEngine().cancel(["7.1", "*", "-u"]) == "qdel 7.1"
