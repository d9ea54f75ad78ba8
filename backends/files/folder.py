"""A queue's own folder at a site, and the plain ways to read and write in it."""

from __future__ import annotations

import asyncio
import io
import re
import secrets
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence

from backends.files.claim import Claim
from backends.shell.connection import SiteConnection
from backends.shell.requests import ShellReply
from gahp.server import Failure
from glidein import packs

_NO_FOLDER, _OTHER_MARK = 76, 77

Range = tuple[str, int, int]
"""A path, a start (negative: from the end) and a length."""


class Folder:
    def __init__(
        self, connection: SiteConnection, name: str, generation: int, claim: Claim | None = None
    ) -> None:
        self.claim = claim
        self.connection = connection
        self.epoch = generation * 1_000_000
        self.last_epoch = self.epoch + 999_999
        """Any later one is another helper's."""
        self.path = ""
        """Absolute; known after the first fence."""
        self._name = name
        self.word = _shell_word(self._name)
        self._fencing = asyncio.Lock()
        self._taking_over = asyncio.Lock()
        """It closes all gates, so whoever found the same mark opens none until it has ended."""

    async def fence(self) -> None:
        async with self._fencing:
            self.epoch += 1
            reply = await self._marked(
                lambda mark: self.connection.run(f"gm_fence {self.word} {self.epoch} {mark}")
            )
            self.path = reply.checked(f"write in {self._name}").text.removesuffix("\n")

    async def run(self, command: str, data: bytes = b"", *, transfer: bool = False) -> ShellReply:
        """Run a command in the folder, which is made again if the site has purged it."""
        send = self.connection.transfer if transfer else self.connection.run

        def inside(mark: str) -> Awaitable[ShellReply]:
            marking = f"gm_mark {mark} || exit {_OTHER_MARK}; " if mark else ""
            return send(f"cd {self.word} && gm_whole || exit {_NO_FOLDER}; {marking}{command}", data)

        if (reply := await self._marked(inside)).status == _NO_FOLDER:
            await self.fence()
            reply = await self._marked(inside)
        return reply

    async def absolute(self) -> str:
        return self.path or (await self.run("pwd")).checked(f"enter {self._name}").text.removesuffix("\n")

    async def marks(self) -> list[str]:
        return (await self.connection.run(f"cd {self.word} && ls mark")).text.split()

    async def _marked(self, request: Callable[[str], Awaitable[ShellReply]]) -> ShellReply:
        """Make a request that begins with our mark. If an earlier run's is in its way, replace that."""
        for _ in range(5):
            reply = await request(self.claim.mark if self.claim else "")
            if not (self.claim and reply.status == _OTHER_MARK and reply.text.startswith("mark/")):
                return reply
            self.claim.judge((found := reply.text.removesuffix("\n")).removeprefix("mark/"))
            async with self._taking_over:
                words = shlex.join([found, self.claim.mark])
                await self.connection.run(f"cd {self.word} && gm_take_over {words}")
        raise Failure(f"cannot write in {self._name}/mark")

    async def read(self, ranges: Sequence[Range], *, transfer: bool = False) -> list[bytes]:
        """Read parts of files. A part that is not there, or not all there, comes back short."""
        if not ranges:
            return []
        if len(ranges) == 1:  # a large one, perhaps, which is not to be searched and copied again
            reply = await self.run(f"gm_part {shlex.join(map(str, ranges[0]))}; exit 0", transfer=transfer)
            return [reply.checked(f"read in {self._name}").output[: ranges[0][2]]]
        separator = secrets.token_hex(12)
        words = shlex.join(str(word) for part in ranges for word in part)
        reply = await self.run(f"gm_read {separator} {words}", transfer=transfer)
        parts = reply.output.split(f"\n{separator}\n".encode())[:-1]
        if len(parts) != len(ranges):
            raise Failure(f"cannot read in {self._name}: {reply.errors or 'the reply is incomplete'}")
        return [part[:length] for part, (_, _, length) in zip(parts, ranges, strict=True)]

    async def remove(self, paths: Sequence[str]) -> None:
        for start in range(0, len(paths), 1000):
            command = f"gm_remove {shlex.join(paths[start : start + 1000])}"
            (await self.run(command)).checked(f"tidy {self._name}")


class Archive:
    """Files on their way to `gm_unpack`."""

    def __init__(self) -> None:
        self._bytes = io.BytesIO()
        self._time = (int(time.time()) - 120) * 1_000_000_000  # tar warns of one in the site's future

    def __len__(self) -> int:
        return self._bytes.tell()

    def add(self, name: str, content: bytes | None, mode: int = 0o600) -> None:
        """Add a file, or a folder if `content` is None."""
        self._bytes.write(packs.member(name, content, mode, self._time))

    def finish(self) -> bytes:
        self.add("complete", b"")
        self._bytes.write(bytes(2 * len(packs.END) - len(self) % len(packs.END)))
        return self._bytes.getvalue()


def _shell_word(path: str) -> str:
    """A path in which only a leading `~` and `$NAME` are special. A relative one starts at home."""
    path = path if path.startswith(("/", "$")) else "$HOME/" + path.removeprefix("~/")
    parts = re.split(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", path, flags=re.A)
    return "".join(
        shlex.quote(part) if n % 3 == 0 else f'"${{{part}:?is not set at the site}}"'
        for n, part in enumerate(parts)
        if part
    )
