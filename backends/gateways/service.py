"""gridmanager's own GAHP commands, for a site that is a gateway. `gahp.messages` describes them."""

from __future__ import annotations

import asyncio
import base64
import functools
import importlib
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from backends.errors import NotSubmitted, checked_settings, writing_in
from backends.following import start_vital
from backends.gateways import envelope
from backends.gateways.attempt import GatewayAttempt
from backends.gateways.base import PACK, PROXY, STREAMS, Envelope, Gateway, GatewayContext
from backends.gateways.follower import AT_ONCE, Follower
from backends.gateways.identity import GatewayIdentity
from backends.gateways.renewals import Renewals
from gahp.gateways import KINDS
from gahp.messages import (
    Code,
    Delivery,
    Fetch,
    GatewaySite,
    SiteRecords,
    StatusReport,
    StoreBudget,
    Tracked,
)
from gahp.server import Failure
from gahp.store import Store
from glidein.peek import PEEK_BYTES
from glidein.plan import Launch
from glidein.status import Cause

SECONDS = {"grace": 300, "poll": 60, "lease": 30 * 86400}
"""The settings that every gateway has."""
_REQUESTS: dict[str, tuple[str, object]] = {
    "cpus": ("request_cpus", 1),
    "memory_mb": ("request_memory", None),
    "gpus": ("request_gpus", 0),
    "nodes": ("machine_count", 1),
    "seconds": ("batch_runtime", None),
    "queue": ("batch_queue", None),
    "project": ("batch_project", None),
    "options": ("batch_extra_submit_args", []),
    "resources": ("request_NAME", []),
}
"""The submit command behind each, and its value when nothing is asked."""


