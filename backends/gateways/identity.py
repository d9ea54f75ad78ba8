"""The credential with which a helper proves itself to its gateway, kept fresh for as long as it is used."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
from pathlib import Path

import credentials
from credentials import upkeep
from credentials.places import token_paths
from gahp.messages import Code
from gahp.server import Failure

log = logging.getLogger(__name__)

OPAQUE_SECONDS = 600
"""How often a token is renewed that does not tell when it expires."""
RETRY_SECONDS = 30


class GatewayIdentity:
    def __init__(self, named: str | None, usual: str | None) -> None:
        self.path = Path(named) if named else _usual_place(usual)
        self.version: object = None
        """Changes whenever the file does."""
        self._status: credentials.Status | None = None
        self._next_try = 0.0
        self._failure = ""
        self._renewing: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Start a renewal if one is due. Raises Failure if the credential is of no use."""
        if self.path is None:
            return
        if not self.path.exists() and time.time() >= self._next_try and not self._renewing:
            await self._renew(self.path)
        self._look(self.path)
        if self._due() and time.time() >= self._next_try and not self._renewing:
            self._renewing = asyncio.create_task(self._renew(self.path))
        if self._renewing and self._expired():
            await asyncio.shield(self._renewing)
            self._look(self.path)
        if self._status and self._expired():
            kind, failed = self._status.kind, self._failure and f", and renewing it failed: {self._failure}"
            advice = upkeep.advice(kind, self.path)
            raise Failure(f"the {kind} in {self.path} has expired{failed}. {advice}", Code.DENIED)

    def _look(self, path: Path) -> None:
        try:
            status = path.stat()
        except OSError as error:
            advice = "Make one with `grid proxy init` or `grid token init`, or set the site's `credential`"
            raise Failure(
                f"cannot read the credential {path}: {error.strerror}. {advice}", Code.DENIED
            ) from None
        if (version := (status.st_ino, status.st_size, status.st_mtime_ns)) != self.version:
            self.version = version
            try:
                self._status = credentials.inspect(path)
            except credentials.CredentialError:  # such as a certificate with its key; the gateway will judge
                self._status = None

    def _due(self) -> bool:
        if self._status is None:
            return False
        issued, expires = self._status.issued, self._status.expires
        return time.time() >= (issued + OPAQUE_SECONDS if expires is None else (issued + expires) / 2)

    def _expired(self) -> bool:
        return self._status is not None and time.time() >= (self._status.expires or math.inf)

    async def _renew(self, path: Path) -> None:
        try:
            if credentials.can_renew(path):
                await asyncio.to_thread(credentials.renew, path)
            self._failure = ""
        except credentials.CredentialError as error:
            self._failure = str(error)
            log.warning("cannot renew %s: %s", path, error)
        finally:
            self._next_try, self._renewing = time.time() + RETRY_SECONDS, None


def _usual_place(kind: str | None) -> Path | None:
    token = next((path for path in token_paths() if os.path.exists(path)), None)
    if kind == "token" or (kind == "either" and token):
        return token or credentials.default_token_path()
    return credentials.default_proxy_path() if kind else None
