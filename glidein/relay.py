"""Runs on the login node, where sshd listens for the tunnel on its loopback only, and passes connections on.

It carries TLS that it cannot read. It ends when the tunnel does, or when another relay takes its place.
Unless it is given an address, it starts on the loopback. Each compute node leaves its addresses in
`pool/nodes/`, and the relay then listens on the address that faces that node, and admits only those nodes.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import socket
import subprocess
from pathlib import Path

from glidein.durable import write_whole

_LOOPBACK = "127.0.0.1"
_LOOK_SECONDS = 0.5
_LOOKS_PER_CHECK = 10
_MOST_ADDRESSES = 15
"""As many as fit in a file's name."""


def announce(folder: str) -> None:
    """Ask the relay of this pool folder to admit this node."""
    if addresses := _own_addresses()[:_MOST_ADDRESSES]:
        Path(folder, "nodes").mkdir(exist_ok=True)
        Path(folder, "nodes", ",".join(addresses)).touch()


def endpoints(folder: str) -> list[tuple[str, int]]:
    """Where the relay listens. That changes with every login."""
    try:
        return [(host, port) for host, port in json.loads(Path(folder, "tunnel").read_text())]
    except (OSError, ValueError):
        return []


class Relay:
    def __init__(self, folder: str, tunnel_port: int, address: str) -> None:
        self._folder = folder
        self._tunnel_port = tunnel_port
        self._address = address
        self._own = set(_own_addresses())
        self._nodes: set[str] = set()
        self._admitted = {_LOOPBACK}
        self._endpoints: list[tuple[str, int]] = []

    async def run(self) -> None:
        await self._listen(self._address or _LOOPBACK)
        await self._meet_nodes()
        print("listening", flush=True)
        for descriptor in (1, 2):  # whoever started us waits until these are closed
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        with contextlib.suppress(OSError):
            for look in itertools.count(1):
                await asyncio.sleep(_LOOK_SECONDS)
                if endpoints(self._folder) != self._endpoints:
                    return
                await self._meet_nodes()
                if not look % _LOOKS_PER_CHECK:
                    (await asyncio.open_connection(_LOOPBACK, self._tunnel_port))[1].close()

    async def _meet_nodes(self) -> None:
        names = () if self._address else Path(self._folder, "nodes").glob("*")
        for name in {path.name for path in names} - self._nodes:
            self._nodes.add(name)
            # An address that both have is that of a container bridge, or the node is this host.
            theirs = [address for address in name.split(",") if address not in self._own]
            self._admitted.update(theirs)
            neighbouring = {_facing(address, routed=False) for address in theirs} - {""}
            for address in neighbouring or {_facing(address, routed=True) for address in theirs[:1]} - {""}:
                if address not in dict(self._endpoints):
                    await self._listen(address)

    async def _listen(self, address: str) -> None:
        server = await asyncio.start_server(self._serve, address, 0)
        self._endpoints.append((address, server.sockets[0].getsockname()[1]))
        write_whole(Path(self._folder, "tunnel"), json.dumps(self._endpoints).encode())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if self._address or (writer.get_extra_info("peername") or [""])[0] in self._admitted:
                back, onward = await asyncio.open_connection(_LOOPBACK, self._tunnel_port)
                await asyncio.gather(_carry(reader, onward), _carry(back, writer))


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()


def _facing(peer: str, routed: bool) -> str:
    """This host's address toward a peer, or nothing. Unless `routed`, both must be on one network.

    Connecting a datagram socket chooses a route, and sends nothing.
    """
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, not routed)
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])
    return ""


def _own_addresses() -> list[str]:
    with contextlib.suppress(OSError):
        listed = subprocess.run(["hostname", "-I"], capture_output=True, text=True).stdout.split()
        return [address for address in listed if ":" not in address]
    return []
