"""The exactly-once logic, against a fake gateway that can be made to lose, delay and refuse requests."""

import asyncio
import collections
import itertools

import pytest

from backends.gateways import follower
from backends.gateways.base import Envelope, Gateway, GatewayContext, RemotePhase, RemoteStatus
from backends.gateways.follower import Follower
from gahp.messages import Code
from gahp.server import Failure
from glidein.status import Cause

DOWN = Failure("no route", Code.UNREACHABLE)
DONE = b"done,runs=1,exit=3,sizes=0:0:0:0,pack=0\n\0"


class Fake(Gateway):
    """It cannot search by tag. A committed job starts at once."""

    def __init__(self, folder):
        super().__init__(GatewayContext("", {"grace": 1e6, "poll": 0.001}, None, folder))
        self.jobs, self.records, self.starts = {}, {}, collections.Counter()
        self.hidden, self.failing, self.losing_reply = set(), set(), set()
        self.calls = collections.Counter()
        self._ids = itertools.count(1)

    def _enter(self, step):
        self.calls[step] += 1
        if step in self.failing:
            raise DOWN

    def _leave(self, step):
        if step in self.losing_reply:
            self.losing_reply.remove(step)
            raise DOWN

    async def prepare(self, envelope):
        self._enter("prepare")
        self.jobs[id := str(next(self._ids))] = RemoteStatus(RemotePhase.PREPARED)
        self._leave("prepare")
        return id

    async def commit(self, job):
        self._enter("commit")
        if self.jobs.get(job.id) == RemoteStatus(RemotePhase.PREPARED):
            self.jobs[job.id] = RemoteStatus(RemotePhase.RUNNING)
            self.starts[job.tag] += 1
        self._leave("commit")

    async def query(self, jobs):
        self._enter("query")
        return {job.tag: self.jobs[job.id] for job in jobs if job.id in self.jobs.keys() - self.hidden}

    async def download(self, job, name, target):
        self._enter("download")
        return job.id in self.records and bool(target.write_bytes(self.records[job.id]))

    async def cancel(self, jobs, gently):
        self._enter("cancel")
        for job in jobs:
            if job.id in self.jobs and self.jobs[job.id].phase is not RemotePhase.ENDED:
                del self.jobs[job.id]

    async def discard(self, jobs):
        for job in jobs:
            self.jobs.pop(job.id, None)

    describe = peek = None


class Helper:
    def __init__(self, gateway, **inherited):
        async def fine():
            pass

        self.gateway, self.follower, self.heard = gateway, Follower(gateway, fine), {}
        for tag, id in inherited.items():
            self.follower.inherit({"tag": tag, "batch_id": id})
        self.task = asyncio.create_task(self.follower.run())

    async def submit(self, tag):
        async def pack(attempt):
            return Envelope(tag, attempt.folder, {}, {}, 0)

        self.follower.submit(tag, pack)
        return await self.hear(tag, "queued", "gone")

    async def start(self, tag):
        id = (await self.submit(tag))["batch_id"]
        self.follower.commit([tag])
        await self.hear(tag, "running")
        return id

    async def hear(self, tag, *states):
        while self.heard.get(tag, {}).get("state") not in states:
            await self.follower.changed.wait()
            self.heard |= {update["tag"]: update for update in self.follower.take_updates()}
        return self.heard[tag]

    async def let_it_try(self, step):
        enough = self.gateway.calls[step] + 5
        while self.gateway.calls[step] < enough:
            await asyncio.sleep(0.001)
        self.heard |= {update["tag"]: update for update in self.follower.take_updates()}


@pytest.fixture
async def gateway(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "SHORTEST_PAUSE", 0.001)
    return Fake(tmp_path)


async def test_nothing_starts_until_the_manager_has_its_id(gateway):
    old = Helper(gateway)
    await old.start("other")
    await old.submit("a")
    await old.let_it_try("query")
    assert gateway.starts == {"other": 1}

    new = Helper(gateway, a=None)
    assert (await new.hear("a", "gone"))["cause"] is Cause.UNSENT
    await new.follower.discard(["a"])  # it finds the stray by the old helper's notes
    assert list(gateway.jobs) == ["1"]
    assert not (gateway.place.folder / "a").exists()


