"""The files that a manager keeps for one cluster. Transfers go on from where they were interrupted."""

from __future__ import annotations

import hashlib
import io
import json
import os
import stat
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO, TypedDict
from urllib.parse import urlencode

from gridmanager.client.connection import Connection, NotRunning
from gridmanager.client.fetched import FetchFolder
from gridmanager.client.login import StrPath
from gridmanager.errors import UserError

CHUNK = 4 << 20
_SUBMITTED = ("GridSnapshotTime", "QDate")


class SpoolFile(TypedDict):
    name: str
    size: int
    folder: bool
    executable: bool
    uploaded: bool
    """False if a job made it."""
    version: str
    """It changes with the contents."""


class Spool:
    def __init__(self, connection: Connection, cluster: int) -> None:
        self.cluster = cluster
        self._connection = connection

    def files(self) -> list[SpoolFile]:
        """Every file and folder, each folder before what is in it."""
        lines = self._connection.persist(lambda: list(self._connection.lines(self._path(), method="GET")))
        return [json.loads(line) for line in lines]

    def put(self, name: str, data: bytes, executable: bool = False) -> None:
        """Upload bytes as a file. It appears under its name only when it is whole."""
        self._send(name, io.BytesIO(data), executable)

    def upload(self, path: StrPath, name: str | None = None) -> None:
        """A file, or a folder with all that is in it. Links are followed."""
        for source, target, mode in _tree(Path(path), name or Path(path).name, ()):
            if stat.S_ISDIR(mode):
                self.make_folder(target)
            else:
                with source.open("rb") as file:
                    self._send(target, file, bool(mode & stat.S_IXUSR))

    def make_folder(self, name: str) -> None:
        self._connection.safe_call("PUT", self._path("/folder", name=name))

    def read(self, name: str) -> bytes:
        path = self._path("/file", name=name)
        return self._connection.persist(lambda: b"".join(self._connection.stream("GET", path)))

    def download(self, file: str | SpoolFile, path: StrPath) -> None:
        """One file, by its name or its entry in `files()`. It takes its place only when it is whole."""
        self._draft(self._entry(file) if isinstance(file, str) else file, Path(path)).replace(path)

    def fetch(self, folder: StrPath, but: Container[str] = ()) -> list[str]:
        """Download all that the jobs made into a folder, and return the names that the files got there."""
        made = (file for file in self.files() if not file["uploaded"] and not file["folder"])
        outputs = [file for file in made if file["name"] not in but]
        for file in outputs:
            if {"", ".", ".."} & set(file["name"].split("/")) or "\0" in file["name"]:
                raise UserError(f"the manager listed {file['name']!r}, which is no name inside a folder")
        if not outputs:
            return []
        here = FetchFolder(Path(folder), self.cluster, self._submitted())
        return [here.place(self._draft(file, Path(folder, file["name"])), file["name"]) for file in outputs]

    def remove(self) -> None:
        """Delete it all. The cluster's jobs must have finished."""
        self._connection.safe_call("DELETE", self._path())

    def _draft(self, entry: SpoolFile, path: Path) -> Path:
        """Download a file beside `path`, under a name by which an interrupted download is found again."""
        mark = hashlib.sha256(ascii((self.cluster, entry["name"], entry["version"])).encode()).hexdigest()
        partial = path.with_name(f".grid-{mark[:20]}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(partial, flags, 0o777 if entry["executable"] else 0o666), "ab") as sink:
            while sink.tell() < entry["size"]:
                self._connection.persist(lambda: self._receive(entry, sink))
            sink.flush()
            os.fsync(sink.fileno())
        return partial

    def _submitted(self) -> float:
        asked = {"ids": [str(self.cluster)], "scope": "all", "limit": 1, "attributes": list(_SUBMITTED)}
        (ad,) = self._connection.safe_call("POST", "jobs/page", asked)["ads"]
        return float(next(ad[name] for name in _SUBMITTED if name in ad))

    def _entry(self, name: str) -> SpoolFile:
        entry: SpoolFile = self._connection.safe_call("GET", self._path("/entry", name=name))
        return entry

    def _receive(self, entry: SpoolFile, sink: IO[bytes]) -> None:
        """Append the next part of the file to `sink`. Raises if nothing came."""
        start = sink.tell()
        source = self._path("/file", name=entry["name"], version=entry["version"], offset=start)
        try:
            for data in self._connection.stream("GET", source):
                if sink.tell() + len(data) > entry["size"]:
                    raise UserError(f"the manager sent more of {entry['name']!r} than it had listed")
                sink.write(data)
        except NotRunning:
            if sink.tell() == start:
                raise
        if sink.tell() == start:
            raise UserError(f"the manager sent less of {entry['name']!r} than it had listed")

    def _send(self, name: str, file: IO[bytes], executable: bool) -> None:
        digest, size = hashlib.sha256(), 0
        while data := file.read(CHUNK):
            digest.update(data)
            size += len(data)
        whole = {"name": name, "size": size, "sha256": digest.hexdigest(), "executable": int(executable)}
        reply = {"received": 0, "complete": False}
        while not reply["complete"]:
            file.seek(offset := reply["received"])
            if not (data := file.read(min(CHUNK, size - offset))) and offset < size:
                raise UserError(f"{name} became shorter while it was being sent")
            reply = self._connection.safe_call("PUT", self._path("/file", **whole, offset=offset), file=data)

    def _path(self, part: str = "", /, **query: object) -> str:
        return f"spools/{self.cluster}{part}?{urlencode(query, errors='surrogateescape')}"


def _tree(path: Path, name: str, above: tuple[object, ...]) -> Iterator[tuple[Path, str, int]]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise UserError(f"{path} is neither a file nor a folder")
    if (identity := (status.st_dev, status.st_ino)) in above:
        raise UserError(f"{path} is a link to a folder that holds it")
    yield path, name, status.st_mode
    if stat.S_ISDIR(status.st_mode):
        for child in sorted(path.iterdir()):
            yield from _tree(child, f"{name}/{child.name}", (*above, identity))
