"""The steps of `BatchSite`, carried out by shell commands in the queue's folder."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from backends.batch.packing import pack_submission
from backends.batch.site import FolderScan, SubmitReceipt
from backends.dialects.base import OVERTIME, Dialect, Entry, Request, Submission
from backends.errors import NotSubmitted
from backends.files.credentials import CredentialFolder
from backends.files.folder import Archive, Folder
from backends.files.store import SiteStore
from backends.runner.statefile import StateFile
from backends.shell.environment import LoginEnvironment
from gahp.server import Failure
from glidein.plan import Launch
from glidein.status import Cause, summary

_GATE_CLOSED, _NOT_WRITTEN = 74, 75
_LOG_TAIL = 4096
_REMEMBERED = 200
_HEADER = re.compile(r"^(\w+) (g[0-9a-f]{12}) (\d{1,9})/(\d{1,9})\b", re.M | re.A)


def _kind(request: Request) -> Hashable:
    """What a site's rules on the form of a request are likely to depend on."""
    return request.queue, request.project, request.options, bool(request.gpus)


class ShellSite:
    def __init__(
        self, folder: Folder, dialect: Dialect, store: SiteStore, login: LoginEnvironment | None = None
    ) -> None:
        self.dialect = dialect
        self.store = store
        self.credentials = CredentialFolder(folder)
        self._folder = folder
        self._login = login
        self._forms: dict[Hashable, str] = {}
        """The form that the site takes for each kind of request, once it has refused another."""
        self._in_backlog: dict[str, Launch] = {}
        """A launch of each of the latest submissions that the backlog may hand to the scheduler."""

    async def fence(self) -> None:
        await self._folder.fence()

    async def stage(self, launches: Sequence[Launch]) -> Mapping[str, NotSubmitted]:
        failed = await self.store.stage(launches)
        if needy := [launch for launch in launches if launch.get("credentials")]:
            try:
                await self.credentials.store(
                    {name for each in needy for name in each["credentials"].values()}
                )
            except Failure as failure:
                return {launch["tag"]: NotSubmitted.after(failure) for launch in needy} | failed
        return failed

    def forget(self, tag: str) -> None:
        self.store.forget(tag)

    async def submit(self, name: str, launches: Sequence[Launch]) -> str:
        submission = self._submission(name, launches[0], len(launches))
        login = self._login if not submission.request.parked else None
        more = await login.files() if login else {}
        try:
            command, files = pack_submission(submission, launches, self.dialect, self.store.recipes)
        except ValueError as error:
            raise NotSubmitted(Cause.REFUSED, str(error)) from None
        if login:
            files |= {f"submission/{file}": content for file, content in more.items()}
            command = login.around(command)
        if "submission/part" in files:
            self._in_backlog = dict([*self._in_backlog.items()][-_REMEMBERED:]) | {name: launches[0]}
        archive = Archive()
        for path, content in files.items():
            archive.add(path, content, 0o700 if path == "submission/script" else 0o600)
        words = shlex.join([str(self._folder.epoch), name, command])
        reply = await self._folder.run(f"gm_submit {words}", archive.finish())
        if reply.status == _GATE_CLOSED:
            raise NotSubmitted(Cause.UNSENT, "")
        if reply.status == _NOT_WRITTEN:
            raise NotSubmitted(
                Cause.SITE_FAULT, f"cannot write in {self._folder.path}: {summary(reply.errors)}"
            )
        return reply.checked("submit").text

    def wording(self, request: Mapping[str, Any], count: int) -> str:
        """The command for the first array of so many jobs, with our names left open. Raises ValueError."""
        wanted = Request.of(request)
        size = 1 if wanted.goes_alone else min(count, self.dialect.max_array)
        return self.dialect.submit(
            Submission("NAME", "FOLDER", size, wanted, self._forms.get(_kind(wanted), ""))
        )

    async def reword(self, name: str, launch: Launch) -> bool:
        submission = self._submission(name, launch, 1)
        trials = dict(self.dialect.trials(submission))

        async def passes(trial: str) -> bool:
            # It needs the environment as the submit command did, for SBATCH_ACCOUNT and the like.
            setting = (await self._login.files()).get("environment", b"") if self._login else b""
            command = f'cd submissions/{name} && {{ eval "$(cat)"; {trial}; }}'
            return (await self._folder.run(command, setting)).status == 0

        if len(trials) < 2 or await passes(trials.pop(submission.form)):  # then the form was not at fault
            return False
        for form, trial in trials.items():
            if await passes(trial):
                self._forms[_kind(submission.request)] = form
                return True
        return False

    async def survey(self, tags: Collection[str]) -> FolderScan:
        return await self._state_files("gm_survey", list(tags))

    async def rename(self, moves: Sequence[tuple[str, str, str]]) -> Mapping[str, StateFile]:
        return (await self._state_files("gm_rename", [word for move in moves for word in move])).state_files

    async def receipts(self, tags: Collection[str]) -> Mapping[str, SubmitReceipt]:
        headers = await self._headers(tags)
        names = sorted({name for name, _, _ in headers.values()})
        # Look for the unfinished receipt first: it is renamed when the submit command ends.
        listing = "; ".join(
            f"ls submissions/{name}/receipt.part submissions/{name}/receipt" for name in names
        )
        found = (await self._folder.run(listing or "true")).text.split()
        finished = [name for name in names if f"submissions/{name}/receipt" in found]
        texts = await self._folder.read([(f"submissions/{name}/receipt", 0, 1 << 20) for name in finished])
        outputs = {name: text.decode(errors="replace") for name, text in zip(finished, texts, strict=True)}
        return {
            tag: SubmitReceipt(name, number, count, outputs.get(name), any(name in path for path in found))
            for tag, (name, number, count) in headers.items()
        }

    async def scheduler_logs(self, tags: Mapping[str, str]) -> Mapping[str, str]:
        headers = await self._headers(tags)
        logs = await self._tails(
            {tag: f"submissions/{name}/{tags[tag] or f'{n}.log'}" for tag, (name, n, _) in headers.items()}
        )
        parts = await self._tails({tag: f"attempts/{tag}/scheduler.log" for tag in headers if not tags[tag]})
        logs = {tag: parts.get(tag) or log for tag, log in logs.items()}
        late = (await self._folder.run(f"gm_overtime {shlex.join(logs)}")).text.split()
        return {tag: f"{log}\n{OVERTIME}" if tag in late else log for tag, log in logs.items()}

    async def wrapper_logs(self, runs: Mapping[str, int]) -> Mapping[str, str]:
        return await self._tails({tag: f"attempts/{tag}/run.{run}/log" for tag, run in runs.items()})

    async def query(self, ids: Collection[str]) -> Sequence[Entry]:
        reply = await self._folder.connection.run(self.dialect.query(ids))
        try:
            entries = self.dialect.parse_query(reply.checked("ask the scheduler").text)
        except ValueError as error:
            raise Failure(f"cannot read the scheduler's list of jobs: {summary(str(error))}") from None
        refused = {entry.name for entry in entries if entry.cause in (Cause.REFUSED, Cause.DECLINED)}
        for name in refused & self._in_backlog.keys():
            if await self.reword(name, self._in_backlog.pop(name)):
                entries = [
                    replace(e, cause=Cause.MISSHAPEN) if e.cause and e.name == name else e for e in entries
                ]
        return entries

    async def cancel(self, ids: Sequence[str]) -> None:
        for start in range(0, len(ids), 500):
            await self._folder.connection.run(self.dialect.cancel(ids[start : start + 500]))

    async def discard(self, tags: Collection[str]) -> None:
        await self._folder.remove([f"attempts/{tag}" for tag in tags])

    def _submission(self, name: str, launch: Launch, count: int) -> Submission:
        folder, request = f"{self._folder.path}/submissions/{name}", Request.of(launch["request"])
        return Submission(name, folder, count, request, self._forms.get(_kind(request), ""))

    async def _state_files(self, command: str, words: Sequence[str]) -> FolderScan:
        state_files = {}
        hints: dict[str, str] = {}
        reply = (await self._folder.run(f"{command} {shlex.join(words)}")).checked("read the queue's folder")
        for line in reply.text.splitlines():
            tag, _, name = line.partition(" ")
            if name.startswith("!"):
                hints[tag] = "done" if hints.get(tag) == "done" else name[1:]
            else:
                state_files[tag] = StateFile.parse(name)
        return FolderScan(state_files, hints)

    async def _headers(self, tags: Collection[str]) -> dict[str, tuple[str, int, int]]:
        reply = await self._folder.run(f"gm_headers {shlex.join(tags)}")
        found = _HEADER.findall(reply.checked("read the queue's folder").text)
        return {
            tag: (name, int(n), int(count))
            for tag, name, n, count in found
            if tag in tags and 0 < int(n) <= int(count)
        }

    async def _tails(self, paths: Mapping[str, str]) -> dict[str, str]:
        texts = await self._folder.read([(path, -_LOG_TAIL, _LOG_TAIL) for path in paths.values()])
        return {tag: text.decode(errors="replace") for tag, text in zip(paths, texts, strict=True)}
