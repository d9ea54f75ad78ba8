"""The site's copy of the inputs. Each crosses the network once, and again only if the site lost it."""

from __future__ import annotations

import asyncio
import itertools
import re
import secrets
import shlex
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence

from backends.errors import NotSubmitted
from backends.files.folder import Archive, Folder
from backends.shell.connection import MAX_TRANSFERS, SMALLEST_PIECE
from backends.shell.requests import ShellReply
from gahp.inputs import InputSet, Member
from gahp.server import Failure
from glidein.plan import Launch
from glidein.status import Cause

_WORTH_A_REQUEST = 1 << 20
"""An archive of this size is sent at once if no other request is under way."""

Progress = dict[str, tuple[int, int]]
"""Bytes moved and bytes in all, by the name of each large transfer under way."""


class Cache:
    def __init__(self, folder: Folder, progress: Progress) -> None:
        self._folder = folder
        self._progress = progress
        self._input_sets: dict[str, list[InputSet]] = {}
        """By tag, from staging until the job file that names them is at the site."""
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)
        self._sending: dict[str, asyncio.Task[dict[str, NotSubmitted]]] = {}
        self._last_used: dict[str, float] = {}
        self._sweeping = asyncio.Lock()

    def input_sets(self, tag: str) -> list[InputSet]:
        return self._input_sets[tag]

    def forget(self, tag: str) -> None:
        for input_set in self._input_sets.pop(tag, ()):
            self._last_used[input_set.key] = asyncio.get_running_loop().time()
            self._wanted[input_set.key].discard(tag)
            if not self._wanted[input_set.key]:
                del self._wanted[input_set.key]

    async def stage(self, launches: Sequence[Launch]) -> dict[str, NotSubmitted]:
        async with self._sweeping:
            self._input_sets.update((launch["tag"], []) for launch in launches)
        listed, failed = await asyncio.to_thread(_list, launches)
        needed: dict[str, InputSet] = {}
        for tag, input_sets in listed.items():
            if tag in self._input_sets:
                self._input_sets[tag] = input_sets
                for input_set in input_sets:
                    self._wanted[input_set.key].add(tag)
                    needed[input_set.key] = input_set
        if new := [input_set for key, input_set in needed.items() if key not in self._sending]:
            self._sending.update(dict.fromkeys((p.key for p in new), asyncio.create_task(self._provide(new))))
        errors: dict[str, NotSubmitted] = {}
        for task in {self._sending[key] for key in needed}:
            errors |= await task
        for tag, input_sets in listed.items():
            failed.update((tag, errors[input_set.key]) for input_set in input_sets if input_set.key in errors)
        return failed

    async def sweep(self, linger: float) -> None:
        """Remove the inputs and submissions that no attempt has needed for `linger` seconds."""
        async with self._sweeping:
            if self._input_sets or self._sending:
                return
            listing = (
                'set --; cd attempts && set -- *; cd ..; gm_headers "$@"; ls -d cache/* submissions/* tmp/*'
            )
            used, present = set(), []
            for line in (await self._folder.run(listing)).text.splitlines():
                if re.fullmatch(r"(cache|tmp)/[0-9a-f]{24}|submissions/g[0-9a-f]{12}", line):
                    present.append(line)
                else:
                    used.update(line.split())
            since = asyncio.get_running_loop().time() - linger
            self._last_used = {key: time for key, time in self._last_used.items() if time > since}
            used.update(self._last_used)
            await self._folder.remove([path for path in present if path.partition("/")[2] not in used])

    async def _provide(self, input_sets: list[InputSet]) -> dict[str, NotSubmitted]:
        """Send those that the site lacks. Returns the keys that failed."""
        try:
            counts = " ".join(f"{input_set.key}:{input_set.files}" for input_set in input_sets)
            reply = await self._folder.run("gm_missing $(cat)", counts.encode())
            missing = set(reply.checked("look for the inputs").text.split())
            return await self._upload([input_set for input_set in input_sets if input_set.key in missing])
        except Failure as failure:
            return {input_set.key: NotSubmitted.after(failure) for input_set in input_sets}
        finally:
            for input_set in input_sets:
                del self._sending[input_set.key]

    async def _upload(self, input_sets: list[InputSet]) -> dict[str, NotSubmitted]:
        """Inputs gather under tmp/, and enter the cache only when whole."""
        if not input_sets:
            return {}
        upload = _Upload(self._folder, self._progress, input_sets)
        failed = {}
        try:
            for input_set in input_sets:
                try:
                    for member, start in upload.pieces(input_set):
                        if input_set.key not in self._wanted:
                            failed[input_set.key] = NotSubmitted(Cause.UNSENT, "the transfer was called off")
                            break
                        await upload.send(input_set, member, start)
                except OSError as error:
                    failed[input_set.key] = _unreadable(error)
            await upload.finish([input_set.key for input_set in input_sets if input_set.key not in failed])
        except Failure:
            upload.abandon()
            await self._folder.remove([upload.place])
            raise
        finally:
            upload.abandon()
            self._progress.pop(upload.name, None)
        return failed


