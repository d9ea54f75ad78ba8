"""The store at home: the real collector against submits, retries and restarts, on the virtual clock."""

import asyncio
import contextlib
import random
from pathlib import Path

import pytest

from gahp.store import Store
from gridmanager.config.store import StoreConfig
from gridmanager.errors import UserError
from gridmanager.jobs import events
from gridmanager.jobs.job import FINISHED, LIVE, SNAPSHOT, JobId
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import Selection
from gridmanager.sandbox.snapshots import Snapshots
from gridmanager.sandbox.store import StoreCollector
from tests.simulation.loop import VirtualLoop, alive
from tests.simulation.promise import Violation


class Home:
    def __init__(self, folder, seed):
        folder.mkdir()
        self.folder, self.dice = folder, random.Random(seed)
        self.database, self.loop = Database(None), VirtualLoop()
        self.loop.thread_seconds = lambda: self.dice.random() ** 2
        self.manager = self.loop.process()
        self.jobs = []
        self.refusals = 0

    def run(self):
        life = self.loop.process().start(self._live())
        self.loop.run(life, 10_000)
        if self.loop.errors:
            raise self.loop.errors[0]
        life.result()
        return self

    async def _live(self):
        self.restart()
        for _ in range(120):
            if self.dice.random() < 0.03:
                self.restart()
            action = self.dice.choice(
                [self.submit, self.end, self.end, self.retry, self.collect, self.collect]
            )
            self.manager.start(self._try(action))
            await asyncio.sleep(self.dice.random() * 0.6)
            self.judge()
        await asyncio.sleep(60)
        self.judge()
        await self.manager.start(self._empty())

    def restart(self):
        self.manager.kill()
        self.manager, self.store = self.loop.process(), Store(self.folder / "store")
        self.queue = Queue(self.database, self.loop.time)
        self.snapshots = Snapshots(self.store, self.queue, StoreConfig)

    def judge(self):
        for job in (job for job in map(self.queue.get, self.jobs) if job.state in LIVE):
            try:
                for tree in self.store.root(f"snapshots/{job.text(SNAPSHOT)}").values():
                    assert Path(self.store.path(tree)).read_bytes()
                    assert Path(self.store.path(self.store.tree(tree)[0].content)).read_bytes()
            except OSError:
                raise Violation(f"the snapshot of the live job {job.id} was freed") from None

    async def submit(self):
        """As `Submissions` does."""
        (source := self.folder / "input").write_text(str(self.dice.randrange(4)))
        shared = {"Cmd": "/bin/true", "TransferExecutable": False, "Iwd": "/", "TransferInput": str(source)}
        with self.snapshots.collector.paused():
            shared |= await self.snapshots.take([str(source)])
            await asyncio.sleep(self.dice.random())
            self.queue.add(number := len(self.jobs) + 1, f"token {number}", shared, [{}])
            self.jobs.append(JobId(number, 0))

    async def end(self):
        for id in self.jobs:
            if self.dice.random() < 0.6:
                self._apply(id, events.Remove("by the user"))

    async def retry(self):
        """As the API does, for the job that ended last."""

        async def pages():
            yield chosen

        chosen = [job async for page in Selection().pages(self.queue, FINISHED) for job in page]
        chosen = sorted(chosen, key=lambda job: job.id)[-1:]
        try:
            async with self.snapshots.renewing(pages(), only_new=self.dice.random() < 0.8) as snapshot:
                for job in chosen:
                    self._apply(job.id, events.Retry("by the user", snapshot(job)))
        except UserError:  # it was freed in good time
            self.refusals += 1

    async def collect(self):
        await self.snapshots.collector.collect(self.dice.choice([-1, -1, 200]))

    def _apply(self, id, event):
        self.queue.apply(self.queue.get(id), event)
        self.queue.commit()

    async def _try(self, action):
        try:
            await action()
        except Exception as error:
            if alive():
                self.loop.errors.append(error)

    async def _empty(self):
        for id in self.jobs:
            self._apply(id, events.Remove("by the user"))
        assert await self.snapshots.collector.collect(-1)
        assert not self.store.roots() and not self.store.size()


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    for name in ("sync_all", "sync_folders"):
        monkeypatch.setattr(f"gahp.store.{name}", lambda paths: None)


def play(folder, seeds=12):
    return [Home(folder / str(seed), seed).run() for seed in range(seeds)]


def test_a_live_job_keeps_its_snapshot_and_nothing_else_stays(tmp_path):
    assert any(home.refusals for home in play(tmp_path))


@pytest.mark.parametrize(
    ("owner", "name", "instead"),
    [
        (StoreCollector, "paused", lambda self: contextlib.nullcontext()),
        (StoreCollector, "_named", lambda self: asyncio.sleep(0, set())),
        (Store, "renew", lambda self, name: None),
    ],
)
def test_without_a_safeguard_the_judge_objects(tmp_path, monkeypatch, owner, name, instead):
    monkeypatch.setattr(owner, name, instead)
    with pytest.raises(Violation, match="was freed"):
        play(tmp_path, 60)
