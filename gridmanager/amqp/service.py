"""Follows the event table, and moves a stored cursor past the events that the broker has confirmed."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from aiohttp import web

from glidein.backoff import backoff
from gridmanager.amqp.link import Link, in_thread
from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json
from gridmanager.config.amqp import AmqpConfig
from gridmanager.jobs.job import is_users
from gridmanager.manager import Manager
from gridmanager.queue.store import PUBLISHED, told
from gridmanager.tasks import pause

log = logging.getLogger(__name__)

PAGE = 500
"""The most events in memory, and so the most that a crash repeats."""
GATHER_SECONDS = 0.05
LATE_SECONDS = 30
RETRY_SECONDS = (0.5, 30)


def install(app: web.Application) -> None:
    manager = app[MANAGER]
    publisher = Publisher(manager)
    publisher.configure()
    manager.reconfigured.append(publisher.configure)
    manager.notes.append(publisher.notes)


class Publisher:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._queue = manager.queue
        self._config: AmqpConfig | None = None
        self._task: asyncio.Task[None] | None = None
        self._confirmed: set[str] = set()
        """The ids of those beyond the cursor that need not be sent again."""
        self._trouble, self._failures = "", 0
        self._wake = asyncio.Event()
        self._queue.listeners.append(lambda changes: self._wake.set())

    def configure(self) -> None:
        """Publishing begins with the next event, and a new broker goes on where the old one left off."""
        queue, config = self._queue, self._manager.config.amqp
        if config and queue.recall(PUBLISHED) is None:
            queue.remember(PUBLISHED, queue.store.last_event())
        elif not config and queue.recall(PUBLISHED) is not None:
            if waiting := self._waiting(1):
                log.warning("[amqp] is gone, so the events from %d on are not published", waiting[0].id)
            queue.remember(PUBLISHED, None)
        if config != self._config:
            if self._task:
                self._task.cancel()
            self._config, self._trouble, self._failures = config, "", 0
            self._task = self._manager.tasks.start(self._run(config)) if config else None

    def notes(self) -> list[str]:
        if not self._config:
            return []
        found = [f"cannot publish events to {self._config.url}: {self._trouble}"] if self._trouble else []
        for row in self._waiting(1):
            if (recorded := row.time + row.delay) < self._queue.clock() - LATE_SECONDS:
                since = time.strftime("%Y-%m-%d %H:%M", time.localtime(recorded))
                found.append(
                    f"{self._config.url} has not confirmed the events since {since}; "
                    "they stay in the history until it does"
                )
        return found

    def _waiting(self, most: int) -> list[Any]:
        return list(self._queue.store.events_after(self._queue.recall(PUBLISHED), most))

    async def _run(self, config: AmqpConfig) -> None:
        while True:
            link = Link(config)
            try:
                await in_thread(link.open())
                await self._follow(link)
            except Exception as error:
                trouble = config.url.hide(str(error) or type(error).__name__)[:300]
                if trouble != self._trouble:
                    log.warning("cannot publish events to %s: %s", config.url, trouble)
                self._trouble = trouble
            finally:
                link.close()
            await asyncio.sleep(backoff(self._failures, *RETRY_SECONDS))
            self._failures += 1

    async def _follow(self, link: Link) -> None:
        while True:
            rows = self._waiting(PAGE)
            events = (message(self._queue.id, row) for row in rows if is_users(row.cluster))
            for together in rounds(event for event in events if event["id"] not in self._confirmed):
                sent = (in_thread(link.publish(event)) for event in together)
                errors = await asyncio.gather(*sent, return_exceptions=True)
                self._confirmed |= {e["id"] for e, error in zip(together, errors, strict=True) if not error}
                self._failures = 0 if None in errors else self._failures
                if error := next(filter(None, errors), None):
                    raise error
            self._trouble, self._failures = "", 0
            if rows:
                self._queue.remember(PUBLISHED, rows[-1].id)
                self._confirmed.clear()
            else:
                await pause(self._wake, None)
            await asyncio.sleep(GATHER_SECONDS if len(rows) < PAGE else 0)


def message(queue: str, row: Any) -> Json:
    """A restored queue uses its events' numbers again, so the id is a hash of all that the message says."""
    event = told(row) | {"queue": queue, "sequence": row.id}
    return event | {"id": hashlib.sha256(json.dumps(event, sort_keys=True).encode()).hexdigest()[:32]}


def rounds(events: Iterable[Json]) -> list[list[Json]]:
    """Groups to send one after another. A broker may refuse one message and take the next, so no group has
    two events of a job. The first has the submits, each of which stands for many jobs."""
    seen, groups = Counter[str](), defaultdict(list)
    for event in events:
        seen[event["job"]] += 1
        groups[0 if event["kind"] == "submitted" else seen[event["job"]]].append(event)
    return [groups[number] for number in sorted(groups)]
