"""What the manager's pool needs at a site: small files under `pool/`, and a tunnel back to it."""

from __future__ import annotations

import base64
import re
import secrets
import shlex
from collections.abc import Mapping, Sequence

from backends.files.folder import Archive, Folder, Range

_SIZE = re.compile(r"^ *([0-9]{1,18}) (pool/[\w./+~-]+)$", re.M | re.A)


class PoolFolder:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._relayed: tuple[int, str] | None = None

    async def files(
        self, write: Mapping[str, str], remove: Sequence[str], folders: Sequence[str]
    ) -> dict[str, int]:
        """Each file is written whole or not at all. Returns the size of every file in `folders`."""
        await self._folder.remove(remove[1000:])
        commands, data = [f"rm -rf {shlex.join(remove[:1000])}"], b""
        if write:
            archive, place = Archive(), f"tmp/{secrets.token_hex(12)}"
            for number, content in enumerate(write.values()):
                archive.add(str(number), base64.b64decode(content))
            # A move may fail: a glide-in that has ended has no folder, and needs no message.
            moves = "; ".join(f"mv {place}/{n} {shlex.quote(path)}" for n, path in enumerate(write))
            commands.append(f"mkdir {place} && gm_unpack {place} && {{ {moves}; rm -r {place}; }}")
            data = archive.finish()
        if folders:
            commands.append(f"{{ find {shlex.join(folders)} -type f -exec wc -c {{}} + 2>/dev/null; true; }}")
        reply = (await self._folder.run(" && ".join(commands), data)).checked("use the pool's folder")
        return {path: int(size) for size, path in _SIZE.findall(reply.text)}

    async def read(self, ranges: Sequence[Range]) -> list[str]:
        return [base64.b64encode(part).decode() for part in await self._folder.read(ranges, transfer=True)]

    async def tunnel(self, path: str, python: str, program: str, address: str, restart: bool) -> None:
        """Forward a port of the site to the socket `path`, and run the relay by which nodes reach it."""
        relaying = (await self._folder.run("[ -e pool/tunnel ]")).status == 0
        port = await self._folder.connection.transport.forward(path)
        if restart or not relaying or self._relayed != (port, address):
            relay = shlex.join([python, "-I", "pool/glidein.pyz", "relay", "pool", str(port), address])
            command = (
                "mkdir -p pool && cat >pool/glidein.new && mv pool/glidein.new pool/glidein.pyz && "
                f'said=$({relay} 2>&1 </dev/null); echo "$said"; [ "$said" = listening ]'
            )
            (await self._folder.run(command, base64.b64decode(program))).checked("start the relay")
            self._relayed = (port, address)
