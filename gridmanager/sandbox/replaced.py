"""The files that outputs have replaced. They wait in the store, from which `grid recover` takes them."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gahp.store import Store, StoreWriter
from gahp.trees import Member, Tree, identity
from glidein.durable import replacing
from gridmanager.client.othernames import other_paths
from gridmanager.sandbox.store import REPLACED

_LARGEST_COPY = 8 << 20
"""A larger file is linked into the store. That counts as a change of it, if the manager then dies."""


class ReplacedFile(NamedTuple):
    path: str
    replaced: float
    """When."""
    by: str
    """The id of the job, or `transfer`."""
    member: Member
    """A link has S_IFLNK in its mode, and its target as its content."""


def can_keep(store: Store, path: Path, status: os.stat_result) -> bool:
    """Whether the store can read a file, and take it without filling its own disk."""
    if not os.access(path, os.R_OK):
        return False
    state = store.folder.parent
    if status.st_size <= _LARGEST_COPY or (status.st_nlink == 1 and status.st_dev == state.stat().st_dev):
        return True
    return status.st_size < shutil.disk_usage(state).free // 2


def keep(store: Store, files: Mapping[Path, os.stat_result], by: str, may_link: bool = True) -> set[Path]:
    """Durably add files and links that `by` is about to replace. Returns those that still had that status."""
    with store.writing() as writer:
        trees = {}
        for path, status in files.items():
            with contextlib.suppress(FileNotFoundError):
                if tree := _record(writer, str(path), status, may_link):
                    trees[str(path)] = writer.put_tree(tree)
        writer.keep(_new_root(by), trees)
    return set(map(Path, trees))


def keep_content(store: Store, path: Path, content: bytes, mode: int, by: str) -> None:
    """The same for what is in no file of its own."""
    with store.writing() as writer:
        member = Member("", mode, time.time_ns(), len(content), writer.put(content))
        writer.keep(_new_root(by), {str(path): writer.put_tree((member,))})


def _new_root(by: str) -> str:
    return f"{REPLACED}/{time.time_ns()}-{by}"


def versions(store: Store, under: str = "/") -> Iterator[ReplacedFile]:
    """Those of one path, or of all that a folder held. The latest to be replaced comes first."""
    folder, seen = os.path.join(under, ""), set()
    for root in sorted(store.roots(REPLACED), reverse=True):
        when, _, by = root.partition("/")[2].partition("-")
        with contextlib.suppress(FileNotFoundError):  # its time has just run out
            for path, tree in store.root(root).items():
                if (path == under or path.startswith(folder)) and (path, tree) not in seen:
                    seen.add((path, tree))
                    yield ReplacedFile(path, int(when) / 1e9, by, store.tree(tree)[0])


def copy_out(store: Store, member: Member, path: Path) -> Path:
    """Write a replaced file at `path`, or beside it if that is taken. Returns where."""
    path.parent.mkdir(parents=True, exist_ok=True)
    targets = other_paths(path, "recovered")
    while True:
        with contextlib.suppress(FileExistsError):
            _write(store, member, target := next(targets))
            return target


def _write(store: Store, member: Member, target: Path) -> None:
    """Raises FileExistsError if anything has that name."""
    content = Path(store.path(member.content))
    if stat.S_ISLNK(member.mode):
        return target.symlink_to(os.fsdecode(content.read_bytes()))
    with replacing(target, place=rename_if_free) as draft:
        shutil.copyfile(content, draft)
        os.utime(draft, ns=(time.time_ns(), member.mtime_ns))
        draft.chmod(member.mode)
    return None


def rename_if_free(draft: Path, path: Path) -> None:
    """Raises FileExistsError, even if the name is taken only at that very moment."""
    try:
        os.link(draft, path, follow_symlinks=False)
    except FileExistsError:
        raise
    except OSError:  # a file system with no hard links; any other fault shows again
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        draft.replace(path)
    else:
        draft.unlink()


def _record(writer: StoreWriter, path: str, status: os.stat_result, may_link: bool) -> Tree | None:
    def is_as_seen() -> bool:
        return identity(os.lstat(path)) == identity(status)

    if not is_as_seen():
        return None
    if stat.S_ISLNK(status.st_mode):
        content, mode = os.fsencode(os.readlink(path)), status.st_mode
    elif status.st_size <= _LARGEST_COPY:
        content, mode = Path(path).read_bytes(), status.st_mode & 0o777
    else:
        return writer.take(path, may_link)
    return (
        (Member("", mode, status.st_mtime_ns, len(content), writer.put(content)),) if is_as_seen() else None
    )
