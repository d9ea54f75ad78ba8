"""Each worker is one long task of a `PoolExecutor`, which gives it software and a trusted glide-in."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import os
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import cloudpickle
import dask
from dask.utils import parse_bytes
from distributed import Scheduler, Security, SpecCluster
from distributed.deploy import Cluster, ProcessInterface

from glidein.backoff import backoff
from glidein.terminal import WAY_HOME
from gridmanager.client import Client
from gridmanager.dask import node
from gridmanager.dask.link import LOOPBACK, WorkerLink
from gridmanager.errors import UserError
from gridmanager.executor import PoolExecutor, TaskFuture, TaskLost
from gridmanager.executor.executor import as_list

LEAST_MEMORY = 100 << 20
RETIRING_SECONDS = 2
"""A worker that has ended is replaced after this long, unless the cluster has let it go by then."""

logger = logging.getLogger(__name__)
cloudpickle.register_pickle_by_value(node)


@dataclass(repr=False)
class Shared:
    """What a cluster's workers have in common."""

    pool: PoolExecutor
    client: Client
    token: bytes
    ports: set[int] = field(default_factory=set)
    """The scheduler's and the workers', at home."""


class GridWorker(ProcessInterface):
    """Keeps one worker running under its name, with a thread that carries its connections."""

    def __init__(self, scheduler: str, shared: Shared, **options: Any) -> None:
        super().__init__()
        self.job: str | None = None
        self.failure = ""
        """Why it was given up."""
        self._scheduler, self._shared, self._options = scheduler, shared, options
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    async def start(self) -> None:
        self._shared.ports.add(int(self._scheduler.rpartition(":")[2]))
        self._keeper.start()
        await super().start()

    async def close(self) -> None:
        self._closing.set()
        while self._keeper.is_alive():
            await asyncio.sleep(0.02)
        await super().close()

    def _keep(self) -> None:
        """One that fails before it has joined is not replaced, as the next would fail too."""
        try:
            while True:
                self._run_job()
                if self._closing.wait(RETIRING_SECONDS):
                    return
        except Exception as error:
            self.failure = f"a Dask worker{f' (job {self.job})' * bool(self.job)} could not start: {error}"
            logger.error(self.failure)

    def _run_job(self) -> None:
        with socket.create_server((LOOPBACK, 0)) as listener:
            listener.setblocking(False)
            self._shared.ports.add(port := listener.getsockname()[1])
            self.address = f"tls://{LOOPBACK}:{port}"
            options = self._options | {"contact_address": self.address}
            future = self._shared.pool.submit(node.work, self._scheduler, WAY_HOME, options)
            try:
                self.job = future.job
                self._attend(future, listener)
            finally:
                self._shared.ports.discard(port)
                future.cancel()

    def _attend(self, future: TaskFuture[None], listener: socket.socket) -> None:
        """Until a link that the worker has used ends, as it cannot outlive its scheduler's connection."""
        shared, pause, trouble = self._shared, 0.1, ""
        while not (future.done() or self._closing.wait(pause)):
            pause = backoff(1, pause, 2)
            try:
                link = WorkerLink(shared.client, str(self.job), listener, shared.token, shared.ports)
                link.run(self._closing)
                if link.port:
                    return self._note_end(future)
                why = "" if link.is_ready else link.why_ended
            except UserError as error:
                why = str(error)
            if why and why != trouble and not _is_passing(why):
                logger.warning("cannot reach a Dask worker (job %s) yet: %s", self.job, trouble := why)
        return None if self._closing.is_set() else future.result()

    def _note_end(self, future: TaskFuture[None]) -> None:
        if not self._closing.is_set() and concurrent.futures.wait([future], 1).done and future.exception():
            logger.warning("a Dask worker (job %s) is replaced: %s", self.job, future.exception())


class GridCluster(SpecCluster):
    """A scheduler here, and workers at your trusted sites. It has `scale` and `adapt`, as any Dask cluster.

    Each worker is a job with `cores` threads and `memory`. `worker_options` go to `distributed.Worker`.
    The rest, from `commands` on, are as for `PoolExecutor`.
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        cores: int = 1,
        memory: str | int = "2GiB",
        worker_options: Mapping[str, Any] | None = None,
        asynchronous: bool = False,
        commands: Sequence[str] = (),
        site: str | None = None,
        home: str | os.PathLike[str] | None = None,
        software: str | os.PathLike[str] | Literal[False] | None = None,
        project_dir: str | os.PathLike[str] | None = None,
        glideins: int = 10,
        core_hours: float = 100,
    ) -> None:
        limit, security, token = parse_bytes(memory), Security.temporary(), secrets.token_hex(16).encode()
        if cores < 1:
            raise UserError(f"cores={cores} is too few for a worker")
        if limit < LEAST_MEMORY:
            raise UserError(f'memory={memory!r} is {limit} bytes, too few for a worker; write it as "4GiB"')
        self._pool = PoolExecutor(
            [
                "batch_name=dask",
                *as_list(commands),
                f"request_cpus={cores}",
                f"request_memory={-(-limit >> 20)}",
            ],
            site=site,
            home=home,
            initializer=dask.config.set,
            initargs=[{node.SECRETS: (token, security)}],
            software=software,
            project_dir=project_dir,
            glideins=glideins,
            core_hours=core_hours,
        )
        shared = Shared(self._pool, Client(home, url=""), token)
        worker = {"nthreads": cores, "memory_limit": limit, **(worker_options or {}), "shared": shared}
        super().__init__(
            scheduler={"cls": _scheduler, "options": {"security": security}},
            worker={"cls": GridWorker, "options": worker},
            security=security,
            asynchronous=asynchronous,
            silence_logs=logging.WARNING,
        )
        self.scale(n_workers)

    @property
    def dashboard_link(self) -> str:
        return ""

    async def _correct_state_internal(self) -> None:
        """Workers that are to go first hand their data to the others. Dask's own call does not take names."""
        if self.worker_spec and (leaving := self.workers.keys() - self.worker_spec.keys()):
            await self.scheduler.retire_workers(names=list(leaving), close_workers=True)
        await super()._correct_state_internal()

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """`SpecCluster` would drop a worker whose replacement has to wait in a queue."""
        Cluster._update_worker_status(self, op, msg)

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | None = None) -> None:
        waiting = asyncio.ensure_future(super()._wait_for_workers(n_workers, timeout))
        while not (await asyncio.wait([waiting], timeout=0.1))[0]:
            failures = [worker.failure for worker in self.workers.values() if worker.failure]
            if failures and len(self.worker_spec) - len(failures) < n_workers:
                waiting.cancel()
                raise TaskLost(failures[0])
        await waiting

    async def _close(self) -> None:
        await super()._close()
        self._pool.shutdown(wait=False, cancel_futures=True)


def _is_passing(why: str) -> bool:
    """The job has not started, or has just ended."""
    return "is not running" in why or "is no longer" in why


def _scheduler(security: Any) -> Any:
    """Dask always starts a web server, which asks for no certificate. So it gets nothing to serve."""
    with dask.config.set({"distributed.scheduler.http.routes": []}):
        return Scheduler(
            host=LOOPBACK,
            port=0,
            protocol="tls",
            security=security,
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
        )
