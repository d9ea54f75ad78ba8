"""The names of the places that run jobs. They are stored as text, which is decoded only here."""

from __future__ import annotations

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple


class PlaceKind(StrEnum):
    SITE = "site"
    POOL = "pool"
    INNER = "inner"
    """A part of the manager that runs jobs itself. Its name, such as `(data)`, can be no site's."""


class PlaceName(NamedTuple):
    """As text it is `SITE`, or `SITE/GLIDEIN/STARTD` for a startd in the pool."""

    kind: PlaceKind
    site: str
    glidein: str = ""
    startd: str = ""

    @staticmethod
    @lru_cache(maxsize=1 << 16)
    def parse(text: str) -> PlaceName:
        if "/" in text:
            return PlaceName(PlaceKind.POOL, *text.split("/", 2))
        return PlaceName(PlaceKind.INNER if is_inner(text) else PlaceKind.SITE, text)

    def __str__(self) -> str:
        return f"{self.site}/{self.glidein}/{self.startd}" if self.kind is PlaceKind.POOL else self.site


def is_inner(site: str) -> bool:
    return site.startswith("(")
