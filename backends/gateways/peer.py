"""`gridmanager URL`: another manager, through its public API.

A job is queued there on hold, under its tag as the transaction's key, and committed by a release that matches
only that first hold. An id is `CLUSTER.0`.
"""

from __future__ import annotations

import asyncio
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from backends.errors import NotSubmitted, writing_in
from backends.gateways import base
from backends.gateways.base import Envelope, Gateway, GatewayContext, Remote, RemotePhase, RemoteStatus
from backends.gateways.jobads import cluster_of, count_in, hold_cause, status_in
from classads import quote, to_json
from gahp.messages import Code
from gahp.server import Failure
from glidein.status import Cause, summary
from gridmanager.client import ApiError, Client, Login, NotRunning
from gridmanager.errors import UserError

T = TypeVar("T")

_UNCOMMITTED = "its submitter has yet to confirm it"
_REQUESTS = {
    "cpus": "RequestCpus",
    "memory_mb": "RequestMemory",
    "gpus": "RequestGPUs",
    "seconds": "BatchRuntime",
    "queue": "BatchQueue",
    "project": "BatchProject",
}
_CREDENTIALS = {base.PROXY: ("x509userproxy", "proxy"), base.TOKEN: ("ScitokensFile", "token")}
"""The attribute that names each, and its name in the spool."""
_ASKED = """
ClusterId JobDescription GridState GridJobStatus AssignedSite HoldReason HoldReasonCode ReleaseAt
ReleaseReason RemoveReason NumJobStarts LastRemoteHost JobCurrentStartDate MemoryUsage DiskUsage
"""
_UNTIL_RELEASED = (1, 4)
"""Values of HoldReasonCode."""
_PER_REQUEST = 500


