"""Submits that are under way. Each has a cluster id, because `$(Cluster)` is expanded by the client.

They live in memory, and one that the manager forgets has left no trace. Only one that has files is noted
on disk, so that after a restart it can go on, or else time out and take its files with it.
"""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from glidein.durable import write_whole
from gridmanager.config import Config
from gridmanager.errors import UserError
from gridmanager.intake.callers import Caller
from gridmanager.intake.submission import Ads, Receipt, Submissions
from gridmanager.queue.queue import Queue
from gridmanager.sandbox.spools import Spools
from gridmanager.tasks import Tasks

USUAL_SECONDS = 3600
LONGEST_SECONDS = 7 * 86400
MOST_OPEN = 1000
"""For each remote user."""


class Ended(UserError):
    def __init__(self) -> None:
        super().__init__("the transaction has ended, and nothing was queued")


@dataclass(eq=False)
class OpenTransaction:
    user: str | None
    key: str
    cluster: int
    site: str | None
    timeout: float
    noted: bool = False
    timer: asyncio.TimerHandle | None = None
    ending: asyncio.Lock = field(default_factory=asyncio.Lock)


class Transactions:
    def __init__(
        self,
        queue: Queue,
        submissions: Submissions,
        spools: Spools,
        notes: Path,
        config: Callable[[], Config],
        tasks: Tasks,
    ) -> None:
        self._queue = queue
        self._submissions = submissions
        self._spools = spools
        self._notes = notes
        self._config = config
        self._tasks = tasks
        self._open: defaultdict[str | None, dict[str, OpenTransaction]] = defaultdict(dict)
        for note in sorted(self._notes.glob("*.json")):
            self._take_up(note)

    def begin(self, caller: Caller, key: str, site: str | None, timeout: float | None) -> OpenTransaction:
        theirs = self._open[caller.remote_user]
        if timeout is not None and not 0 < timeout <= LONGEST_SECONDS:
            raise UserError(f"the timeout must be above 0 and at most {LONGEST_SECONDS:,} seconds")
        if key not in theirs:
            self._submissions.admission(caller, site)
            if caller.remote and len(theirs) >= MOST_OPEN:
                raise UserError(f"you have {MOST_OPEN:,} open transactions; commit or roll back some")
            cluster = self._queue.reserve()
            theirs[key] = OpenTransaction(caller.remote_user, key, cluster, site, USUAL_SECONDS)
        theirs[key].timeout = timeout or theirs[key].timeout
        return self.use(caller, key)

    def find(self, caller: Caller, key: str) -> OpenTransaction | None:
        return self._open[caller.remote_user].get(key)

    def use(self, caller: Caller, key: str) -> OpenTransaction:
        if (transaction := self.find(caller, key)) is None:
            raise Ended
        self._prolong(transaction)
        return transaction

    def has(self, user: str, cluster: int) -> bool:
        return any(transaction.cluster == cluster for transaction in self._open[user].values())

    def note(self, transaction: OpenTransaction) -> None:
        """Call it before the first file is written."""
        if transaction.noted:
            return
        self._notes.mkdir(exist_ok=True)
        note = {name: getattr(transaction, name) for name in ("user", "key", "cluster", "site", "timeout")}
        write_whole(self._note_of(transaction), json.dumps(note).encode())
        transaction.noted = True

    async def commit(self, caller: Caller, key: str, ads: Ads) -> Receipt:
        """If the jobs are refused, the transaction stays open, and can be mended or rolled back."""
        submissions = self._submissions
        if transaction := self.find(caller, key):
            async with transaction.ending:
                if self._is_open(transaction):
                    self._prolong(transaction)
                    receipt = await submissions.submit(
                        ads, key, caller, site=transaction.site, cluster=transaction.cluster
                    )
                    await self._close(transaction, keep_files=receipt.cluster == transaction.cluster)
                    return receipt
        if done := await submissions.repeat(ads, key, caller):
            return done
        raise Ended

    async def roll_back(self, transaction: OpenTransaction) -> None:
        async with transaction.ending:
            if self._is_open(transaction):
                await self._close(transaction, keep_files=self._was_queued(transaction))
                if not self._was_queued(transaction):
                    self._queue.unreserve(transaction.cluster)

    async def _close(self, transaction: OpenTransaction, keep_files: bool) -> None:
        del self._open[transaction.user][transaction.key]
        if transaction.timer:
            transaction.timer.cancel()
        if not keep_files:
            async with self._spools.locks[transaction.user]:
                await self._spools.discard(transaction.user, transaction.cluster)
        if transaction.noted:
            self._note_of(transaction).unlink(missing_ok=True)

    def _take_up(self, note: Path) -> None:
        transaction = OpenTransaction(**json.loads(note.read_text()), noted=True)
        if self._was_queued(transaction):
            note.unlink()
            return
        while self._queue.reserve() < transaction.cluster:
            pass  # no other cluster may be given its id
        self._open[transaction.user][transaction.key] = transaction
        self._prolong(transaction)

    def _prolong(self, transaction: OpenTransaction) -> None:
        if transaction.timer:
            transaction.timer.cancel()
        transaction.timer = asyncio.get_running_loop().call_later(
            transaction.timeout, lambda: self._tasks.start(self.roll_back(transaction))
        )

    def _is_open(self, transaction: OpenTransaction) -> bool:
        return self._open[transaction.user].get(transaction.key) is transaction

    def _was_queued(self, transaction: OpenTransaction) -> bool:
        caller = Caller.named(transaction.user, self._config())
        done = self._submissions.find(transaction.key, caller)
        return done is not None and done.cluster == transaction.cluster

    def _note_of(self, transaction: OpenTransaction) -> Path:
        return self._notes / f"{transaction.cluster}.json"
