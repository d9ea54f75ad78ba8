"""Staging through the site's GridFTP server."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeVar

from backends.gateways import gsi, sandbox
from credentials.gridftp import IDLE_SECONDS, FtpRefusal, GridFtpClient, GridFtpSession
from gahp.messages import Code
from gahp.server import Failure

SESSIONS = 4
_T = TypeVar("_T")


class GridFtpStaging:
    def __init__(self, host: str, port: int, credential: Path | None) -> None:
        self._client = GridFtpClient(host, port, partial(gsi.proxy, credential))
        self._room = asyncio.Semaphore(SESSIONS)

    async def check(self) -> None:
        """Raise Failure unless files can move."""
        await self._do(lambda session: None)

    async def put(self, folder: str, files: sandbox.Files, *, create: bool = False) -> None:
        """With `create`, make the folder, and let only its owner in."""

        def put(session: GridFtpSession) -> None:
            if create:
                _make_folder(session, _rooted(folder))
            for name, content in files.items():
                with sandbox.opened(content) as (file, _):
                    session.store(_rooted(f"{folder}/{name}"), iter(partial(file.read, gsi.PIECE), b""))

        await self._do(put)

    async def get(self, path: str, target: BinaryIO, start: int = 0, length: int | None = None) -> bool:
        """False if there is no such file."""

        def get(session: GridFtpSession) -> bool:
            if (size := session.size(_rooted(path))) is None:
                return False
            left = size - start if length is None else min(size - start, length)
            target.writelines(session.retrieve(_rooted(path), start, left))
            return True

        return await self._do(get)

    async def remove(self, folders: Sequence[str]) -> None:
        await self._do(lambda session: [session.ask_if_there(f"SITE RDEL {_rooted(one)}") for one in folders])

    def close(self) -> None:
        self._client.close()

    async def _do(self, work: Callable[[GridFtpSession], _T]) -> _T:
        def converse() -> _T:
            try:
                with self._client.session() as session:
                    return work(session)
            except FtpRefusal as refusal:
                raise Failure(str(refusal), Code.UNREACHABLE if refusal.code < 500 else Code.FAULT) from None

        async with self._room:
            result = await gsi.in_thread(converse)
        asyncio.get_running_loop().call_later(IDLE_SECONDS + 1, self._client.close, IDLE_SECONDS)
        return result


def _rooted(path: str) -> str:
    return path if path.startswith("/") else f"~/{path}"


def _make_folder(session: GridFtpSession, path: str) -> None:
    try:
        session.ask(f"MKD {path}")
    except FtpRefusal:
        for parent in reversed(PurePosixPath(path).parents[:-1]):
            with contextlib.suppress(FtpRefusal):
                session.ask(f"MKD {parent}")
        session.ask(f"MKD {path}")
    session.ask(f"SITE CHMOD 0700 {path}")
