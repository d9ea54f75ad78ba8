"""Brings an attempt's outputs to a folder on this computer, under names of our own choosing."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import shlex
import shutil
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any

from backends.errors import writing_in
from backends.files import repeats
from backends.files.folder import Folder, Range
from backends.files.retention import Retention
from backends.files.upload import Progress
from backends.runner.jobfile import aside_words, outputs_words
from backends.runner.listing import LargeOutput, Listing, is_size
from backends.runner.statefile import StateFile
from gahp.arrivals import MAX_BYTES, ArrivalCache
from gahp.messages import Code, Delivery, Fetch, StoreBudget
from gahp.server import Failure
from glidein.backoff import backoff
from glidein.outputs import SHARED_OUTPUTS
from glidein.status import summary

MAX_LISTING = 64 << 20
"""The most bytes that the list of one job's large outputs may take."""
_ABSENT = 77
_PACKED_AT_ONCE = 500
_PARTS = ("stdout", "stderr", "pack.tar", "large")


class OutputFetcher:
    def __init__(self, folder: Folder, progress: Progress, grace: float, retention: Retention) -> None:
        self._retention = retention
        self._folder = folder
        self._progress = progress
        self._grace = grace
        self._waiting: deque[tuple[Range, asyncio.Future[bytes]]] = deque()
        self._learning = asyncio.Lock()
        """Jobs that end together may have made the same, so each waits for what the last one brings."""
        self._reader: asyncio.Task[None] | None = None

    async def fetch(self, fetch: Fetch, state_file: StateFile) -> Delivery:
        if state_file.state != "done" and not (fetch.get("unfinished") and state_file.runs):
            raise Failure("the site no longer has the job's results", Code.PURGED)
        sizes = state_file.fields.get("sizes", "").split(":")
        if fetch["again"] or len(sizes) != len(_PARTS):
            sizes = await self._pack_again(fetch, state_file)
        run, cache = f"attempts/{fetch['tag']}/run.{state_file.runs}", fetch.get("cache")
        home, budget = Path(fetch["folder"]), fetch.get("store")
        delivery = await self.bring(run, sizes, home, ArrivalCache(Path(cache)) if cache else None, budget)
        if "bound" in delivery:
            delivery["bound_in"] = f"{await self._folder.absolute()}/{run}/bound"
        return delivery

    async def bring(
        self,
        run: str,
        sizes: Sequence[str],
        home: Path,
        cache: ArrivalCache | None = None,
        budget: StoreBudget | None = None,
    ) -> Delivery:
        """Copy what `gm_pack` left in the site's folder `run`, given the sizes that it printed."""
        if len(sizes) != len(_PARTS) or not all(map(is_size, sizes)) or int(sizes[-1]) > MAX_LISTING:
            raise Failure("the site's list of outputs is damaged or too long")
        parts = {part: size for part, size in zip(_PARTS, map(int, sizes), strict=True) if size}
        _need_room(home, sum(parts.values()))
        # A pack that is large, or is not all, may hold what has come before.
        later = cache and ("large" in parts or parts.get("pack.tar", 0) >= SHARED_OUTPUTS)
        packed = parts.pop("pack.tar", 0) if later else 0
        await _together(self.copy(f"{run}/{part}", size, home / part, part) for part, size in parts.items())
        listing = Listing.parse((home / "large").read_bytes() if "large" in parts else b"")
        if listing.left:
            _append(home / "left", os.fsencode("\0".join(listing.left)))
        _need_room(home, total := packed + sum(file.size for file in listing.large))
        if cache and SHARED_OUTPUTS <= total <= MAX_BYTES:
            async with self._learning:
                listing = await self._bring_new(run, packed, listing, home, cache)
        else:
            await self.copy(f"{run}/pack.tar", packed, home / "pack.tar", "pack.tar")
            await self._copy_large(listing.large, home)
        delivery = listing.delivery()
        copies = [(file, home / f"large.{n}") for n, file in enumerate(listing.large) if file.path]
        if budget and copies:
            with writing_in(home.parent.parent):
                delivery["keys"] = await self._retention.retain(copies, budget)
        return delivery

    async def _bring_new(
        self, run: str, packed: int, listing: Listing, home: Path, cache: ArrivalCache
    ) -> Listing:
        """Copy only those outputs whose content has not come before."""
        names, files = await repeats.hashed(self._folder, run, listing.large) or ([], [])
        with writing_in(home.parent.parent):
            known = await asyncio.to_thread(repeats.recall, cache, files, home)
        unpacked = {file.name for file in known}
        large = [file for file in listing.large if file.name not in unpacked]
        if unpacked <= {file.name for file in listing.large}:
            await self.copy(f"{run}/pack.tar", packed, home / "pack.tar", "pack.tar")
        else:
            unpacked.update(file.name for file in large)
            rest = [os.fsencode(name) for name in names if name not in unpacked]
            await self.copy_packed(f"{run}/work", rest, f"{run}/rest.tar", home)
        paths = await self._copy_large(large, home, len(known))
        if files:
            with contextlib.suppress(OSError, ValueError):  # the stage-out says what is wrong
                await asyncio.to_thread(repeats.remember, cache, home, paths)
        return listing._replace(large=known + large)

    async def _copy_large(self, files: Sequence[LargeOutput], home: Path, first: int = 0) -> list[Path]:
        paths = [home / f"large.{first + n}" for n in range(len(files))]
        for file, path in zip(files, paths, strict=True):
            _append(path, b"")  # a link that was named may lead to an empty file
            await self.copy(file.path, file.size, path, file.name)
        return paths

    async def _pack_again(self, fetch: Fetch, state_file: StateFile) -> list[str]:
        tag, runs = shlex.quote(fetch["tag"]), state_file.runs
        run, bound = f"attempts/{tag}/run.{runs}", aside_words(fetch.get("bound", []))
        reply = await self._folder.run(
            f'set -- $(gm_headers {tag}) && wrapper=$PWD/submissions/$2/wrapper && [ -e "$wrapper" ] && '
            f"[ -e {run}/given ] && [ -d {run}/work ] || exit {_ABSENT}; "
            f'[ ! -d {run}/bound ] || sh "$wrapper" rebind {tag} {runs} {bound} || exit; '
            f'sh "$wrapper" pack {tag} {runs} {outputs_words(fetch["outputs"])}',
            transfer=True,
        )
        if reply.status == _ABSENT:
            raise Failure("the site no longer has the job's sandbox", Code.PURGED)
        return reply.checked("gather the outputs at the site").text.strip().split(":")

    async def checkpoint(self, tag: str, home: Path) -> Delivery:
        """The last whole one, as `checkpoints.sh` saved it."""
        reply = await self._folder.run(
            f"for saved in attempts/{shlex.quote(tag)}/checkpoint.*; do true; done; "
            f'cd "$saved" && set -- $(wc -c stdout stderr pack.tar) && [ $# = 8 ] || exit {_ABSENT}; '
            'echo "${saved##*.}:$1:$3:$5"'
        )
        if reply.status == _ABSENT:
            raise Failure("the site has no checkpoint of the job", Code.PURGED)
        number, *sizes = reply.checked("find the job's checkpoint").text.strip().split(":")
        if not is_size(number):
            raise Failure("the site's list of checkpoints is damaged")
        return await self.bring(f"attempts/{tag}/checkpoint.{number}", [*sizes, "0"], home)

    async def copy_packed(self, directory: str, names: Sequence[bytes], draft: str, home: Path) -> None:
        """Add these small files in the site's directory to `pack.tar` at home, by way of the file `draft`.

        Some are packed at a time, as the site may have little room, and a request has little time.
        """
        command = (
            f'set -- "$PWD"/{shlex.quote(draft)} && cd {shlex.quote(directory)} && '
            'LC_ALL=C COPYFILE_DISABLE=1 tar -cf "$1" --format=posix --no-recursion --null -T - && '
            'wc -c <"$1"'
        )
        label, moved = f"fetching {len(names):,} small files", 0
        try:
            for start in range(0, len(names), _PACKED_AT_ONCE):
                some = b"".join(name + b"\0" for name in names[start : start + _PACKED_AT_ONCE])
                reply = await self._folder.run(command, some, transfer=True)
                if not is_size(size := reply.checked("pack the outputs at the site").text.strip()):
                    raise Failure("the site did not say how much it packed")
                await self.copy(draft, int(size), home / "pack.tar", "pack.tar")
                moved += int(size)
                self._progress[label] = (moved, moved * len(names) // (start + some.count(b"\0")))
        finally:
            self._progress.pop(label, None)

    async def copy(self, path: str, size: int, target: Path, name: str) -> None:
        """Append a file at the site to one at home."""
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
                    word = shlex.quote(path)  # a file that is there, and cannot be read, was not purged
                    trial = await self._folder.run(
                        f"[ ! -e {word} ] || tail -c +{done + 1} {word} | head -c 1"
                    )
                    if trial.errors.strip():
                        raise Failure(f"the site cannot read {name}: {summary(trial.errors)}")
                    raise Failure(f"the site shows only {done} of the {size} bytes of {name}", Code.PURGED)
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
    with writing_in(path.parent.parent.parent), path.open("ab") as file:
        file.write(data)


def _need_room(folder: Path, size: int) -> None:
    """A fetch that cannot fit is tried every minute, and so must not take up the link."""
    with writing_in(folder.parent.parent):
        if size > 1 << 20 and shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {size:,} bytes")


async def _together(copies: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first error ends them all, and is raised as itself."""
    tasks = [asyncio.create_task(copy) for copy in copies]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
