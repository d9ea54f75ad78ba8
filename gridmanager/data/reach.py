"""From a location to its endpoint, with the credentials that its job may use."""

from __future__ import annotations

import functools
import netrc
import os
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import urlsplit

from gridmanager.client import umask
from gridmanager.config.data import DataConfig, EndpointConfig
from gridmanager.data import audience
from gridmanager.data.endpoints import plugin
from gridmanager.data.endpoints.base import Endpoint, TransferError
from gridmanager.data.endpoints.local import Local, doing
from gridmanager.data.endpoints.site import AtSite
from gridmanager.imports import library
from gridmanager.jobs.job import REMOTE_USER, Job
from gridmanager.jobs.lists import split_plugins
from gridmanager.jobs.locations import Location
from gridmanager.submit.transfers import KEY_FILES

if TYPE_CHECKING:
    from gridmanager.data.endpoints.http import Http
    from gridmanager.data.endpoints.webserver import WebServer

WEB = ("http", "https", "dav", "davs")
_KEPT = 64


class Access(NamedTuple):
    """The files of a job's credentials, its plugins, and its submitter's umask."""

    proxy: str = ""
    token: str = ""
    keys: tuple[str, ...] = ()
    region: str = ""
    plugins: tuple[tuple[str, str], ...] = ()
    operator: bool = True
    """Whether the credentials of the manager's own account may serve, as they may not for a remote user."""
    umask: int = umask.current()
    token_servers: tuple[str, ...] = ()
    """Those that the user has chosen for the token, beside its audience."""

    @classmethod
    def of(cls, job: Job) -> Access:
        def path(name: str) -> str:
            return name and os.path.join(job.text("Iwd"), name)

        try:
            plugins = split_plugins(job.text("TransferPlugins"))
        except ValueError as error:
            raise TransferError(f"transfer_plugins: {error}") from None
        return cls(
            path(job.text("x509userproxy")),
            path(job.text("ScitokensFile")),
            tuple(path(name) for name in map(job.text, KEY_FILES.values()) if name),
            job.text("AWSRegion"),
            tuple((scheme, path(program)) for scheme, program in plugins.items()),
            not job.cluster.attributes.get(REMOTE_USER),
            int(job.number("GridUmask", cls().umask)) & 0o777,
            tuple(job.text("TokenServers").replace(",", " ").split()),
        )

    def token_for(self, location: Location) -> str:
        """The token's file if this server may see it, and otherwise nothing."""
        wanted = self.token and location.takes_tokens
        return self.token if wanted and audience.includes(location, self.token, self.token_servers) else ""


class Reach:
    """It keeps endpoints, and so their connections, from one transfer to the next. Its methods block."""

    def __init__(
        self,
        config: Callable[[], DataConfig],
        scratch: Path,
        call: Callable[..., Any],
        keep: Callable[[str], None] | None = None,
    ) -> None:
        """`call` takes a site's name, and then what `AtSite` asks. `keep` is for `Local`."""
        self._local = Local(keep)
        self.config = config
        self._scratch = scratch
        self._call = call
        self._lock = threading.Lock()
        self._make = functools.lru_cache(_KEPT)(self._made)
        self._schemes = functools.lru_cache(_KEPT)(lambda program, version: plugin.schemes_of(program))

    def endpoint(self, location: Location, access: Access, check: Callable[[], None]) -> Endpoint:
        if location.scheme == "file":
            return self._local
        if program := self.plugin(location, access):
            named = {"X509_USER_PROXY": access.proxy, "BEARER_TOKEN_FILE": access.token_for(location)}
            return plugin.Plugin(program, {k: v for k, v in named.items() if v}, self._folder(), check)
        return self._built_in(location, access)

    def _built_in(self, location: Location, access: Access, ca_file: str | None = None) -> Endpoint:
        config = self.config()
        own = config.of(location.endpoint)
        settings = EndpointConfig(
            ca_file=own.ca_file or ca_file,
            url=own.url,
            region=own.region,
            data_servers=own.data_servers,
            profile=own.profile if access.operator else None,
            token_file=own.token_file if access.operator else None,
            use_proxy=own.use_proxy and access.operator,
        )
        # A connection keeps the credential that it was opened with, and botocore the keys that it found.
        usual = _usual_credentials(location, settings, access)
        files = (
            access.proxy,
            *usual,
            *access.keys,
            *([_aws_credentials()] if location.scheme == "s3" else []),
        )
        token = access.token_for(location)
        with self._lock:
            if not location.scheme:
                self._folder()
            return self._make(
                location.endpoint, settings, access, token, config.timeout, tuple(map(_version, files))
            )

    def plugin(self, location: Location, access: Access) -> str | None:
        """The plugin for the URL's scheme, if any: the job's own, or else the last configured."""
        if not location.scheme:
            return None
        programs = reversed(self.config().plugins)
        configured = (
            program for program in programs if location.scheme in self._schemes(program, _version(program))
        )
        return dict(access.plugins).get(location.scheme) or next(configured, None)

    def needs_our_secrets(self, location: Location) -> bool:
        """Whether it is read with a credential that no job takes along."""
        settings = self.config().of(location.endpoint)
        if settings.token_file or settings.use_proxy:
            return True
        try:
            return bool(
                netrc.netrc(os.environ.get("NETRC")).authenticators(urlsplit(str(location)).hostname or "")
            )
        except (OSError, netrc.NetrcParseError):
            return False

    def _redirected(
        self, origin: Location, settings: EndpointConfig, access: Access, to: Location
    ) -> WebServer:
        """A server that another has chosen gets no credential unless the user has chosen it too."""
        named = audience.names(to, (urlsplit(str(origin)).hostname or "", *access.token_servers))
        proxy = _proxy(settings, access) if named else ""
        onward = access._replace(proxy=proxy, token=access.token or settings.token_file or "")
        return cast("Http", self._built_in(to, onward, settings.ca_file)).server

    def _folder(self) -> Path:
        with doing("make the folder", self._scratch):
            self._scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._scratch

    def _made(
        self, endpoint: str, settings: EndpointConfig, access: Access, token: str, timeout: float, _: object
    ) -> Endpoint:
        scheme, is_url, host = endpoint.partition("://")
        if not is_url:
            return AtSite(functools.partial(self._call, endpoint.removesuffix(":")), self._scratch)
        if scheme in WEB:
            other = functools.partial(self._redirected, Location(scheme, host, ""), settings, access)
            return _http(endpoint, settings, access, token, timeout, other)
        if scheme == "s3":
            return _s3(host, settings, access, timeout)
        if scheme == "gsiftp":
            if not access.proxy and not access.operator:
                raise TransferError(f"{endpoint} needs a proxy; name yours with x509userproxy")
            with library():
                from gridmanager.data.endpoints.gridftp import GridFtpEndpoint
            return GridFtpEndpoint(host, access.proxy, timeout)
        raise TransferError(
            f"nothing here speaks {scheme}://; name a plugin for it with transfer_plugins, or under [data]"
        )


