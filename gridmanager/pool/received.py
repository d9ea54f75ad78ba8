"""Sets of files that startds send: received into the spool, and kept there if need be."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import secrets
import shutil
import tarfile
from pathlib import Path

from gahp.arrivals import ArrivalCache
from gahp.messages import Delivery
from glidein.durable import sync
from glidein.files import read_range
from glidein.messages import FilePart, KeptOutputs
from gridmanager.sandbox.delivery import MAX_FILES, OutputSandbox

IN_MEMORY = 16 << 10
"""Bytes of one set's files that wait in memory. Most jobs leave no more, and so need no folder here."""
_MOST_IN_MEMORY = 20


class ReceivedFiles:
    """One set, laid out as a helper's `Delivery`, so that the same checks apply to both."""

    def __init__(self, spool: Path, cache: ArrivalCache | None = None) -> None:
        self._cache, self._digest = cache, hashlib.sha256()
        self._spool = spool
        self._is_shared = False
        """The latest file may be in the cache too, and so must not be written."""
        self._made = False
        self._small: dict[str, bytes] = {}
        self._large: list[tuple[str, int]] = []
        self._mtimes: dict[str, float] = {}
        self._kept: KeptOutputs | None = None
        self._others: list[tarfile.TarInfo] = []

    @functools.cached_property
    def _folder(self) -> Path:
        return self._spool / f"arriving-{secrets.token_hex(8)}"

    def add(self, message: FilePart, data: bytes) -> None:
        name, mode = str(message["name"]), int(message["mode"])
        inside = name.removeprefix("work/")
        if len(self._large) + len(self._others) > MAX_FILES:
            raise ValueError("too many files")
        if message.get("withdrawn"):
            if self._large and self._large[-1][0] == inside and name != inside:
                self._large.pop()
                self._is_shared = True
                (self.place() / f"large.{len(self._large)}").unlink()
            return
        if "mtime" in message and name != inside:
            self._mtimes[inside] = float(message["mtime"])
        if "same" in message:
            target = self.place() / f"large.{len(self._large)}"
            if not (self._cache and self._cache.get(str(message["same"]), target)):
                raise ValueError("it named an output that we do not have")
            self._large.append((inside, mode))
            self._is_shared = True
            return
        if "start" not in message:
            member = tarfile.TarInfo(inside)
            member.type = tarfile.SYMTYPE if "link" in message else tarfile.DIRTYPE
            member.mode, member.linkname = mode & 0o777, str(message.get("link", ""))
            self._others.append(member)
            return
        if name not in ("stdout", "stderr"):
            if not message["start"]:
                self._large.append((inside, mode))
                self._digest, self._is_shared = hashlib.sha256(), False
            elif self._is_shared:
                raise ValueError("a file goes on after its end")
            self._digest.update(data if self._cache else b"")
            name = f"large.{len(self._large) - 1}"
        fits = len(data) + sum(map(len, self._small.values())) <= IN_MEMORY
        if fits and len(self._small) < _MOST_IN_MEMORY and not self._made and "size" not in message:
            self._small[name] = self._small.get(name, b"") + data
            return
        with open(self.place() / name, "ab") as file:
            file.write(data)
            is_whole = name.startswith("large.") and file.tell() == message.get("size")
        if is_whole and self._cache:
            self._cache.add(self._folder / name, self._digest.hexdigest())
            self._is_shared = True

    def note_left(self, names: object) -> None:
        if isinstance(names, list):
            (self.place() / "left").write_bytes("\0".join(map(str, names[:100])).encode(errors="replace"))

    def note_kept(self, kept: KeptOutputs) -> None:
        self._kept = kept

    def close(self) -> OutputSandbox:
        if self._others:
            with tarfile.open(self.place() / "pack.tar", "w") as pack:
                for member in self._others:
                    pack.addfile(member)
        delivery = Delivery(large=self._large, mtimes=self._mtimes)
        if self._kept:
            delivery["kept"] = self._kept
        return OutputSandbox(self._folder if self._made else None, delivery, self._small)

    def discard(self) -> None:
        if self._made:
            shutil.rmtree(self._folder, ignore_errors=True)

    def place(self) -> Path:
        """Its folder. Once there is one, everything is in it."""
        if not self._made:
            self._folder.mkdir(parents=True)
            self._made = True
            while self._small:
                name, data = self._small.popitem()
                (self._folder / name).write_bytes(data)
        return self._folder


class Kept:
    """What could not be put in its place yet. The startd is not asked to hold on to it, as it may end."""

    def __init__(self, spool: Path) -> None:
        self._folder = spool / "kept"
        self.tags = set(os.listdir(self._folder) if self._folder.exists() else ())

    def put(self, tag: str, received: ReceivedFiles) -> None:
        folder, delivery = received.place(), received.close().delivery
        (folder / "delivery.json").write_text(json.dumps(delivery))
        self._folder.mkdir(exist_ok=True)
        self.remove(tag)
        self.tags.add(tag)
        folder.rename(place := self._folder / tag)
        for path in (*(path for path in place.iterdir() if not path.is_symlink()), place, self._folder):
            sync(path)

    def copy(self, tag: str, folder: Path) -> OutputSandbox:
        for path in (self._folder / tag).iterdir():
            if path.name.partition(".")[0] in ("stdout", "stderr", "pack", "large", "left"):
                shutil.copyfile(path, folder / path.name)
        return OutputSandbox(folder, json.loads((self._folder / tag / "delivery.json").read_text()))

    def read(self, tag: str, stream: str, offset: int) -> bytes | None:
        try:
            return read_range(f"{self._folder}/{tag}/{stream}", offset)
        except FileNotFoundError:
            return b"" if (self._folder / tag).exists() else None

    def remove(self, tag: str) -> None:
        if tag in self.tags:
            self.tags.remove(tag)
            shutil.rmtree(self._folder / tag, ignore_errors=True)
