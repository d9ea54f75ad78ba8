"""A slow or broken link in front of an SSH server."""

import asyncio
import socket
import struct
import threading
import time

from .machine import System

CHUNK = 16384
WINDOW = 256
"""Chunks on the wire in each direction of a connection, before the sender is made to wait."""


class Relay(System):
    """Reach the server through `ssh_config` and `alias`. `delay` and `bandwidth` may change at any time.

    `delay` is seconds each way, and `bandwidth` is bytes a second each way, shared by all connections.
    `sent` counts the bytes that reached the server, and `received` those that came back.
    """

    def __init__(self, sshd, *, delay=0.0, bandwidth=None):
        super().__init__()
        self.delay, self.bandwidth = delay, bandwidth
        self.sent = self.received = 0
        self.port = self.reserve_ports()[0]
        self.alias = sshd.alias
        self.ssh_config = sshd.write_client_config(self.folder, self.port)
        self._target = sshd.port
        self._busy_until = {"sent": 0.0, "received": 0.0}
        self._flowing = asyncio.Event()
        self._server = None
        self._connections = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def start(self):
        self._thread.start()
        self.restore()

    def stop(self):
        if self._thread.is_alive():
            self.cut()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()
        super().stop()

    def cut(self):
        """Reset every connection, and refuse new ones."""
        self._call(self._cut())

    def black_hole(self):
        """Deliver nothing and tell nobody. Connections that are still open go on after `restore`."""
        self._call(self._listen(flowing=False))

    def restore(self):
        self._call(self._listen(flowing=True))

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self, flowing):
        if flowing:
            self._flowing.set()
        else:
            self._flowing.clear()
        self._server = self._server or await asyncio.start_server(self._accept, "127.0.0.1", self.port)

    async def _cut(self):
        if self._server:
            self._server.close()
            self._server = None
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader, writer):
        if self._server is None:
            _reset(writer)
            return
        connection = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _serve(self, from_client, to_client):
        writers = [to_client]
        try:
            await self._flowing.wait()
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
            writers.append(to_server)
            async with asyncio.TaskGroup() as group:
                for reader, writer, way in (
                    (from_client, to_server, "sent"),
                    (from_server, to_client, "received"),
                ):
                    wire = asyncio.Queue(WINDOW)
                    group.create_task(self._send(reader, wire, way))
                    group.create_task(self._deliver(wire, writer, way))
        except* (OSError, asyncio.CancelledError):
            for writer in writers:
                _reset(writer)
        finally:
            for writer in writers:
                writer.close()

    async def _send(self, reader, wire, way):
        while data := await reader.read(CHUNK):
            if self.bandwidth:
                now = time.monotonic()
                self._busy_until[way] = max(now, self._busy_until[way]) + len(data) / self.bandwidth
                await asyncio.sleep(self._busy_until[way] - now)
            await wire.put((time.monotonic() + self.delay, data))
        await wire.put((time.monotonic() + self.delay, b""))

    async def _deliver(self, wire, writer, way):
        while True:
            due, data = await wire.get()
            await asyncio.sleep(due - time.monotonic())
            await self._flowing.wait()
            if not data:
                writer.write_eof()
                return
            setattr(self, way, getattr(self, way) + len(data))
            writer.write(data)
            await writer.drain()


def _reset(writer):
    if not writer.is_closing():
        # Closing with a zero linger time sends RST instead of FIN.
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.transport.abort()
