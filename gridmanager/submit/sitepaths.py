"""`SITE:path` among a job's files. Its ad has a `site://` URL, which no file's name can be mistaken for."""

import functools
from collections.abc import Collection
from pathlib import Path

from glidein import files
from gridmanager.home import Home
from gridmanager.jobs.locations import Location, is_url


def as_url(text: str) -> str:
    """Anything else stays as it is, and so does a name whose first part is not that of a site."""
    if ":" not in text or is_url(text) or (location := Location.parse(text)).scheme:
        return text
    return location.url if location.host in site_names() else text


def site_names() -> Collection[str]:
    path = Home.find().config
    return _names_in(path, repr(files.version(path)))


@functools.lru_cache(maxsize=1)
def _names_in(path: Path, version: str) -> Collection[str]:
    from gridmanager.config import Config  # which is slow to import

    return frozenset(Config.read(path).sites)
