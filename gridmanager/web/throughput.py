"""Work done over time, summed from the event table. Each event is read once for each span that is shown."""

from __future__ import annotations

import asyncio
import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json
from gridmanager.errors import UserError
from gridmanager.jobs import runs
from gridmanager.jobs.job import is_users
from gridmanager.jobs.placename import PlaceName, is_inner
from gridmanager.jobs.runs import Outcome, Run
from gridmanager.queue.queue import Queue

STEPS = {600: 10, 3600: 60, 6 * 3600: 300, 86400: 1200, 7 * 86400: 7200}
"""The spans that can be shown, and the length of a step in each, in seconds."""

_EVENTS_AT_ONCE = 2000
_EXITS = (Outcome.COMPLETED, Outcome.FAILED, Outcome.RETRIED)


class Series:
    """What happened at each site in each step of one span that ends now."""

    def __init__(self, queue: Queue, span: int) -> None:
        self._queue, self._span, self._step = queue, span, STEPS[span]
        self._steps: defaultdict[int, defaultdict[str, Counter[str]]] = defaultdict(
            lambda: defaultdict(Counter)
        )
        self._last = 0

    async def report(self) -> dict[str, Any]:
        start = self._start()
        self._last = max(self._last, self._last_event_before(start))
        while rows := self._queue.store.events_after(self._last, _EVENTS_AT_ONCE):
            self._last = rows[-1].id
            for row in rows:
                if is_users(row.cluster) and row.kind in runs.ENDINGS:
                    self._count(runs.ended_by(row.kind, json.loads(row.data), row.time), start)
            if len(rows) < _EVENTS_AT_ONCE:
                break
            await asyncio.sleep(0)
        return self._summary()

    def _start(self) -> int:
        return (int(self._queue.clock()) // self._step + 1) * self._step - self._span

    def _last_event_before(self, time: int) -> int:
        """Times have no index, but those at which the events were recorded grow with the ids."""
        store = self._queue.store

        def recorded(id: int) -> int:
            (event,) = store.events_after(id, 1)
            return int(event.time + event.delay)

        return bisect.bisect_left(range(store.last_event()), time, key=recorded)

    def _count(self, run: Run | None, start: int) -> None:
        if run is None or run.end < start or is_inner(site := PlaceName.parse(run.place).site):
            return
        counts = self._steps[int(run.end - run.end % self._step)][site]
        counts[str(run.outcome)] += 1
        if run.outcome in _EXITS:
            counts["run_ms"] += round(1000 * run.seconds)
        # Times are whole seconds, so an event lies on average in the middle of its own.
        for time, share in self._spread(max(run.start + 0.5, start), run.end + 0.5):
            self._steps[time][site]["busy_ms"] += share

    def _spread(self, begin: float, end: float) -> Iterator[tuple[int, int]]:
        """The steps that this interval touches, and its milliseconds in each."""
        for time in range(int(begin - begin % self._step), int(end) + 1, self._step):
            yield time, round(1000 * (min(end, time + self._step) - max(begin, time)))

    def _summary(self) -> dict[str, Any]:
        start, now = self._start(), self._queue.clock()
        for time in [time for time in self._steps if time < start]:
            del self._steps[time]
        steps = {time: Counter[str]() for time in range(start, start + self._span, self._step)}
        sites = defaultdict[str, Counter[str]](Counter)
        for time in steps.keys() & self._steps.keys():
            for site, counts in self._steps[time].items():
                steps[time].update(counts)
                sites[site].update(counts)
        for (site, began, end), jobs in self._unrecorded(now).items():
            for time, share in self._spread(max(began, start), end) if end >= start else ():
                steps.get(time, Counter())["busy_ms"] += jobs * share
                sites[site]["busy_ms"] += jobs * share
        listed = [{"time": time, **counts} for time, counts in steps.items()]
        return {"step": self._step, "now": now, "steps": listed, "sites": sites}

    def _unrecorded(self, now: float) -> Counter[tuple[str, float, float]]:
        """The runs that no event has summed up yet, by site, start and end."""
        return Counter(
            (PlaceName.parse(place).site, run.start, run.end)
            for place, jobs in self._queue.placed.items()
            for job in jobs.values()
            if not job.id.is_glidein and not is_inner(place) and (run := runs.unrecorded(job, now))
        )


class Throughput:
    def __init__(self) -> None:
        self._series: dict[int, Series] = {}

    async def report(self, request: web.Request, *, span: int) -> Json:
        if span not in STEPS:
            raise UserError(f"the span must be one of {', '.join(map(str, STEPS))}")
        return await self._series.setdefault(span, Series(request.app[MANAGER].queue, span)).report()
