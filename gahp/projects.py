"""A project: a folder that jobs get a copy of, less what should stay at home.

As a source of a snapshot, it is the folder's path with a mark that changes nothing for the file system. So it
is read as any other source is, and is never taken for the same folder sent whole.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from gahp import exclusions
from gahp.exclusions import Exclusion, IgnoreRules, SpoolRules
from gahp.trees import Member, Tree, member_for, walk

MOST_FILES, MOST_BYTES = 50_000, 10 << 30
_MARK, _SPOOLED_MARK = "/.//.", "/.///."


def project_source(folder: str, is_spooled: bool = False) -> str:
    return folder + (_SPOOLED_MARK if is_spooled else _MARK)


def is_project(source: str) -> bool:
    return source.endswith((_MARK, _SPOOLED_MARK))


def members_of(source: str) -> Tree:
    """What a source holds now, all pinned. Raises OSError."""
    if not is_project(source):
        return tuple(walk(source))
    return Project(os.path.normpath(source), SpoolRules() if source.endswith(_SPOOLED_MARK) else None).members


class Part(NamedTuple):
    """One entry at the top of a project."""

    name: str
    files: int
    size: int


class TooLarge(OSError):
    def __init__(self, folder: str, parts: list[Part], has_too_many: bool) -> None:
        limit = f"{MOST_FILES:,} files and folders" if has_too_many else f"{MOST_BYTES >> 30} GiB"
        super().__init__(errno.EFBIG, f"it holds more than {limit}", folder)
        self.parts = sorted(parts, key=lambda part: part.files if has_too_many else part.size, reverse=True)
        """The largest first."""
        self.has_too_many = has_too_many
        """Then the count was given up, and the largest parts hold more than they say."""


class Project:
    """A folder as it is now. Links are followed, as they are in any input."""

    def __init__(self, folder: str, rules: IgnoreRules | None = None, limits_size: bool = True) -> None:
        """Raises OSError, with the name of the file at fault."""
        self.left_out: dict[str, Exclusion] = {}
        """By relative path. Nothing is listed of what lies in a folder that is left out."""
        self._folder = folder
        if exclusions.holds_home(folder):
            raise OSError(errno.EINVAL, "it is your home folder, or holds it", folder)
        top, names = os.stat(folder), sorted(os.listdir(folder))
        if exclusions.of_contents(names) is Exclusion.STATE:
            raise OSError(errno.EINVAL, "it is a manager's state folder", folder)
        rules, above = (rules or IgnoreRules()).within(folder, "", names), ((top.st_dev, top.st_ino),)
        parts: dict[str, list[Member]] = {name: [] for name in names}
        # The parts are read in turns, so the largest are known even if the count is given up.
        turns = _in_turns([self._visit(f"/{name}", rules, above) for name in names])
        for member in itertools.islice(turns, MOST_FILES + 1):
            parts[member.name.split("/", 2)[1]].append(member)
        self.members: Tree = (member_for("", top), *itertools.chain(*parts.values()))
        self.size = sum(member.size or 0 for member in self.members)
        if (too_many := len(self.members) > MOST_FILES + 1) or (limits_size and self.size > MOST_BYTES):
            sized = [Part(name, len(own), sum(m.size or 0 for m in own)) for name, own in parts.items()]
            raise TooLarge(folder, sized, too_many)

    def _visit(self, name: str, rules: IgnoreRules, above: tuple[tuple[int, int], ...]) -> Iterator[Member]:
        path = self._folder + name
        found = _examine(path, name, rules, above)
        if isinstance(found, Exclusion):
            self.left_out[name[1:]] = found
        elif found:
            status, children = found
            yield member_for(name, status)
            rules, above = rules.within(path, name, children), (*above, (status.st_dev, status.st_ino))
            for child in children:
                yield from self._visit(f"{name}/{child}", rules, above)


def exclusion_of(folder: str, relative: str) -> tuple[str, Exclusion] | None:
    """The path, or the folder above it, that is left out of the project, and why. Raises OSError."""
    name, status = "", os.stat(folder)
    children, rules, above = os.listdir(folder), IgnoreRules(), list[tuple[int, int]]()
    for part in relative.split("/"):
        if part not in children:
            return None
        rules, name = rules.within(folder + name, name, children), f"{name}/{part}"
        above.append((status.st_dev, status.st_ino))
        if not isinstance(found := _examine(folder + name, name, rules, tuple(above)), tuple):
            return (name[1:], found) if found else None
        status, children = found
    return None


def _examine(
    path: str, name: str, rules: IgnoreRules, above: tuple[tuple[int, int], ...]
) -> tuple[os.stat_result, list[str]] | Exclusion | None:
    """Its status and what it holds, or why it is left out. None if it is of no interest, or has just gone."""
    if exclusions.is_transient(leaf := name.rpartition("/")[2]):
        return None
    try:
        status = os.stat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        if reason := exclusions.of_name(leaf) or rules.exclusion(name, is_folder):
            return reason
        if os.path.islink(path) and (reason := exclusions.of_link(path)):
            return reason
        if is_folder:
            if (status.st_dev, status.st_ino) in above:
                return Exclusion.BAD_LINK
            return exclusions.of_contents(children := sorted(os.listdir(path))) or (status, children)
        if not stat.S_ISREG(status.st_mode):
            return Exclusion.SPECIAL
        if not os.access(path, os.R_OK):
            return Exclusion.UNREADABLE
        return Exclusion.SECRET if exclusions.holds_secret(path, status.st_size) else (status, [])
    except PermissionError:
        return rules.exclusion(name, False) or Exclusion.UNREADABLE
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return (rules.exclusion(name, False) or Exclusion.BAD_LINK) if os.path.islink(path) else None


def _in_turns(walks: list[Iterator[Member]]) -> Iterator[Member]:
    while walks:
        turn, walks = walks, []
        for each in turn:
            if member := next(each, None):
                walks.append(each)
                yield member
