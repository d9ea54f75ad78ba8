"""The pause of a failing batch, at moments that a real pool meets only by chance."""

import asyncio

from glidein.status import Cause
from gridmanager.jobs.events import Assign, Gone
from gridmanager.jobs.job import JobId, State
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.blackholes import BlackHoleDetector


async def test_a_job_that_is_placed_in_the_commit_of_the_last_failure_is_stopped_before_it_is_sent():
    queue = Queue(Database(None))
    detector = BlackHoleDetector(queue, sites=None, broker=None)
    queue.add(1, "token", {"Cmd": "x", "PauseAfterFailures": 1}, [{}] * 2)
    await asyncio.sleep(0)
    seen_by_the_sender = []
    queue.listeners.append(lambda changes: seen_by_the_sender.append(queue.get(JobId(1, 1)).state))

    first = queue.apply(queue.get(JobId(1, 0)), Assign("north", "a"))
    queue.apply(first, Gone("a", cause=Cause.CANNOT_RUN, runs=1))
    queue.apply(queue.get(JobId(1, 1)), Assign("north", "b"))
    queue.commit()
    await asyncio.sleep(0)
    assert seen_by_the_sender[0] is State.HOLDING
    await detector.tasks.stop()
