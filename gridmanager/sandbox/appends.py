"""Adds pieces to the ends of files: each once and whole, even if the manager is killed meanwhile.

A file has at most one piece under way, which waits in our folder as PATH.piece along with its place in the
file. Whoever next adds to that file finishes it first. A link named after its key then says where it went.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gahp.trees import id_of
from glidein.durable import sync_folders, write_whole
from gridmanager.sandbox.provisional import drop_old_links

_CHUNK = 1 << 20
_adding = threading.RLock()


def chunks(source: Path | bytes, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source[start:end]
        return
    with source.open("rb") as file:
        file.seek(start)
        while data := file.read(_CHUNK if end is None else min(_CHUNK, end - file.tell())):
            yield data


class AppendJournal:
    lock = _adding
    """Hold it to look at a file and add to it in one step."""

    def __init__(self, state: Path) -> None:
        self._folder = state / "spool/appends"

    def recall(self, key: str) -> str | None:
        """What was noted under this key. For a piece, that is its offset."""
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(self._link(key))
        return None

    def note(self, key: str, value: str) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        with self.lock:
            (draft := self._folder / "draft").unlink(missing_ok=True)
            draft.symlink_to(value)
            draft.replace(self._link(key))
        sync_folders([self._folder])

    def append(self, key: str, path: Path, content: Iterator[bytes], mode: int) -> int:
        """Returns the offset of the piece with this key. A new file gets `mode`. Raises OSError."""
        with self.lock:
            self.settle(path)
            if self.recall(key) is None:
                with _opened(path, mode) as file:
                    header = json.dumps([key, os.fstat(file.fileno()).st_size, mode]).encode() + b"\n"
                self._folder.mkdir(0o700, exist_ok=True)
                write_whole(self._piece(path), itertools.chain([header], content))
                sync_folders([self._folder])
                self.settle(path)
            return int(self.recall(key) or 0)

    def settle(self, path: Path) -> None:
        """Finish the piece that is under way for this file, if any. Raises OSError."""
        with self.lock:
            if not (waiting := self._piece(path)).exists():
                return
            with waiting.open("rb") as piece:
                key, offset, mode = json.loads(piece.readline())
                if self.recall(key) is None:
                    with _opened(path, mode) as file:
                        offset = self._finish(waiting, piece, file, key, offset, mode)
                    sync_folders([path.parent] if offset == 0 else [])
                    self.note(key, str(offset))
            waiting.unlink()

    def drop_old(self) -> None:
        drop_old_links(self._folder)

    def _finish(
        self, waiting: Path, piece: BinaryIO, file: BinaryIO, key: str, offset: int, mode: int
    ) -> int:
        start = piece.tell()
        if not _resume(piece, file, offset):  # something else has written there since, so it starts again
            offset = os.fstat(file.fileno()).st_size
            header = json.dumps([key, offset, mode]).encode() + b"\n"
            write_whole(waiting, itertools.chain([header], chunks(waiting, start)))
            sync_folders([self._folder])
            piece.seek(start)
        end = os.fstat(file.fileno()).st_size
        try:
            while data := piece.read(_CHUNK):
                while data:
                    end += (count := file.write(data))
                    data = data[count:]
            os.fsync(file.fileno())
        except OSError:  # as on a full disk. Its job is held, and brings it again
            if os.fstat(file.fileno()).st_size == end:
                file.truncate(offset)
            waiting.unlink()
            raise
        return offset

    def _link(self, key: str) -> Path:
        return self._folder / id_of(os.fsencode(key))

    def _piece(self, path: Path) -> Path:
        return self._folder / f"{id_of(os.fsencode(path))}.piece"


def _opened(path: Path, mode: int) -> BinaryIO:
    return open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, mode), "r+b", buffering=0)


def _resume(piece: BinaryIO, file: BinaryIO, offset: int) -> bool:
    """Read past what the file has of the piece. False unless that is all of it, or else the file's end."""
    size = os.fstat(file.fileno()).st_size
    while offset < size and (data := piece.read(min(_CHUNK, size - offset))):
        if data != os.pread(file.fileno(), len(data), offset):
            return False
        offset += len(data)
    return offset <= size
