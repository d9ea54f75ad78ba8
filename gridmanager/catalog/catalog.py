"""The catalog's parts, put together. Each is imported only once a request or a job needs it."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from aiohttp import web

from gridmanager.data.work import TransferRuntime
from gridmanager.intake.admission import Occasion
from gridmanager.jobs.locations import LOGICAL
from gridmanager.queue.queue import Change

if TYPE_CHECKING:
    from gridmanager.catalog.jobs import Jobs
    from gridmanager.catalog.replicas import Replicas
    from gridmanager.catalog.store import CatalogStore

_NAMING = ("TransferInput", "TransferOutputRemaps", "OutputDestination", "DataSource")


class Catalog:
    def __init__(self, runtime: TransferRuntime) -> None:
        self.runtime = runtime
        runtime.manager.submissions.rules.append(self._admit)
        runtime.manager.queue.recorders.append(self._record)

    @cached_property
    def store(self) -> CatalogStore:
        from gridmanager.catalog.store import CatalogStore

        store = CatalogStore(self.runtime.manager.queue)
        self.runtime.manager.queue.listeners.append(lambda changes: store.tidy())
        return store

    @cached_property
    def jobs(self) -> Jobs:
        from gridmanager.catalog.jobs import Jobs

        return Jobs(self.store, self.runtime.manager)

    @cached_property
    def replicas(self) -> Replicas:
        from gridmanager.catalog.replicas import Replicas

        return Replicas(self.store, self.runtime)

    def _admit(self, ad: dict[str, Any], occasion: Occasion) -> None:
        ranked = occasion.shared and "CatalogRank" in occasion.shared
        if ranked or "DataRegister" in ad or any(f"{LOGICAL}://" in str(ad[n]) for n in _NAMING if n in ad):
            self.jobs.admit(ad, occasion)

    def _record(self, change: Change) -> None:
        job = change.after
        if "UsesUrls" in job.own or "DataRegister" in job.own or "DataRegister" in job.cluster.attributes:
            self.jobs.record(change)


CATALOG = web.AppKey("catalog", Catalog)
