"""Requests to one web server, with its credentials. A redirect goes on with those of the server it names."""

from __future__ import annotations

import contextlib
import netrc
import os
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from gridmanager.data.endpoints.base import TransferError
from gridmanager.jobs.locations import Location

_NOT_YET = 202
"""Archives answer so while they prepare a file, with a body that is not the file."""
_PASSING = (_NOT_YET, 408, 423, 425, 429, 500, 502, 503, 504)
_ADVICE = dict.fromkeys((405, 501), "; to list, write or delete, the server must speak WebDAV")
_READING = ("GET", "HEAD")
_SAME_METHOD = (307, 308)
"""The other redirects ask for a GET, whose success would say nothing about a write."""
_MOST_REDIRECTS = 20


class _Trusting(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__(pool_maxsize=32)

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options, ssl_context=self._context)

    def proxy_manager_for(self, *arguments: Any, **options: Any) -> Any:
        return super().proxy_manager_for(*arguments, **options, ssl_context=self._context)


class WebServer:
    def __init__(
        self,
        endpoint: str,
        timeout: float,
        context: ssl.SSLContext | None,
        proxy: str | None,
        token: Callable[[], str] | None,
        ambient: bool,
        other: Callable[[Location], WebServer],
        if_refused: str = "",
    ) -> None:
        """With `ambient`, `requests` reads ~/.netrc. `other` gives a server that this one redirects to."""
        self.redirects_writes = False
        self.software = ""
        """Its last `Server` header, in lower case."""
        self.endpoint = endpoint
        self._other = other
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

    @property
    def has_plain_paths(self) -> bool:
        """XRootD 5 neither encodes those in its listings and redirects, nor decodes that of a MOVE."""
        return self.software.startswith(("xrootd/v4", "xrootd/v5"))

    @contextlib.contextmanager
    def ask(
        self,
        method: str,
        location: Location,
        headers: Mapping[str, str | bytes],
        accepted: Iterable[int] = (),
        data: Iterable[bytes] | bytes | None = None,
    ) -> Iterator[requests.Response]:
        """Raises TransferError for a status that is neither a success nor `accepted`."""
        try:
            server, response = self._follow(method, location, headers, data)
            with response:
                status = response.status_code
                if (status >= 300 and status not in accepted) or (status, method) == (_NOT_YET, "GET"):
                    where = "" if server is self else f" from {server.endpoint}"
                    said = f"{method} got {status} {response.reason}{where}{server._advice.get(status, '')}"
                    if where and status in (401, 403) and "token_servers" not in said:
                        said += "; after a redirect, only a host in `token_servers` is shown them"
                    raise TransferError(f"{location}: {said}", status in _PASSING)
                yield response
                if method != "GET" and status != 409:  # after which XRootD hangs up unannounced
                    response.raw.drain_conn()  # or the connection could not be used again
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            lasting = isinstance(error, ValueError) or "CERTIFICATE" in str(error)
            raise TransferError(f"{location}: {_cause(error)}", not lasting) from None

    def _follow(
        self, method: str, location: Location, headers: Mapping[str, Any], data: Any
    ) -> tuple[WebServer, requests.Response]:
        """Content can be sent only once, so a server that is known to redirect is first sent none."""
        server, url, asked = self, url_of(location), False
        for _ in range(_MOST_REDIRECTS):
            asking = method == "PUT" and server.redirects_writes and not asked
            # The `default` of ~/.netrc is for the hosts that the user types.
            named = server is self or server._session.auth or _in_netrc(url)
            response = server._session.request(
                method,
                url,
                headers=headers,
                data=b"" if asking else data,
                auth=None if named else lambda request: request,
                stream=True,
                timeout=self._timeout,
                allow_redirects=False,
            )
            server.software = response.headers.get("Server", "").lower()
            target = server._session.get_redirect_target(response)
            if target and (method in _READING or response.status_code in _SAME_METHOD):
                response.close()
                url, asked = urljoin(url, target), False
                if server.has_plain_paths and "%" in location.plain_path:
                    url = urlsplit(url)._replace(path=location.path).geturl()
                place = _server_of(url)
                if method not in _READING and place.endpoint != server.endpoint:
                    server.redirects_writes = True
                if method == "PUT" and self.endpoint.startswith("https:") and place.scheme != "https":
                    raise TransferError(
                        f"{location} redirects to {place}, where the file would not be encrypted"
                    )
                if method == "PUT" and not asking and data:
                    server.redirects_writes = True
                    raise TransferError(f"{location} redirected the upload", passing=True)
                server = self if place.endpoint == self.endpoint else self._other(place)
            elif asking and response.ok:
                response.close()
                asked = True
            else:
                return server, response
        raise TransferError(f"{location} is redirected more than {_MOST_REDIRECTS} times")


def url_of(location: Location) -> str:
    return f"{location.endpoint}{location.path}{location.query}"


def _server_of(url: str) -> Location:
    """The host is read by the parser that will connect to it, so the two cannot disagree."""
    parts = urllib3.util.parse_url(url)
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise ValueError(f"it redirects to {url}, which is no web address")
    usual = parts.port == {"http": 80, "https": 443}[parts.scheme]
    return Location(parts.scheme, (parts.host or "") if usual else parts.netloc, "")


def _in_netrc(url: str) -> bool:
    try:
        return urlsplit(url).hostname in netrc.netrc(os.environ.get("NETRC")).hosts.keys() - {"default"}
    except (OSError, netrc.NetrcParseError):
        return False


def _cause(error: BaseException) -> str:
    """The innermost error, which `requests` wraps in three of its own."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, urllib3.exceptions.IncompleteRead):
        return "the connection was cut in mid-file"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
