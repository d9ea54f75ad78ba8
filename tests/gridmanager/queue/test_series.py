"""A series is stored as its jobs would be, one by one."""

import pytest

from gridmanager.client.series import NUMBER, SIZE, expanded
from gridmanager.jobs.job import JobId

OWN = {"Arguments": f'"\\é {NUMBER}', "Out": f"{NUMBER}.{NUMBER}"}


@pytest.mark.parametrize(
    ("shared", "sizes"),
    [
        ({}, [3]),
        ({"UserLog": "/log", "JobStatus": 5}, [20, 4100, 1]),
        ({"Requirements": '/Expr(Arguments != "7")/'}, [30]),
        ({"JobPrio": "/Expr(ProcId)/"}, [30]),
    ],
)
async def test_the_rows_are_the_same(place, shared, sizes):
    queue, shared = place.queue(), {"Cmd": "/bin/true", "Iwd": "/", **shared}
    ads = [{}, *(OWN | {SIZE: size} for size in sizes), {"Arguments": "last"}]
    count = sum(sizes) + 2
    assert await queue.submit(1, "series", shared, ads) == (1, count)
    await queue.submit(2, "single", shared, expanded(ads))
    counted = +queue.counters.autoclusters
    queue = place.queue()
    assert +queue.counters.autoclusters == counted
    jobs = [(job.id.proc, job.state, job.own) for job in queue.store.page(False, JobId(1, -1), 3 * count)]
    assert jobs[:count] == jobs[count:]
    assert jobs[3][2] == {"Arguments": '"\\é 3', "Out": "3.3"}
    first, second = ([(*row[:2], row[3]) for row in queue.store.counters(id)] for id in (1, 2))
    assert first == second
    first, second = queue.store.events_after(0, 10)
    assert (first.data, first.log) == (second.data, second.log)
