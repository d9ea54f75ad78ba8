"""Adds notifications to the manager. The means of sending are imported with the first message."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from gridmanager.api.access import caller
from gridmanager.api.base import MANAGER
from gridmanager.api.routing import Json, Routes
from gridmanager.errors import UserError
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.jobs.script import script_of
from gridmanager.manager import Manager
from gridmanager.notifications.notifier import Notifier

NOTIFIER = web.AppKey("notifier", Notifier)

routes = Routes()


def install(app: web.Application) -> None:
    manager = app[MANAGER]
    notifier = app[NOTIFIER] = Notifier(manager)
    manager.notes.append(notifier.troubles)
    manager.submissions.advisers.append(lambda ad: _advice(manager, notifier, ad))
    manager.tasks.keep(notifier.run)
    app.add_routes(routes)


def _advice(manager: Manager, notifier: Notifier, ad: Mapping[str, Any]) -> list[str]:
    if not ad.get("JobNotification"):
        return []
    job = Job(JobId(0, 0), Cluster(0, ad), State.IDLE, {})
    if not manager.config.notify.can_mail:
        systems = {driver.batch for driver in manager.sites.candidates(job)}
        if (script := script_of(job)) and (script.bound or systems == {script.system}):
            return []  # its scheduler sends the mail
        return ["notification: no mail can be sent until [notify] in config.toml has smtp or sendmail"]
    if not notifier.rules.addresses_of(job):
        return ["notification: no mail will be sent, as there is no address for it; see notify_user"]
    return []


@routes.add("GET /v1/notifications", private=True)
async def status(request: web.Request) -> list[Json]:
    notifier, rows = request.app[NOTIFIER], []
    for recipient in dict.fromkeys([*notifier.rules.subscribers, *notifier.outbox.notices, *notifier.rates]):
        waiting = sum(not notice.sent for notice in notifier.outbox.notices.get(recipient, {}).values())
        trouble = rate.trouble if (rate := notifier.rates.get(recipient)) else ""
        rows.append({"recipient": recipient, "waiting": waiting, "trouble": trouble})
    return rows


@routes.add("POST /v1/notifications/test", private=True)
async def test(request: web.Request) -> list[Json]:
    """Send each recipient a test message. One that accepts it then gets its waiting messages at once."""
    from gridmanager.notifications.channels import Undelivered, deliver
    from gridmanager.notifications.message import trial

    manager, notifier = request.app[MANAGER], request.app[NOTIFIER]
    config = manager.config.notify
    own = config.users.get(caller(request).user, ())
    if not (recipients := dict.fromkeys([*notifier.rules.subscribers, *own])):
        raise UserError(f"first give [notify] a mail, webhook or command in {manager.home.config}")

    async def attempt(recipient: str) -> dict[str, str]:
        try:
            await deliver(config, recipient, trial())
        except Undelivered as error:
            return {"recipient": recipient, "trouble": str(error)}
        if (rate := notifier.rates.get(recipient)) and not rate.sending:
            del notifier.rates[recipient]
        return {"recipient": recipient, "trouble": ""}

    return await asyncio.gather(*map(attempt, recipients))
