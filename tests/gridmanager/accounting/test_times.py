"""Runs that were assigned at 10,000 s, and of which the manager hears only at 50,000 s."""

import pytest

from glidein.status import Cause
from gridmanager.accounting import retention
from gridmanager.accounting.recorder import UsageRecorder
from gridmanager.jobs import events as e
from gridmanager.jobs.job import JobId
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.web.throughput import Series


class Night:
    def __init__(self, jobs=1):
        self.now = 10_000
        self.queue = Queue(Database(None, declared=True), lambda: self.now)
        self.usage = UsageRecorder(self.queue, lambda name: False)
        self.queue.add(self.queue.reserve(), "token", {"ClusterId": 1, "Cmd": "a"}, [{}] * jobs)
        for proc in range(jobs):
            self.hear(e.Assign("north", f"t{proc}"), proc=proc)

    def hear(self, *events, proc=0, at=None):
        self.now = at or self.now
        for event in events:
            job = self.queue.apply(self.queue.get(JobId(1, proc)), event)
        self.queue.commit()
        return job

    def finish(self, started, proc=0, **seen):
        result = {"exit_code": 0, "ended": started + 100, "wall": 100}
        finished = e.Finished(f"t{proc}", started=started, result=result, **{"runs": 1, **seen})
        return self.hear(finished, e.Collected(f"t{proc}"), proc=proc, at=50_000)

    def story(self):
        return [(row.kind, row.time) for row in self.queue.store.story(JobId(1, 0))]


@pytest.mark.parametrize(("claimed", "start"), [(20_000, 20_000), (5, 10_000), (90_000, 49_900)])
async def test_a_wrong_clock_moves_a_run_into_its_attempt_and_keeps_its_length(claimed, start):
    night = Night()
    job = night.finish(claimed, batch_id="7")
    assert night.story() == [("queued", start), ("started", start), ("exited", start + 100)]
    assert (job.number("JobStartDate"), job.number("CompletionDate")) == (start, start + 100)


async def test_an_evicted_run_is_charged_until_it_ended():
    night = Night()
    job = night.hear(e.Gone("t0", runs=1, started=20_000, ended=20_300, cause=Cause.EVICTED), at=50_000)
    assert night.story() == [("started", 20_000), ("evicted", 20_300)]
    assert job.number("RemoteWallClockTime") == night.usage.totals()["north"]["lost_seconds"] == 300


async def test_a_retry_at_the_site_is_not_charged_for_the_managers_absence():
    night = Night()
    night.hear(e.Running("t0", runs=1, started=10_010), at=10_011)
    night.hear(e.Queued("t0", runs=1, failures=[3], ended=10_040), at=10_100)
    night.hear(e.Running("t0", runs=2, failures=[3], started=10_200), at=10_201)
    job = night.finish(20_000, runs=3, failures=[3, 3])
    assert [time for _, time in night.story()] == [10_010, 10_040, 10_200, 20_000, 20_000, 20_100]
    assert job.number("RemoteWallClockTime") == night.usage.totals()["north"]["core_seconds"] == 130


async def test_history_is_kept_from_when_the_manager_heard():
    night = Night()
    night.finish(20_000)
    await retention.forget(night.queue, 49_000)
    assert len(night.story()) == 2
    await retention.forget(night.queue, 50_001)
    assert night.story() == [("forgotten", 50_000)]


async def test_throughput_finds_recent_runs_among_older_ones():
    night = Night(jobs=9)
    for proc in range(9):
        night.finish(20_000 if proc else 49_800, proc)
    assert (await Series(night.queue, 600).report())["sites"]["north"]["completed"] == 1
