"""Which site each large output came from, and the key under which that site's store has kept it.

A snapshot does not hash a file that it pins, so the key could not otherwise be known. A note is a link in
`origins/` of the store at home. It is named by the file's identity, or by the key. Any note may vanish.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from gahp.store import Store
from gahp.trees import identity

KEEP_SECONDS = 30 * 86400


class Origin(NamedTuple):
    key: str
    site: str


def note(store: Store, status: os.stat_result, origin: Origin) -> None:
    """`status` is that of a file whose content we have hashed to the key."""
    for name in (identity(status), origin.key):
        with contextlib.suppress(OSError):
            _folder(store).mkdir(mode=0o700, parents=True, exist_ok=True)
            (link := _folder(store) / name).unlink(missing_ok=True)
            link.symlink_to(" ".join(origin))


def find(store: Store, content: str) -> Origin | None:
    """By a member's `content`."""
    try:
        return Origin(*os.readlink(_folder(store) / content).split(" ", 1))
    except OSError:
        return None


def drop_old(store: Store) -> None:
    for link in _folder(store).glob("*"):
        with contextlib.suppress(OSError):
            if link.lstat().st_mtime < time.time() - KEEP_SECONDS:
                link.unlink()


def _folder(store: Store) -> Path:
    return store.folder / "origins"
