"""`condor SCHEDD POOL`: an HTCondor schedd, over its own protocol.

Its two phases are those of `condor_submit -spool`. A new job is held, and the schedd releases it when its
files have arrived. An id is `CLUSTER.0`. Ids start again if the schedd's queue is wiped, so every constraint
names the tag too.
"""

from __future__ import annotations

import asyncio
import importlib.util
import json
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from backends.dialects.base import Request
from backends.dialects.condor import HELD_ON_PURPOSE, STATES, HTCondor
from backends.errors import NotSubmitted
from backends.gateways import base
from backends.gateways.base import Envelope, Gateway, GatewayContext, Remote, RemotePhase, RemoteStatus
from backends.gateways.jobads import cluster_of, count_in, hold_cause, status_in
from gahp.client import GahpClient, HelperDied
from gahp.messages import Code
from gahp.server import Failure
from glidein.peek import PEEK_BYTES
from glidein.status import Cause, summary

_IDLE, _REMOVED, _COMPLETED, _HELD = 1, 3, 4, 5
_SPOOLING = 16
"""A value of HoldReasonCode."""
_ASKED = """
GridTag ClusterId JobStatus HoldReason HoldReasonCode RemoveReason NumJobStarts RemoteHost LastRemoteHost
JobCurrentStartDate StageInFinish MemoryUsage ResidentSetSize DiskUsage
"""
_OUR_REASON = "withdrawn by gridmanager"
_UNSPOOLED = f"JobStatus == {_HELD} && HoldReasonCode =?= {_SPOOLING} && StageInFinish is undefined"
_SPOOL_SECONDS = 8 * 3600
_PER_CONSTRAINT = 200
_PEEK_SECONDS = 2
_SENT = "sent"
"""The subfolder of an attempt's folder for the files that are sent besides the envelope."""
# Of a schedd's limits on all jobs and on one owner's, the library may tell only a number, or nothing.
_FULL = re.compile(r"MAX_JOBS_(PER_OWNER|SUBMITTED)|Schedd says -[23]\b|Failed to create new cluster")
_COMMAND = re.compile(r"\s*(\+?[A-Za-z_][\w.]*)\s*=(.*)", re.A)


class _ClientProcess:
    """One process of `scheddclient`, started when it is needed. It makes one call at a time."""

    def __init__(self, place: GatewayContext) -> None:
        self._arguments = [
            str(place.folder),
            "go on" if place.settings["unconfined"] else "refuse",
            *place.address.split(),
            str(place.credential or ""),
        ]
        self._client: GahpClient | None = None
        self._turn = asyncio.Lock()

    async def __call__(self, verb: str, *arguments: Any) -> Any:
        async with self._turn:
            if self._client is None:
                module = "backends.gateways.scheddclient"
                self._client = await GahpClient.start(
                    [sys.executable, "-P", "-m", "gridmanager", module, *self._arguments]
                )
            try:
                (reply,) = await self._client.call("CALL", json.dumps([verb, arguments]))
            except HelperDied:
                await self.close()
                raise Failure("HTCondor's library gave up; see the manager's log", Code.UNREACHABLE) from None
            except Failure as failure:
                raise Failure(summary(str(failure)), failure.code) from None
        return json.loads(reply)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()


