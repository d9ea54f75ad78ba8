"""Sends entries to the site's store: small ones together in archives, and large ones in pieces."""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Sequence

from backends.errors import NotSubmitted
from backends.files.folder import Archive, Folder
from backends.runner.entries import EntryReader
from backends.shell.connection import MAX_TRANSFERS, SMALLEST_PIECE
from backends.shell.requests import ShellReply
from gahp.inputs import StoreEntry
from gahp.server import Failure
from glidein.status import Cause

_WORTH_A_REQUEST = 1 << 20
"""An archive of this size is sent at once if no other request is under way."""

Progress = dict[str, tuple[int, int]]
"""Bytes moved and bytes in all, by the name of each large transfer under way."""


class Upload:
    """Entries gather under tmp/, and enter the store only when whole. Each request is safe to repeat.

    The next request is made ready while the last one travels. The middle pieces of an entry also travel side
    by side, so that the link does not rest while the site finishes with one.
    """

    def __init__(self, folder: Folder, progress: Progress, entries: Sequence[StoreEntry]) -> None:
        self.stored = 0
        self._place = f"tmp/{secrets.token_hex(12)}"
        self._name = "sending " + max(entries, key=lambda entry: entry.size).source
        self._folder = folder
        self._progress = progress
        self._entries = entries
        self._archive = Archive()
        self._total = sum(entry.size for entry in entries)
        self._sent = 0
        self._travelling: deque[asyncio.Task[ShellReply]] = deque()

    async def run(self, is_wanted: Callable[[str], bool]) -> dict[str, str | NotSubmitted]:
        """Returns the name of each entry, or why it was not sent, by its key. Raises Failure."""
        sent: dict[str, str | NotSubmitted] = {}
        try:
            for entry in self._entries:
                try:
                    sent[entry.key] = await self._send(entry, is_wanted)
                except OSError as error:
                    sent[entry.key] = unreadable(error)
            names = "".join(f"{name}\n" for name in sent.values() if isinstance(name, str))
            self._archive.add("names", names.encode())
            await self._request(f"gm_enter {self._place} {self._folder.last_epoch}", self._archive.finish())
            await self._arrived()
        except Failure:
            self._abandon()
            await self._folder.remove([self._place])
            raise
        finally:
            self._abandon()
            self._progress.pop(self._name, None)
        return sent

    async def _send(self, entry: StoreEntry, is_wanted: Callable[[str], bool]) -> str | NotSubmitted:
        reader, path, before = EntryReader(entry), f"{self._place}/{entry.key}", self._sent
        while not reader.ended:
            if not is_wanted(entry.key):
                return NotSubmitted(Cause.UNSENT, "the transfer was called off")
            start, data = reader.size, await asyncio.to_thread(reader.read, self._folder.connection.piece)
            if reader.ended and not start:
                self._archive.add(reader.name, data, 0o400)
                break
            command = f"mkdir -p {self._place} && dd of={path} bs={SMALLEST_PIECE} conv=notrunc"
            command += f" seek={start // SMALLEST_PIECE} && [ $(($(wc -c <{path}))) -ge {reader.size} ]"
            await self._request(command, data, MAX_TRANSFERS - 1 if start and not reader.ended else 0)
            self._sent = before + min(reader.size, entry.size)
        self._sent, self.stored = before + entry.size, self.stored + reader.size
        piece, size = self._folder.connection.piece, len(self._archive)
        if size >= piece or (size >= _WORTH_A_REQUEST and all(each.done() for each in self._travelling)):
            archive, self._archive = self._archive, Archive()
            await self._request(f"mkdir -p {self._place} && gm_unpack {self._place}", archive.finish())
        return reader.name

    def _abandon(self) -> None:
        for request in self._travelling:
            if not (request.cancel() or request.cancelled()):
                request.exception()  # it met the same fault as the one that was reported

    async def _request(self, command: str, data: bytes, beside: int = 0) -> None:
        await self._arrived(beside)
        if self._total > 8 << 20:
            self._progress[self._name] = (self._sent, self._total)
        self._travelling.append(asyncio.create_task(self._folder.run(command, data, transfer=True)))

    async def _arrived(self, all_but: int = 0) -> None:
        while len(self._travelling) > all_but:
            (await self._travelling.popleft()).checked("store the inputs at the site")


def unreadable(error: OSError) -> NotSubmitted:
    return NotSubmitted(Cause.BAD_INPUT, f"cannot read {error.filename}: {error.strerror}")
