"""Adds the catalog to the manager."""

from aiohttp import web

from gridmanager.catalog import routes, tables  # noqa: F401 (a new queue is made from the declared tables)
from gridmanager.catalog.catalog import CATALOG, Catalog
from gridmanager.data.service import REPLICA_CATALOG, TRANSFERS


def install(app: web.Application) -> None:
    app[CATALOG] = Catalog(app[TRANSFERS])
    app[REPLICA_CATALOG] = lambda: app[CATALOG].jobs
    app.add_routes(routes.routes)
