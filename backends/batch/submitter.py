"""Takes launches to the scheduler: first their inputs, then their tickets and one command for each array."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections import defaultdict
from collections.abc import Sequence

from backends.backlog.files import CHUNK, waits
from backends.batch.attempts import AttemptStage
from backends.batch.site import BatchSite
from backends.batch.tracker import Tracker
from backends.dialects.base import Refusal, Request
from backends.errors import NotSubmitted
from backends.runner.statefile import TICKET
from gahp.server import Failure
from glidein.plan import Launch
from glidein.status import Cause


class Submitter:
    def __init__(self, site: BatchSite, tracker: Tracker) -> None:
        self._site = site
        self._tracker = tracker
        self._ready: defaultdict[str, list[Launch]] = defaultdict(list)
        """Staged launches by their request. Those that arrive during a submission share the next one."""
        self._one_at_a_time = asyncio.Lock()
        self._largest: dict[str | None, int] = {}
        """For each queue that has refused an array, the size to try."""

    async def submit(self, launches: Sequence[Launch]) -> None:
        tracker = self._tracker
        launches = [launch for launch in launches if launch["tag"] not in tracker.attempts]
        for launch in launches:
            tracker.add(launch["tag"], AttemptStage.STAGING)
        failed = await self._site.stage(launches)
        for launch in launches:
            if error := failed.get(launch["tag"]):
                tracker.never_sent(launch["tag"], error.cause, str(error))
            else:
                self._ready[json.dumps([launch["request"], waits(launch)], sort_keys=True)].append(launch)
        async with self._one_at_a_time:
            while self._ready:
                request, size = next(iter(self._ready)), self._site.dialect.max_array
                waiting = self._ready.pop(request)
                size = min(size, self._largest.get(waiting[0]["request"].get("queue"), size))
                size = 1 if Request.of(waiting[0]["request"]).goes_alone else size
                size = CHUNK if waits(waiting[0]) else size
                if waiting[size:]:
                    self._ready[request] = waiting[size:]
                await self._submit_array(waiting[:size])

    async def _submit_array(self, launches: list[Launch]) -> None:
        tracker = self._tracker
        try:
            await tracker.fence()
            if wanted := [launch for launch in launches if self._is_staged(launch["tag"])]:
                await self._hand_over(wanted)
        except (NotSubmitted, Failure) as fault:  # only the fence raises Failure
            error = NotSubmitted.after(fault) if isinstance(fault, Failure) else fault
            tracker.unfence()  # the next fence remakes a purged folder, and clears away what was half written
            for launch in launches:
                tracker.never_sent(launch["tag"], error.cause, str(error))
        for launch in launches:
            self._site.forget(launch["tag"])

    def _is_staged(self, tag: str) -> bool:
        """One that was called off is open again while a repeated discard looks for it at the site."""
        return tag in self._tracker.open and self._tracker.attempts[tag].stage is AttemptStage.STAGING

    async def _hand_over(self, launches: list[Launch]) -> None:
        attempts = [self._tracker.attempts[launch["tag"]] for launch in launches]
        name = f"g{secrets.token_hex(6)}"
        for attempt in attempts:
            attempt.stage, attempt.submission = AttemptStage.SUBMITTING, name
        verdict = (Cause.UNSENT, "")
        try:
            output = await self._site.submit(name, launches)
            ids = self._site.dialect.parse_submit(output, len(launches))
            if not ids and await self._adapt(name, launches, self._site.dialect.refusal(output)):
                verdict = (Cause.MISSHAPEN, "")
        except Failure as failure:
            ids, verdict = None, (Cause.UNSENT, str(failure))
        for number, attempt in enumerate(attempts):
            if ids:
                self._tracker.placed(attempt, ids[number], TICKET)
            else:
                self._tracker.doubt(attempt, verdict)

    async def _adapt(self, name: str, launches: list[Launch], refusal: Refusal) -> bool:
        """Learn from a refusal. Returns whether the same jobs would now be submitted in another way."""
        if refusal is Refusal.ARRAY and len(launches) > 1:
            self._largest[launches[0]["request"].get("queue")] = len(launches) // 2
            return True
        return refusal in (Refusal.INVALID, Refusal.UNKNOWN) and await self._site.reword(name, launches[0])
