"""Who is calling over TLS. The proof is kept with the connection, and the map is consulted every time."""

from __future__ import annotations

import asyncio
import logging
import ssl
import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from glidein import files
from gridmanager.config.remote import RemoteConfig
from gridmanager.errors import Forbidden, Unproven, UserError
from gridmanager.intake.callers import Caller
from gridmanager.remote import identity

log = logging.getLogger(__name__)

RECHECK_SECONDS = 60
"""A revoked certificate, or a key that its issuer has withdrawn, stops working within this time."""


class _Known(NamedTuple):
    authorization: str | None
    config: RemoteConfig
    identity: str
    until: float

    def is_valid(self, authorization: str | None, config: RemoteConfig) -> bool:
        return self.authorization == authorization and self.config is config and time.time() < self.until


class Authenticator:
    def __init__(self) -> None:
        self.trouble: str | None = None
        """What is wrong with the map file. Until that is mended, nobody is let in."""
        self.admitted: WeakKeyDictionary[ssl.SSLObject, _Known] = WeakKeyDictionary()
        """The connections of mapped users."""
        self._users: dict[str, str] = {}
        self._version: object = None

    async def caller(self, tls: ssl.SSLObject, authorization: str | None, config: RemoteConfig) -> Caller:
        known = self.admitted.get(tls)
        if not known or not known.is_valid(authorization, config):
            proof = await self._prove(tls, authorization, config)
            until = min(proof.expires, time.time() + RECHECK_SECONDS)
            known = _Known(authorization, config, proof.identity, until)
        self.follow_map(config.map_file)
        if self.trouble:
            raise Forbidden("the manager cannot read its map file; tell its operator")
        if (user := self._users.get(identity.comparable(known.identity))) is None:
            raise Forbidden(f'"{known.identity}" is not in the map file; ask the operator to add it')
        self.admitted[tls] = known
        return Caller(user, config.grants(user))

    def follow_map(self, path: str) -> None:
        if (version := (path, files.version(path))) != self._version:
            self._version = version
            try:
                self._users, self.trouble = identity.read_map(path), None
            except UserError as error:
                self._users, self.trouble = {}, str(error)
                log.error("%s; no remote user is let in", error)

    async def _prove(
        self, tls: ssl.SSLObject, authorization: str | None, config: RemoteConfig
    ) -> identity.Proof:
        if authorization:
            scheme, _, token = authorization.partition(" ")
            if scheme.lower() != "bearer":
                raise Unproven("the only Authorization that is taken is a bearer token")
            return await asyncio.to_thread(identity.by_token, token.strip(), config.issuers)
        if config.authorities and (chain := identity.presented_chain(tls)):
            return await asyncio.to_thread(identity.by_certificate, chain, config.authorities)
        raise Unproven(
            "no credential was shown; make one with `grid proxy init` or `grid token init`, or name one "
            "with X509_USER_PROXY or BEARER_TOKEN_FILE"
        )
