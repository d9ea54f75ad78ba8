"""Opens and closes remote access as `[remote]` says. While it is off, nothing of it is even imported."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from gridmanager.errors import Forbidden, UserError
from gridmanager.imports import library
from gridmanager.intake.callers import Caller
from gridmanager.intake.transactions import Transactions
from gridmanager.manager import Manager

if TYPE_CHECKING:
    import ssl

    from gridmanager.remote.authentication import Authenticator
    from gridmanager.remote.listener import TlsListener

log = logging.getLogger(__name__)

SWEEP_SECONDS = 3600


class RemoteAccess:
    def __init__(self, manager: Manager, transactions: Transactions) -> None:
        self._manager = manager
        self._transactions = transactions
        self._protocol: Callable[[], asyncio.Protocol] | None = None
        self._settings: object = None
        self._trouble: str | None = None
        self._authenticator: Authenticator | None = None
        self._listener: TlsListener | None = None
        self._sweeper: asyncio.Task[None] | None = None
        manager.reconfigured.append(self._follow)

    def serve(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._protocol = protocol
        self._follow()

    def close(self) -> None:
        if self._listener and self._sweeper:
            self._listener.close()
            self._sweeper.cancel()
        self._authenticator = self._listener = self._sweeper = self._trouble = None

    def status(self) -> str | None:
        """Where it listens, or why it does not. None while it is off."""
        config = self._manager.config.remote
        if self._authenticator is None:
            return self._trouble
        self._authenticator.follow_map(config.map_file)
        return self._authenticator.trouble or f"listening on {config.listen} port {config.port}"

    async def caller(self, tls: ssl.SSLObject | None, authorization: str | None) -> Caller:
        if self._authenticator is None or tls is None:
            raise Forbidden("remote access is off")
        return await self._authenticator.caller(tls, authorization, self._manager.config.remote)

    def _follow(self) -> None:
        config = self._manager.config.remote
        settings = (config.listen, config.port, config.certificate, config.key, config.authorities)
        if self._protocol is None or (settings == self._settings and not self._trouble):
            return
        self._settings = settings
        self.close()
        if config.listen is None:
            return
        try:
            with library():
                from gridmanager.remote.authentication import Authenticator
                from gridmanager.remote.listener import TlsListener
            authenticator = Authenticator()
            self._listener = TlsListener(config, self._protocol, authenticator.admitted)
            self._authenticator = authenticator
        except UserError as error:
            self._trouble = str(error)
            log.error("remote access is off: %s", error)
        else:
            self._sweeper = self._manager.tasks.start(self._sweep_for_ever())

    async def _sweep_for_ever(self) -> None:
        while True:
            try:
                await sweep(self._manager, self._transactions)
            except OSError as error:
                log.warning("cannot clear old spools: %s", error)
            await asyncio.sleep(SWEEP_SECONDS)


async def sweep(manager: Manager, transactions: Transactions) -> None:
    """Delete the spools whose jobs have been finished for `keep_spools`, as far as earlier sweeps saw."""
    for user, cluster in await asyncio.to_thread(manager.spools.of_remote_users):
        async with manager.spools.locks[user]:
            mark = manager.spools.of(user, cluster).place / "finished"
            if cluster in manager.queue.counters.clusters or transactions.has(user, cluster):
                mark.unlink(missing_ok=True)
            elif mark.exists():
                if time.time() >= mark.stat().st_mtime + manager.config.remote.keep_spools:
                    await manager.spools.discard(user, cluster)
            elif mark.parent.exists():
                mark.touch()
        await asyncio.sleep(0)
