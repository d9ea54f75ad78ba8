"""From a submit file's commands to the requests that a job goes through."""

import pytest

from glidein.status import Cause
from gridmanager.errors import UserError
from gridmanager.jobs import events, growth
from gridmanager.jobs.growth import MEMORY, TIME, Ceilings
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.jobs.lifecycle import step
from gridmanager.sandbox.salvage import with_checkpoint
from gridmanager.submit.assignments import attributes

CAUSES = {MEMORY: Cause.MEMORY_LIMIT, TIME: Cause.TIME_LIMIT}
NONE = Ceilings()


def job_with(commands):
    return Job(JobId(1, 0), Cluster(1, attributes(commands.split("; "))), State.IDLE, {})


def stopped(job, resource, ceilings=NONE, memory_mb=0, seconds=5):
    job, _ = step(job, events.Assign("north", "t"), 1000)
    times = {"started": 1000, "ended": 1000 + seconds}
    gone = events.Gone("t", runs=1, cause=CAUSES[resource], memory_mb=memory_mb, notes={}, **times)
    return step(job, growth.decided(job, gone, lambda job: ceilings, 9000), 9000)[0]


def requests(commands, resource=MEMORY, ceilings=NONE, **seen):
    """Those of the retries of a job that always runs out, and the job when it is held."""
    job, asked = job_with(commands), []
    while (job := stopped(job, resource, ceilings, **seen)).state is State.IDLE:
        asked.append(job.number(resource.request))
        assert len(asked) < 20
    return asked, job


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("", []),
        ("retry_request_memory=1 GB, 4GB", [1024, 4096]),
        ("retry_request_memory=50, 200", [200]),
        ("retry_request_memory_max=300", [300]),
        ("retry_request_memory_increase=1G", [1124]),
        ("retry_request_memory_increase=100; retry_request_memory_max=350", [200, 300, 350]),
        ("retry_request_memory_increase=RequestMemory*4; retry_request_memory_max=1G", [400, 1024]),
        ("retry_request_memory=200, min({3 * RequestMemory, 2000})", [200, 600, 1800, 2000]),
        ("retry_batch_runtime=2h", []),
    ],
)
def test_memory_is_raised_as_in_htcondor(commands, expected):
    asked, held = requests(f"request_memory=100; {commands}".removesuffix("; "))
    assert (asked, held.number("HoldReasonCode")) == (expected, 34)
    assert not held.number("NumJobCompletions")


def test_time_is_raised_likewise_even_from_a_limit_that_only_the_site_set():
    assert requests("batch_runtime=1m; retry_batch_runtime=1h, 1h30m", TIME)[0] == [3600, 5400]
    doubling = "retry_batch_runtime_increase=2*BatchRuntime; retry_batch_runtime_max=1h"
    assert requests(doubling, TIME, seconds=600)[0] == [1200, 2400, 3600]


def test_amounts_that_a_job_has_outgrown_are_passed_over_but_for_the_last():
    assert requests("request_memory=100; retry_request_memory=200,300,400", memory_mb=256)[0] == [300, 400]
    assert requests("request_memory=100; retry_request_memory=150,200", memory_mb=256)[0] == [200]


def test_a_request_stays_within_what_the_sites_give_and_the_hold_says_so():
    asked, held = requests("request_memory=100; retry_request_memory=2*RequestMemory", MEMORY, Ceilings(500))
    assert asked == [200, 400, 500]
    assert "No node that it may use has more" in held.text("HoldReason")
    assert requests("request_memory=0; retry_request_memory=1G")[0] == []  # a whole node


@pytest.mark.parametrize(
    "command",
    [
        "retry_request_memory=2G, 1G",
        "retry_request_memory=0",
        "retry_request_memory=4 gigs",
        "retry_request_memory_increase=0",
        "retry_request_memory_increase=MemoryUsage*2",
        "retry_batch_runtime=1:30",
    ],
)
def test_what_would_not_raise_the_request_is_refused(command):
    with pytest.raises(UserError, match=command.partition("=")[0]):
        job_with(command)


def test_advice_goes_by_the_hungriest_job_and_stays_within_the_sites():
    held = [stopped(job_with("request_memory=100"), MEMORY, memory_mb=used) for used in (0, 256)]
    assert [(job.number("MemoryUsage"), job.flag("MemoryUsageIsLowerBound")) for job in held] == [
        (100, True),
        (256, True),
    ]
    assert growth.advice(held, MEMORY, NONE) == ["request_memory=512MB", "retry_request_memory=1GB,2GB,4GB"]
    assert growth.advice(held, MEMORY, Ceilings(700)) == [
        "request_memory=512MB",
        "retry_request_memory=700MB",
    ]
    assert growth.advice(held, MEMORY, Ceilings(300)) == ["request_memory=300MB"]
    late = [stopped(job_with("batch_runtime=45m"), TIME)]
    assert growth.advice(late, TIME, Ceilings(time=7200)) == ["batch_runtime=90m", "retry_batch_runtime=2h"]
    assert growth.advice(late, TIME, Ceilings(time=2700)) == []


@pytest.mark.parametrize(
    ("progress", "runs", "reason"),
    [
        (events.Progress.MADE, 150, ""),
        (events.Progress.UNSEEN, 101, "with no files in its checkpoints"),
        (events.Progress.SAME, 1, "files are unchanged"),
        (events.Progress.NONE, 1, "no new checkpoint"),
    ],
)
def test_a_job_that_checkpoints_goes_on_for_as_long_as_it_makes_progress(progress, runs, reason):
    job = job_with("checkpoint_exit_code=85")
    while job.state is State.IDLE and job.number("NumJobStarts") < 150:
        job, _ = step(job, events.Assign("north", "t"), 1000)
        gone = with_checkpoint(job, events.Gone("t", runs=1, cause=Cause.TIME_LIMIT), progress)
        job, _ = step(job, gone, 1000)
    assert (job.number("NumJobStarts"), job.state is State.HELD) == (runs, bool(reason))
    assert reason in job.text("HoldReason")