def _usual_credentials(location: Location, settings: EndpointConfig, access: Access) -> list[str]:
    """The operator's own files that this endpoint reads. No job names them, so they are renewed here."""
    uses_proxy = settings.use_proxy or (location.scheme == "gsiftp" and access.operator)
    if not ((uses_proxy := uses_proxy and not access.proxy) or settings.token_file):
        return []
    with library():
        from credentials import places, upkeep
    paths = [str(places.default_proxy_path())] * uses_proxy + list(filter(None, [settings.token_file]))
    for path in paths:
        upkeep.freshen(path)
    return paths


def _proxy(settings: EndpointConfig, access: Access) -> str:
    if access.proxy or not settings.use_proxy:
        return access.proxy
    with library():
        from credentials import places
    return str(places.default_proxy_path())


def _http(
    endpoint: str,
    settings: EndpointConfig,
    access: Access,
    token: str,
    timeout: float,
    other: Callable[[Location], WebServer],
) -> Endpoint:
    from gridmanager.data.endpoints.http import Http
    from gridmanager.data.endpoints.webserver import WebServer

    secure, host = endpoint.startswith("https:"), endpoint.partition("://")[2]
    context, proxy = None, None
    if secure:
        with library():
            from credentials import places
        with doing("read the authorities in", settings.ca_file):
            context = ssl.create_default_context(cafile=settings.ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many grid CAs are older than its rules
        if places.ca_folder().is_dir():
            context.load_verify_locations(capath=places.ca_folder())
        proxy = _proxy(settings, access) or None
    token_file = token or settings.token_file
    secret = functools.partial(_secret, token_file) if token_file else None
    advice = audience.ADVICE.format(host) if secure and access.token and not token_file else ""
    server = WebServer(endpoint, timeout, context, proxy, secret, access.operator, other, advice)
    return Http(server, lambda: [other(Location.parse(url)) for url in settings.data_servers])


def _s3(host: str, settings: EndpointConfig, access: Access, timeout: float) -> Endpoint:
    try:
        from gridmanager.data.endpoints.s3 import S3
    except ImportError:
        raise TransferError("S3 needs botocore; install it with: pip install 'gridmanager[s3]'") from None
    if len(access.keys) == 1:
        raise TransferError("give both aws_access_key_id_file and aws_secret_access_key_file")
    return S3(host, settings, list(map(_secret, access.keys)), access.operator, access.region, timeout)


def _secret(path: str) -> str:
    with doing("read", path), open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(1 << 16).strip()
    if not (text and text.isascii() and text.isprintable()):  # a library would refuse it by quoting it
        raise TransferError(f"{path} must hold one line of plain text")
    return text


def _aws_credentials() -> str:
    return os.path.expanduser(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))


def _version(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
