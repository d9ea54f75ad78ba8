"""`grid-gahp`: a helper that speaks GAHP on its standard input and output."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
import warnings

from backends.blah.commands import Blah
from backends.service import SiteService
from gahp import codec
from gahp.server import GahpServer


async def serve() -> None:
    stream = asyncio.StreamReader(limit=codec.MAX_LINE)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(stream), sys.stdin
    )

    def write(data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # the manager has died, and so our input will end too
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    service, blah = SiteService(), Blah()
    try:
        await GahpServer(service.commands() | blah.commands(), write).serve(stream)
    finally:
        await service.close()
        await blah.close()
    await asyncio.sleep(0)  # lets the cancelled commands clean up
    os._exit(0)  # asyncio would complain of the shells that are still finishing a request


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        usage = "The manager starts it, or HTCondor as its BATCH_GAHP. To try it, type COMMANDS, then QUIT."
        sys.exit(f"{__doc__}\n{usage}")
    warnings.filterwarnings("ignore", module="asyncssh")  # of its own use of other libraries
    logging.basicConfig(format="%(asctime)s helper %(process)d %(levelname)s %(message)s")
    try:
        asyncio.run(serve())
    except KeyboardInterrupt:
        os._exit(1)


if __name__ == "__main__":
    main()
