"""Sends the outbox: all of a recipient's news in one message, and the more seldom the more there is.

A notice leaves the outbox only after its message was taken. So a crash can repeat a message, and lose none.
"""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass

from glidein.backoff import backoff
from gridmanager.errors import StorageError
from gridmanager.manager import Manager
from gridmanager.notifications.outbox import Notice, NoticeQueue
from gridmanager.notifications.rules import NoticeRules
from gridmanager.tasks import Tasks, pause

log = logging.getLogger(__name__)

LONGEST_PAUSE = 3600
GIVE_UP_SECONDS = 3 * 86400
LOOK_SECONDS = (0.25, 10)
"""While there is anything to tell of, the queue is looked at every `gather` seconds, within these bounds."""
_AT_ONCE = 4
_TOLD_ONCE = ("started", "failed", "login", "credential")


@dataclass
class RecipientRate:
    """Of one recipient."""

    gap: float = 0
    not_before: float = 0
    sending: bool = False
    trouble: str = ""
    failing_since: float | None = None

    def rest(self, now: float, least: float) -> None:
        """The gap doubles for as long as there is something to send soon after it."""
        busy = now < self.not_before + max(self.gap, least)
        self.gap = backoff(1, max(self.gap * busy, least / 2), LONGEST_PAUSE)
        self.not_before = now + self.gap


class Notifier:
    def __init__(self, manager: Manager) -> None:
        self.tasks = Tasks()
        self.paces: dict[str, RecipientRate] = {}
        self._manager = manager
        self._queue = manager.queue
        self._wake = asyncio.Event()
        self._dormant = False
        self.outbox = NoticeQueue(manager.queue)
        self.news = NoticeRules(manager, self.outbox, self._rouse)
        manager.queue.listeners.append(lambda changes: self._rouse() if self._is_set_up() else None)

    async def run(self) -> None:
        while True:
            self.attend()
            least, most = LOOK_SECONDS
            config, watching = self._manager.config.notify, self._queue.counters.total and self._is_set_up()
            pending = any(not n.sent for theirs in self.outbox.notices.values() for n in theirs.values())
            self._dormant = not watching and not pending
            await pause(self._wake, None if self._dormant else min(max(config.gather, least), most))

    def attend(self) -> list[asyncio.Task[None]]:
        """Start the deliveries that are due."""
        if self._is_set_up() or self.outbox.notices:
            self.news.look_around()
        now, started = self._queue.clock(), list[asyncio.Task[None]]()
        self.paces = {r: p for r, p in self.paces.items() if p.sending or now < p.not_before + LONGEST_PAUSE}
        room = _AT_ONCE - sum(pace.sending for pace in self.paces.values())
        for recipient, theirs in self.outbox.notices.items():
            pace = self.paces.get(recipient) or RecipientRate()
            if pace.sending or now < pace.not_before or len(started) >= room:
                continue
            ripe = list(filter(self.news.is_ripe, theirs.values()))
            if any(now >= notice.time + self._manager.config.notify.gather for notice in ripe):
                pace.sending, self.paces[recipient] = True, pace
                started.append(self.tasks.start(self._send(recipient, ripe, pace)))
        return started

    def troubles(self) -> list[str]:
        since = self._queue.clock() - LONGEST_PAUSE
        failing = ((to, pace) for to, pace in self.paces.items() if pace.trouble and pace.not_before > since)
        return [f"cannot notify {to}: {pace.trouble}" for to, pace in failing][:3]

    def _is_set_up(self) -> bool:
        return bool(self.news.subscribers) or self._manager.config.notify.can_mail

    def _rouse(self) -> None:
        if self._dormant:
            self._dormant = False
            self._wake.set()

    async def _send(self, recipient: str, notices: list[Notice], pace: RecipientRate) -> None:
        from gridmanager.notifications.channels import Undelivered, deliver
        from gridmanager.notifications.message import compose

        config, clock = self._manager.config.notify, self._queue.clock
        least, repeats = max(config.gather, 1), {notice: notice.repeats for notice in notices}
        try:
            self._queue.commit()
            if message := await compose(self._manager, notices):
                await deliver(config, recipient, message)
        except StorageError:
            pass  # the queue has logged it
        except Undelivered as error:
            if pace.trouble != str(error):
                log.warning("cannot notify %s: %r", recipient, str(error))
            pace.trouble, pace.failing_since = str(error), pace.failing_since or clock()
            since = clock() - GIVE_UP_SECONDS
            for notice, before in repeats.items():
                if error.final or max(notice.time, pace.failing_since) < since:
                    self._settle(notice, before)
        else:
            pace.trouble, pace.failing_since, least = "", None, config.gather
            for notice, before in repeats.items():
                self._settle(notice, before)
        finally:
            pace.sending = False
            pace.rest(clock(), least)
            self._wake.set()

    def _settle(self, notice: Notice, repeats: int) -> None:
        if self.outbox.notices.get(notice.recipient, {}).get(notice.topic) is not notice:
            return
        if notice.topic.kind in _TOLD_ONCE:
            notice.sent = True
            self.outbox.save(notice)
        elif notice.repeats == repeats:  # otherwise more has happened while it was on its way
            self.outbox.drop(notice)
