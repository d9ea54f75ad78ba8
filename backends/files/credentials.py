"""The site's copies of proxies and tokens. Each is one file, however many attempts use it."""

from __future__ import annotations

import asyncio
import logging
import shlex
from collections.abc import Collection, Mapping

from backends.files.folder import Archive, Folder
from gahp.server import Failure

log = logging.getLogger(__name__)


class CredentialFolder:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._wanted: Mapping[str, str | None] = {}
        self._stored: Mapping[str, str | None] = {}
        self._one_at_a_time = asyncio.Lock()
        self._behind = False
        self._catching_up: asyncio.Task[None] | None = None

    def want(self, contents: Mapping[str, str | None]) -> None:
        """Make these all that the site has, as soon as it can be reached. None leaves a file as it is."""
        self._wanted, self._behind = contents, True
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = asyncio.create_task(self._catch_up())

    async def store(self, again: Collection[str] = ()) -> None:
        """Write those that have changed, and `again` in case the site purged them. Remove the unwanted."""
        async with self._one_at_a_time:
            wanted, archive = self._wanted, Archive()
            for name, content in wanted.items():
                if content is not None and (name in again or content != self._stored.get(name)):
                    archive.add(name, content.encode())
            stored, self._stored = self._stored, {}
            data = archive.finish() if len(archive) else b""
            reply = await self._folder.run(f"gm_credentials {len(data)} {shlex.join(wanted)}", data)
            reply.checked("store the credentials")
            self._stored = {name: content or stored.get(name) for name, content in wanted.items()}

    async def _catch_up(self) -> None:
        failures = 0
        while self._behind:
            self._behind = False
            try:
                await self.store()
            except Failure as failure:
                if not failures:
                    log.warning("the site's credentials are not up to date yet: %s", failure)
                self._behind, failures = True, failures + 1
                await asyncio.sleep(min(failures, 15))
