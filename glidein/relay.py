"""Runs on the login node, where sshd listens for the tunnel on its loopback only, and passes connections on.

It carries TLS that it cannot read. It ends when the tunnel does, or when another relay takes its place.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

from glidein.durable import write_whole

_CHECK_SECONDS = 5


async def relay(folder: str, tunnel_port: int, address: str) -> None:
    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 18):
                writer.write(data)
                await writer.drain()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            back, onward = await asyncio.open_connection("127.0.0.1", tunnel_port)
            await asyncio.gather(carry(reader, onward), carry(back, writer))

    server = await asyncio.start_server(serve, address or "0.0.0.0", 0)
    port = server.sockets[0].getsockname()[1]
    notice = Path(folder, "tunnel")
    text = json.dumps([(host, port) for host in ([address] if address else _own_addresses())])
    write_whole(notice, text.encode())
    print("listening", flush=True)
    for descriptor in (1, 2):  # whoever started us waits until these are closed
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    with contextlib.suppress(OSError):
        while notice.read_text() == text:
            await asyncio.sleep(_CHECK_SECONDS)
            (await asyncio.open_connection("127.0.0.1", tunnel_port))[1].close()


def _own_addresses() -> list[str]:
    """The host's name first, then each of its addresses: compute nodes may see only an inner one."""
    addresses = [socket.gethostname()]
    with contextlib.suppress(OSError):
        listed = subprocess.run(["hostname", "-I"], capture_output=True, text=True).stdout.split()
        addresses += [address for address in listed if ":" not in address]
    return addresses
