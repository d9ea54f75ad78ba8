"""Has the site download entries of its store itself, which spares this computer's uplink."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping

from backends.files.folder import Folder
from backends.files.upload import Progress

_NAME = "downloading at the site"


async def download(folder: Folder, progress: Progress, wanted: Mapping[str, tuple[int, str]]) -> None:
    """`wanted` has a size and a URL by key. What fails to arrive, or has another hash, is left out.

    It runs in the background, so that other requests go on meanwhile. Raises Failure.
    """
    place, total = f"tmp/{secrets.token_hex(12)}", sum(size for size, _ in wanted.values())
    lines = "".join(f"{key} {size} {url}\n" for key, (size, url) in wanted.items())
    process = (await folder.run(f"gm_download {place}", lines.encode())).text.strip()
    pause = 0.05
    try:
        while process.isdecimal():
            reply = await folder.run(f"kill -0 {process} && cat {place}/done")
            if reply.status:
                break
            progress[_NAME] = sum(wanted[key][0] for key in wanted.keys() & reply.text.split()), total
            await asyncio.sleep(pause := min(pause * 1.3, 3))
    finally:
        progress.pop(_NAME, None)
    await folder.remove([place])
