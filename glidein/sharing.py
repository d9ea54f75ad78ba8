"""A project's large files, of which the jobs at one place share a read-only copy by hard links.

That copy is never the store's entry. A job can still make it writable, so each job checks it at its end.
`backends/runner/sharing.sh` does the same for the wrapper.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import os
import threading
from collections.abc import Callable

from glidein.plan import Launch

_making = threading.Lock()


def is_shared(launch: Launch, name: str, size: int) -> bool:
    if "sharing" not in launch or size <= launch["sharing"]["above"]:
        return False
    return not any(own == "." or f"{name}/".startswith(f"{own}/") for own in launch["sharing"]["private"])


def drop_copies(entry: str, only_unused: bool = False) -> None:
    for copy in glob.glob(f"{glob.escape(entry)}.*"):
        with contextlib.suppress(OSError):
            if not only_unused or os.stat(copy).st_nlink == 1:
                os.unlink(copy)


class SharedFiles:
    """Those of one sandbox. A further link to each, outside it, stays even if the job removes the file."""

    def __init__(self, launch: Launch, folder: Callable[[], str]) -> None:
        """`folder` gives the path for those links."""
        self.launch = launch
        self.inodes: dict[str, int] = {}
        """By name. Their status-change times say nothing, as each job's link changes those."""
        self._folder = folder
        self._links: list[tuple[str, str, str, int]] = []

    def place(self, entry: str, name: str, target: str, mode: int, copy: Callable[[int], None]) -> None:
        """Replace the empty file at `target` by a link, or have `copy` fill it and give it a mode."""
        mtime, mode = os.stat(target).st_mtime_ns, mode & 0o555
        shared, own = f"{entry}.{mode:o}.{mtime}", f"{self._folder()}/{len(self._links)}"
        os.chmod(target, mode)
        if os.access(target, os.W_OK):  # as for root, whom no mode stops
            return copy(mode)
        os.makedirs(self._folder(), 0o700, exist_ok=True)
        with _making:
            if not (_is_intact(shared, mtime) and _link(shared, own)):
                copy(mode)
                drop_copies(entry, only_unused=True)
                if not (_link(target, own) and _link(own, shared)):
                    return None
        os.unlink(target)
        os.link(own, target)
        self.inodes[name] = os.stat(own).st_ino
        return self._links.append((name, own, entry, mtime))

    def altered(self) -> str | None:
        """The name of one that a job has written to. It reads only those whose time has changed."""
        for name, own, entry, mtime in self._links:
            with contextlib.suppress(OSError):
                if os.stat(own).st_mtime_ns != mtime and not filecmp.cmp(own, entry, shallow=False):
                    return name
        return None


def _is_intact(path: str, mtime: int) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns == mtime and not os.access(path, os.W_OK)
    return False


def _link(source: str, target: str) -> bool:
    """False on a file system with no hard links."""
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(target)
        os.link(source, target)
    except OSError:
        return False
    return True
