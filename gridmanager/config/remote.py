"""The `[remote]` table: whether others may use this manager, and what each may do."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from gridmanager.config.readers import (
    Count,
    Derived,
    Duration,
    Line,
    PortNumber,
    Size,
    Table,
    WholePath,
    read,
    read_table,
    settings_of,
    text,
)

PERMISSIONS = {
    "batch_options": "pass options of their own to a site's batch system",
    "credentials": "name credential files on the manager's host",
    "hooks": "choose the hooks that run with their jobs",
    "metrics": "read the whole manager's metrics",
    "notify": "have mail sent to addresses of their choice",
    "paths": "copy from and to any file of the manager's host, and of their sites",
    "urls": "have URLs fetched or written",
}
USER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}")
_Permission = Annotated[str, lambda value: read(Literal[tuple(PERMISSIONS)], value)]
_pattern = text("a name or a pattern such as Lab*", re.compile(r"\w[\w*]*").fullmatch)


class Grants(Table, frozen=True):
    """What one remote user has."""

    sites: tuple[Line, ...] = ()
    """Where their programs run, under the account that each site logs in to. `local` is this computer."""
    permissions: tuple[_Permission, ...] = ()
    attributes: tuple[Annotated[str, _pattern], ...] = ()
    """Patterns for the names of job attributes beyond the usual ones."""
    share: Annotated[float, Meta(gt=0, lt=10**9)] = 1
    max_jobs: Count = 100_000
    max_spool: Size = 10 << 30
    max_rate: Count = 500
    """Requests a second."""


class Issuer(Table, frozen=True):
    """A trusted issuer of bearer tokens."""

    keys: WholePath
    """A file with its JSON Web Key Set."""
    audience: Line
    scope: Line | None = None


class RemoteConfig(Table, frozen=True):
    listen: Line | None = None
    """None while remote access is off."""
    port: PortNumber = 9443
    certificate: WholePath = ""
    key: WholePath = ""
    authorities: WholePath | None = None
    map_file: WholePath = ""
    issuers: Mapping[str, Issuer] = {}
    keep_spools: Duration = 14 * 86400
    everyone: Derived[Grants] = Grants()
    users: Mapping[str, Annotated[Grants, _own_grants]] = {}
    reserved: Derived[frozenset[str]] = frozenset()
    """The sites that are given to some users only, and so are accounts of theirs."""

    @classmethod
    def read(cls, table: Any) -> Self:
        """The table itself holds everyone's grants, and a user's table what differs from them."""
        given = read_table(table, settings_of(cls) | settings_of(Grants))
        everyone = Grants(**{name: given.pop(name) for name in settings_of(Grants) if name in given})
        users = {name: replace(everyone, **own) for name, own in given.pop("users", {}).items()}
        for name in users:
            if not USER_NAME.fullmatch(name):
                raise ValueError(f"users: {name!r} cannot be a user's name")
        if "listen" in given:
            for needed in ("certificate", "map_file"):
                if needed not in given:
                    raise ValueError(f"listen needs the setting {needed}")
            given.setdefault("key", given["certificate"])
        reserved = {site for grants in users.values() for site in grants.sites} - {"local", *everyone.sites}
        return cls(**given, everyone=everyone, users=users, reserved=frozenset(reserved))

    def gives(self, site: str) -> bool:
        """Whether any remote user may run jobs at this site."""
        return site in self.reserved or site in self.everyone.sites

    def grants(self, user: str) -> Grants:
        return self.users.get(user, self.everyone)


def _own_grants(table: Any) -> dict[str, Any]:
    return read_table(table, settings_of(Grants))
