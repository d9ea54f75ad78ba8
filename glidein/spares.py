"""Passes the emptied folders of a short job's sandbox on to a later job.

To rename them costs a quarter of removing them and making new ones, and waits for no disk.
"""

from __future__ import annotations

import itertools
import os
import stat
import sys
from collections.abc import Sequence

from glidein import files

_MOST = 600


class SpareFolders:
    """For one thread. Each method takes a sandbox's folders, from the innermost to the top."""

    def __init__(self) -> None:
        self._tops: dict[int, list[str]] = {}
        self._numbers = itertools.count()

    def __bool__(self) -> bool:
        return any(self._tops.values())

    def keep(self, folders: Sequence[str]) -> bool:
        """False if they cannot be made as good as new. Only on Linux are all of a job's processes ended."""
        tops = self._tops.setdefault(len(folders), [])
        if sys.platform != "linux" or len(tops) >= _MOST:
            return False
        try:
            pairs = zip(folders, folders[1:])
            if not all(map(_is_untouched, reversed(folders))) or any(
                os.listdir(outer) != [os.path.basename(inner)] for inner, outer in pairs
            ):
                return False
            for entry in list(os.scandir(folders[0])):
                (files.remove if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
            if os.listdir(folders[0]):
                return False
            os.rename(folders[-1], top := f"{os.path.dirname(folders[-1])}/spare.{next(self._numbers)}")
        except OSError:
            return False
        tops.append(top)
        return True

    def take(self, folders: Sequence[str]) -> None:
        """Put spare ones in their place, if there are any. Raises OSError."""
        if tops := self._tops.get(len(folders)):
            os.rename(tops.pop(), folders[-1])

    def clear(self) -> None:
        while self._tops:
            for top in self._tops.popitem()[1]:
                files.remove(top)


def _is_untouched(folder: str) -> bool:
    """It has its first mode and group, and no ACL or other attribute that a new file would inherit."""
    status = os.lstat(folder)
    is_ours = status.st_mode == stat.S_IFDIR | 0o700 and status.st_gid == os.getegid()
    return is_ours and all(name.startswith("security.") for name in os.listxattr(folder))
