"""GridFTP, as FTP in stream mode (ftplib) whose commands are protected by GSI (RFC 2228).

File contents travel in the clear, as with Globus's own tools, and are checked by the server's checksum.
"""

from __future__ import annotations

import contextlib
import ftplib
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from credentials import CredentialError, keys, places
from credentials.ftp import ERRORS, PORT, Control
from gridmanager.data.endpoints.base import CHUNK, Endpoint, FileEntry, PartialFile, TransferError
from gridmanager.jobs.locations import DIGITS, Checksum, Location

_LONGEST_LISTING = 256 << 20
_FRESH_SECONDS = 20
"""For so long a login is used again, which spares many small files a handshake each."""
_ABSENT = re.compile(r"no such file|not found|does not exist", re.I)
_FULL = re.compile(r"no space|quota|permission denied|is a directory", re.I)


class GridFtpEndpoint(Endpoint):
    guarded = False

    def __init__(self, host: str, proxy: str | None, timeout: float) -> None:
        self._address = urlsplit(f"//{host}")
        self._proxy = Path(proxy) if proxy else places.default_proxy_path()
        self._timeout = timeout
        self._idle: deque[tuple[float, Control]] = deque()

    def stat(self, location: Location) -> FileEntry | None:
        with self._login(location) as ftp, _unless_absent():
            return _entry(ftp.sendcmd(f"MLST {_path(location)}").split("\n")[1])
        return None

    def children(self, folder: Location) -> Iterator[FileEntry]:
        entries = (_entry(line) for line in self._listing(folder))
        return (entry for entry in entries if entry.name not in (".", ".."))

    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        with self._login(location) as ftp:
            with ftp.transfercmd(f"RETR {_path(location)}", offset or None) as data:
                while chunk := data.recv(CHUNK):
                    yield chunk
            _await_end(ftp)

    def own_checksum(self, location: Location, algorithm: str) -> Checksum | None:
        size = self.existing(location).size or 0
        with self._login(location) as ftp, contextlib.suppress(ftplib.error_perm):
            assert ftp.sock
            ftp.sock.settimeout(self._timeout + size / 5e6)  # it is silent while it reads the file
            ftp.putcmd(f"CKSM {algorithm.upper()} 0 -1 {_path(location)}")
            digits = _await_end(ftp)[4:].strip().lower().zfill(8)
            ftp.sock.settimeout(self._timeout)
            if re.fullmatch(f"[0-9a-f]{{{DIGITS[algorithm]}}}", digits):
                return Checksum(algorithm, digits)
        return None

    def make_folder(self, location: Location) -> None:
        if location.path.strip("/") and not self.stat(location):
            self.make_folder(location.parent)
            try:
                with self._login(location) as ftp:
                    ftp.voidcmd(f"MKD {_path(location)}")
            except TransferError:
                if not self.stat(location):  # another transfer may have been first
                    raise

    def begin(self, draft: PartialFile, resume: bool) -> None:
        self.make_folder(draft.target.parent)
        if (there := self.stat(draft.target)) and there.folder:
            raise TransferError(f"{draft.target} is a folder; to copy into it, end its name with /")
        if resume and (earlier := self.stat(draft.location)):
            draft.offset = earlier.size or 0

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        with self._login(draft.target) as ftp:
            if draft.source.size:
                with contextlib.suppress(ftplib.error_perm):  # a server that counts space refuses the STOR
                    ftp.sendcmd(f"ALLO {draft.source.size}")
            with ftp.transfercmd(f"STOR {_path(draft.location)}", draft.offset or None) as data:
                for chunk in chunks:
                    data.sendall(chunk)
            _await_end(ftp)

    def publish(self, draft: PartialFile) -> None:
        with self._login(draft.target) as ftp:
            ftp.rename(_path(draft.location), _path(draft.target))

    def delete(self, location: Location, folder: bool = False) -> None:
        with self._login(location) as ftp, _unless_absent():
            ftp.voidcmd(f"{'RMD' if folder else 'DELE'} {_path(location)}")

    def delete_tree(self, folder: Location) -> None:
        with self._login(folder) as ftp:
            is_link = "unix.slink=" in ftp.sendcmd(f"MLST {_path(folder)}").lower()
        for entry in () if is_link else self.children(folder):
            if "/" in entry.name or not entry.name:
                raise TransferError(f"{folder} lists {entry.name!r}, which is no name of a file in it")
            (self.delete_tree if entry.folder else self.delete)(folder.child(entry.name))
        self.delete(folder, folder=not is_link)

    def _listing(self, folder: Location) -> list[str]:
        """It comes with the commands, which are protected."""
        with self._login(folder) as ftp:
            return ftp.sendcmd(f"MLSC {_path(folder)}").split("\n")[1:-1]

    @contextlib.contextmanager
    def _login(self, location: Location) -> Iterator[Control]:
        ftp = None
        try:
            with contextlib.suppress(IndexError):
                while ftp is None:
                    since, ftp = self._idle.pop()
                    if time.monotonic() > since + _FRESH_SECONDS:
                        ftp.close()
                        ftp = None
            if ftp is None:
                ftp = Control(self._timeout)
                ftp.connect(self._address.hostname or "", self._address.port or PORT)
                ftp.log_in(keys.load(self._proxy, self._proxy), ftp.host)
                ftp.longest_reply = _LONGEST_LISTING
                ftp.voidcmd("TYPE I")
                ftp.voidcmd("DCAU N")
            yield ftp
            self._idle.append((time.monotonic(), ftp))
            ftp = None
        except CredentialError as error:
            raise TransferError(f"{location}: {error}") from None
        except (*ERRORS, IndexError) as error:
            said = getattr(error, "strerror", None) or str(error) or "the connection was cut"
            # Globus answers 500 for a broken data connection as well as for a refusal.
            lasting = said.startswith(("53", "55")) or _ABSENT.search(said) or _FULL.search(said)
            raise TransferError(f"{location}: {said}", not lasting) from None
        finally:
            if ftp:
                ftp.close()


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except ftplib.error_perm as error:
        if not _ABSENT.search(str(error)):
            raise


def _await_end(ftp: Control) -> str:
    """Markers of progress come first."""
    while (reply := ftp.getresp()).startswith("1"):
        pass
    return reply


def _path(location: Location) -> str:
    path = (location.plain_path + location.query).rstrip("/") or "/"
    if "\r" in path or "\n" in path:
        raise TransferError("GridFTP cannot name a file that has a line end in its name")
    return path.encode(errors="surrogateescape").decode("latin-1")


def _entry(line: str) -> FileEntry:
    text, _, name = line.lstrip(" ").partition("; ")
    facts = {key.lower(): value for key, _, value in (fact.partition("=") for fact in text.split(";"))}
    name = name.encode("latin-1").decode(errors="surrogateescape")
    if facts.get("type", "").lower() in ("dir", "cdir", "pdir"):
        return FileEntry(name, folder=True)
    size = facts.get("size", "")
    return FileEntry(
        name, False, int(size) if size.isdecimal() else None, f"{size} {facts.get('modify', '')}"
    )
