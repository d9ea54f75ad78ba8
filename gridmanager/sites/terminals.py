"""The manager's end of a terminal beside a batch job, through the site's helper."""

from __future__ import annotations

import contextlib

from gahp.client import HelperDied
from gahp.server import Failure
from glidein.attach import Attach
from gridmanager.errors import UserError
from gridmanager.jobs.job import Job, State
from gridmanager.places import Channel
from gridmanager.sites.driver import Driver
from gridmanager.sites.helper import Helper
from gridmanager.sites.routes import routed_launch


class SiteChannel(Channel):
    """It stays with the helper that opened it, and ends with that."""

    def __init__(self, helper: Helper, session: int) -> None:
        self._helper = helper
        self._session = session

    @classmethod
    async def open(cls, driver: Driver, job: Job, wanted: Attach) -> SiteChannel:
        assert job.attempt
        try:
            launch = routed_launch(job, job.attempt.tag, driver.config, driver.ad)
        except ValueError as error:
            raise UserError(f"{job.id} has been edited since it started, and {error}") from None
        python, on_node = driver.python, job.state is State.RUNNING
        session = await driver.call("ATTACH", launch=launch, wanted=wanted, on_node=on_node, python=python)
        if driver.session is None:
            raise Failure(f"the helper of {driver.name} has ended")
        return cls(driver.session.helper, session)

    async def send(self, data: bytes) -> None:
        await self._call("SEND", data=data.decode("latin-1"))

    async def receive(self) -> bytes:
        return (await self._call("RECEIVE")).encode("latin-1")

    async def close(self) -> None:
        await self._call("DETACH")

    async def _call(self, command: str, **arguments: str) -> str:
        with contextlib.suppress(Failure, HelperDied):
            return await self._helper.call(command, session=self._session, **arguments) or ""
        return ""
