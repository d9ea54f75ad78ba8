"""The event log, as HTCondor's own library reads it."""

import asyncio
import contextlib

import pytest

from glidein.status import Cause
from gridmanager.jobs import events
from gridmanager.jobs.job import JobId
from gridmanager.queue import eventlog
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue

htcondor = pytest.importorskip("htcondor2", reason="HTCondor has no wheel for this system")

AWKWARD = "two\nlines\n...\n005 (001.000.000) é..."
HOLD_AND_RELEASE = (events.Hold("why"), events.Release("why not"))


def read(path):
    return list(htcondor.JobEventLog(str(path)).events(stop_after=0))


@pytest.fixture
async def queue(tmp_path):
    queue = Queue(Database(None), clock=lambda: 1_800_000_000)
    ad = {"Cmd": "x", "UserLog": str(tmp_path / "log"), "OnExitRemove": "/Expr(ExitCode =!= 9)/"}
    queue.add(1234, "token", ad, [{}, {}, {}])
    return queue


def apply(queue, proc, *happenings):
    for event in happenings:
        queue.apply(queue.get(JobId(1234, proc)), event)
    queue.commit()


def run(tag, **result):
    seen = {"batch_id": "77_1", "runs": 1, "host": "node7"}
    return events.Assign("north", tag), events.Finished(tag, result=result, **seen), events.Collected(tag)


async def write(queue):
    """The life of one manager."""
    logs = eventlog.UserLogs(queue)
    writing, resting = asyncio.create_task(logs.run()), asyncio.create_task(logs.caught_up())
    await asyncio.wait([writing, resting], return_when=asyncio.FIRST_COMPLETED)
    for task in (writing, resting):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def test_every_kind_of_event(queue, tmp_path):
    apply(queue, 0, *run("a", exit_code=9), *run("b", exit_code=3, user_cpu=90061.5, system_cpu=2))
    apply(queue, 1, *run("c", signal=11), events.Retry("again"))
    apply(queue, 2, events.Assign("north", "d"), events.Gone("d", cause=Cause.EVICTED, runs=1))
    apply(queue, 2, events.Hold(AWKWARD, 3, 42), events.Release("mended"), events.Remove(AWKWARD))
    await write(queue)
    found = read(tmp_path / "log")
    assert {(event.cluster, event.timestamp) for event in found} == {(1234, 1_800_000_000)}
    one_line = " ".join(AWKWARD.split())
    start = [(27, {"GridResource": "north", "GridJobId": "77_1"}), (1, {"ExecuteHost": "node7"})]
    usage = "Usr 1 01:01:01, Sys 0 00:00:02"
    wanted = {
        0: [
            *start,
            (4, {"TerminatedAndRequeued": True, "TerminatedNormally": True, "ReturnValue": 9}),
            *start,
            (5, {"TerminatedNormally": True, "ReturnValue": 3, "RunRemoteUsage": usage}),
        ],
        1: [*start, (5, {"TerminatedNormally": False, "TerminatedBySignal": 11}), (13, {"Reason": "again"})],
        2: [
            (1, {"ExecuteHost": "north"}),
            (4, {"TerminatedAndRequeued": False, "Reason": "north evicted it"}),
            (12, {"HoldReason": one_line, "HoldReasonCode": 3, "HoldReasonSubCode": 42}),
            (13, {"Reason": "mended"}),
            (9, {"Reason": one_line}),
        ],
    }
    for proc, expected in wanted.items():
        theirs = [event for event in found if event.proc == proc]
        assert [
            (int(event.type), {name: event.get(name) for name in values})
            for event, (_, values) in zip(theirs, [(0, {}), *expected], strict=True)
        ] == [(0, {}), *expected]


class Killed(Exception):
    pass


@pytest.mark.parametrize("written", range(5))
async def test_a_death_at_any_point_neither_doubles_nor_loses_like_events(
    queue, tmp_path, monkeypatch, written
):
    def dying(texts):
        yield b"".join(list(texts)[:written])
        raise Killed

    apply(queue, 0, *HOLD_AND_RELEASE)
    await write(queue)
    apply(queue, 0, *HOLD_AND_RELEASE * 2)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(eventlog, "_chunks", dying)
        await write(queue)
    queue = Queue(queue.store.database, queue.clock)
    apply(queue, 0, *HOLD_AND_RELEASE)
    await write(queue)
    assert [int(event.type) for event in read(tmp_path / "log")] == [0, 0, 0, *[12, 13] * 4]


async def test_a_log_that_cannot_be_written_holds_up_no_other(queue, tmp_path):
    queue.add(1235, "second", {"Cmd": "x", "UserLog": str(tmp_path / "gone/log")}, [{}])
    apply(queue, 0, *HOLD_AND_RELEASE)
    await write(queue)
    assert len(read(tmp_path / "log")) == 5


async def test_control_codes_in_a_reason_are_written_as_text(queue, tmp_path):
    apply(queue, 0, events.Hold("a\x1b[2J\x9bb\n...\nc"))
    await write(queue)
    assert read(tmp_path / "log")[-1]["HoldReason"] == r"a\x1b[2J\x9bb ... c"


def test_a_sweep_is_logged_once_although_the_manager_is_killed(grid):
    grid.submit("sleep 0.1; exit $(($1 % 2))", "log = log", count=30)
    for finished in (1, 9, 17):
        grid("wait", f"1.{finished}", code=1)
        grid.kill_manager()
    grid("wait", 1, code=1)
    found = read(grid.folder / "log")
    for proc in range(30):
        theirs = [event for event in found if event.proc == proc and int(event.type) != 27]
        assert [int(event.type) for event in theirs] == [0, 1, 5]
        assert theirs[-1]["ReturnValue"] == proc % 2