class GatewayService:
    def __init__(
        self, site: GatewaySite, settings: Mapping[str, Any], attempts: list[Tracked], store: Store
    ) -> None:
        self._store = store
        self._kind, _, address = site["resource"].partition(" ")
        module, _, name = KINDS[self._kind].implementation.rpartition(".")
        kind: type[Gateway] = getattr(importlib.import_module(f"backends.gateways.{module}"), name)
        self._identity = GatewayIdentity(site["credential"], kind.identity)
        settings = checked_settings(self._kind, settings, {**SECONDS, **kind.defaults})
        try:
            self._gateway = kind(GatewayContext(address, settings, self._identity.path, Path(site["folder"])))
        except ValueError as error:
            raise Failure(str(error), Code.DENIED) from None
        self._follower = Follower(self._gateway, self._identity.check)
        self._renewals = Renewals(self._gateway, self._identity, self._follower.attempts)
        self._follower.renewals = self._renewals.run
        self._fetching = asyncio.Semaphore(AT_ONCE)
        # A gateway may block in threads, and a query must never wait for one behind transfers.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8 * AT_ONCE))
        for old in attempts:
            self._follower.inherit(old)
        self._following = start_vital(self._follower.run())

    async def close(self) -> None:
        self._following.cancel()
        await self._gateway.close()

    async def probe(self, thorough: bool, python: str | None = None) -> dict[str, Any]:
        await self._identity.check()
        facts = await self._gateway.describe()
        if thorough:
            self._follower.wake()
        return facts | {"BatchSystem": self._kind, "HasFileTransfer": True}

    async def login(self, answers: list[str] | None, environment: dict[str, str]) -> None:
        """A gateway asks no questions, so this only tries again."""
        await self.probe(thorough=True)

    async def submit(self, launches: list[Launch], mark: str) -> None:
        for launch in launches:
            self._follower.submit(launch["tag"], functools.partial(self._pack, launch))

    async def records(self) -> SiteRecords:
        """A gateway's are on this computer."""
        folders = (notes.parent for notes in self._gateway.place.folder.glob("*/notes"))
        attempts = [GatewayAttempt(folder.name, folder) for folder in folders]
        for attempt in attempts:
            attempt.load()
        alive = [Tracked(tag=one.tag, batch_id=one.id) for one in attempts if one.id and not one.verdict]
        return SiteRecords(attempts=alive, cluster=0)

    async def commit(self, tags: list[str]) -> None:
        self._follower.commit(tags)

    async def cancel(self, tags: list[str], gently: bool, fate: str) -> None:
        self._follower.cancel(tags, gently)

    async def status(self) -> StatusReport:
        await self._follower.changed.wait()
        return self._follower.take_report()

    async def fetch(self, fetch: Fetch) -> Delivery:
        """The sandbox is gone, so even a second fetch gets only what the job packed when it ended."""
        attempt, folder = await self._reach(fetch["tag"]), Path(fetch["folder"])
        if fetch.get("unfinished"):
            return await self._remains(attempt, folder, with_pack=fetch["outputs"] != [])
        async with self._fetching:
            if (record := await self._follower.record(attempt)) is None:
                raise Failure("the gateway no longer has the job's results", Code.PURGED)
            with writing_in(folder.parent.parent):
                expected = int(record.state_file.number("pack") or 0)
                for name in (*STREAMS, PACK) if expected else STREAMS:
                    if not await self._gateway.download(attempt.remote, name, folder / name):
                        raise Failure(f"the gateway no longer has the job's {name}", Code.PURGED)
                if expected and (size := (folder / PACK).stat().st_size) != expected:
                    raise Failure(f"the gateway sent {size} bytes of outputs, and the job made {expected}")
                if record.left:
                    (folder / "left").write_bytes(b"\0".join(record.left))
        return Delivery(large=[])

    async def checkpoint(self, tag: str, folder: str) -> Delivery:
        """Its streams are as the job left them, and so may go a little further than its files."""
        await self._remains(await self._reach(tag), Path(folder), with_pack=True)
        pack = Path(folder, PACK)
        with writing_in(pack.parent.parent):
            if not (pack.exists() and await asyncio.to_thread(envelope.take_checkpoint, pack)):
                raise Failure("the gateway has no checkpoint of the job", Code.PURGED)
        return Delivery(large=[])

    async def _remains(self, attempt: GatewayAttempt, folder: Path, with_pack: bool) -> Delivery:
        """What the gateway still has of a stopped job. Some keep nothing of one that is cancelled."""
        async with self._fetching:
            try:
                record = await self._follower.record(attempt)
            except Failure as failure:
                if failure.code != Code.FAULT:
                    raise
                record = None
            if record is None:
                raise Failure("the gateway no longer has the job's files", Code.PURGED)
            expected = int(record.state_file.number("pack") or 0) if with_pack else 0
            with writing_in(folder.parent.parent):
                for name in (*STREAMS, PACK) if expected else STREAMS:
                    await self._gateway.download(attempt.remote, name, folder / name)
                if (pack := folder / PACK).exists() and pack.stat().st_size != expected:
                    raise Failure(f"the gateway sent {pack.stat().st_size} of {expected} bytes of outputs")
        return Delivery(large=[])

    async def peek(self, tag: str, stream: str, offset: int) -> str:
        data = await self._gateway.peek((await self._reach(tag)).remote, stream, offset)
        return base64.b64encode(data[:PEEK_BYTES]).decode()

    async def discard(self, tags: list[str]) -> None:
        await self._follower.discard(tags)

    async def sweep(self, budget: StoreBudget) -> None:
        """A gateway has no store, but an earlier helper may have left credentials here."""
        self._renewals.store()

    async def delegate(self, credentials: dict[str, str | None]) -> None:
        if self._renewals.want(credentials):
            self._follower.wake()

    async def _reach(self, tag: str) -> GatewayAttempt:
        if (attempt := self._follower.attempts.get(tag)) is None or attempt.id is None:
            raise Failure("the job is not at the gateway")
        await self._identity.check()
        return attempt

    async def _pack(self, launch: Launch, attempt: GatewayAttempt) -> Envelope:
        request, attempt.credentials = launch["request"], launch.get("credentials", {})
        for key, (command, unset) in _REQUESTS.items():
            if key not in self._gateway.honours and request.get(key, unset) != unset:
                raise NotSubmitted(Cause.REFUSED, f"a {self._kind} gateway cannot honour {command}")
        for variable in attempt.credentials.keys() - self._gateway.delegates:
            command = "x509userproxy" if variable == PROXY else "scitokens_file"
            raise NotSubmitted(Cause.REFUSED, f"a {self._kind} gateway cannot keep a job's {command} fresh")
        try:
            attempt.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise NotSubmitted(Cause.BAD_INPUT, f"{attempt.folder}: {error.strerror}") from None
        await asyncio.to_thread(envelope.pack, launch, attempt.folder, self._store)
        lease_end = int(time.time() + self._gateway.place.settings["lease"])
        return Envelope(attempt.tag, attempt.folder, request, self._renewals.give(attempt), lease_end)
