"""Logical files and collections, as immutable values."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import classads
from gridmanager.catalog.names import Value
from gridmanager.intake.callers import Caller
from gridmanager.jobs.job import LOCAL
from gridmanager.jobs.locations import Location
from gridmanager.queue.database import encode

GOOD, LOST, DAMAGED = "good", "lost", "damaged"
EVERYONE = "*"


class Collection(NamedTuple):
    name: str
    owner: str | None
    """A remote user; None is the operator."""
    readers: tuple[str, ...] = ()
    writers: tuple[str, ...] = ()

    def allows(self, caller: Caller, write: bool) -> bool:
        users = self.writers if write else (*self.readers, *self.writers)
        return not caller.remote or caller.user in (self.owner, *users) or EVERYONE in users


class Verified(NamedTuple):
    """What a place held when a file was last copied there, or found good there."""

    checksum: str
    stamp: str = ""
    """While the place shows this stamp it need not be read again."""


@dataclass(frozen=True, slots=True)
class File:
    collection: str
    name: str
    size: int
    checksum: str
    metadata: Mapping[str, Value] = field(default_factory=dict)
    replicas: Mapping[str, str] = field(default_factory=dict)
    """The state of each, by its location."""
    derivation: str | None = None
    id: int = 0
    """Zero until it is stored."""
    verified: Mapping[str, Verified] = field(default_factory=dict)
    """By location. It tells an outdated copy, which may be replaced, from one that somebody has edited."""

    @classmethod
    def from_row(cls, id: int, path: str, record: str) -> File:
        collection, _, name = path.partition("/")
        size, checksum, metadata, replicas, derivation, *checks = json.loads(record)
        verified = {location: Verified(*rest) for location, *rest in checks}
        return cls(collection, name, size, checksum, metadata, replicas, derivation, id, verified)

    def row(self) -> dict[str, Any]:
        checks = ([location, *verified] for location, verified in self.verified.items())
        record = encode([self.size, self.checksum, self.metadata, self.replicas, self.derivation, *checks])
        return {"id": self.id, "path": self.path, "record": record}

    @property
    def path(self) -> str:
        return f"{self.collection}/{self.name}"

    @property
    def good(self) -> list[str]:
        return [location for location, state in self.replicas.items() if state == GOOD]

    def values(self) -> dict[str, Value]:
        """The attributes that are indexed."""
        return {**self.metadata, "Collection": self.collection, "Name": self.name, "Size": self.size}

    def ad(self, with_sites: bool = True) -> classads.ClassAd:
        """What a constraint sees."""
        values = {name: classads.to_json(value) for name, value in self.values().items()}
        values |= {"Checksum": self.checksum, "Replicas": len(self.good), "Derived": bool(self.derivation)}
        if with_sites:
            values["Sites"] = self.sites()
        return classads.ClassAd.from_json(values)

    def sites(self) -> list[str]:
        return list(dict.fromkeys(site_of(Location.parse(location)) for location in self.good))

    def with_replica(self, location: str, state: str = GOOD) -> File:
        return replace(self, replicas={**self.replicas, location: state})

    def with_verified(self, location: str, stamp: str = "") -> File:
        return replace(self, verified={**self.verified, location: Verified(self.checksum, stamp)})

    def without_replica(self, location: str) -> File:
        replicas = {at: state for at, state in self.replicas.items() if at != location}
        verified = {at: found for at, found in self.verified.items() if at != location}
        return replace(self, replicas=replicas, verified=verified)

    def with_content(self, size: int, checksum: str) -> File:
        """The file with this content. If that is new, its replicas no longer count as good."""
        if checksum == self.checksum:
            return self
        outdated = {place: LOST if state == LOST else DAMAGED for place, state in self.replicas.items()}
        verified = {**self.verified, **dict.fromkeys(self.good, Verified(self.checksum))}
        return replace(
            self, size=size, checksum=checksum, replicas=outdated, derivation=None, verified=verified
        )

    def best_first(self, near: str) -> list[Location]:
        """The good replicas: those at `near` first, then local ones, then those at sites, then URLs."""
        places = map(Location.parse, self.good)
        return sorted(places, key=lambda at: (site_of(at) != near, at.scheme != "file", bool(at.scheme)))

    def shown(self) -> dict[str, Any]:
        return {
            "collection": self.collection,
            "name": self.name,
            "size": self.size,
            "checksum": self.checksum,
            "metadata": self.metadata,
            "replicas": self.replicas,
            "derived": bool(self.derivation),
        }


def site_of(location: Location) -> str:
    """A site's name, `local`, or a server's `SCHEME://HOST`."""
    return {"": location.host, "file": LOCAL}.get(location.scheme) or location.endpoint


def is_under(location: str, folder: Location) -> bool:
    top = str(folder).rstrip("/")
    if not folder.scheme and folder.path == "./":
        return location.startswith(folder.endpoint)
    return location == top or location.startswith(f"{top}/")
