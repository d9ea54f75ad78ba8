"""Sends the outbox: all of a recipient's notices in one message, with growing pauses while more come.

A notice leaves the outbox only once it is delivered. So a crash may repeat a message, but loses none.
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
from gridmanager.tasks import pause

log = logging.getLogger(__name__)

LONGEST_PAUSE = 3600
GIVE_UP_SECONDS = 3 * 86400
LOOK_SECONDS = (0.25, 10)
"""While there is anything to tell of, the queue is looked at every `gather` seconds, within these bounds."""
_AT_ONCE = 4
_TOLD_ONCE = ("started", "failed", "login", "credential")


@dataclass
class RecipientRate:
    """When one recipient may next be sent a message, and why the last one failed."""

    gap: float = 0
    not_before: float = 0
    sending: bool = False
    trouble: str = ""
    failing_since: float | None = None

    def rest(self, now: float, least: float) -> None:
        """Begin the pause after a message. It doubles while messages follow each other closely."""
        busy = now < self.not_before + max(self.gap, least)
        self.gap = backoff(1, max(self.gap * busy, least / 2), LONGEST_PAUSE)
        self.not_before = now + self.gap


class Notifier:
    def __init__(self, manager: Manager) -> None:
        self.rates: dict[str, RecipientRate] = {}
        self._manager = manager
        self._queue = manager.queue
        self._wake = asyncio.Event()
        self._dormant = False
        self.outbox = NoticeQueue(manager.queue)
        self.rules = NoticeRules(manager, self.outbox, self._wake_up)
        manager.queue.listeners.append(lambda changes: self._wake_up() if self._is_set_up() else None)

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
            self.rules.poll()
        now, started = self._queue.clock(), list[asyncio.Task[None]]()
        self.rates = {r: p for r, p in self.rates.items() if p.sending or now < p.not_before + LONGEST_PAUSE}
        room = _AT_ONCE - sum(rate.sending for rate in self.rates.values())
        for recipient, theirs in self.outbox.notices.items():
            rate = self.rates.get(recipient) or RecipientRate()
            if rate.sending or now < rate.not_before or len(started) >= room:
                continue
            ready = list(filter(self.rules.is_ready, theirs.values()))
            if any(now >= notice.time + self._manager.config.notify.gather for notice in ready):
                rate.sending, self.rates[recipient] = True, rate
                started.append(self._manager.tasks.start(self._send(recipient, ready, rate)))
        return started

    def troubles(self) -> list[str]:
        since = self._queue.clock() - LONGEST_PAUSE
        failing = ((to, rate) for to, rate in self.rates.items() if rate.trouble and rate.not_before > since)
        return [f"cannot notify {to}: {rate.trouble}" for to, rate in failing][:3]

    def _is_set_up(self) -> bool:
        return bool(self.rules.subscribers) or self._manager.config.notify.can_mail

    def _wake_up(self) -> None:
        if self._dormant:
            self._dormant = False
            self._wake.set()

    async def _send(self, recipient: str, notices: list[Notice], rate: RecipientRate) -> None:
        from gridmanager.notifications.channels import Undelivered, deliver
        from gridmanager.notifications.message import compose

        config, clock = self._manager.config.notify, self._queue.clock
        least, repeats = max(config.gather, 1), {notice: notice.repeats for notice in notices}
        try:
            self._queue.commit()
            if message := compose(self._manager, notices):
                await deliver(config, recipient, message)
        except StorageError:
            pass  # the queue has logged it
        except Undelivered as error:
            if rate.trouble != str(error):
                log.warning("cannot notify %s: %r", recipient, str(error))
            rate.trouble, rate.failing_since = str(error), rate.failing_since or clock()
            since = clock() - GIVE_UP_SECONDS
            for notice, before in repeats.items():
                if error.final or max(notice.time, rate.failing_since) < since:
                    self._settle(notice, before)
        else:
            rate.trouble, rate.failing_since, least = "", None, config.gather
            for notice, before in repeats.items():
                self._settle(notice, before)
        finally:
            rate.sending = False
            rate.rest(clock(), least)
            self._wake.set()

    def _settle(self, notice: Notice, repeats: int) -> None:
        if self.outbox.notices.get(notice.recipient, {}).get(notice.topic) is not notice:
            return
        if notice.topic.kind in _TOLD_ONCE:
            notice.sent = True
            self.outbox.save(notice)
        elif notice.repeats == repeats:  # otherwise more has happened while it was on its way
            self.outbox.drop(notice)
