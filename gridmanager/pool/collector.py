"""Takes links from startds, checks their secrets, and keeps their ads."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from gahp.messages import StoreBudget
from glidein import wire
from glidein.messages import Hello, Message, StartdState
from glidein.sender import Sender
from glidein.status import Cause
from gridmanager.errors import StorageError
from gridmanager.jobs import events
from gridmanager.jobs.job import ACTIVE, STOPPING
from gridmanager.jobs.placename import PlaceName
from gridmanager.pool.identity import PoolKey
from gridmanager.pool.registry import Glidein, GlideinRegistry
from gridmanager.pool.results import Results
from gridmanager.pool.store import StartdStore
from gridmanager.pool.worker import Worker
from gridmanager.queue.queue import Queue
from gridmanager.scheduling.offers import needs_of

log = logging.getLogger(__name__)

HELLO_SECONDS = 30
PARTING_SECONDS = 60
"""A startd whose secret is revoked gets no more work, and keeps its link this long to hand in what it has."""
MAX_HELLO = 4096
MAX_AD = 64 << 10
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, OverflowError, RecursionError)


class Collector:
    def __init__(
        self,
        queue: Queue,
        registry: GlideinRegistry,
        identity: PoolKey,
        results: Results,
        joined: Callable[[Worker], None],
        changed: Callable[[Worker], None],
        known_of: Callable[[Glidein], Mapping[str, Any]],
        budget_of: Callable[[Glidein], StoreBudget],
    ) -> None:
        """`known_of` gives the attributes that the manager adds to a slot's ad."""
        self.workers: dict[str, Worker] = {}
        self._joined, self._changed, self._known_of = joined, changed, known_of
        self._budget_of = budget_of
        self._members: dict[Glidein, dict[str, Worker]] = {}
        self._queue = queue
        self._registry = registry
        self._identity = identity
        self._results = results
        for place in [PlaceName.parse(name) for name, placed in queue.placed.items() if placed]:
            if glidein := registry.get(place.glidein):
                self.worker(glidein, place.startd)

    def worker(self, glidein: Glidein, id: str) -> Worker:
        members = self._members.setdefault(glidein, {})
        if id not in members:
            worker = members[id] = Worker(glidein, id, self._queue.clock())
            self.workers[worker.name] = worker
        return members[id]

    def of(self, glidein: Glidein) -> list[Worker]:
        return list(self._members.get(glidein, {}).values())

    def forget(self, worker: Worker) -> None:
        if known := self.workers.pop(worker.name, None):
            del self._members[known.glidein][known.id]
            if not self._members[known.glidein]:
                del self._members[known.glidein]

    async def serve(self, reader: wire.Reader, writer: wire.Writer) -> None:
        """One link, from its first byte to its last."""
        worker = None
        with contextlib.closing(Sender(writer)) as sender:
            try:
                async with asyncio.timeout(HELLO_SECONDS):
                    (hello, *_), _ = await wire.read(reader, MAX_HELLO)
                    worker = self._admit(hello, sender) if hello["op"] == "hello" else None
                    await sender.flushed()
                if worker:
                    await self._follow(worker, reader, sender)
            except (EOFError, OSError, StorageError) as error:
                if worker and not isinstance(error, EOFError | ConnectionError):
                    log.warning("dropped the link of %s: %s", worker.name, error)
                    await asyncio.sleep(2)
            except _MALFORMED as error:
                if worker:
                    log.warning("%s broke the protocol: %r", worker.name, error)
            finally:
                if worker and worker.sender is sender:
                    self.disconnect(worker)
                    self._changed(worker)

    def disconnect(self, worker: Worker) -> None:
        if worker.sender:
            worker.sender.close()
            worker.sender = worker.store = None
            self._results.disconnected(worker)

    async def replay(self, worker: Worker, reader: wire.Reader) -> None:
        """Take in frames that a startd saved in the site's folder. May raise OSError."""
        with contextlib.suppress(EOFError, *_MALFORMED):
            while True:
                await self._receive(worker, *await wire.read(reader))

    async def write_off(
        self, worker: Worker, why: str, known: Callable[[str], bool] = lambda tag: True
    ) -> None:
        """The startd is gone. What it may have started is evicted, or held if it may still be running."""
        if elsewhere := worker.glidein.host not in ("", os.uname().nodename):
            why = f"it may still be running on {worker.glidein.host}, where the manager was"
        await self._results.settled(worker)
        for tag, job in list(self._queue.placed[worker.name].items()):
            if job.state in ACTIVE | STOPPING:
                cause, runs = (
                    (Cause.LOST if elsewhere else Cause.EVICTED, 1) if known(tag) else (Cause.UNSENT, 0)
                )
                self._queue.apply(job, events.Gone(tag, cause=cause, detail=why, runs=runs))
        self.forget(worker)
        worker.draining = True

    def _admit(self, hello: Hello, sender: Sender) -> Worker | None:
        glidein, id = self._registry.get(str(hello["glidein"])), str(hello["worker"])
        expected = self._identity.secret(glidein.name, glidein.salt) if glidein else ""
        if not (
            glidein
            and glidein.ended is None
            and hmac.compare_digest(expected.encode(), ascii(hello["secret"])[1:-1].encode())
        ):
            why = "its secret is wrong or was revoked"
        elif hello["version"] not in range(1, wire.VERSION + 1) or not re.fullmatch("[0-9a-f]{12}", id):
            why = "it is of another version of gridmanager"
        else:
            sender.send({"op": "welcome", "why": ""})
            worker = self.worker(glidein, id)
            worker.link = str(hello["link"])[:10]
            worker.outdated = hello["version"] != wire.VERSION
            return worker
        sender.send({"op": "refused", "why": why})
        return None

    async def _follow(self, worker: Worker, reader: wire.Reader, sender: Sender) -> None:
        messages, data = await asyncio.wait_for(wire.read(reader), 3 * HELLO_SECONDS)
        state = messages[0]
        if state["op"] != "state":
            raise ValueError("it did not begin with its state")
        self.disconnect(worker)
        await self._results.settled(worker)
        self._reconcile(worker, state, sender)
        await self._receive(worker, messages[1:], data)
        while worker.sender is sender:
            messages, data = await wire.read(reader)
            if self._queue.clock() > (worker.glidein.ended or math.inf) + PARTING_SECONDS:
                return
            if worker.sender is sender:
                await self._receive(worker, messages, data)

    def _reconcile(self, worker: Worker, state: StartdState, sender: Sender) -> None:
        """Orders may have been lost with the last link. The startd has closed that, so none can follow."""
        queue, now = self._queue, self._queue.clock()
        queue.commit()
        theirs = {str(update["tag"]) for update in state["news"]}
        worker.asks = [name for name in map(str, state["asks"][:100]) if name.isidentifier()]
        worker.ends = now + _finite(state["left"]) if state["left"] is not None else math.inf
        worker.undelivered = False
        worker.round_trip = 1 if worker.link == "folder" else 0
        self._describe(worker, state["ad"])
        queue.ask_about(worker.asks)
        for tag in list(worker.jobs):
            worker.release(tag)
        held = {str(key): int(size) for key, size in state["inputs"].items()}
        budget = self._budget_of(worker.glidein)
        budget["size"] = min(budget["size"], worker.total.disk * 1024 // 4)
        worker.sender, worker.store = sender, StartdStore(sender, held, budget, queue.clock)
        for tag in theirs - queue.placed[worker.name].keys():
            self._results.pick_up(worker, tag)
        wanted = set()
        for tag, job in list(queue.placed[worker.name].items()):
            if job.state not in ACTIVE | STOPPING or job.attempt is None:
                continue
            if tag not in theirs:
                queue.apply(job, events.Gone(tag, cause=Cause.UNSENT))
                continue
            wanted.add(tag)
            worker.take(tag, needs_of(job), queue.store.autoclusters.of(job), now)
            if job.state in STOPPING:
                worker.cancel(job)
        worker.inherited = wanted
        if not wanted:
            worker.store.release_inherited()
        worker.send({"op": "forget", "tags": sorted(theirs - wanted)})
        self._joined(worker)

    async def _receive(self, worker: Worker, messages: list[Message], data: bytes) -> None:
        worker.heard = self._queue.clock()
        for message in messages:
            own = data if message is messages[-1] else b""
            match message["op"]:
                case "news":
                    self._results.update(worker, message)
                case "file":
                    os.fsencode(f"{message['name']}{message.get('link')}")  # refuses an impossible name
                    self._results.file(worker, message, own)
                case "saved":
                    self._results.saved(worker, message)
                case "ad":
                    self._describe(worker, message["ad"])
                case "ping":
                    worker.round_trip = min(max(_finite(message["round_trip"]), worker.round_trip / 2), 30)
                    worker.send({"op": "pong", "sent": _finite(message["sent"]), "round_trip": 0})
                    if worker.store:
                        worker.store.trim()
                case "lacks" if worker.store:
                    worker.store.drop(str(message["set"]))
                case "output" if (peek := worker.peeks.get(message["request"])) and not peek.done():
                    peek.set_result(own)
                case "terminal" if take := worker.terminals.get(message["session"]):
                    take(own)
                case "bye":
                    await self._part(worker, set(map(str, message["known"])))
        self._changed(worker)

    async def _part(self, worker: Worker, known: set[str]) -> None:
        worker.draining = True
        sender = worker.sender
        await self._results.settled(worker)
        if not worker.undelivered:
            await self.write_off(worker, "its glide-in ended", known.__contains__)
            self._queue.commit()
        if sender:
            sender.close()

    def _describe(self, worker: Worker, ad: Any) -> None:
        text = json.dumps(ad, ensure_ascii=False, allow_nan=False).encode()  # refuses what cannot be stored
        if not isinstance(ad, dict) or len(text) > MAX_AD:
            raise ValueError("its ad is not an object, or is too long")
        worker.describe(ad, self._known_of(worker.glidein))


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError("a number is out of range")
    return float(value)
