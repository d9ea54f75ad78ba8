"""`grid-gahp`: a helper that speaks GAHP on its standard input and output."""

from __future__ import annotations

import asyncio
import os
import sys
import warnings

from backends.blah.commands import Blah
from backends.service import SiteService
from gahp.server import serve_stdin
from glidein import logs


async def serve() -> None:
    service, blah = SiteService(), Blah()
    try:
        await serve_stdin(service.commands() | blah.commands(), sys.stdout.buffer)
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
    logs.configure("helper %(process)d")
    try:
        asyncio.run(serve())
    except KeyboardInterrupt:
        os._exit(1)


if __name__ == "__main__":
    main()
