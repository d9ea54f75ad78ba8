"""The jobs of one session. While anybody waits, one thread follows the manager's events for all of them."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from gridmanager.client import Client
from gridmanager.client.client import Json

from .errors import ExitTimeoutException, InvalidJobException, NoActiveSessionException
from .outcome import JobInfo, has_ended, id_of, info_of, is_stuck

_ENDINGS = ("exited", "removed", "held")
_LONGEST_SILENCE = 60
"""Seconds for which the thread may outlast the last wait."""
_IDS_IN_A_QUERY = 10_000


class SessionJobs:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._after: int = client.feed(None)["last"]
        self._live: set[str] = set()
        self._ended: OrderedDict[str, tuple[JobInfo, Json | None]] = OrderedDict()
        """In the order of their ends. A job that is stuck in the queue has its ad."""
        self._reaped: set[str] = set()
        self._changed = threading.Condition()
        self._entering = threading.Lock()
        """Keeps the events of a new job from being passed over before its id is known."""
        self._waiters = 0
        self._following = False
        self._failure: Exception | None = None
        self._closed = False

    def submit(self, jobs: Callable[[int], Iterable[Mapping[str, Any]]], site: str | None) -> Json:
        """The manager's reply, with the jobs' `ids`."""
        with self._entering:
            queued = self._client.submit(jobs, site)
            ids = [f"{queued['cluster']}.{number}" for number in range(queued["count"])]
            with self._changed:
                self._live.update(ids)
        return queued | {"ids": ids}

    def adopt(self, ids: Collection[str]) -> None:
        """Follow these jobs too, if they are another session's."""
        with self._entering:
            with self._changed:
                new = [id for id in ids if not (id in self._live or id in self._ended or id in self._reaped)]
            ads = self.ads(new)
            with self._changed:
                self._live.update(map(id_of, ads))
                self._note(ads)

    def ads(self, ids: list[str]) -> list[Json]:
        parts = (ids[start : start + _IDS_IN_A_QUERY] for start in range(0, len(ids), _IDS_IN_A_QUERY))
        return [ad for part in parts for ad in self._client.jobs(part, scope="all")]

    def unreaped(self) -> list[str]:
        with self._changed:
            return [*self._ended, *self._live]

    def reap(self, id: str | None, timeout: float) -> tuple[JobInfo, Json | None]:
        """Wait for the end of a job, or with None for that of any, and forget the job."""

        def settled() -> bool:
            return id not in self._live if id else bool(self._ended or not self._live)

        with self._changed:
            self._await(settled, timeout)
            if (chosen := id or next(iter(self._ended), "")) not in self._ended:
                raise InvalidJobException(
                    f"the job {id} has been waited for already" if id else "no job is left to wait for"
                )
            self._reaped.add(chosen)
            return self._ended.pop(chosen)

    def synchronize(self, ids: Collection[str], timeout: float, dispose: bool) -> list[Json]:
        """Wait for the ends of all. Returns the ads of the stuck jobs among those that it disposed of."""
        left = list(ids)

        def settled() -> bool:
            while left and left[-1] not in self._live:
                left.pop()
            return not left

        with self._changed:
            self._await(settled, timeout)
            if not dispose:
                return []
            self._reaped.update(ids)
            return [ad for id in ids if id in self._ended and (ad := self._ended.pop(id)[1])]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _await(self, settled: Callable[[], bool], timeout: float) -> None:
        """Wait until `settled`. It reads all events up to the deadline, so a timeout of 0 misses none."""
        deadline = time.monotonic() + timeout if timeout >= 0 else math.inf
        horizon: int | None = None
        known_failure = self._failure
        self._waiters += 1
        try:
            while not settled():
                if self._closed:
                    raise NoActiveSessionException("the session ended during the wait")
                if self._failure and self._failure is not known_failure:
                    raise self._failure
                left = deadline - time.monotonic()
                if left <= 0:
                    horizon = self._client.feed(None)["last"] if horizon is None else horizon
                    if self._after >= horizon:
                        raise ExitTimeoutException(f"still waiting after {timeout} seconds")
                if not self._following:
                    self._following = True
                    threading.Thread(target=self._follow, name="drmaa events", daemon=True).start()
                self._changed.wait(left if 0 < left < threading.TIMEOUT_MAX else None)
        finally:
            self._waiters -= 1

    def _follow(self) -> None:
        while True:
            with self._changed:
                if not self._waiters or self._closed or not self._live:
                    self._following = False
                    self._changed.notify_all()
                    return
            try:
                self._read()
            except Exception as error:
                with self._changed:
                    self._failure, self._following = error, False
                    self._changed.notify_all()
                return

    def _read(self) -> None:
        page = self._client.feed(self._after, _LONGEST_SILENCE)
        with self._entering, self._changed:
            told = (event.get("job") for event in page["events"] if event["kind"] in _ENDINGS)
            order = {id: place for place, id in enumerate(told) if id in self._live}
        ads = sorted(self.ads(list(order)), key=lambda ad: order[id_of(ad)])
        with self._changed:
            self._note(ads)
            self._after = page["last"]
            self._changed.notify_all()

    def _note(self, ads: Iterable[Json]) -> None:
        for ad in ads:
            if has_ended(ad) and (id := id_of(ad)) in self._live:
                self._live.remove(id)
                self._ended[id] = info_of(ad), ad if is_stuck(ad) else None
