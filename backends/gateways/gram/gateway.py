"""A Globus gatekeeper as a gateway. A job's id is its contact, and its files are in a folder of our own."""

from __future__ import annotations

import asyncio
import contextlib
import io
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, TypeVar

from backends.errors import NotSubmitted
from backends.gateways import base, sandbox
from backends.gateways.base import Envelope, Gateway, GatewayContext, Remote, RemotePhase, RemoteStatus
from backends.gateways.gram import protocol, rsl
from backends.gateways.gram.gridftp import GridFtpStaging
from backends.gateways.gram.protocol import Answer, Error, Gatekeeper, GramState, explain, job_path
from backends.gateways.gram.stagingjobs import NoCall, StagingJobs
from backends.gateways.gsi import in_thread
from gahp.messages import Code
from gahp.server import Failure
from glidein.peek import PEEK_BYTES
from glidein.status import Cause

AT_ONCE = 4
"""GRAM has no query for many jobs, so each has a connection of its own."""
_NO_CONTACT = "none"
_NOBODY = b"nobody\n"
_PHASES = {
    GramState.UNSUBMITTED: RemotePhase.PREPARED,
    GramState.STAGE_IN: RemotePhase.QUEUED,
    GramState.PENDING: RemotePhase.QUEUED,
    GramState.DONE: RemotePhase.ENDED,
}
_CAUSES = {
    Error.CANCELLED_BY_USER: Cause.CANCELLED,
    Error.CANCELLED_BY_SYSTEM: Cause.CANCELLED,
    Error.COMMIT_TIMED_OUT: Cause.UNSENT,
}
_RESTARTED = (0, Error.WAITING_FOR_COMMIT, Error.OLD_MANAGER_ALIVE)
_MANAGER_GONE = (Error.STOPPED, Error.PROXY_EXPIRED)
_T = TypeVar("_T")


class Gram(Gateway):
    defaults: ClassVar[Mapping[str, Any]] = {"folder": ".gridmanager/gram", "gridftp": "", "callback": ""}
    identity = "proxy"
    honours = frozenset({"cpus", "memory_mb", "nodes", "seconds", "queue", "project", "options"})
    delegates = frozenset({base.PROXY, base.TOKEN})

    def __init__(self, place: GatewayContext) -> None:
        super().__init__(place)
        self._gatekeeper = Gatekeeper(place.address, place.credential)
        self._staging = _staging(self._gatekeeper, place)
        if not isinstance(folder := place.settings["folder"], str) or not folder.isprintable():
            raise ValueError(f"the setting folder must be a path at the site, not {folder!r}")
        self._root = PurePosixPath(re.sub("^~(/+|$)", "", folder))
        self._manager = ""
        """Where the job manager has listened since it was last restarted. It has all the user's jobs."""
        self._restarting = asyncio.Lock()

    async def describe(self) -> dict[str, Any]:
        await in_thread(self._gatekeeper.ping)
        await self._staging.check()
        return {}

    async def prepare(self, envelope: Envelope) -> str:
        folder, note = self._folder(envelope.tag), self._note(envelope.tag)
        description = rsl.job(folder, envelope.request, self.place.settings["lease"])
        _write(note, _NO_CONTACT)
        try:
            await self._staging.put(folder, sandbox.first_files(envelope), create=True)
        except NoCall:
            note.unlink(missing_ok=True)
            raise
        answer = await in_thread(self._gatekeeper.request, description)
        if answer.error != Error.WAITING_FOR_COMMIT or not answer.contact:
            raise NotSubmitted(Cause.REFUSED, answer.explained)
        _write(note, answer.contact)
        self._manager = answer.contact.removesuffix(job_path(answer.contact))
        return answer.contact

    async def commit(self, job: Remote) -> None:
        await self._staging.put(self._folder(job.tag), sandbox.COMMITMENT)
        await self._order(job, protocol.COMMIT)

    async def query(self, jobs: Sequence[Remote]) -> Mapping[str, RemoteStatus | Failure]:
        async def look(job: Remote) -> RemoteStatus | Failure:
            try:
                answer = await self._tell(job, "status")
                return _status_of(answer) if answer else await self._forgotten(job)
            except Failure as failure:
                if failure.code != Code.FAULT:
                    raise  # the next job would fare no better
                return failure

        return dict(zip((job.tag for job in jobs), await _each(look, jobs), strict=True))

    async def download(self, job: Remote, name: str, target: Path) -> bool:
        with target.open("w+b") as file:
            found = await self._staging.get(f"{self._folder(job.tag)}/{name}", file)
        if not found:
            target.unlink()
        return found

    async def peek(self, job: Remote, stream: str, offset: int) -> bytes:
        await self._staging.get(f"{self._folder(job.tag)}/{stream}", data := io.BytesIO(), offset, PEEK_BYTES)
        return data.getvalue()

    async def cancel(self, jobs: Sequence[Remote], gently: bool) -> None:
        async def cancel(job: Remote) -> None:
            answer = await self._tell(job, "status") if gently else None
            if not gently or (answer and answer.state != GramState.ACTIVE):
                await self._order(job, "cancel")

        await _each(cancel, jobs)

    async def discard(self, jobs: Sequence[Remote]) -> None:
        async def release(job: Remote) -> None:
            # A job shows its end a moment before it is ready for this.
            for pause in (0, 1, 3):
                await asyncio.sleep(pause)
                if await self._order(job, protocol.COMMIT_END):
                    return

        await _each(release, jobs)
        await self._staging.remove([self._folder(job.tag) for job in jobs])

    async def find(self, tags: Sequence[str]) -> Sequence[Remote]:
        """GRAM has no search, so this reads the contacts that `prepare` noted."""
        return [
            Remote(tag, note.read_text() or _NO_CONTACT) for tag in tags if (note := self._note(tag)).exists()
        ]

    async def refresh(self, job: Remote, variable: str, credential: Path) -> None:
        await self._staging.put(self._folder(job.tag), sandbox.renewal(variable, credential))

    async def renewed(self, jobs: Sequence[Remote]) -> None:
        await _each(lambda job: self._order(job, "renew"), jobs)

    async def close(self) -> None:
        self._staging.close()

    def _folder(self, tag: str) -> str:
        return str(self._root / tag)

    def _note(self, tag: str) -> Path:
        return self.place.folder / tag / "contact"

    async def _forgotten(self, job: Remote) -> RemoteStatus:
        """The status of a job that its job manager has forgotten. Its folder shows if it ever started."""
        if job.id == _NO_CONTACT:
            return RemoteStatus(RemotePhase.ENDED)
        folder, owner = self._folder(job.tag), io.BytesIO()
        if await self._staging.get(f"{folder}/{sandbox.OWNER}", owner, length=100):
            unstarted = owner.getvalue() == _NOBODY
        elif unstarted := await self._staging.get(f"{folder}/{sandbox.LAUNCHER}", io.BytesIO(), length=1):
            await self._staging.put(folder, {sandbox.OWNER: _NOBODY})
        return RemoteStatus(
            RemotePhase.ENDED, "the site has forgotten it", cause=Cause.UNSENT if unstarted else None
        )

    async def _order(self, job: Remote, command: str) -> bool:
        """Send the job manager a command. False if the job is in no state for it, as when it has ended."""
        answer = await self._tell(job, command)
        if answer and answer.error not in (0, Error.WRONG_STATE):
            raise Failure(f"the job manager refused `{command}`: {answer.explained}")
        return not (answer and answer.error)

    async def _tell(self, job: Remote, command: str) -> Answer | None:
        """None if the site has forgotten the job. A job manager that is gone is started again."""
        if job.id == _NO_CONTACT:
            return None
        tried = self._contact(job)
        if answer := await self._try(tried, command):
            return answer
        async with self._restarting:
            if self._contact(job) != tried and (answer := await self._try(self._contact(job), command)):
                return answer
            restart = await in_thread(self._gatekeeper.request, rsl.restart(job.id))
            if restart.error == Error.NO_STATE_FILE:
                return None
            if restart.error not in _RESTARTED or not restart.contact:
                raise Failure(f"the job manager cannot be restarted: {restart.explained}")
            self._manager = restart.contact.removesuffix(job_path(restart.contact))
            # A restart waits for a commit too. The launcher stops a job for which that is the first.
            await in_thread(self._gatekeeper.tell, restart.contact, protocol.COMMIT)
        answer = await in_thread(self._gatekeeper.tell, restart.contact, command)
        return None if answer.error == Error.UNKNOWN_JOB else answer

    async def _try(self, contact: str, command: str) -> Answer | None:
        """The answer at this contact, or None if no job manager there has the job any more."""
        with contextlib.suppress(Failure):
            answer = await in_thread(self._gatekeeper.tell, contact, command)
            if answer.error != Error.UNKNOWN_JOB and answer.failure not in _MANAGER_GONE:
                return answer
        return None

    def _contact(self, job: Remote) -> str:
        return self._manager + job_path(job.id) if self._manager else job.id


