"""Brings an attempt's outputs to a folder on this computer, under names of our own choosing."""

from __future__ import annotations

import asyncio
import os
import shlex
from collections import deque
from pathlib import Path

from backends.errors import writing_in
from backends.files.folder import Folder, Range
from backends.files.upload import Progress
from backends.runner.jobfile import outputs_words
from backends.runner.statefile import StateFile
from gahp.messages import Delivery, Fetch
from gahp.server import Failure
from glidein.backoff import backoff

MAX_LISTING = 64 << 20
"""The most bytes that the list of one job's large outputs may take."""
_PARTS = ("stdout", "stderr", "pack.tar", "large")


class OutputFetcher:
    def __init__(self, folder: Folder, progress: Progress, grace: float) -> None:
        self._folder = folder
        self._progress = progress
        self._grace = grace
        self._waiting: deque[tuple[Range, asyncio.Future[bytes]]] = deque()
        self._reader: asyncio.Task[None] | None = None

    async def fetch(self, fetch: Fetch, state_file: StateFile) -> Delivery:
        if state_file.state != "done":
            raise Failure("the site no longer has the job's results")
        run, home = f"attempts/{fetch['tag']}/run.{state_file.runs}", Path(fetch["folder"])
        sizes = state_file.fields.get("sizes", "").split(":")
        if fetch["again"] or len(sizes) != len(_PARTS):
            sizes = await self._pack_again(fetch, state_file)
        if len(sizes) != len(_PARTS) or not all(map(_is_size, sizes)) or int(sizes[-1]) > MAX_LISTING:
            raise Failure("the site's list of outputs is damaged or too long")
        try:
            async with asyncio.TaskGroup() as parts:
                for part, size in zip(_PARTS, map(int, sizes), strict=True):
                    if size:
                        parts.create_task(self._copy(f"{run}/{part}", size, home / part, part))
            large = []
            listed, left = _listing(home / "large") if int(sizes[-1]) else ([], [])
            if left:
                _append(home / "left", os.fsencode("\0".join(left)))
            for n, (path, name, size, mode) in enumerate(listed):
                await self._copy(path, size, home / f"large.{n}", name)
                large.append((name, mode))
        except* Failure as failures:
            raise failures.exceptions[0] from None
        return Delivery(large=large)

    async def _pack_again(self, fetch: Fetch, state_file: StateFile) -> list[str]:
        tag = shlex.quote(fetch["tag"])
        reply = await self._folder.run(
            f'set -- $(gm_headers {tag}) && sh "$PWD/submissions/$2/wrapper" pack {tag} {state_file.runs} '
            + outputs_words(fetch["outputs"]),
            transfer=True,
        )
        return reply.checked("gather the outputs at the site").text.strip().split(":")

    async def _copy(self, path: str, size: int, target: Path, name: str) -> None:
        loop = asyncio.get_running_loop()
        done, misses, patience = 0, 0, loop.time() + self._grace
        label = f"fetching {name}"
        try:
            while done < size:
                data = await self._read((path, done, min(size - done, self._folder.connection.piece)))
                if data:
                    await asyncio.to_thread(_append, target, data)
                    done, patience = done + len(data), loop.time() + self._grace
                    if size > 8 << 20:
                        self._progress[label] = (done, size)
                elif loop.time() < patience:  # NFS can show the exit record before the outputs
                    await asyncio.sleep(backoff(misses := misses + 1, 0.1, 5))
                else:
                    raise Failure(f"the site shows only {done} of the {size} bytes of {name}")
        finally:
            self._progress.pop(label, None)

    async def _read(self, part: Range) -> bytes:
        """Reads that are asked for while a request runs share the next request."""
        result: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting.append((part, result))
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._read_waiting())
        return await result

    async def _read_waiting(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft()]
            room = self._folder.connection.piece - taken[0][0][2]
            while self._waiting and len(taken) < 500 and (room := room - self._waiting[0][0][2]) >= 0:
                taken.append(self._waiting.popleft())
            try:
                contents = await self._folder.read([part for part, _ in taken], transfer=True)
                for (_, result), content in zip(taken, contents, strict=True):
                    if not result.done():
                        result.set_result(content)
            except Exception as error:
                for _, result in taken:
                    if not result.done():
                        result.set_exception(error)


def _append(path: Path, data: bytes) -> None:
    with writing_in(path.parent.parent), path.open("ab") as file:
        file.write(data)


def _is_size(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 19


def _listing(path: Path) -> tuple[list[tuple[str, str, int, int]], list[str]]:
    """The path at the site, name, size and mode of each large output; and the names of what stays behind."""
    records = os.fsdecode(path.read_bytes()).split("\0")[:-1]
    files, left = [], []
    for record, directory in zip(records[::2], records[1::2], strict=False):
        size, letters, name = [*record.split(" ", 2), "", ""][:3]
        if not _is_size(size) or not name:
            raise Failure("the site's list of outputs is damaged")
        if letters == "left":
            left.append(name)
            continue
        mode = sum(0o400 >> n for n, letter in enumerate(letters[1:10]) if letter not in "-ST")
        files.append((f"{directory}/{name}", name, int(size), mode))
    return files, left