class Schedd(Gateway):
    defaults: ClassVar[Mapping[str, Any]] = {
        **HTCondor.defaults,
        "submit": [],
        "stream": True,
        "unconfined": False,
    }
    honours = frozenset({"cpus", "memory_mb", "gpus", "seconds", "queue", "project", "options", "resources"})
    delegates = frozenset({base.PROXY})

    def __init__(self, place: GatewayContext) -> None:
        super().__init__(place)
        if importlib.util.find_spec("htcondor2") is None:
            raise ValueError(
                "a schedd needs HTCondor's library: pip install 'gridmanager[htcondor]' (Linux only)"
            )
        lines = place.settings["submit"]
        self._own_commands = _commands(map(str, lines) if isinstance(lines, list) else [str(lines)])
        self._dialect = HTCondor({name: place.settings[name] for name in HTCondor.defaults})
        self._control, self._transfers = _ClientProcess(place), _ClientProcess(place)
        self._unspooled: set[str] = set()
        self._retrieving = asyncio.Lock()
        self._next_peeks: dict[tuple[str, str], float] = {}

    async def close(self) -> None:
        await asyncio.gather(self._control.close(), self._transfers.close())

    async def describe(self) -> dict[str, Any]:
        told = await self._control("describe")
        lines = [told["version"]]
        for slot in told["slots"]:
            amounts = (count_in(slot, name) for name in ("Cpus", "TotalCpus", "TotalMemory", "TotalGpus"))
            lines.append(" ".join(map(str, [slot.get("Machine"), slot.get("State"), *amounts])))
        facts = self._dialect.parse_describe("\n".join(lines))
        for name in ("OpSys", "Arch"):
            if len(values := {slot.get(name) for slot in told["slots"]} - {None}) == 1:
                facts[name] = summary(str(*values))
        return facts

    async def prepare(self, envelope: Envelope) -> str:
        try:
            commands = self._description(envelope)
            for name in (base.RECORD, base.PACK):
                (envelope.folder / _SENT / name).parent.mkdir(exist_ok=True)
                (envelope.folder / _SENT / name).touch()
            if proxy := envelope.credentials.get(base.PROXY):
                shutil.copy(proxy, envelope.folder / _SENT / "proxy")
            cluster = await self._transfers("submit", envelope.tag, commands)
            self._unspooled.add(envelope.tag)
            return f"{cluster}.0"
        except ValueError as error:
            raise NotSubmitted(Cause.REFUSED, str(error)) from None
        except OSError as error:
            raise NotSubmitted(Cause.BAD_INPUT, f"{error.filename}: {error.strerror}") from None
        except Failure as failure:
            if _FULL.search(str(failure)):
                raise NotSubmitted(
                    Cause.BUSY, "the schedd is full, or your share of it is, or you are disabled"
                ) from None
            raise

    def _description(self, envelope: Envelope) -> dict[str, str]:
        request = Request(**envelope.request)
        usual = _commands(self._dialect.requests(request))
        abandoned = f"{_UNSPOOLED} && time() - QDate > {_SPOOL_SECONDS}"
        stream = str(bool(self.place.settings["stream"]))
        ours = {
            "executable": base.PROGRAM,
            "arguments": "",
            "output": "stdout",
            "error": "stderr",
            "stream_output": stream,
            "stream_error": stream,
            "should_transfer_files": "YES",
            "when_to_transfer_output": "ON_EXIT",
            # Empty outputs go along, because nothing can be retrieved from a job while one is missing.
            "transfer_input_files": f"{base.INPUTS}, {_SENT}/{base.RECORD}, {_SENT}/{base.PACK}",
            "transfer_output_files": f"{base.RECORD}, {base.PACK}",
            "periodic_remove": f"({abandoned}) || ({usual.pop('periodic_remove', 'false')})",
            "leave_in_queue": f'time() < TimerRemove && !regexp("^{_OUR_REASON}", RemoveReason ?: "")',
            "MY.TimerRemove": str(envelope.lease_end),
            "MY.GridTag": f'"{envelope.tag}"',
        }
        if base.PROXY in envelope.credentials:
            ours |= {"x509userproxy": f"{_SENT}/proxy", "delegate_job_gsi_credentials_lifetime": "0"}
        theirs = self._own_commands | _commands(request.options)
        if taken := {*map(str.lower, ours), "initialdir"} & set(map(str.lower, theirs)):
            raise ValueError(f"the submit command {min(taken)} is gridmanager's own at a schedd")
        return (
            {"universe": "vanilla", "batch_name": "gridmanager", "notification": "never"}
            | usual
            | theirs
            | ours
        )

    async def commit(self, job: Remote) -> None:
        """Only the process that submitted a job can send its files, once. Any other withdraws it."""
        try:
            if job.tag in self._unspooled and await self._transfers("spool", job.tag):
                return
            why = "the helper that began to send it has ended"
        except Failure as failure:
            why = str(failure)
        finally:
            self._unspooled.discard(job.tag)
            shutil.rmtree(self.place.folder / job.tag / _SENT, ignore_errors=True)
        # The schedd tests the constraint and removes the job in one step, so files in flight win or lose.
        await self._control("remove", f"{_these([job])} && {_UNSPOOLED}", f"unsent: {why}")

    async def query(self, jobs: Sequence[Remote]) -> Mapping[str, RemoteStatus]:
        clusters = {job.tag: cluster_of(job) for job in jobs}
        among = f"ClusterId >= {min(clusters.values())} && ClusterId <= {max(clusters.values())}"
        ads = await self._control("query", f"{among} && GridTag isnt undefined", _ASKED.split())
        return {
            ad["GridTag"]: _status_of(ad)
            for ad in ads
            if clusters.get(ad.get("GridTag"), -1) == ad.get("ClusterId")
        }

    async def find(self, tags: Sequence[str]) -> Sequence[Remote]:
        found = []
        for start in range(0, len(tags), _PER_CONSTRAINT):
            some = tags[start : start + _PER_CONSTRAINT]
            ads = await self._control("query", _among("GridTag", some), ["GridTag", "ClusterId"])
            found += [
                Remote(ad["GridTag"], f"{count_in(ad, 'ClusterId')}.0")
                for ad in ads
                if ad.get("GridTag") in some
            ]
        return found

    async def download(self, job: Remote, name: str, target: Path) -> bool:
        """The schedd sends all of a job's outputs at once, so the others wait in the attempt's folder."""
        source, whole = self.place.folder / job.tag / name, self.place.folder / job.tag / "retrieved"
        async with self._retrieving:
            if not (whole.exists() and _is_plain(source)):
                await self._retrieve(job)
                whole.touch()
        if not _is_plain(source):
            return False
        await asyncio.to_thread(shutil.move, source, target)
        return True

    async def peek(self, job: Remote, stream: str, offset: int) -> bytes:
        """A stream can only be fetched whole, so fetches are spaced to take a tenth of the time."""
        if not self.place.settings["stream"]:
            raise Failure("the site's setting `stream` is off, so output comes only when the job has ended")
        source, clock = self.place.folder / job.tag / stream, asyncio.get_running_loop().time
        async with self._retrieving:
            spent = not _is_plain(source) or source.stat().st_size <= offset
            if spent and (start := clock()) >= self._next_peeks.get((job.tag, stream), 0):
                # The schedd leaves out a stream that it is being sent. A job that starts meanwhile only
                # keeps its output until it ends.
                flag = "StreamOut" if stream == "stdout" else "StreamErr"
                await self._control("edit", _these([job]), flag, "false")
                try:
                    await self._retrieve(job)
                finally:
                    await self._control("edit", _these([job]), flag, "true")
                self._next_peeks = {key: due for key, due in self._next_peeks.items() if due > start}
                self._next_peeks[job.tag, stream] = clock() + max(9 * (clock() - start), _PEEK_SECONDS)
            if not _is_plain(source):
                return b""
            with source.open("rb") as file:
                file.seek(offset)
                return file.read(PEEK_BYTES)

    async def _retrieve(self, job: Remote) -> None:
        (self.place.folder / job.tag).mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.place.folder / job.tag / "retrieved").unlink(missing_ok=True)
        # This says what to send of a completed job, and the schedd's own list lacks what was streamed.
        names = json.dumps(",".join([base.RECORD, base.PACK, *base.STREAMS]))
        await self._control(
            "edit", f"{_these([job])} && JobStatus == {_COMPLETED}", "SpooledOutputFiles", names
        )
        await self._transfers("retrieve", _these([job]))

    async def cancel(self, jobs: Sequence[Remote], gently: bool) -> None:
        unstarted = f"(JobStatus == {_IDLE} || JobStatus == {_HELD}) && (NumJobStarts ?: 0) == 0"
        for these in _constraints(jobs):
            which = unstarted if gently else f"JobStatus != {_COMPLETED} && JobStatus != {_REMOVED}"
            await self._control("remove", f"{these} && {which}", _OUR_REASON)
            await self._dequeue(f"{these} && JobStatus == {_REMOVED}")

    async def discard(self, jobs: Sequence[Remote]) -> None:
        for these in _constraints(jobs):
            # Unlike a removed job, it then counts as completed in the schedd's history.
            await self._dequeue(these)
        if unspooled := self._unspooled & {job.tag for job in jobs}:
            await self._transfers("forget", sorted(unspooled))
            self._unspooled -= unspooled

    async def _dequeue(self, constraint: str) -> None:
        """Clear LeaveJobInQueue, so that the schedd drops the jobs once their processes are gone."""
        await self._control("edit", f"{constraint} && LeaveJobInQueue", "LeaveJobInQueue", "false")

    async def extend(self, jobs: Sequence[Remote], lease_end: int) -> None:
        for these in _constraints(jobs):
            await self._control("edit", these, "TimerRemove", str(lease_end))

    async def refresh(self, job: Remote, variable: str, credential: Path) -> None:
        await self._control("refresh", cluster_of(job), str(credential))