class Peer(Gateway):
    defaults: ClassVar[Mapping[str, Any]] = {"site": "", "authorities": ""}
    # A token is sent only if the site names it: any server in a submit file could reuse it elsewhere.
    identity = "proxy"
    honours = frozenset({*_REQUESTS, "nodes", "options"})
    delegates = frozenset(_CREDENTIALS)

    def __init__(self, place: GatewayContext) -> None:
        super().__init__(place)
        self._known: tuple[Login, Client] | None = None

    def _client(self) -> Client:
        credential = self.place.credential
        assert credential is not None
        trusted = os.path.expanduser(str(self.place.settings["authorities"]))
        login = Login(authorities=trusted or Login.from_environment().authorities)
        is_token = b"-----BEGIN" not in credential.read_bytes()
        login = login._replace(token=credential) if is_token else login._replace(certificate=credential)
        if self._known is None or self._known[0] != login:
            self._known = login, Client(url=self.place.address, login=login)
        return self._known[1]

    async def _ask(self, request: Callable[[Client], T], absent: T | None = None) -> T:
        """With `absent`, that is the answer about something that the manager does not have."""
        try:
            return await asyncio.to_thread(lambda: request(self._client()))
        except ApiError as error:
            if error.status == 404 and absent is not None:
                return absent
            passing = error.status in (408, 410) or error.status >= 500
            code = Code.DENIED if error.status == 401 else Code.UNREACHABLE if passing else Code.FAULT
            raise Failure(summary(str(error)), code) from None
        except NotRunning as error:
            raise Failure(summary(str(error)), Code.UNREACHABLE) from None
        except UserError as error:  # of its certificate, or ours
            raise Failure(summary(str(error)), Code.DENIED) from None
        except OSError as error:
            raise Failure(f"{error.filename}: {error.strerror}", Code.LOCAL_FAULT) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(f"{self.place.address} does not answer as a gridmanager does") from None

    async def renewed(self, jobs: Sequence[Remote]) -> None:
        self._known = None  # a connection that is kept open shows the old proxy

    async def describe(self) -> dict[str, Any]:
        return {"BatchVersion": await self._ask(lambda client: summary(str(client.status()["version"])))}

    async def prepare(self, envelope: Envelope) -> str:
        def send(client: Client) -> int:
            try:
                with client.begin(key=envelope.tag) as transaction:
                    for name in (base.PROGRAM, base.INPUTS):
                        transaction.upload(envelope.folder / name)
                    for variable, path in envelope.credentials.items():
                        transaction.put(_CREDENTIALS[variable][1], path.read_bytes())
                    return int(transaction.commit([self._ad(envelope)])["cluster"])
            except ApiError as error:
                if error.status == 507:
                    raise NotSubmitted(Cause.BUSY, summary(str(error))) from None
                raise

        return f"{await self._ask(send)}.0"

    def _ad(self, envelope: Envelope) -> dict[str, Any]:
        request = envelope.request
        ad = {
            "Cmd": base.PROGRAM,
            "Out": "stdout",
            "Err": "stderr",
            "TransferInput": base.INPUTS,
            "TransferOutput": f"{base.RECORD},{base.PACK}",
            "JobStatus": 5,
            "HoldReason": _UNCOMMITTED,
            "HoldReasonCode": 15,
            "JobBatchName": "gridmanager",
            "JobDescription": envelope.tag,
            "TimerRemove": envelope.lease_end,
            "GridSite": self.place.settings["site"],
            "BatchExtraSubmitArgs": shlex.join(request["options"]),
        }
        if request["nodes"] > 1:
            ad |= {"JobUniverse": 11, "MinHosts": request["nodes"], "MaxHosts": request["nodes"]}
        ad |= {attribute: request[key] for key, attribute in _REQUESTS.items()}
        ad |= dict(_CREDENTIALS[variable] for variable in envelope.credentials)
        return {name: to_json(value) for name, value in ad.items() if value}

    async def commit(self, job: Remote) -> None:
        await self._act("release", [job], f"HoldReason =?= {quote(_UNCOMMITTED)}")

    async def query(self, jobs: Sequence[Remote]) -> Mapping[str, RemoteStatus]:
        return {tag: _status_of(ad) for tag, ad in (await self._ads(jobs)).items()}

    async def _ads(self, jobs: Sequence[Remote]) -> dict[str, Any]:
        """By tag. If the other queue was made anew, an id may now be another job's."""

        def ask(client: Client) -> dict[str, Any]:
            tags, found = {job.id: job.tag for job in jobs}, {}
            for ids in _requests(list(tags)):
                for ad in client.jobs(ids, scope="all", attributes=_ASKED.split(), missing_ok=True):
                    if (tag := tags.get(f"{ad.get('ClusterId')}.0")) and tag == ad.get("JobDescription"):
                        found[tag] = ad
            return found

        return await self._ask(ask)

    async def _act(self, action: str, jobs: Sequence[Remote], which: str, **options: Any) -> None:
        there = await self._ads(jobs)  # naming a job that it does not have would fail them all
        parts = _requests([job.id for job in jobs if job.tag in there])
        await self._ask(lambda client: [client.act(action, ids, which, **options) for ids in parts])

    async def find(self, tags: Sequence[str]) -> Sequence[Remote]:
        def search(client: Client) -> list[Remote]:
            found = ((tag, client.find(tag)) for tag in tags)
            return [Remote(tag, f"{int(it['cluster'])}.0") for tag, it in found if it and it["committed"]]

        return await self._ask(search)

    async def download(self, job: Remote, name: str, target: Path) -> bool:
        def download(path: str, client: Client) -> bool:
            with writing_in(target.parent.parent.parent):
                client.spool(cluster_of(job)).download(path, target)
            return True

        if await self._ask(partial(download, name), absent=False):
            return True
        # That manager sets apart the files of a job that was stopped.
        starts = count_in((await self._ads([job])).get(job.tag, {}), "NumJobStarts")
        folder = f"unfinished/{job.id}{f'-{starts}' * (starts > 1)}"
        return await self._ask(partial(download, f"{folder}/{name}"), absent=False)

    async def peek(self, job: Remote, stream: str, offset: int) -> bytes:
        return await self._ask(lambda client: bytes(client.output(job.id, stream, offset)["data"]))

    async def cancel(self, jobs: Sequence[Remote], gently: bool) -> None:
        """One that runs is held first, which saves its files so far, and is removed by a later call."""
        which = "NumJobStarts == 0"
        if not gently:
            await self._act("hold", jobs, 'GridState == "running"', reason="withdrawn")
            which = '!member(GridState, {"running", "holding", "collecting"})'
        await self._act("remove", jobs, f"JobStatus != 3 && JobStatus != 4 && {which}", reason="withdrawn")

    async def discard(self, jobs: Sequence[Remote]) -> None:
        def remove(cluster: int, client: Client) -> bool:
            client.spool(cluster).remove()
            return True

        there = await self._ads(jobs)
        for job in jobs:
            if job.tag in there:
                await self._ask(partial(remove, cluster_of(job)), absent=False)

    async def extend(self, jobs: Sequence[Remote], lease_end: int) -> None:
        await self._act(
            "edit", jobs, "JobStatus != 3 && JobStatus != 4", attributes={"TimerRemove": lease_end}
        )

    async def refresh(self, job: Remote, variable: str, credential: Path) -> None:
        name = _CREDENTIALS[variable][1]
        await self._ask(lambda client: client.spool(cluster_of(job)).put(name, credential.read_bytes()))


def _requests(ids: list[str]) -> list[list[str]]:
    return [ids[start : start + _PER_REQUEST] for start in range(0, len(ids), _PER_REQUEST)]


def _status_of(ad: Mapping[str, Any]) -> RemoteStatus:
    state, runs = str(ad.get("GridState")), count_in(ad, "NumJobStarts")
    phase, cause, reason = RemotePhase.RUNNING, None, ad.get("GridJobStatus")
    if state in ("idle", "submitting", "queued"):
        phase = RemotePhase.QUEUED
    elif state in ("completed", "failed"):
        phase = RemotePhase.ENDED
    elif state == "removed":
        phase, reason = RemotePhase.ENDED, ad.get("RemoveReason")
        cause = Cause.CANCELLED if runs or "ReleaseReason" in ad else Cause.UNSENT
    elif state == "held":
        code, reason = count_in(ad, "HoldReasonCode"), ad.get("HoldReason")
        if reason == _UNCOMMITTED:
            phase = RemotePhase.PREPARED
        elif code in _UNTIL_RELEASED or "ReleaseAt" in ad:
            phase = RemotePhase.QUEUED
        else:
            phase, cause = RemotePhase.BLOCKED, hold_cause(ad)
            reason = str(reason).partition(". ")[0]  # the rest is advice for a user of that manager
    return status_in(ad, phase, state, reason, str(ad.get("LastRemoteHost", "")), cause)
