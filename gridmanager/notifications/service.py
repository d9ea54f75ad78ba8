"""Adds notifications to the manager. The means of sending are imported with the first message."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiohttp import web

from gridmanager.api.access import caller, private
from gridmanager.api.base import MANAGER
from gridmanager.errors import UserError
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.manager import Manager
from gridmanager.notifications.notifier import Courier

COURIER = web.AppKey("courier", Courier)

routes = web.RouteTableDef()


def install(app: web.Application) -> None:
    manager = app[MANAGER]
    courier = app[COURIER] = Courier(manager)
    manager.notes.append(courier.troubles)
    manager.submissions.advisers.append(lambda ad: _advice(manager, courier, ad))
    app.cleanup_ctx.append(_life)
    app.add_routes(routes)


async def _life(app: web.Application) -> AsyncIterator[None]:
    app[COURIER].tasks.keep(app[COURIER].run)
    yield
    await app[COURIER].tasks.stop()


def _advice(manager: Manager, courier: Courier, ad: Mapping[str, Any]) -> list[str]:
    if not ad.get("JobNotification"):
        return []
    if not manager.config.notify.can_mail:
        return ["notification: no mail can be sent until [notify] in config.toml has smtp or sendmail"]
    if not courier.news.addresses_of(Job(JobId(0, 0), Cluster(0, ad), State.IDLE, {})):
        return ["notification: no mail will be sent, as there is no address for it; see notify_user"]
    return []


@routes.get("/v1/notifications")
@private
async def status(request: web.Request) -> web.Response:
    courier, rows = request.app[COURIER], []
    for recipient in dict.fromkeys([*courier.news.subscribers, *courier.outbox.notices, *courier.paces]):
        waiting = sum(not notice.sent for notice in courier.outbox.notices.get(recipient, {}).values())
        trouble = pace.trouble if (pace := courier.paces.get(recipient)) else ""
        rows.append({"recipient": recipient, "waiting": waiting, "trouble": trouble})
    return web.json_response(rows)


@routes.post("/v1/notifications/test")
@private
async def test(request: web.Request) -> web.Response:
    """Whoever takes it is sent what has been waiting, with no more delay."""
    from gridmanager.notifications.channels import Undelivered, deliver
    from gridmanager.notifications.message import trial

    manager, courier = request.app[MANAGER], request.app[COURIER]
    config = manager.config.notify
    own = config.users.get(caller(request).user, ())
    if not (recipients := dict.fromkeys([*courier.news.subscribers, *own])):
        raise UserError(f"first give [notify] a mail, webhook or command in {manager.home.config}")

    async def attempt(recipient: str) -> dict[str, str]:
        try:
            await deliver(config, recipient, trial())
        except Undelivered as error:
            return {"recipient": recipient, "trouble": str(error)}
        if (pace := courier.paces.get(recipient)) and not pace.sending:
            del courier.paces[recipient]
        return {"recipient": recipient, "trouble": ""}

    return web.json_response(await asyncio.gather(*map(attempt, recipients)))
