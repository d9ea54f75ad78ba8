"""The `[data]` table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from gridmanager.config.readers import Count, Interval, Line, Table, WholePath, each


class EndpointConfig(Table, frozen=True):
    max_transfers: Count | None = None
    token_file: WholePath | None = None
    use_proxy: bool = False
    ca_file: WholePath | None = None
    url: Annotated[str, _url] | None = None
    profile: Line | None = None
    region: Line | None = None
    data_servers: tuple[Annotated[str, _url], ...] = ()


class DataConfig(Table, frozen=True):
    max_transfers: Count = 16
    max_per_endpoint: Count = 4
    retries: Annotated[int, Meta(ge=0)] = 8
    timeout: Interval = 120
    plugins: tuple[WholePath, ...] = ()
    endpoints: Annotated[Mapping[str, EndpointConfig], _endpoints] = {}

    def of(self, endpoint: str) -> EndpointConfig:
        return self.endpoints.get(endpoint) or EndpointConfig()

    def limit(self, endpoint: str) -> int:
        return self.of(endpoint).max_transfers or self.max_per_endpoint


def _url(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"https?://[^\s@?]+", value):
        raise ValueError("must be an http:// or https:// URL with no login in it")
    return value


def _endpoints(tables: Any) -> dict[str, EndpointConfig]:
    from gridmanager.errors import Invalid
    from gridmanager.jobs.locations import Location

    found = {}
    for name, settings in each(EndpointConfig, tables).items():
        try:
            location = Location.parse(name)
        except Invalid as error:
            raise ValueError(str(error)) from None
        if location.path not in ("", "/", "./"):
            raise ValueError(f'{name!r} is not an endpoint; write "SCHEME://HOST", or "SITE:" with its colon')
        if location.endpoint in found:
            raise ValueError(f"{location.endpoint} is given twice")
        found[location.endpoint] = settings
    return found