class _Upload:
    """Small files travel together in archives, and large ones in pieces. Each request is safe to repeat.

    The next request is made ready while the last one travels. The middle pieces of a file also travel side by
    side, so that the link does not rest while the site finishes with one.
    """

    def __init__(self, folder: Folder, progress: Progress, input_sets: Sequence[InputSet]) -> None:
        self.place = f"tmp/{secrets.token_hex(12)}"
        self.name = "sending " + max(input_sets, key=lambda input_set: input_set.size).source
        self._folder = folder
        self._progress = progress
        self._archive = Archive()
        self._total = sum(input_set.size for input_set in input_sets)
        self._sent = 0
        self._length = 0
        self._files = itertools.count()
        self._travelling: deque[asyncio.Task[ShellReply]] = deque()

    def pieces(self, input_set: InputSet) -> Iterator[tuple[Member, int]]:
        for member in input_set.members:
            start = 0
            while start == 0 or start < (member.size or 0):
                self._length = self._folder.connection.piece
                yield member, start
                start += self._length

    async def send(self, input_set: InputSet, member: Member, start: int) -> None:
        name = f"{input_set.key}/{member.name}"
        if member.size is None:
            self._archive.add(name, None, member.mode)
        elif member.size <= self._length and start == 0:
            self._archive.add(name, member.read(0, member.size), member.mode)
            self._sent += member.size
            if not next(self._files) % 64 and self._under_way:
                await asyncio.sleep(0)  # it moves only while the loop runs
        else:
            await self._flush()
            data = await asyncio.to_thread(member.read, start, self._length)
            path, end = shlex.quote(f"{self.place}/{name}"), start + len(data)
            command = f"dd of={path} bs={SMALLEST_PIECE} seek={start // SMALLEST_PIECE} conv=notrunc"
            command += f" && [ $(($(wc -c <{path}))) -ge {end} ]"
            if end == member.size:
                command += f" && chmod {member.mode:o} {path}"
            beside = MAX_TRANSFERS - 1 if start and end < member.size else 0
            await self._request(f"chmod u+w {path} 2>/dev/null; {command}", data, beside)
            self._sent += len(data)
        piece, size = self._folder.connection.piece, len(self._archive)
        if size >= piece or (size >= _WORTH_A_REQUEST and not self._under_way):
            await self._flush()

    async def finish(self, keys: Collection[str]) -> None:
        await self._flush()
        # An entry that a repeat of this request has already moved is skipped.
        move = 'for key in $(cat); do [ -d "$key" ] && [ ! -e "../../cache/$key" ] && echo "$key"; done'
        move += """ | xargs sh -c '[ $# = 0 ] || exec mv "$@" ../../cache/' sh"""
        await self._request(
            f"mkdir -p {self.place} && (cd {self.place} && {move}) && gm_remove {self.place}",
            " ".join(keys).encode(),
        )
        await self._arrived()

    def abandon(self) -> None:
        for request in self._travelling:
            if not (request.cancel() or request.cancelled()):
                request.exception()  # it met the same fault as the one that was reported

    async def _flush(self) -> None:
        if len(self._archive):
            archive, self._archive = self._archive, Archive()
            await self._request(f"mkdir -p {self.place} && gm_unpack {self.place}", archive.finish())

    async def _request(self, command: str, data: bytes, beside: int = 0) -> None:
        await self._arrived(beside)
        if self._total > 8 << 20:
            self._progress[self.name] = (self._sent, self._total)
        self._travelling.append(asyncio.create_task(self._folder.run(command, data, transfer=True)))

    @property
    def _under_way(self) -> bool:
        return not all(request.done() for request in self._travelling)

    async def _arrived(self, all_but: int = 0) -> None:
        while len(self._travelling) > all_but:
            (await self._travelling.popleft()).checked("store the inputs at the site")


def _list(launches: Sequence[Launch]) -> tuple[dict[str, list[InputSet]], dict[str, NotSubmitted]]:
    known: dict[tuple[str, str], InputSet] = {}
    listed, failed = {}, {}
    for launch in launches:
        try:
            input_sets = {}
            for item in launch["inputs"]:
                if (identity := (item["source"], item["name"])) not in known:
                    known[identity] = InputSet.of(item)
                input_sets[known[identity].key] = known[identity]
            listed[launch["tag"]] = list(input_sets.values())
        except OSError as error:
            failed[launch["tag"]] = _unreadable(error)
    return listed, failed


def _unreadable(error: OSError) -> NotSubmitted:
    return NotSubmitted(Cause.BAD_INPUT, f"cannot read {error.filename}: {error.strerror}")
