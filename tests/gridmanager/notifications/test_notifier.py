"""How news is grouped and paced, with a clock that the test sets. A program stands in for sendmail."""

import asyncio
import email
import email.policy

import pytest

from gridmanager.config.notify import NotifyConfig
from gridmanager.home import Home
from gridmanager.jobs import events as e
from gridmanager.jobs.job import JobId
from gridmanager.jobs.notification import When, addresses
from gridmanager.manager import Manager
from gridmanager.notifications import channels
from gridmanager.notifications.message import trial
from gridmanager.notifications.notifier import Notifier
from gridmanager.notifications.outbox import COMMAND
from gridmanager.queue.database import Database


class World:
    def __init__(self, folder):
        self._folder, self.now = folder, 1e9
        (folder / "config.toml").write_text(f'[notify]\nsendmail = ["sh", "-c", "cat >{folder}/$2"]\n')
        self.manager = Manager(Home.at(folder), Database(None))
        self.queue = self.manager.queue
        self.queue.clock = lambda: self.now
        self.restart()

    def restart(self):
        self.queue.commit()
        self.queue.recorders.clear()
        self.notifier = Notifier(self.manager)

    def add(self, when, count=1, **more):
        ad = {
            "Cmd": "/bin/fit",
            "GridSite": "nowhere",
            "JobNotification": int(when),
            "NotifyUser": "me@x.org",
        }
        self.queue.add(id := self.queue.reserve(), str(id), ad | more, [{}] * count)
        return id

    def apply(self, id, proc, *events):
        job = self.queue.get(JobId(id, proc))
        for event in events:
            job = self.queue.apply(job, event)

    def end(self, id, proc=0, code=0):
        tag = f"{id}.{proc}"
        ended = e.Finished(tag, runs=1, result={"exit_code": code})
        self.apply(id, proc, e.Assign("(test)", tag), ended, e.Collected(tag))

    async def mail(self, seconds=30):
        """The subject of what is sent when so much more time has passed."""
        self.now += seconds
        await asyncio.gather(*self.notifier.attend())
        if not (path := self._folder / "me@x.org").exists():
            return None
        self.last = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
        path.unlink()
        return self.last["Subject"].removeprefix("[grid] ")


@pytest.fixture
async def world(tmp_path):
    yield (world := World(tmp_path))
    await world.manager.stop()


async def test_thousands_of_jobs_make_one_mail_for_the_first_failure_and_one_for_the_end(world):
    id, subjects = world.add(When.ERROR, 2000), []
    for proc in range(2000):
        world.end(id, proc, code=proc % 2)
        if proc % 200 == 199:
            subjects.append(await world.mail(3600))
            world.restart()
    assert list(filter(None, subjects)) == [
        "Batch 1 (fit) has failed jobs: 100 done, 100 failed, 1,800 idle",
        "Batch 1 (fit) has finished: 1,000 done, 1,000 failed",
    ]
    assert "1,000 failed (1.1, 1.3, 1.5, 1.7, 1.9, ...): exit code 1" in world.last.get_content()
    assert await world.mail(3600) is None and not world.notifier.outbox.notices


async def test_a_stream_of_small_batches_is_told_ever_more_seldom_and_none_is_left_out(world):
    told = []
    for _ in range(360):
        world.end(world.add(When.COMPLETE))
        told.append(await world.mail(10))
    told = list(filter(None, [*told, await world.mail(3600)]))
    assert len(told) <= 8
    assert sum(1 + int(one.partition(", and ")[2].removesuffix(" more") or 0) for one in told) == 360
    world.now += 3 * 3600
    world.end(world.add(When.COMPLETE))
    assert (await world.mail(29), await world.mail(1)) == (None, "Batch 361 (fit) has finished: 1 done")


async def test_what_each_choice_hears_of(world):
    for when in (When.NEVER, When.ERROR):
        world.end(world.add(when))
    world.end(world.add(When.COMPLETE, NotifyUser="a@x.org\nBcc: me@x.org"))
    world.apply(world.add(When.COMPLETE), 0, e.Remove("no"))
    world.apply(world.add(When.ALWAYS), 0, e.Hold("mine"))
    world.apply(world.add(When.ALWAYS), 0, e.Hold("passing", e.HoldCode.INPUT), e.Release("mended"))
    assert await world.mail(3600) is None
    id = world.add(When.COMPLETE, 2)
    world.end(id)
    assert await world.mail(3600) is None
    world.apply(id, 1, e.Hold("no input", e.HoldCode.INPUT))
    assert await world.mail(3600) == f"Batch {id} (fit) has held jobs: 1 done, 1 held"
    dag = world.add(When.NEVER, JobBatchName="dag")
    for expected in (f"Batch {dag} (dag) has started: 1 idle", None):
        world.end(world.add(When.START, DAGManJobId=dag))
        assert await world.mail(3600) == expected


async def test_after_a_long_outage_only_old_news_is_given_up(world, tmp_path):
    (obstacle := tmp_path / "me@x.org").mkdir()

    async def fail_for(hours):
        for _ in range(hours):
            world.now += 3600
            await asyncio.gather(*world.notifier.attend())

    world.end(world.add(When.COMPLETE))
    await fail_for(70)
    world.end(world.add(When.COMPLETE))
    await fail_for(6)
    obstacle.rmdir()
    assert await world.mail(3600) == "Batch 2 (fit) has finished: 1 done"


@pytest.mark.parametrize(
    ("command", "trouble"),
    [
        (["sh", "-c", "echo no >&2; exit 3"], "ended with 3: no"),
        (["/no/such"], "cannot run"),
        (["sleep", "999"], "did not end"),
    ],
)
async def test_a_command_that_fails_says_how(command, trouble, monkeypatch):
    if "sleep" in command:
        monkeypatch.setattr(channels, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(channels.Undelivered, match=trouble):
        await channels.deliver(NotifyConfig.read({"command": command}), COMMAND, trial())


@pytest.mark.parametrize(
    "text", ["-oQ/tmp", "|tee", "/etc/passwd", "Me <me@x.org>", "me@x.org.", "a@b@c", "é@x.org"]
)
def test_only_plain_addresses_pass(text):
    with pytest.raises(ValueError, match="plain address"):
        addresses(text)


async def test_a_scripts_mail_is_left_to_its_scheduler_if_we_cannot_send_any(world, monkeypatch):
    monkeypatch.setattr(NotifyConfig, "can_mail", False)
    world.end(world.add(When.COMPLETE, GridScript='{"system": "slurm"}'))
    assert (await world.mail(), world.notifier.troubles()) == (None, [])
