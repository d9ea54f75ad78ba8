"""The `[data]` table."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gridmanager.config.readers import count, duration, each, flag, kind, line, read_table


@dataclass(frozen=True)
class EndpointConfig:
    max_transfers: int | None = None
    token_file: str | None = None
    use_proxy: bool = False
    ca_file: str | None = None
    url: str | None = None
    profile: str | None = None
    region: str | None = None


@dataclass(frozen=True)
class DataConfig:
    max_transfers: int = 16
    max_per_endpoint: int = 4
    retries: int = 8
    timeout: float = 120
    plugins: tuple[str, ...] = ()
    endpoints: Mapping[str, EndpointConfig] = field(default_factory=dict)

    @classmethod
    def read(cls, table: Any) -> DataConfig:
        return cls(**read_table(table, _DATA))

    def of(self, endpoint: str) -> EndpointConfig:
        return self.endpoints.get(endpoint) or EndpointConfig()

    def limit(self, endpoint: str) -> int:
        return self.of(endpoint).max_transfers or self.max_per_endpoint


def _path(value: Any) -> str:
    if not os.path.isabs(path := os.path.expanduser(line(value))):
        raise ValueError("must be a path that starts with / or ~")
    return str(path)


def _timeout(value: Any) -> float:
    if (seconds := duration(value)) < 1:
        raise ValueError("must be at least 1 second")
    return seconds


def _url(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"https?://[^\s@?]+", value):
        raise ValueError("must be an http:// or https:// URL with no login in it")
    return value


def _endpoints(tables: Any) -> dict[str, EndpointConfig]:
    from gridmanager.errors import Invalid
    from gridmanager.jobs.locations import Location

    found = {}
    for name in kind(dict, "a table")(tables):
        try:
            location = Location.parse(name)
        except Invalid as error:
            raise ValueError(str(error)) from None
        if location.path not in ("", "/", "./"):
            raise ValueError(f'{name!r} is not an endpoint; write "SCHEME://HOST", or "SITE:" with its colon')
        if location.endpoint in found:
            raise ValueError(f"{location.endpoint} is given twice")
        found[location.endpoint] = name
    read = each(lambda table: EndpointConfig(**read_table(table, _ENDPOINT)))(tables)
    return {endpoint: read[name] for endpoint, name in found.items()}


_ENDPOINT = {
    "max_transfers": count,
    "token_file": _path,
    "use_proxy": flag,
    "ca_file": _path,
    "url": _url,
    "profile": line,
    "region": line,
}
_DATA = {
    "max_transfers": count,
    "max_per_endpoint": count,
    "retries": kind(int, "a whole number, 0 or more", lambda number: number >= 0),
    "timeout": _timeout,
    "plugins": lambda paths: tuple(map(_path, kind(list, "a list of programs")(paths))),
    "endpoints": _endpoints,
}
