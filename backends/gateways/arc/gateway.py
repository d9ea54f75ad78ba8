"""An ARC CE as a gateway. It has no commit of its own, but holds a job until its last input is uploaded."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from backends.errors import NotSubmitted
from backends.gateways import base, sandbox
from backends.gateways.arc import adl
from backends.gateways.arc.rest import Rest, many
from backends.gateways.base import Envelope, Gateway, GatewayContext, Remote, RemotePhase, RemoteStatus
from backends.gateways.gsi import in_thread
from gahp.messages import Code
from gahp.server import Failure
from glidein.peek import PEEK_BYTES
from glidein.status import Cause

DELEGATION_SECONDS = 3600
"""How long new jobs share one delegation. The CE drops one that no job has used for a day."""
UPLOAD_SECONDS = 600
LISTINGS = 4
LOOKS = 20
"""How many jobs, the oldest first, one query looks into to see whether they have started."""

_WAITING = ("ACCEPTING", "ACCEPTED", "PREPARING")
_QUEUED = ("PREPARED", "SUBMITTING")
_ENDED = ("FINISHED", "FAILED", "KILLED", "WIPED")
_CAUSES = {
    "Timeout waiting": Cause.UNSENT,
    "submission to LRMS failed": Cause.REFUSED,
    "cancel": Cause.CANCELLED,
    r"killed: (wall|cput)|timeout|time ?limit": Cause.TIME_LIMIT,
    r"killed: [pv]?mem|memory": Cause.MEMORY_LIMIT,
    "node fail": Cause.EVICTED,
}
"""By what the CE and its scripts for each batch system write of a job that failed."""


class Arc(Gateway):
    identity = "either"
    honours = frozenset({"cpus", "memory_mb", "nodes", "seconds", "queue", "options"})
    delegates = frozenset({base.PROXY, base.TOKEN})

    def __init__(self, place: GatewayContext) -> None:
        super().__init__(place)
        self._rest = Rest(place.address, place.credential)
        self._delegation: str | None = None
        self._delegation_ends = 0.0
        self._delegating = asyncio.Lock()
        self._started: set[str] = set()

    async def describe(self) -> dict[str, Any]:
        await in_thread(self._rest.states)  # anybody may read `info`
        return _facts(await in_thread(self._rest.info))

    async def prepare(self, envelope: Envelope) -> str:
        files = sandbox.first_files(envelope)
        description = adl.describe(envelope.tag, files, envelope.request, await self._delegated())
        try:
            id = await in_thread(self._rest.create, description)
        except Failure as failure:
            self._delegation_ends = 0  # the CE may have lost it
            if "No more jobs allowed" in str(failure):
                raise NotSubmitted(Cause.BUSY, str(failure)) from None
            raise
        began = time.monotonic()
        await in_thread(self._rest.upload, id, files)
        if time.monotonic() > began + UPLOAD_SECONDS:  # another try would end the same way
            raise NotSubmitted(Cause.REFUSED, "its inputs took more than the 10 minutes that an ARC CE waits")
        return id

    async def commit(self, job: Remote) -> None:
        await in_thread(self._rest.upload, job.id, sandbox.COMMITMENT)

    async def query(self, jobs: Sequence[Remote]) -> Mapping[str, RemoteStatus | Failure]:
        states = await self._states([job.id for job in jobs])
        unseen = [job.id for job in jobs if states.get(job.id) == "RUNNING" and job.id not in self._started]
        await self._learn_starts(unseen)
        return {job.tag: await self._status_of(job.id, states[job.id]) for job in jobs if job.id in states}

    async def download(self, job: Remote, name: str, target: Path) -> bool:
        with target.open("wb") as file:
            found = await in_thread(self._rest.download, job.id, name, file)
        if not found:
            target.unlink()
        return found

    async def peek(self, job: Remote, stream: str, offset: int) -> bytes:
        return await in_thread(self._rest.read, job.id, f"session/{stream}", offset, PEEK_BYTES)

    async def cancel(self, jobs: Sequence[Remote], gently: bool) -> None:
        ids = [job.id for job in jobs if not (gently and await self._has_started(job.id))]
        await in_thread(self._rest.act, "kill", ids)

    async def discard(self, jobs: Sequence[Remote]) -> None:
        await in_thread(self._rest.act, "clean", [job.id for job in jobs])
        self._started -= {job.id for job in jobs}

    async def find(self, tags: Sequence[str]) -> Sequence[Remote]:
        found = []
        for id, state in (await in_thread(self._rest.states)).items():
            if state in _WAITING:
                name = re.search("(?m)^jobname=(.*)", await self._diagnose(id, "local"))
                if name and name[1] in tags:
                    found.append(Remote(name[1], id))
        return found

    async def refresh(self, job: Remote, variable: str, credential: Path) -> None:
        files = sandbox.renewal(variable, credential)
        # An upload does not shorten a file that is there.
        await in_thread(self._rest.delete, job.id, list(files)[::-1])
        await in_thread(self._rest.upload, job.id, files)

    async def renewed(self, jobs: Sequence[Remote]) -> None:
        self._delegation_ends = 0
        answers = await in_thread(self._rest.act, "delegations", [job.id for job in jobs])
        listed = (answer.get("delegation_id", []) for answer in answers.values())
        for id in {str(id) for ids in listed for id in (ids if isinstance(ids, list) else [ids])}:
            await in_thread(self._rest.delegate, id)

    async def _delegated(self) -> str | None:
        async with self._delegating:
            if time.time() >= self._delegation_ends:
                self._delegation = await in_thread(self._rest.delegate)
                self._delegation_ends = time.time() + DELEGATION_SECONDS
            return self._delegation

    async def _states(self, ids: Sequence[str]) -> dict[str, str]:
        """Each job's state. A listing can miss a job; one that is missed each time is `unknown`."""
        states: dict[str, str] = {}
        for _ in range(LISTINGS):
            states |= await in_thread(self._rest.states)
            if not (ids := list(await self._published([id for id in ids if id not in states]))):
                break
        return states | dict.fromkeys(ids, "unknown")

    async def _published(self, ids: Sequence[str]) -> dict[str, str]:
        """What the CE's information system said when it last ran, for the jobs that the CE has."""
        answers = await in_thread(self._rest.act, "status", ids)
        return {id: str(answer.get("state")) for id, answer in answers.items()}

    async def _learn_starts(self, ids: Sequence[str]) -> None:
        """Find out which have started: ARC lists a job as RUNNING even in the batch system's queue."""
        for id in ids[:LOOKS]:
            await self._has_started(id)
        for id, state in (await self._published(ids[LOOKS:])).items():
            if state == "RUNNING":
                await self._has_started(id)

    async def _has_started(self, id: str) -> bool:
        if id in self._started:
            return True
        record = await in_thread(self._rest.read, id, f"session/{base.RECORD}")
        if record:
            self._started.add(id)
        return bool(record)

    async def _status_of(self, id: str, state: str) -> RemoteStatus | Failure:
        if state == "unknown":
            return Failure(f"the ARC CE has the job {id}, but does not list it", Code.UNREACHABLE)
        if state in ("FAILED", "KILLED"):
            why = await self._diagnose(id, "failed")
            cause = next((cause for words, cause in _CAUSES.items() if re.search(words, why, re.I)), None)
            return RemoteStatus(RemotePhase.ENDED, why or state, cause=cause)
        if state in _ENDED:
            return RemoteStatus(RemotePhase.ENDED, state)
        if state in _WAITING:
            return RemoteStatus(RemotePhase.PREPARED, state)
        if state in _QUEUED:
            return RemoteStatus(RemotePhase.QUEUED, state)
        if state == "RUNNING" and id not in self._started:
            return RemoteStatus(RemotePhase.QUEUED, "QUEUING")
        return RemoteStatus(RemotePhase.RUNNING, state)

    async def _diagnose(self, id: str, file: str) -> str:
        return (await in_thread(self._rest.read, id, f"diagnose/{file}")).decode(errors="replace")


def _facts(info: Any) -> dict[str, Any]:
    """From the GLUE 2 document, which a CE that has just started does not have yet."""
    found = [info]
    for step in ("Domains", "AdminDomain", "Services", "ComputingService"):
        found = [child for parent in found for child in many(parent, step)]
    service = found[0] if found else {}
    facts: dict[str, Any] = {}
    if queues := {
        str(name) for share in many(service, "ComputingShare") if (name := share.get("MappingQueue"))
    }:
        facts["Queues"] = sorted(queues)
    for endpoint in many(service, "ComputingEndpoint"):
        if version := endpoint.get("ImplementationVersion"):
            facts["BatchVersion"] = str(version)
    for manager in many(service, "ComputingManager"):
        if re.fullmatch("[0-9]{1,9}", total := str(manager.get("TotalSlots"))):
            facts["TotalCpus"] = int(total)
    return facts