def _status_of(answer: Answer) -> RemoteStatus | Failure:
    if answer.error:
        return Failure(f"the job manager does not tell its state: {answer.explained}")
    if answer.state == GramState.FAILED:
        cause = next((cause for error, cause in _CAUSES.items() if error == answer.failure), Cause.REFUSED)
        return RemoteStatus(RemotePhase.ENDED, explain(answer.failure, answer.message), cause=cause)
    state = next((state for state in GramState if state == answer.state), None)
    if state is None:
        return RemoteStatus(RemotePhase.RUNNING, f"state {answer.state}")
    return RemoteStatus(_PHASES.get(state, RemotePhase.RUNNING), state.name)


async def _each(step: Callable[[Remote], Awaitable[_T]], jobs: Sequence[Remote]) -> list[_T]:
    results: list[_T] = []
    for start in range(0, len(jobs), AT_ONCE):
        for result in await asyncio.gather(*map(step, jobs[start : start + AT_ONCE]), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


def _write(note: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # without it, a folder may stay at the site
        note.write_text(text)


def _staging(gatekeeper: Gatekeeper, place: GatewayContext) -> GridFtpStaging | StagingJobs:
    """GRAM itself carries no files. Both ways take paths that are absolute or start at the user's home."""
    gridftp, callback = (_endpoint(name, place.settings[name]) for name in ("gridftp", "callback"))
    if any(gridftp):
        return GridFtpStaging(gridftp[0] or gatekeeper.host, gridftp[1], place.credential)
    return StagingJobs(gatekeeper, *callback)


def _endpoint(name: str, value: object) -> tuple[str, int]:
    pattern = r"(?:(\w[\w.-]*)|\[([0-9a-fA-F:]+)\])?(?::([0-9]{1,5}))?"
    parts = re.fullmatch(pattern, value, re.A) if isinstance(value, str) else None
    if not parts or int(parts[3] or 0) > 65535:
        raise ValueError(f"the setting {name} must be HOST, HOST:PORT or :PORT, not {value!r}")
    return parts[1] or parts[2] or "", int(parts[3] or 0)
