"""Drives a real ARC CE or gatekeeper one step at a time, with a shell script in place of the envelope."""

import asyncio
import secrets
import time

import pytest

from backends.gateways.base import INPUTS, PROGRAM, Envelope, GatewayContext, Remote, RemotePhase
from gahp.server import Failure
from tests.patience import slack

# As the envelope does, it writes a record first.
PAUSE = 'echo claim >record; until [ -e "$go" ]; do sleep 0.3; done'


class Steps:
    def __init__(self, kind, site, here, address=None, **settings):
        self.site, self.folder = site, here
        self.credential = site.authority.user.proxy(3600).save(here / "proxy")
        self.go = site.home / f"go-{secrets.token_hex(4)}"
        self._kind, self._address = kind, address or site.target.split(maxsplit=1)[1]
        self.settings = {"lease": 3600, **kind.defaults, **settings}
        self.gateways = []
        self.restart()

    def restart(self):
        """As a new helper, which remembers nothing."""
        self.gateway = self._kind(GatewayContext(self._address, self.settings, self.credential, self.folder))
        self.gateways.append(self.gateway)

    async def prepare(self, script, inputs=b"inputs", credentials=None, **request):
        tag = secrets.token_hex(6)
        (folder := self.folder / tag).mkdir()
        (folder / PROGRAM).write_text(f"go={self.go}\n{script}\n")
        (folder / INPUTS).write_bytes(inputs)
        return Remote(tag, await self.gateway.prepare(Envelope(tag, folder, request, credentials or {}, 0)))

    async def start(self, script, **more):
        await self.gateway.commit(job := await self.prepare(script, **more))
        return job

    async def sight(self, job):
        return (await self.gateway.query([job])).get(job.tag)

    async def reach(self, job, phase):
        async def reached():
            seen = await self.sight(job)
            assert seen.phase in (phase, RemotePhase.PREPARED, RemotePhase.QUEUED, RemotePhase.RUNNING), seen
            return seen.phase is phase and seen

        return await eventually(reached)

    async def file(self, job, name):
        found = await self.gateway.download(job, name, target := self.folder / "download")
        return target.read_bytes() if found else None


async def failure(step):
    with pytest.raises(Failure) as raised:
        await step
    return raised.value.code, str(raised.value)


async def eventually(condition):
    deadline = time.monotonic() + slack(90)
    while not (value := await condition()):
        assert time.monotonic() < deadline, f"still waiting for {condition}"
        await asyncio.sleep(1)
    return value
