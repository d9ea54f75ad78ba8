"""A connection to this machine's own `sh`."""

import contextlib

from backends.shell.connection import SiteConnection
from backends.shell.requests import ShellProfile
from backends.transports.local import LocalTransport


@contextlib.asynccontextmanager
async def local_connection():
    """It waits for its shells to end, because their pipes cannot be closed once the event loop is."""
    channels = []

    class Recording(LocalTransport):
        async def open(self):
            channels.append(channel := await super().open())
            return channel

    connection = SiteConnection(Recording(), ShellProfile("true", None))
    try:
        yield connection
    finally:
        await connection.close()
        for channel in channels:
            while await channel.read(1 << 16):
                pass
