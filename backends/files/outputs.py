"""Brings an attempt's outputs to a folder on this computer, under names of our own choosing."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import shlex
import shutil
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any

from backends.errors import writing_in
from backends.files import repeats
from backends.files.folder import Folder
from backends.files.pieces import Copier, append
from backends.files.retention import Arrival, Retention, room_of
from backends.files.upload import Progress
from backends.runner.jobfile import aside_words, outputs_words
from backends.runner.listing import LargeOutput, Listing, is_size
from backends.runner.statefile import StateFile
from gahp.arrivals import MAX_BYTES, ArrivalCache
from gahp.messages import Code, Delivery, Fetch, StoreBudget
from gahp.server import Failure
from glidein.outputs import SHARED_OUTPUTS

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
        self._copier = Copier(folder, progress, grace)
        self.copy = self._copier.copy
        self._learning = asyncio.Lock()
        """Jobs that end together may have made the same, so each waits for what the last one brings."""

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
            append(home / "left", os.fsencode("\0".join(listing.left)))
        _need_room(home, total := packed + sum(file.size for file in listing.large))
        if cache and SHARED_OUTPUTS <= total <= MAX_BYTES:
            async with self._learning:
                known, arrivals = await self._bring_new(run, packed, listing, home, cache)
            listing = listing._replace(large=known + [each.file for each in arrivals])
        else:
            await self.copy(f"{run}/pack.tar", packed, home / "pack.tar", "pack.tar")
            arrivals = await self._copy_large(listing.large, home, room_of(budget) if budget else 0)
        delivery = listing.delivery()
        if budget and arrivals:
            delivery["keys"] = await self._retention.retain(arrivals, budget)
        return delivery

    async def _bring_new(
        self, run: str, packed: int, listing: Listing, home: Path, cache: ArrivalCache
    ) -> tuple[list[LargeOutput], list[Arrival]]:
        """Copy only those outputs whose content has not come before. Returns the others, and the large."""
        samples = await repeats.samples(self._copier, listing.large)
        likely = [file for file in listing.large if cache.has_seen(samples[file])]
        names, files = (hashed := await repeats.hashed(self._folder, run, likely)) or ([], [])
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
        arrivals = await self._copy_large(large, home, MAX_BYTES, len(known))
        if hashed:
            with contextlib.suppress(OSError, ValueError):  # the stage-out says what is wrong
                await asyncio.to_thread(repeats.remember, cache, home, arrivals, samples.values())
        return known, arrivals

    async def _copy_large(
        self, files: Sequence[LargeOutput], home: Path, hashed: int, first: int = 0
    ) -> list[Arrival]:
        """Those of up to `hashed` bytes are hashed as they come, and returned."""
        arrivals = []
        for number, file in enumerate(files, first):
            append(path := home / f"large.{number}", b"")  # a link that was named may lead to an empty file
            if file.size > hashed:
                await self.copy(file.path, file.size, path, file.name)
                continue
            with writing_in(home.parent.parent):
                arrivals.append(arrival := Arrival(file, path))
            await self.copy(file.path, file.size, path, file.name, arrival.add)
        return arrivals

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
