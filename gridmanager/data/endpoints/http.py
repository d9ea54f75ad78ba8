"""HTTP, and WebDAV for all but reading a file."""

from __future__ import annotations

import base64
import binascii
import contextlib
import re
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit
from xml.etree.ElementTree import Element, ParseError

import requests
import urllib3
from defusedxml import ElementTree
from requests.adapters import HTTPAdapter

from gridmanager.data.endpoints import base
from gridmanager.data.endpoints.base import CHUNK, Endpoint, FileEntry, PartialFile, TransferError
from gridmanager.jobs.locations import DIGITS, Checksum, Location

_NOT_YET = 202
"""Archives answer so while they prepare a file, with a body that is not the file."""
_PASSING = (_NOT_YET, 408, 423, 425, 429, 500, 502, 503, 504)
_ABSENT = (404, 410)
_LONGEST_LISTING = 256 << 20
_DIGESTS = {"sha-256": "sha256", "sha-512": "sha512", "sha": "sha1", "md5": "md5", "adler32": "adler32"}
_ADVICE = dict.fromkeys((405, 501), "; to list, write or delete, the server must speak WebDAV")


class _Trusting(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__(pool_maxsize=32)

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options, ssl_context=self._context)

    def proxy_manager_for(self, *arguments: Any, **options: Any) -> Any:
        return super().proxy_manager_for(*arguments, **options, ssl_context=self._context)


class _Sized:
    """A body that `requests` sends with a Content-Length."""

    def __init__(self, chunks: Iterable[bytes], size: int) -> None:
        self._chunks, self.len = chunks, size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)


