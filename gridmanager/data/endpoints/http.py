"""HTTP, and WebDAV for all but reading a file."""

from __future__ import annotations

import base64
import binascii
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from xml.etree.ElementTree import Element, ParseError

import requests
from defusedxml import ElementTree

from gridmanager.data.endpoints import base
from gridmanager.data.endpoints.base import CHUNK, Endpoint, FileEntry, PartialFile, TransferError
from gridmanager.data.endpoints.webserver import WebServer, url_of
from gridmanager.jobs.locations import DIGITS, Checksum, Location

_ABSENT = (404, 410)
_NOT_SO = (400, 403, 405, 501)
"""The answers of a server that does not take a question in that form."""
_NOT_EMPTY = 409
"""XRootD deletes only an empty folder."""
_LONGEST_LISTING = 256 << 20
_DIGESTS = {"sha-256": "sha256", "sha-512": "sha512", "sha": "sha1", "md5": "md5", "adler32": "adler32"}
_FACTS = b"<resourcetype/><getcontentlength/><getlastmodified/>"


class _Listing(NamedTuple):
    """The answer to a PROPFIND."""

    tree: Element
    server: str
    now: float | None
    """By that server's clock."""


class _Sized:
    """A body that `requests` sends with a Content-Length."""

    def __init__(self, chunks: Iterable[bytes], size: int) -> None:
        self._chunks, self.len = chunks, size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)


