"""Has the site download entries of its store itself, which spares this computer's uplink."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping

from backends.files.folder import Folder
from backends.files.upload import Progress

_NAME = "downloading at the site"
_AT_ONCE = 4


async def download(folder: Folder, progress: Progress, wanted: Mapping[str, tuple[int, str]]) -> None:
    """`wanted` has a size and a URL by key. What fails to arrive, or has another hash, is left out.

    It runs in the background, so that other requests go on meanwhile. Raises Failure.
    """
    largest = sorted(wanted, key=wanted.__getitem__, reverse=True)
    shares = {f"tmp/{secrets.token_hex(12)}": largest[n::_AT_ONCE] for n in range(min(_AT_ONCE, len(wanted)))}
    looks = []
    for place, keys in shares.items():
        lines = "".join("{} {} {}\n".format(key, *wanted[key]) for key in keys)
        if (process := (await folder.run(f"gm_download {place}", lines.encode())).text.strip()).isdecimal():
            looks.append(f"kill -0 {process} && echo running && cat {place}/done")
    done, total, pause = set[str](), sum(size for size, _ in wanted.values()), 0.05
    try:
        while looks and "running" in (words := (await folder.run("; ".join(looks))).text.split()):
            done.update(wanted.keys() & words)
            progress[_NAME] = sum(wanted[key][0] for key in done), total
            await asyncio.sleep(pause := min(pause * 1.3, 3))
    finally:
        progress.pop(_NAME, None)
    await folder.remove(list(shares))
