"""From a node's measurements to what is said of a running job."""

import pytest

from gridmanager.jobs import activity
from gridmanager.jobs.events import Assign, Running
from gridmanager.jobs.job import JobId
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.reporting.activity import described
from gridmanager.reporting.rows import job_row
from gridmanager.sandbox.activity import ActivityWatcher

SLOW = "at=5000,age=4000,cpu=80,cores=0.02,memory=300,quiet=0,remote=0,stdout=12,stdout_age=3000"
HUNG = SLOW.replace("cores=0.02", "cores=0").replace("quiet=0", "quiet=900")


class Site:
    """Its jobs start at 1,000 s, and its nodes give these lines."""

    def __init__(self, *lines):
        self.now, self.asked = 1000, []
        self.lines = {f"t{proc}": line for proc, line in enumerate(lines)}
        self.queue = queue = Queue(Database(None), lambda: self.now)
        self.watcher = ActivityWatcher(queue, self.measure)
        queue.add(queue.reserve(), "token", {"ClusterId": 1, "Cmd": "a"}, [{}] * len(lines))
        for proc, tag in enumerate(self.lines):
            queue.apply(queue.apply(self.job(proc), Assign("north", tag)), Running(tag, runs=1))

    async def measure(self, site, name, inboxes):
        self.asked.append(len(inboxes))
        return self.lines

    def job(self, proc):
        return self.queue.get(JobId(1, proc))

    async def look(self, *times):
        for self.now in times:
            await self.watcher.look()


async def test_a_site_is_asked_once_for_all_its_jobs_and_never_for_short_ones():
    site = Site(SLOW, HUNG)
    await site.look(1010, 1029)
    assert site.asked == []
    await site.look(1030, 1045, 5000, 5200, 5300)
    assert site.asked == [2, 2, 2]


async def test_a_job_that_hangs_is_told_from_one_that_is_slow_or_unseen():
    site = Site(SLOW, HUNG, HUNG.replace("remote=0", "remote=1"), "at=1,age=0,cpu=nan,\x1b[2J")
    await site.look(5000)
    assert [job_row(site.job(proc), 5000).detail for proc in range(4)] == [
        "2% CPU; last output seen 0:50:00 ago",
        "seems to hang: no work for 0:15:00",
        "last output seen 0:50:00 ago",
        "",
    ]
    assert site.watcher.notes() == [
        "A running job has done no work for 10 minutes or more; see `grid why 1.1`"
    ]


@pytest.mark.parametrize(("line", "hangs"), [(SLOW, False), (HUNG, True)])
async def test_grid_why_gives_the_last_line_as_text(line, hangs):
    told = [
        each.text for each in described(Site(line).job(0), activity.parse(line), b"1%\r\x1b[1m2%\n\n", 5010)
    ]
    assert any(text.startswith("It seems to hang") for text in told) == hangs
    assert told[-1] == "It last wrote to its stdout 0:50:10 ago: ?[1m2%"
