"""What jobs at a gateway need while they last: longer leases, and fresh credentials."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from backends.errors import NotSubmitted, writing_in
from backends.gateways.attempt import GatewayAttempt
from backends.gateways.base import Gateway
from backends.gateways.identity import GatewayIdentity
from gahp.messages import Code
from gahp.server import Failure
from glidein.durable import replacing
from glidein.status import Cause

log = logging.getLogger(__name__)

LONGEST_BETWEEN_LEASES = 6 * 3600


class Renewals:
    def __init__(
        self, gateway: Gateway, identity: GatewayIdentity, attempts: Mapping[str, GatewayAttempt]
    ) -> None:
        self._gateway = gateway
        self._identity = identity
        self._attempts = attempts
        self._folder = gateway.place.folder / "credentials"
        self._wanted: Mapping[str, str | None] = {}
        self._stored: dict[str, str] = {}
        self._known_identity: object = None
        self._extended = 0.0

    def want(self, contents: Mapping[str, str | None]) -> bool:
        """Take all the jobs' credentials. Returns whether any is new."""
        changed = any(content and content != self._wanted.get(name) for name, content in contents.items())
        self._wanted = contents
        with contextlib.suppress(Failure):  # it is tried again, and reported, when one is needed
            self.store()
        return changed

    def store(self) -> None:
        """Make the files on this computer, from which gateways delegate, agree with what is wanted."""
        with writing_in(self._folder):
            for name, content in self._wanted.items():
                if content and (content != self._stored.get(name) or not (self._folder / name).exists()):
                    self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    with replacing(self._folder / name) as draft:
                        draft.write_text(content)
                    self._stored[name] = content
            for path in self._folder.glob("*"):
                if path.name not in self._wanted:
                    path.unlink()
                    self._stored.pop(path.name, None)
            if not self._wanted and self._folder.exists():
                self._folder.rmdir()

    def give(self, attempt: GatewayAttempt) -> dict[str, Path]:
        """The files that a new job is to be sent with, by variable."""
        self.store()
        if not self._stored.keys() >= set(attempt.credentials.values()):
            raise NotSubmitted(Cause.UNSENT, "its credential is not at hand")
        attempt.copies = {variable: self._stored[name] for variable, name in attempt.credentials.items()}
        return {variable: self._folder / name for variable, name in attempt.credentials.items()}

    async def run(self) -> None:
        """Do what is due. Raises Failure."""
        kept = [attempt for attempt in self._attempts.values() if attempt.recorded]
        if not kept:
            return
        await self._identity.check()
        lease, now = self._gateway.place.settings["lease"], time.time()  # it goes on while a laptop sleeps
        if now >= self._extended + min(lease / 4, LONGEST_BETWEEN_LEASES):
            await self._gateway.extend([attempt.remote for attempt in kept], int(now + lease))
            self._extended = now
        live = [attempt for attempt in kept if not (attempt.over or attempt.ended or attempt.to_cancel)]
        if (version := self._identity.version) != self._known_identity:
            await self._gateway.renewed([attempt.remote for attempt in live])
            self._known_identity = version
        self.store()
        for attempt in live:
            if not attempt.work and attempt.missing_since is None:
                await self._refresh(attempt)

    async def _refresh(self, attempt: GatewayAttempt) -> None:
        for variable, name in attempt.credentials.items():
            content = self._stored.get(name)
            if content and content != attempt.copies.get(variable) and variable in self._gateway.delegates:
                try:
                    await self._gateway.refresh(attempt.remote, variable, self._folder / name)
                except Failure as failure:
                    if failure.code != Code.FAULT:
                        raise
                    # One job's refusal, perhaps because it has just ended, must not starve the others.
                    log.warning("cannot refresh the credential of %s: %s", attempt.id, failure)
                else:
                    attempt.copies[variable] = content
