"""Marks, paths and jobs in doubt, case by case."""

import json
import sqlite3
from contextlib import closing

import pytest

from credentials.renewal import CredentialFile
from gahp.marks import Mark
from glidein.status import Cause
from gridmanager.home import Home
from gridmanager.jobs import events
from gridmanager.jobs.job import JobId, State
from gridmanager.jobs.tags import is_tag_of, job_of, new_tag
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.queue.sqlitefile import copy_from, highest_serial, verify_file
from gridmanager.state.paths import PathMap
from gridmanager.state.relocation import relocate

A, B, C = "a" * 12, "b" * 12, "c" * 12
MOVED = PathMap({"/home/me": "/Users/me", "/home/me/state": "/var/state"})


@pytest.mark.parametrize(
    ("run", "serial", "known"),
    [
        (A, 10, True),
        (A, 19, True),
        (B, 25, True),
        (C, 9, True),
        (A, 20, False),
        (B, 26, False),
        (C, 22, False),
    ],
)
def test_a_mark_must_be_in_the_history(run, serial, known):
    assert Mark(run, serial, 0).leads_to(Mark(B, 25, 0), [(A, 10), (B, 20)]) is known


def test_only_whole_paths_of_this_computer_are_rewritten():
    text = "/home/me,/home/me/state/x file:///home/me/a a=/home/me/b"
    assert MOVED(text) == "/Users/me,/var/state/x file:///Users/me/a a=/Users/me/b"
    for same in ("/home/meg/a", "north:/home/me/a", "https://host/home/me/a", "/old/home/me"):
        assert MOVED(same) == same


async def test_a_move_leaves_what_is_read_at_a_site(tmp_path):
    home = Home.at(tmp_path)
    site = '[sites.north] # ours\nhost = "north"\nworkdir = "/home/me/w"\nssh_config = "{}/.ssh/c"\n'
    home.config.write_text(site.format("/home/me"))
    (records := tmp_path / "credentials").mkdir()
    (records / "old.json").write_text(json.dumps({"file": "/home/me/proxy"}))
    with closing(Database(home.database)) as database:
        shared = {
            "Cmd": "/home/me/fit",
            "Iwd": "/home/me",
            "Arguments": "/home/me/a",
            "UserLog": "/home/me/log",
        }
        Queue(database).add(1, "a", shared, [{}, {"Cmd": "/home/me/there", "TransferExecutable": False}])
        relocate(home, database, MOVED)
        queue = Queue(database)
        jobs = [queue.get(JobId(1, proc)) for proc in range(2)]
        assert [job.text("Cmd") for job in jobs] == ["/Users/me/fit", "/home/me/there"]
        assert (jobs[0].text("Iwd"), jobs[0].text("Arguments")) == ("/Users/me", "/home/me/a")
        assert [queue.first_in_line(queue.store.autoclusters.of(job)) for job in jobs] == jobs
        assert {row.log for row in queue.store.events_after(0, 9)} == {'"/Users/me/log"'}
    assert home.config.read_text() == site.format("/Users/me")
    assert [path.name for path in records.iterdir()] == [CredentialFile("/Users/me/proxy").record_path.name]


async def test_a_frozen_file_is_whole_while_commits_go_on(tmp_path):
    with closing(Database(path := tmp_path / "queue")) as database:
        queue = Queue(database)
        queue.add(1, "a", {}, [{}])
        with database.frozen() as descriptor:
            for id in range(2, 8):  # enough for SQLite to checkpoint, if it might
                queue.add(id, str(id), {"Large": "x" * 1_000_000}, [{}])
            copy_from(descriptor, copy := tmp_path / "copy")
        (tmp_path / "copy-wal").write_bytes((tmp_path / "queue-wal").read_bytes())
        assert highest_serial(copy) == queue.timeline.head.serial
        (tmp_path / "copy-wal").unlink()
    assert (verify_file(copy, 1), verify_file(path, 7)) == (None, None)
    assert verify_file(copy, 7)
    with closing(sqlite3.connect(copy)) as copied:
        assert copied.execute("SELECT id FROM clusters").fetchall() == [(1,)]


@pytest.fixture
async def doubted():
    """A job that was on its way to a site when the backup was made."""
    queue = Queue(Database(None))
    queue.add(7, "a", {"QDate": 1_800_000_000, "PeriodicRelease": True}, [{}])
    job = queue.apply(queue.get(JobId(7, 0)), events.Assign("north", "tag"))
    return queue, queue.apply(job, events.Doubt())


@pytest.mark.parametrize("cause", list(Cause))
async def test_a_job_in_doubt_runs_again_only_when_its_user_says(doubted, cause):
    queue, job = doubted
    job = queue.apply(job, events.Gone("tag", cause=cause))
    assert (job.state, job.number("HoldReasonCode")) == (State.HELD, events.HoldCode.USER)
    job = queue.apply(job, events.Release("by its user"))
    assert (job.state, job.flag("InDoubt")) == (State.IDLE, False)


async def test_a_held_job_in_doubt_still_says_why_it_was_held():
    queue = Queue(Database(None))
    queue.add(7, "a", {"QDate": 1_800_000_000}, [{}])
    job = queue.apply(queue.get(JobId(7, 0)), events.Hold("wrong input", events.HoldCode.USER))
    for _ in range(2):
        job = queue.apply(job, events.Doubt())
    assert job.text("HoldReason").endswith("release it. It was held already: wrong input")
    job = queue.apply(job, events.Release("by its user"))
    assert (job.state, job.flag("InDoubt")) == (State.IDLE, False)


async def test_an_attempt_that_is_seen_alive_ends_the_doubt(doubted):
    queue, job = doubted
    job = queue.apply(job, events.Running("tag", runs=1))
    assert queue.apply(job, events.Gone("tag", cause=Cause.EVICTED, runs=1)).state is State.IDLE


async def test_a_tag_names_its_job(doubted):
    queue, job = doubted
    assert job_of(tag := new_tag(job)) == job.id and is_tag_of(tag, job) and tag != new_tag(job)
    assert not is_tag_of(tag, job.overlaid({"QDate": 1_800_000_001}))
    queue.add(-3, "b", {}, [{}])
    assert job_of(new_tag(queue.get(JobId(-3, 0)))) == JobId(-3, 0)