class Http(Endpoint):
    def __init__(self, server: WebServer, data_servers: Callable[[], list[WebServer]] = list) -> None:
        """A redirector's `data_servers` are each asked for their part of a folder."""
        self.server = server
        self._data_servers = data_servers
        self._ask = server.ask
        self._has_looked = False

    def stat(self, location: Location) -> FileEntry | None:
        found = []
        if location.path.endswith("/") or location.scheme.startswith("dav"):
            found = self._properties(location, depth=0)
            if not found or found[0].folder:
                return FileEntry(folder=True) if found else None
        digests = {"Want-Digest": "sha-256, adler32;q=0.5, md5;q=0.3", "Want-Repr-Digest": "sha-256=10"}
        # XRootD with no checksums refuses to be asked for one. A signed URL is often good for GET alone.
        for method, headers in (("HEAD", digests), ("HEAD", {}), ("GET", digests)):
            accepted = _ABSENT if method == "GET" else (*_ABSENT, *_NOT_SO)
            with self._ask(method, location, headers, accepted) as response:
                if response.status_code in (200, *_ABSENT):
                    break
        if not response.ok:
            return None
        if urlsplit(response.url).path == f"{location.path}/":
            return FileEntry(folder=True)
        if not found and self._is_xrootd:  # whose HEAD shows a folder as a file
            with contextlib.suppress(TransferError):
                found = self._properties(location, depth=0)
            if found and found[0].folder:
                return FileEntry(folder=True)
        size = response.headers.get("Content-Length", "")
        checksum = next(iter(_digests(response.headers).values()), None)
        return FileEntry("", False, _number(size), _version(response.headers), checksum)

    def occupant(self, location: Location) -> FileEntry | None:
        return next(iter(self._properties(location, depth=0)), None)

    def children(self, folder: Location) -> Iterator[FileEntry]:
        inside = folder.plain_path.rstrip("/") + "/"
        parts = [at._listed(there, depth=1) for at, there in self._parts(folder)]
        entries = {entry.name: entry for part in parts for entry in part}
        for entry in entries.values():
            if not f"{entry.name}/".startswith(inside):
                raise TransferError(f"{folder} lists {entry.name!r}, which is not in it")
            if name := entry.name[len(inside) :]:
                yield replace(entry, name=name)

    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        if offset and offset == entry.size:
            return
        with self._ask("GET", location, {"Range": f"bytes={offset}-"} if offset else {}) as response:
            if entry.version and _version(response.headers) not in ("", entry.version):
                raise base.changed(location)
            if response.status_code == 206:
                if not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                    raise TransferError(f"{location} sent another part than was asked for")
                offset = 0
            # A .gz file may be labelled as an encoding, and is still wanted as it is.
            for chunk in response.raw.stream(CHUNK // 4, decode_content=False):
                yield chunk[offset:]  # from a server that ignores ranges
                offset = max(offset - len(chunk), 0)

    def own_checksum(self, location: Location, algorithm: str) -> Checksum | None:
        name = next(name for name, ours in _DIGESTS.items() if ours == algorithm)
        with self._ask("HEAD", location, {"Want-Digest": name}, _NOT_SO) as response:
            return _digests(response.headers).get(algorithm) if response.ok else None

    def make_folder(self, location: Location, umask: int = 0) -> None:
        if location.path.strip("/"):
            # 405: it exists. 409: the one above does not. If it is forbidden, the upload will say so.
            with self._ask("MKCOL", _as_folder(location), {}, (403, 405, 409, 501)) as response:
                pass
            if response.status_code == 409:
                self.make_folder(location.parent)
                with self._ask("MKCOL", _as_folder(location), {}, (405,)):
                    pass

    def begin(self, draft: PartialFile, resume: bool) -> None:
        self.make_folder(draft.target.parent)
        self._refuse_folder(draft.target)
        if not self._has_looked:  # at something that exists, which shows whether it redirects
            self._has_looked = True
            with contextlib.suppress(TransferError):
                self._properties(_as_folder(draft.target.parent), depth=0)
        self._destination(draft.target)
        if resume:  # which only large files do, and only for them is the room worth a question
            quota = b"<quota-available-bytes/>"
            with contextlib.suppress(TransferError):
                listing = self._find(_as_folder(draft.target.parent), 0, quota)
                free = "" if listing is None else listing.tree.findtext(".//{DAV:}quota-available-bytes", "")
                draft.free = _number(free)

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        size = draft.source.size
        body = b"".join(chunks) if size == 0 else chunks if size is None else _Sized(chunks, size)
        with self._ask("PUT", draft.location, {}, data=body):
            pass

    def publish(self, draft: PartialFile) -> None:
        self._refuse_folder(draft.target)
        # Servers behind a redirector may each have their own disk, and would then each have a version.
        if self.server.redirects_writes:
            old = self._holder(draft.target)
            if old and old != self._holder(draft.location):
                self.delete(draft.target)
        with self._ask(
            "MOVE", draft.location, {"Destination": self._destination(draft.target), "Overwrite": "T"}
        ):
            pass
        if self._is_xrootd and "%" in draft.target.path and not self.occupant(draft.target):
            raise TransferError(f"the server has given {draft.target} another name; choose a plainer one")

    def delete(self, location: Location, folder: bool = False) -> None:
        self._delete(_as_folder(location) if folder else location)

    def delete_tree(self, folder: Location) -> None:
        for at, there in self._parts(folder):
            at._listed(there, depth=0)  # which refuses at a redirector
            if at._delete(_as_folder(there), _NOT_EMPTY) == _NOT_EMPTY:
                for entry in at.tree(there, recursive=False, drafts=True):
                    (at.delete_tree if entry.folder else at.delete)(there.child(entry.name))
                at.delete(there, folder=True)

    @property
    def _is_xrootd(self) -> bool:
        return self.server.software.startswith("xrootd")

    def _delete(self, location: Location, *accepted: int) -> int:
        with self._ask("DELETE", location, {}, (*_ABSENT, *accepted)) as response:
            if response.status_code == 207:
                raise TransferError(f"{location} could be deleted only in part")
            return response.status_code

    def _destination(self, target: Location) -> str | bytes:
        """The header of a MOVE."""
        if not self.server.has_plain_paths:
            return requests.utils.requote_uri(url_of(target))
        if "?" in (path := target.plain_path) or not path.isprintable() or path.endswith(" "):
            raise TransferError(
                f"{target}: XRootD takes no name with a ?, a control character or a final space"
            )
        if " " in path and self.server.redirects_writes:  # it is not told of the new name
            raise TransferError(f"{target}: XRootD's redirector would not find a name with a space")
        return f"{target.endpoint}{path}{target.query}".encode()

    def _holder(self, location: Location) -> str | None:
        """The server that has the file, if any does."""
        with self._ask("HEAD", location, {}, (*_ABSENT, *_NOT_SO)) as response:
            return urlsplit(response.url).netloc if response.ok else None

    def _refuse_folder(self, target: Location) -> None:
        """Raise if the target is a folder, which MOVE would delete with all that it holds."""
        if any(entry.folder for entry in self._properties(target, depth=0)):
            raise TransferError(f"{target} is a folder; to copy into it, end its name with /")

    def _parts(self, folder: Location) -> list[tuple[Http, Location]]:
        """The servers that together hold all of a folder, each with its address there."""
        return [
            (Http(server), Location.parse(f"{server.endpoint}{folder.path}{folder.query}"))
            for server in self._data_servers()
        ] or [(self, folder)]

    def _listed(self, folder: Location, depth: int) -> list[FileEntry]:
        """XRootD's redirector passes the question to one server of its choice, and cannot name the rest."""
        listing = self._find(_as_folder(folder), depth, _FACTS)
        if self._is_xrootd and self.server.redirects_writes:
            name = folder.endpoint
            example = f"{name.partition(':')[0]}://{listing.server if listing else 'HOST:PORT'}"
            raise TransferError(
                f"{name} is an XRootD redirector, which shows only one server's part of a folder. "
                f'Name the files, or list its servers in config.toml, under [data.endpoints."{name}"], '
                f'as in data_servers = ["{example}"]; one is enough if they share a file system'
            )
        return self._entries(listing)

    def _properties(self, location: Location, depth: int) -> list[FileEntry]:
        return self._entries(self._find(location, depth, _FACTS))

    def _entries(self, listing: _Listing | None) -> list[FileEntry]:
        """Each is named by its whole path."""
        if listing is None:
            return []
        entries = []
        for item in listing.tree.iterfind("{DAV:}response"):
            path = item.findtext("{DAV:}href", "")
            if not self.server.has_plain_paths:
                path = unquote(urlsplit(path.strip()).path, errors="surrogateescape")
            size = item.findtext(".//{DAV:}getcontentlength", "").strip()
            folder = item.find(".//{DAV:}collection") is not None
            modified = base.http_time(item.findtext(".//{DAV:}getlastmodified", ""))
            by = None if modified is None else base.on_our_clock(modified, listing.now)
            entries.append(
                FileEntry(path.rstrip("/"), folder, None if folder else _number(size), modified_by=by)
            )
        return entries

    def _find(self, location: Location, depth: int, wanted: bytes) -> _Listing | None:
        """None if there is nothing of that name."""
        question = b'<propfind xmlns="DAV:"><prop>%b</prop></propfind>' % wanted
        headers = {"Depth": str(depth), "Content-Type": "application/xml"}
        # Servers redirect a folder's name to one with a slash, by a status that is only followed for GET.
        with self._ask("PROPFIND", location, headers, (*_ABSENT, 301), data=question) as response:
            if response.status_code in _ABSENT:
                return None
            text = response.raw.read(_LONGEST_LISTING, decode_content=True)
        if response.status_code == 301 and not location.path.endswith("/"):
            return self._find(_as_folder(location), depth, wanted)
        try:
            if response.status_code == 207:
                now = base.http_time(response.headers.get("Date", ""))
                return _Listing(ElementTree.fromstring(text), urlsplit(response.url).netloc, now)
        except (ParseError, ValueError):
            pass
        raise TransferError(f"{location} gave no WebDAV listing")


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _as_folder(location: Location) -> Location:
    return replace(location, path=location.path.rstrip("/") + "/")


def _version(headers: Mapping[str, str]) -> str:
    tag = headers.get("ETag", "")
    return tag if tag.startswith('"') else headers.get("Last-Modified", "")


def _digests(headers: Mapping[str, str]) -> dict[str, Checksum]:
    """From `Repr-Digest` (RFC 9530) and `Digest` (RFC 3230), best first."""
    text = f"{headers.get('Digest', '')},{headers.get('Repr-Digest', '')}"
    given = {name.lower(): value for name, value in re.findall(r"([\w-]+)=:?([\w+/=]+)", text)}
    found = {}
    for name, algorithm in _DIGESTS.items():
        with contextlib.suppress(KeyError, binascii.Error):
            digits = (
                given[name].lower().zfill(8) if name == "adler32" else base64.b64decode(given[name]).hex()
            )
            if len(digits) == DIGITS[algorithm]:
                found[algorithm] = Checksum(algorithm, digits)
    return found
