"""A job's row, `grid usage` and the page's throughput go by the same runs."""

import pytest

from glidein.status import Cause
from gridmanager.accounting.recorder import UsageRecorder
from gridmanager.jobs import events as e
from gridmanager.jobs.job import JobId
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.reporting.rows import job_row
from gridmanager.web.throughput import Series

START = [(1000, e.Assign("north", "t")), (1000, e.Running("t", runs=1))]
ENDED = (1100, e.Finished("t", runs=1, result={"exit_code": 3, "wall": 100}))
MISSING = [ENDED, (1101, e.NotCollected("t", "no out.dat", missing="out.dat"))]
AGAIN = [(1120, e.Gone("t", runs=1, cause=Cause.EVICTED)), (1200, e.Assign("north", "u"))]
AGAIN += [(1200, e.Running("u", runs=1))]


async def told(story, now=1500, span=600):
    """The row's run time and detail, and the seconds and outcomes on the page, which usage agrees with."""
    time = 1000
    queue = Queue(Database(None, declared=True), lambda: time)
    usage = UsageRecorder(queue, lambda name: False)
    queue.add(queue.reserve(), "token", {"ClusterId": 1, "Cmd": "a", "JobSuccessExitCode": 3}, [{}])
    for time, event in [*START, *story]:  # noqa: B007 (the clock reads it)
        job = queue.apply(queue.get(JobId(1, 0)), event)
        queue.commit()
    time = now
    page = (await Series(queue, span).report())["sites"]["north"]
    counted = usage.totals()["north"]
    seconds = counted["core_seconds"] + sum(row["core_seconds"] for row in usage.unfinished())
    assert [counted[name] for name in ("completed", "failed", "evictions")] == [
        page[name] for name in ("completed", "failed", "evicted")
    ]
    assert seconds == pytest.approx(page["busy_ms"] / 1000) or now - span > 1000
    outcomes = {name: count for name, count in page.items() if not name.endswith("_ms")}
    return job_row(job, now).seconds, seconds, outcomes, job_row(job, now).detail


@pytest.mark.parametrize(
    ("story", "last", "total", "outcomes"),
    [
        ([ENDED, (1101, e.Collected("t"))], 100, 100, {"completed": 1}),
        (MISSING, 100, 100, {}),
        ([*MISSING, (1400, e.Remove("no more"))], 100, 100, {"removed": 1}),
        ([*MISSING, (1400, e.Release("go")), (1401, MISSING[1][1])], 100, 100, {"evicted": 1}),
        (
            [(1050, e.Remove("no more")), (1052, e.Gone("t", runs=1, cause=Cause.REVOKED))],
            52,
            52,
            {"removed": 1},
        ),
        (AGAIN, 300, 420, {"evicted": 1}),
    ],
    ids=["success_exit_code", "held", "removed when held", "given up", "removed", "second run"],
)
async def test_only_the_time_in_which_it_ran_counts(story, last, total, outcomes):
    assert (await told(story))[:3] == (last, total, outcomes)


async def test_the_total_of_a_job_that_ran_twice_is_apart():
    end = e.Finished("u", runs=1, result={"exit_code": 3, "wall": 90})
    seconds, _, _, detail = await told([*AGAIN, (1290, end), (1290, e.Collected("u"))])
    assert (seconds, detail.endswith("2 runs took 0:03:30")) == (90, True)


async def test_a_removed_job_that_began_before_the_span_stays_in_it():
    assert (await told([(9000, e.Forget("no more"))], now=9100))[:3] == (8000, 8000, {"removed": 1})
