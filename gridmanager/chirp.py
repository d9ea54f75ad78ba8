"""Reads the outboxes of the jobs with `want_io_proxy`, and answers their calls: see `glidein.chirp`."""

import asyncio
import base64
import contextlib
import errno
import functools
import json
import os
import time
from collections.abc import Iterable
from typing import Any

from aiohttp import web

from gahp.server import Failure
from glidein import chirp
from gridmanager.api.base import MANAGER
from gridmanager.attributes import IO_PROXY
from gridmanager.jobs.events import Updated
from gridmanager.jobs.job import ACTIVE, STOPPING, WAITING_AT_SITE, Job
from gridmanager.manager import Manager
from gridmanager.sandbox.jobfolder import JobFolder

MOST_UNSTARTED = 200  # that are asked at each place, since a start may take a while to be noticed
_LIVE = ACTIVE | STOPPING


class _Shadow:
    """Serves one attempt."""

    def __init__(self, manager: Manager, job: Job, is_inherited: bool) -> None:
        self._queue = manager.queue
        self._folder = functools.cache(lambda: JobFolder(job, manager.store))
        self._is_inherited = is_inherited  # an earlier manager may have appended what waits
        self.inbox, self.called, self._reply = "", 0.0, ("", 0, "")

    async def answer(self, job: Job, outbox: str) -> None:
        assert job.attempt
        job = self._queue.apply(job, Updated(job.attempt.tag, outbox)) if outbox else job
        match call := chirp.opened(outbox).get("call"):
            case [str(id), str(verb), list(words), str(data)] if len(id) < 32 and id != self._reply[0]:
                try:
                    reply = await self._perform(job, verb, list(map(str, words)), base64.b64decode(data))
                except (OSError, ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
                    reply = chirp.result_of(error)
                result = reply if isinstance(reply, int) else len(reply) * isinstance(reply, bytes)
                sent = b"" if isinstance(reply, int) else os.fsencode(reply)
                self._reply, self.called = (id, result, base64.b64encode(sent).decode()), time.monotonic()
        mail = {"seen": job.attempt and job.attempt.updates, **({"reply": self._reply} if call else {})}
        self.inbox, self._is_inherited = json.dumps(mail) if outbox else "", False

    async def _perform(self, job: Job, verb: str, words: list[Any], data: bytes) -> int | bytes | str:
        if verb in ("get_job_attr", "whoami"):
            found = job.text("Owner") if verb == "whoami" else job.ad.lookup(*words)
            return os.fsencode("UNDEFINED" if found is None else str(found))
        if self._is_inherited and verb == "append":
            raise OSError(errno.ETIMEDOUT, verb)
        reply = await asyncio.to_thread(lambda: self._folder().perform(verb, *words, data=data))
        if isinstance(reply, bytes) and len(reply) > chirp.LONGEST_MAIL // 2:
            raise OSError(errno.EFBIG, verb)
        return reply


def install(app: web.Application) -> None:
    manager, queue, places = app[MANAGER], app[MANAGER].queue, dict[str, dict[str, _Shadow]]()

    def follow(jobs: Iterable[Job], is_inherited: bool = False) -> None:
        for job in jobs:
            if (attempt := job.attempt) and job.state in _LIVE and job.flag(IO_PROXY):
                if attempt.site not in places:
                    manager.tasks.keep(functools.partial(serve, attempt.site))
                shadows = places.setdefault(attempt.site, {})
                shadows.setdefault(attempt.tag, _Shadow(manager, job, is_inherited))

    async def serve(site: str) -> None:
        """A place is asked often while its jobs make calls, and ever less often after that."""
        shadows, placed = places[site], queue.placed[site]
        while jobs := {tag: job for tag in shadows if (job := placed.get(tag)) and job.state in _LIVE}:
            shadows = places[site] = {tag: shadows[tag] for tag in jobs}
            late = [tag for tag, job in jobs.items() if job.state in WAITING_AT_SITE][MOST_UNSTARTED:]
            inboxes = {tag: shadows[tag].inbox for tag in jobs.keys() - late}
            await queue.durable()
            with contextlib.suppress(Failure):  # the place is away for now
                outboxes = await manager.places.exchange(site, chirp.OUTBOX, inboxes)
                for tag in outboxes.keys() & inboxes.keys():
                    if job := placed.get(tag):
                        await shadows[tag].answer(job, outboxes[tag] * (job.state in _LIVE))
            quiet = time.monotonic() - max(each.called for each in shadows.values())
            await asyncio.sleep(min(quiet / 3, 1))
        del places[site]

    follow(queue.attempts().values(), is_inherited=True)
    queue.listeners.append(lambda changes: follow(change.after for change in changes))