def _commands(lines: Iterable[str]) -> dict[str, str]:
    commands = {}
    for line in lines:
        if not (parts := _COMMAND.fullmatch(line)) or not line.isprintable() or line.endswith("\\"):
            raise ValueError(
                f"{line!r} is not a submit command; a schedd takes words such as '+Name=\"value\"'"
            )
        commands[re.sub(r"^\+", "MY.", parts[1])] = parts[2].strip()
    return commands


def _among(name: str, values: Sequence[object]) -> str:
    return f"member({name}, {{{', '.join(map(json.dumps, values))}}})"


def _these(jobs: Sequence[Remote]) -> str:
    clusters, tags = [cluster_of(job) for job in jobs], [job.tag for job in jobs]
    return f"{_among('ClusterId', clusters)} && {_among('GridTag', tags)}"


def _constraints(jobs: Sequence[Remote]) -> Iterator[str]:
    return (_these(jobs[start : start + _PER_CONSTRAINT]) for start in range(0, len(jobs), _PER_CONSTRAINT))


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _status_of(ad: Mapping[str, Any]) -> RemoteStatus:
    status, code = count_in(ad, "JobStatus"), count_in(ad, "HoldReasonCode")
    reason = str(ad.get({_HELD: "HoldReason", _REMOVED: "RemoveReason"}.get(status, ""), ""))
    state, runs, cause = STATES.get(str(status), (str(status),))[0], count_in(ad, "NumJobStarts"), None
    phase = {_IDLE: RemotePhase.QUEUED, _COMPLETED: RemotePhase.ENDED}.get(status, RemotePhase.RUNNING)
    if status == _HELD and code == _SPOOLING:
        phase = RemotePhase.QUEUED if "StageInFinish" in ad else RemotePhase.PREPARED
    elif status == _HELD and str(code) in HELD_ON_PURPOSE:
        phase = RemotePhase.QUEUED
    elif status == _HELD:
        phase, cause = RemotePhase.BLOCKED, hold_cause(ad)
    elif status == _REMOVED:
        phase, cause = RemotePhase.BLOCKED, Cause.CANCELLED
        if not runs and (reason.startswith("unsent: ") or "StageInFinish" not in ad):
            cause = Cause.UNSENT
        elif "PeriodicRemove" in reason and "EnteredCurrentStatus" in reason:
            cause, state, reason = Cause.TIME_LIMIT, "", ""
    host = str(ad.get("RemoteHost") or ad.get("LastRemoteHost") or "").rpartition("@")[2]
    return status_in(ad, phase, state, reason, host, cause)