async def test_a_new_helper_commits_what_was_recorded_and_a_late_commit_is_harmless(gateway):
    old = Helper(gateway)
    id = (await old.submit("a"))["batch_id"]
    new = Helper(gateway, a=id)
    await new.hear("a", "running")
    new.follower.cancel(["a"], gently=False)
    assert (await new.hear("a", "gone"))["cause"] is Cause.REVOKED
    old.follower.commit(["a"])
    await old.let_it_try("query")
    assert (gateway.starts, gateway.calls["commit"]) == ({"a": 1}, 2)


async def test_lost_requests_and_replies(gateway):
    helper, gateway.losing_reply = Helper(gateway), {"prepare", "commit"}
    assert (await helper.submit("a"))["cause"] is Cause.UNSENT
    await helper.start("b")

    gateway.failing = {"commit"}
    await helper.submit("c")
    helper.follower.commit(["c"])
    await helper.let_it_try("commit")
    assert helper.follower.trouble is DOWN
    gateway.failing = set()
    await helper.hear("c", "running")
    assert (gateway.starts, gateway.calls["prepare"]) == ({"b": 1, "c": 1}, 3)


async def test_neither_an_outage_nor_a_short_absence_changes_a_job(gateway):
    helper = Helper(gateway)
    id = await helper.start("a")
    gateway.hidden = {id}
    await helper.let_it_try("query")
    gateway.failing = {"query"}
    await helper.let_it_try("query")
    assert helper.follower.trouble is DOWN

    gateway.jobs[id], gateway.records[id] = RemoteStatus(RemotePhase.ENDED, usage={"memory_mb": 7}), DONE
    gateway.hidden, gateway.failing = set(), {"download"}
    await helper.let_it_try("download")
    assert helper.heard["a"]["state"] == "running"
    gateway.failing = set()
    assert (await helper.hear("a", "finished"))["result"] == {"exit_code": 3, "memory_mb": 7}
    assert gateway.calls["cancel"] == 0


async def test_a_job_that_stays_absent_is_stopped_before_it_is_given_up(gateway):
    gateway.place.settings["grace"] = 0.001
    helper = Helper(gateway)
    gateway.hidden, gateway.failing = {await helper.start("a")}, {"cancel"}
    await helper.let_it_try("cancel")
    assert helper.heard["a"]["state"] == "running"
    gateway.failing = set()
    assert (await helper.hear("a", "gone"))["cause"] is Cause.LOST
    assert not gateway.jobs


async def test_an_end_with_no_record_is_no_result(gateway):
    helper = Helper(gateway)
    gateway.jobs[await helper.start("a")] = RemoteStatus(RemotePhase.ENDED, "Finished")
    assert (await helper.hear("a", "gone", "finished")).get("cause") is Cause.LOST


async def test_why_a_job_was_blocked_outlasts_the_helper_that_cancelled_it(gateway):
    old, gateway.failing = Helper(gateway), {"cancel"}
    id = await old.start("a")
    gateway.jobs[id] = RemoteStatus(RemotePhase.BLOCKED, "too big", cause=Cause.MEMORY_LIMIT)
    await old.let_it_try("cancel")
    assert old.heard["a"]["state"] == "running"
    old.task.cancel()
    gateway.jobs, gateway.failing = {}, set()
    update = await Helper(gateway, a=id).hear("a", "gone")
    assert (update["cause"], update["detail"]) == (Cause.MEMORY_LIMIT, "too big")


async def test_a_gentle_stop_spares_only_what_has_started(gateway):
    helper = Helper(gateway)
    _, gateway.jobs["9"] = await helper.start("running"), RemoteStatus(RemotePhase.QUEUED)
    helper.follower.inherit({"tag": "waiting", "batch_id": "9"})
    await helper.submit("unconfirmed")
    del helper.heard["running"]
    helper.follower.cancel(["running", "waiting", "unconfirmed"], gently=True)
    helper.follower.commit(["unconfirmed"])
    for tag in ("waiting", "unconfirmed"):
        assert (await helper.hear(tag, "gone"))["cause"] is Cause.REVOKED
    assert (await helper.hear("running", "running"))["runs"] == 1
    await helper.follower.discard(["waiting", "unconfirmed"])
    assert (list(gateway.jobs), gateway.starts) == (["1"], {"running": 1})
