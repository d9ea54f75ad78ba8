"""Runs a Dask worker on a node. It is pickled whole, so it imports nothing of ours.

Every address in the cluster is one of the loopback at home. So the worker makes each connection to the agent
beside it, and starts that with a line: the cluster's token, its own port here, and the port at home.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask

SECRETS = "gridmanager.secrets"
"""The key in Dask's configuration of the token and the `Security`. A task's arguments would be in its ad."""
PATIENCE_SECONDS = 300
"""For the link, which never comes if the program at home has been killed."""


def work(scheduler: str, way_home: str, options: dict[str, Any]) -> None:
    """`way_home` is the file in the sandbox that gets the agent's port."""
    path, port = Path(os.environ["_CONDOR_SCRATCH_DIR"], way_home), 0

    def agent() -> int:
        """A link that is lost early is followed by another, with another agent."""
        nonlocal port
        if path.exists() and (text := path.read_text()):
            port = int(text)
            path.unlink()
        return port

    deadline = time.monotonic() + PATIENCE_SECONDS
    while not agent():
        if time.monotonic() > deadline:
            raise TimeoutError("the cluster's program did not link to this worker")
        time.sleep(0.05)
    with dask.config.set({"distributed.worker.http.routes": []}):
        asyncio.run(_serve(scheduler, agent, options))


async def _serve(scheduler: str, agent: Callable[[], int], options: dict[str, Any]) -> None:
    from distributed import Worker
    from distributed.comm import registry, tcp

    token, security = dask.config.get(SECRETS)

    class Dialer:
        async def connect(self, _: str, port: int, ssl_options: Any, **more: Any) -> Any:
            stream = await tcp.TCPConnector.client.connect("127.0.0.1", agent(), **more)
            await stream.write(b"%s %d %d\n" % (token, worker.listener.get_host_port()[1], port))
            return await stream.start_tls(False, ssl_options)

    class Connector(tcp.TLSConnector):
        client = Dialer()

    class Backend(tcp.TLSBackend):
        def get_connector(self) -> Any:
            return Connector()

    registry.backends["tls"] = Backend()
    own = {"protocol": "tls", "host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    worker = Worker(scheduler, security=security, **{"death_timeout": PATIENCE_SECONDS} | options | own)
    async with worker:
        await worker.finished()