class Http(Endpoint):
    def __init__(
        self,
        timeout: float,
        context: ssl.SSLContext | None,
        proxy: str | None,
        token: Callable[[], str] | None,
        ambient: bool,
        if_refused: str = "",
    ) -> None:
        """With `ambient`, `requests` reads ~/.netrc. It gives no password or token to another host."""
        self._advice = _ADVICE | dict.fromkeys(
            (401, 403), if_refused or "; check your token, proxy or ~/.netrc"
        )
        self._timeout = timeout
        self._session = requests.Session()
        self._session.headers.update({"Accept-Encoding": "identity", "User-Agent": "gridmanager"})
        self._session.cert, self._session.trust_env = proxy, ambient
        if context:
            self._session.mount("https://", _Trusting(context))
        if token:

            def bearer(request: requests.PreparedRequest) -> requests.PreparedRequest:
                request.headers["Authorization"] = f"Bearer {token()}"
                return request

            self._session.auth = bearer

    def stat(self, location: Location) -> FileEntry | None:
        if location.path.endswith("/") or location.scheme.startswith("dav"):
            found = self._properties(location, depth=0)
            if not found or found[0].folder:
                return FileEntry(folder=True) if found else None
        headers = {"Want-Digest": "sha-256, adler32;q=0.5, md5;q=0.3", "Want-Repr-Digest": "sha-256=10"}
        # A redirect to a signed URL is often good for GET alone.
        for method, accepted in (("HEAD", (*_ABSENT, 400, 403, 405, 501)), ("GET", _ABSENT)):
            with self._ask(method, location, headers, accepted) as response:
                if response.status_code in (200, *_ABSENT):
                    break
        if not response.ok:
            return None
        if response.history and urlsplit(response.url).path == f"{location.path}/":
            return FileEntry(folder=True)
        size = response.headers.get("Content-Length", "")
        checksum = next(iter(_digests(response.headers).values()), None)
        return FileEntry("", False, _number(size), _version(response.headers), checksum)

    def occupant(self, location: Location) -> FileEntry | None:
        return next(iter(self._properties(location, depth=0)), None)

    def children(self, folder: Location) -> Iterator[FileEntry]:
        inside = folder.plain_path.rstrip("/") + "/"
        for entry in self._properties(_as_folder(folder), depth=1):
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
        with self._ask("HEAD", location, {"Want-Digest": name}, (400, 403, 405, 501)) as response:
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
        if resume:  # which only large files do, and only for them is the room worth a question
            quota = b"<quota-available-bytes/>"
            with contextlib.suppress(TransferError):
                tree, _ = self._find(_as_folder(draft.target.parent), 0, quota)
                free = "" if tree is None else tree.findtext(".//{DAV:}quota-available-bytes", "")
                draft.free = _number(free)

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        size = draft.source.size
        body = b"".join(chunks) if size == 0 else chunks if size is None else _Sized(chunks, size)
        with self._ask("PUT", draft.location, {}, data=body, allow_redirects=False):
            pass

    def publish(self, draft: PartialFile) -> None:
        self._refuse_folder(draft.target)
        headers = {"Destination": requests.utils.requote_uri(_url(draft.target)), "Overwrite": "T"}
        with self._ask("MOVE", draft.location, headers, allow_redirects=False):
            pass

    def delete(self, location: Location, folder: bool = False) -> None:
        target = _as_folder(location) if folder else location
        # `requests` would follow a redirect with a GET, whose success says nothing.
        with self._ask("DELETE", target, {}, _ABSENT, allow_redirects=False) as response:
            if response.status_code == 207:
                raise TransferError(f"{location} could be deleted only in part")

    def delete_tree(self, folder: Location) -> None:
        self.delete(folder, folder=True)

    def _refuse_folder(self, target: Location) -> None:
        """Raise if the target is a folder, which MOVE would delete with all that it holds."""
        if any(entry.folder for entry in self._properties(target, depth=0)):
            raise TransferError(f"{target} is a folder; to copy into it, end its name with /")

    def _properties(self, location: Location, depth: int) -> list[FileEntry]:
        """Each is named by its whole path."""
        wanted = b"<resourcetype/><getcontentlength/><getlastmodified/>"
        (tree, now), entries = self._find(location, depth, wanted), []
        for item in () if tree is None else tree.iterfind("{DAV:}response"):
            path = unquote(urlsplit(item.findtext("{DAV:}href", "").strip()).path, errors="surrogateescape")
            size = item.findtext(".//{DAV:}getcontentlength", "").strip()
            folder = item.find(".//{DAV:}collection") is not None
            modified = base.http_time(item.findtext(".//{DAV:}getlastmodified", ""))
            by = None if modified is None else base.on_our_clock(modified, now)
            entries.append(
                FileEntry(path.rstrip("/"), folder, None if folder else _number(size), modified_by=by)
            )
        return entries

    def _find(self, location: Location, depth: int, wanted: bytes) -> tuple[Element | None, float | None]:
        """The answer to PROPFIND, if there is anything of that name, and the server's clock."""
        question = b'<propfind xmlns="DAV:"><prop>%b</prop></propfind>' % wanted
        headers = {"Depth": str(depth), "Content-Type": "application/xml"}
        # Servers redirect a folder's name to one with a slash, and `requests` would follow with a GET.
        with self._ask(
            "PROPFIND", location, headers, (*_ABSENT, 301), data=question, allow_redirects=False
        ) as response:
            if response.status_code in _ABSENT:
                return None, None
            text = response.raw.read(_LONGEST_LISTING, decode_content=True)
        if response.status_code == 301 and not location.path.endswith("/"):
            return self._find(_as_folder(location), depth, wanted)
        try:
            if response.status_code == 207:
                return ElementTree.fromstring(text), base.http_time(response.headers.get("Date", ""))
        except (ParseError, ValueError):
            pass
        raise TransferError(f"{location} gave no WebDAV listing")

    @contextlib.contextmanager
    def _ask(
        self,
        method: str,
        location: Location,
        headers: dict[str, str],
        accepted: Iterable[int] = (),
        **options: Any,
    ) -> Iterator[requests.Response]:
        try:
            with self._session.request(
                method, _url(location), headers=headers, stream=True, timeout=self._timeout, **options
            ) as response:
                status = response.status_code
                if (status >= 300 and status not in accepted) or (status, method) == (_NOT_YET, "GET"):
                    said = (
                        f"{location}: {method} got {status} {response.reason}{self._advice.get(status, '')}"
                    )
                    raise TransferError(said, status in _PASSING)
                yield response
                if method != "GET":
                    response.raw.drain_conn()  # or the connection could not be used again
        except (OSError, urllib3.exceptions.HTTPError) as error:
            lasting = isinstance(error, ValueError | requests.TooManyRedirects) or "CERTIFICATE" in str(error)
            raise TransferError(f"{location}: {_cause(error)}", not lasting) from None


def _url(location: Location) -> str:
    return f"{location.endpoint}{location.path}{location.query}"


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


def _cause(error: BaseException) -> str:
    """The innermost error, which `requests` wraps in three of its own."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, urllib3.exceptions.IncompleteRead):
        return "the connection was cut in mid-file"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
