"""Where data can be, and its checksums, as users write them. The manager reads ads with the same rules."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from gridmanager.errors import Invalid, shown

HERE = "file://"
"""The endpoint that is this computer."""
LOGICAL = "lfn"
"""The scheme of a file in the catalog."""
AT_SITE = "site"
"""The scheme by which a job's ad names `SITE:path`."""
DIGITS = {"sha256": 64, "sha512": 128, "sha1": 40, "md5": 32, "adler32": 8}

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?]*)([^?]*)(\?.*)?", re.S)
_AT_SITE = re.compile(r"(\w[\w.-]*):(.*)", re.A | re.S)
_SITE_URL = re.compile(r"site://(\w[\w.-]*)(/.*)", re.A | re.S)
_SECRET_QUERY = re.compile(r"[?&](?:[\w-]*(?:signature|token|password|secret|api_?key)|sig|authz)=", re.I)
_SAME_SERVER = {"dav": "http", "davs": "https"}


def is_url(text: str) -> bool:
    return "://" in text and bool(_URL.fullmatch(text))


def is_at_site(text: str) -> bool:
    return text.startswith(f"{AT_SITE}://")


def absolute(directory: str, path: str) -> str:
    """Join and tidy. `..` stays, because it may follow a symbolic link."""
    parts = posixpath.join(directory, path).split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))


@dataclass(frozen=True)
class Location:
    scheme: str
    """Empty at a site, and `file` on this computer."""
    host: str
    """With any port; or a site's name."""
    path: str
    """Percent-encoded in a URL, and plain on this computer and at a site."""
    query: str = ""

    @classmethod
    def parse(cls, text: str, directory: str = "/") -> Location:
        """Raises Invalid, whose message never repeats a secret."""
        if is_at_site(text) and (at_site := _SITE_URL.fullmatch(text)):
            return cls("", at_site[1], at_site[2][3:] or "./" if at_site[2][:3] == "/~/" else at_site[2])
        if url := _URL.fullmatch(text):
            return _from_url(url[1].lower(), url[2], url[3], url[4] or "")
        if at_site := _AT_SITE.fullmatch(text):
            return cls("", at_site[1], at_site[2].removeprefix("~/") if at_site[2] not in ("", "~") else "./")
        if not text:
            raise Invalid("a location is empty; give a path, SITE:path or a URL")
        path, folder = absolute(directory, text), text.rpartition("/")[2] in ("", ".", "..")
        return cls("file", "", posixpath.join(path, "") if folder else path)

    def __str__(self) -> str:
        if self.scheme == "file":
            return self.path
        return (f"{self.scheme}://{self.host}" if self.scheme else self.endpoint) + self.path + self.query

    @property
    def url(self) -> str:
        if self.scheme:
            return str(self)
        return f"{AT_SITE}://{self.host}{'' if self.path.startswith('/') else '/~/'}{self.path}"

    @property
    def endpoint(self) -> str:
        """What limits and settings are kept by: `SITE:` or `SCHEME://HOST`."""
        if not self.scheme:
            return f"{self.host}:"
        return f"{_SAME_SERVER.get(self.scheme, self.scheme)}://{self.host.lower()}"

    @property
    def takes_tokens(self) -> bool:
        """Whether it is reached over HTTPS, or by a plugin."""
        return self.scheme not in ("", "file", "lfn", "http", "dav", "s3", "gsiftp")

    @property
    def plain_path(self) -> str:
        return self.path if self.scheme in ("", "file") else unquote(self.path, errors="surrogateescape")

    @property
    def name(self) -> str:
        """The last part of the path, or nothing if that could not name a file."""
        name = self.plain_path.rstrip("/").rpartition("/")[2]
        return "" if name in (".", "..") or "\0" in name else name

    @property
    def parent(self) -> Location:
        above, slash, _ = self.path.rstrip("/").rpartition("/")
        return replace(self, path=above + slash or ("./" if not self.scheme else "/"))

    def child(self, name: str) -> Location:
        """`name` is a plain relative path. With none, it is this location itself."""
        if not name:
            return self
        part = name if self.scheme in ("", "file") else quote(name, errors="surrogateescape")
        return replace(self, path=f"{self.path.rstrip('/')}/{part}")


def _from_url(scheme: str, host: str, path: str, query: str) -> Location:
    if "@" in host or _SECRET_QUERY.search(query):
        raise Invalid(
            f"a {scheme}:// URL holds a login or a secret, which would show in the queue and its logs; "
            "put it in ~/.netrc, a token file or the AWS key files"
        )
    whole = f"{scheme}://{host}{path}{query}"
    if not whole.isprintable() or (scheme != "s3" and " " in whole):
        raise Invalid(f"{shown(whole)} has a space or control character; write a space as %20")
    if scheme == "file":
        if host.lower() not in ("", "localhost") or "%00" in path:
            raise Invalid(f"{shown(whole)} is not a file of this computer; write file:///PATH")
        return Location.parse(unquote(path + query) or "/")
    if scheme in ("http", "https", "dav", "davs", "s3", "gsiftp"):
        try:
            if not (parts := urlsplit(f"//{host}")).hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise Invalid(f"{shown(whole)} has no proper host and port") from None
    return Location(scheme, host, path, query)


class Checksum(NamedTuple):
    algorithm: str
    digits: str

    @classmethod
    def parse(cls, text: str) -> Checksum:
        """`ALGORITHM:HEX`, or the digits alone, whose number tells the algorithm."""
        name, _, digits = (part.strip() for part in text.lower().rpartition(":"))
        name = name.replace("-", "") or next((known for known, n in DIGITS.items() if n == len(digits)), "")
        digits = digits.zfill(8) if name == "adler32" and digits else digits  # tools drop its leading zeros
        if name not in DIGITS:
            raise Invalid(f"{shown(text)} is not a checksum; write ALGORITHM:HEX, with {', '.join(DIGITS)}")
        if not re.fullmatch(f"[0-9a-f]{{{DIGITS[name]}}}", digits):
            raise Invalid(f"{shown(text)} is not a checksum; {name} has {DIGITS[name]} hexadecimal digits")
        return cls(name, digits)

    def __str__(self) -> str:
        return f"{self.algorithm}:{self.digits}"
