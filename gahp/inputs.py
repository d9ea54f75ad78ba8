"""Inputs on this computer, listed and named by what they are now."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from gahp.messages import STAGING_PREFIX
from glidein.plan import Input


class Member(NamedTuple):
    source: str
    name: str
    mode: int
    size: int | None
    """None for a folder."""
    version: tuple[int, ...] = ()

    def read(self, start: int, length: int) -> bytes:
        descriptor = os.open(self.source, os.O_RDONLY)
        try:
            data = os.pread(descriptor, length, start)
            if _version(os.fstat(descriptor)) != self.version:
                raise OSError(0, "it changed while it was being sent")
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.source) from None
        finally:
            os.close(descriptor)
        return data


@dataclass(frozen=True)
class InputSet:
    """One input with all that it holds. Jobs that share it share its key, and so its copy at a site."""

    key: str
    source: str
    members: tuple[Member, ...]

    @classmethod
    def of(cls, item: Input) -> InputSet:
        """Raises OSError, with the name of the file, if any part is missing or is no file or folder."""
        name = PurePosixPath(item["name"])
        parents = [Member("", str(parent), 0o755, None) for parent in reversed(name.parents)]
        members = (*parents, *_walk(item["source"], str(name), ()))
        identity = repr([(member.name, member.mode, member.version) for member in members])
        return cls(hashlib.sha256(identity.encode()).hexdigest()[:24], item["source"], members)

    @cached_property
    def files(self) -> int:
        """As the site counts them, by the lines that `find` prints."""
        return sum(1 + member.name.count("\n") for member in self.members)

    @cached_property
    def size(self) -> int:
        return sum(member.size or 0 for member in self.members)


def _walk(source: str, name: str, above: tuple[tuple[int, int], ...]) -> Iterator[Member]:
    """Links are followed, because what they point to would not be at the site."""
    status = os.stat(source)
    mode = status.st_mode & 0o777
    if stat.S_ISREG(status.st_mode):
        yield Member(source, name, mode | 0o400, status.st_size, _version(status))
    elif not stat.S_ISDIR(status.st_mode):
        raise OSError(0, "it is neither a file nor a folder", source)
    elif (identity := (status.st_dev, status.st_ino)) in above:
        raise OSError(0, "it is a link to a folder that holds it", source)
    else:
        yield Member(source, name, mode | 0o700, None)
        folder, within = os.path.join(source, ""), (*above, identity)
        for child in sorted(os.listdir(source)):
            if not child.startswith(STAGING_PREFIX):
                yield from _walk(folder + child, f"{name}/{child}", within)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
