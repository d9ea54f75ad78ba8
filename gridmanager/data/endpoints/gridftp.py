"""Files on a GridFTP server."""

from __future__ import annotations

import calendar
import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from credentials import CredentialError, keys, places
from credentials.errors import Unreachable
from credentials.gridftp import FtpRefusal, GridFtpClient, GridFtpSession
from gridmanager.data.endpoints import base
from gridmanager.data.endpoints.base import Endpoint, FileEntry, PartialFile, TransferError
from gridmanager.jobs.locations import DIGITS, Checksum, Location

_LASTING = re.compile(r"no space|quota|permission denied|is a directory", re.I)


class GridFtpEndpoint(Endpoint):
    def __init__(self, host: str, proxy: str | None, timeout: float) -> None:
        address, path = urlsplit(f"//{host}"), Path(proxy) if proxy else places.default_proxy_path()
        self._client = GridFtpClient(
            address.hostname or "", address.port, lambda: keys.load(path, path), timeout
        )
        self._behind: float | None = None
        """The most that the server's clock is behind ours. Only the time of a new file shows that."""

    def stat(self, location: Location) -> FileEntry | None:
        with self._session(location) as session:
            reply = session.ask_if_there(f"MLST {_path(location)}")
        return None if reply is None else _entry(reply.partition("\n")[2].partition("\n")[0])

    def occupant(self, location: Location) -> FileEntry | None:
        there = self.stat(location)
        if there is None or self._behind is None or (modified := _modified(there)) is None:
            return there
        return replace(there, modified_by=base.on_our_clock(modified, time.time() - self._behind))

    def children(self, folder: Location) -> Iterator[FileEntry]:
        with self._session(folder) as session:
            entries = map(_entry, session.ask(f"MLSC {_path(folder)}").split("\n")[1:-1])
        return (entry for entry in entries if entry.name not in (".", ".."))

    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        entry = entry if entry.version else self.existing(location)
        if entry.size is None:
            raise TransferError(f"{location} has no size, and so is no plain file")
        with self._session(location) as session:
            yield from session.retrieve(_path(location), offset, entry.size - offset)
        if self.existing(location).version != entry.version:
            raise base.changed(location)

    def own_checksum(self, location: Location, algorithm: str) -> Checksum | None:
        reading = (self.existing(location).size or 0) / 5e6  # the server is silent meanwhile
        with self._session(location) as session, contextlib.suppress(FtpRefusal):
            digits = session.ask(f"CKSM {algorithm.upper()} 0 -1 {_path(location)}", reading).lower().zfill(8)
            if re.fullmatch(f"[0-9a-f]{{{DIGITS[algorithm]}}}", digits):
                return Checksum(algorithm, digits)
        return None

    def make_folder(self, location: Location, umask: int = 0) -> None:
        if location.path.strip("/") and not self.stat(location):
            self.make_folder(location.parent)
            try:
                with self._session(location) as session:
                    session.ask(f"MKD {_path(location)}")
            except TransferError:
                if not self.stat(location):  # another transfer may have been first
                    raise

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        with self._session(draft.target) as session:
            if draft.source.size:
                with contextlib.suppress(FtpRefusal):  # a server that counts space refuses the STOR
                    session.ask(f"ALLO {draft.source.size}")
            session.store(_path(draft.location), chunks, draft.offset)
        if (now := _modified(self.existing(draft.location))) is not None:
            self._behind = time.time() - now

    def publish(self, draft: PartialFile) -> None:
        with self._session(draft.target) as session:
            session.ask(f"RNFR {_path(draft.location)}")
            session.ask(f"RNTO {_path(draft.target)}")

    def delete(self, location: Location, folder: bool = False) -> None:
        with self._session(location) as session:
            session.ask_if_there(f"{'RMD' if folder else 'DELE'} {_path(location)}")

    def delete_tree(self, folder: Location) -> None:
        with self._session(folder) as session:
            is_link = "unix.slink=" in session.ask(f"MLST {_path(folder)}").lower()
        for entry in () if is_link else self.children(folder):
            if "/" in entry.name or not entry.name:
                raise TransferError(f"{folder} lists {entry.name!r}, which is no name of a file in it")
            (self.delete_tree if entry.folder else self.delete)(folder.child(entry.name))
        self.delete(folder, folder=not is_link)

    @contextlib.contextmanager
    def _session(self, location: Location) -> Iterator[GridFtpSession]:
        try:
            with self._client.session() as session:
                yield session
        except FtpRefusal as refusal:
            # Globus answers 500 for a broken data connection as well as for a refusal.
            lasting = refusal.code // 10 in (53, 55) or refusal.absent or _LASTING.search(str(refusal))
            raise TransferError(f"{location}: {refusal}", not lasting) from None
        except CredentialError as error:
            raise TransferError(f"{location}: {error}", isinstance(error, Unreachable)) from None


def _path(location: Location) -> str:
    return (location.plain_path + location.query).rstrip("/") or "/"


def _modified(entry: FileEntry) -> float | None:
    """From the `modify` fact of RFC 3659, with which its version ends."""
    with contextlib.suppress(ValueError):
        return calendar.timegm(time.strptime(entry.version.partition(" ")[2][:14], "%Y%m%d%H%M%S"))
    return None


def _entry(line: str) -> FileEntry:
    text, _, name = line.lstrip(" ").partition("; ")
    facts = {key.lower(): value for key, _, value in (fact.partition("=") for fact in text.split(";"))}
    if facts.get("type", "").lower() in ("dir", "cdir", "pdir"):
        return FileEntry(name, folder=True)
    size = facts.get("size", "")
    return FileEntry(
        name, False, int(size) if size.isdecimal() else None, f"{size} {facts.get('modify', '')}"
    )
