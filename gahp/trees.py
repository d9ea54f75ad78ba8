"""A file or folder on this computer, as the list of its members."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gahp.messages import STAGING_PREFIX

ID_DIGITS = 40
KEPT = "@"
"""Begins the `content` of a file that is not on this computer, and stays at a site."""


class Member(NamedTuple):
    name: str
    """Its path below the top of the tree, with a slash before each part. The top itself has none."""
    mode: int
    mtime_ns: int
    size: int | None
    """None for a folder."""
    content: str = ""
    """The id of a file's bytes."""
    pinned: bool = False
    """The store has no copy. It is read where it lies, for as long as `content` is its `identity`."""

    @property
    def is_kept(self) -> bool:
        return self.content.startswith(KEPT)


Tree = tuple[Member, ...]
"""Each folder comes before its members."""


def whole(members: Mapping[str, Member]) -> Tree:
    """In order, and without those whose folder is gone or has become a file."""
    found: dict[str, Member] = {}
    for name in sorted(members, key=lambda name: name.split("/")):
        if not name or ((above := found.get(name.rpartition("/")[0])) and above.size is None):
            found[name] = members[name]
    return tuple(found.values())


def id_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:ID_DIGITS]


def identity(status: os.stat_result) -> str:
    """An id that changes whenever the file does. It leaves out the device, which a restart may renumber."""
    mtime = status.st_mtime_ns % (1 << 64)  # one from before 1970 would bring a minus sign into names
    return f"{status.st_ino:x}x{status.st_size:x}x{mtime:x}x{status.st_ctime_ns:x}"


def member_for(name: str, status: os.stat_result) -> Member:
    """A folder, or a file that is pinned."""
    mode = status.st_mode & 0o777
    if stat.S_ISDIR(status.st_mode):
        return Member(name, mode | 0o700, status.st_mtime_ns, None)
    return Member(name, mode | 0o400, status.st_mtime_ns, status.st_size, identity(status), True)


def walk(source: str, name: str = "", above: tuple[tuple[int, int], ...] = ()) -> Iterator[Member]:
    """The members as they are now, all pinned. Raises OSError, with the name of the file at fault.

    Links are followed, because what they point to would not be at a site.
    """
    status = os.stat(source)
    if stat.S_ISREG(status.st_mode):
        yield member_for(name, status)
    elif not stat.S_ISDIR(status.st_mode):
        raise OSError(0, "it is neither a file nor a folder", source)
    elif (inode := (status.st_dev, status.st_ino)) in above:
        raise OSError(0, "it is a link to a folder that holds it", source)
    else:
        yield member_for(name, status)
        folder, within = os.path.join(source, ""), (*above, inode)
        for child in sorted(os.listdir(source)):
            if not child.startswith(STAGING_PREFIX):
                yield from walk(folder + child, f"{name}/{child}", within)
