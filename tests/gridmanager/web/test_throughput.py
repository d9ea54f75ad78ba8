from gridmanager.jobs.events import Assign, Collected, Finished, Forget, Running
from gridmanager.jobs.job import JobId
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.web.throughput import Series


async def test_runs_are_counted_once_and_their_time_is_spread_over_the_steps():
    now = 0
    queue = Queue(Database(None), lambda: now)
    queue.add(queue.reserve(), "token", {"ClusterId": 1, "Cmd": "a"}, [{}] * 6)
    series = Series(queue, 600)

    def at(time, proc, *events):
        nonlocal now
        now = time
        for event in events:
            queue.apply(queue.get(JobId(1, proc)), event)
        queue.commit()

    def start(time, proc, site):
        at(time, proc, Assign(site, f"t{proc}"), Running(f"t{proc}", runs=1))

    def end(time, proc, **result):
        at(time, proc, Finished(f"t{proc}", runs=1, result=result), Collected(f"t{proc}"))

    start(100, 0, "north")
    end(110, 0, exit_code=0, wall=10)  # before the span
    start(1000, 1, "north")
    start(1000, 2, "south/g1/node")
    start(1000, 3, "south")
    start(1000, 4, "north")
    start(1000, 5, "(data)")
    end(1005, 5, exit_code=0, wall=5)
    end(1025, 1, exit_code=0, wall=25.5)
    assert (await series.report())["sites"]["north"]["completed"] == 1
    end(1031, 2, signal=9, wall=4)
    at(1040, 3, Forget("removed"))
    now = 1050

    report = await series.report()
    assert report == await Series(queue, 600).report()
    assert report["sites"] == {
        "north": {"completed": 1, "run_ms": 25_500, "busy_ms": 25_500 + 50_000},
        "south": {"failed": 1, "removed": 1, "run_ms": 4000, "busy_ms": 4000 + 40_000},
    }
    steps = {step["time"]: step for step in report["steps"]}
    assert list(steps) == list(range(460, 1060, 10))
    assert (steps[1010]["busy_ms"], steps[1020]["completed"], steps[1030]["failed"]) == (30_000, 1, 1)

    now = 2000
    assert (await series.report())["sites"] == {"north": {"busy_ms": 590_000}}
