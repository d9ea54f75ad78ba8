"""The TLS port. It accepts connections itself, so that strangers cannot use up the manager's descriptors."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Callable, Container

from glidein import files
from gridmanager.config.remote import RemoteConfig
from gridmanager.errors import UserError
from gridmanager.tasks import Tasks

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 512
MOST_FROM_ONE_ADDRESS = 128
GREETING_SECONDS = 30
"""The time allowed for the handshake, and again for a first request from a mapped user."""


class TlsListener:
    def __init__(
        self, config: RemoteConfig, protocol: Callable[[], asyncio.Protocol], admitted: Container[object]
    ) -> None:
        """`admitted` has the TLS objects of the connections that may stay."""
        assert config.listen
        self._config = config
        self._protocol = protocol
        self._admitted = admitted
        self._version = files.version(config.certificate, config.key)
        self._context = _context(config)
        self._tasks = Tasks()
        self._addresses: dict[socket.socket, str] = {}
        try:
            family = socket.getaddrinfo(config.listen, config.port, type=socket.SOCK_STREAM)[0][0]
            self._socket = socket.create_server((config.listen, config.port), family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            raise UserError(f"cannot listen on {config.listen} port {config.port}: {error}") from None
        self._socket.setblocking(False)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()
        for channel in self._addresses:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        try:
            channel, (address, *_) = self._socket.accept()
        except OSError:
            return
        self._addresses = {each: of for each, of in self._addresses.items() if each.fileno() >= 0}
        same = sum(of == address for of in self._addresses.values())
        if len(self._addresses) >= MOST_CONNECTIONS or same >= MOST_FROM_ONE_ADDRESS:
            channel.close()
            return
        self._addresses[channel] = address
        self._tasks.start(self._handshake(channel))

    async def _handshake(self, channel: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport, _ = await loop.connect_accepted_socket(
                self._protocol, channel, ssl=self._fresh_context(), ssl_handshake_timeout=GREETING_SECONDS
            )
        except OSError as error:
            log.debug("a handshake with %s failed: %s", self._addresses.get(channel), error)
            channel.close()
        else:
            loop.call_later(GREETING_SECONDS, self._drop_unless_admitted, transport)

    def _drop_unless_admitted(self, transport: asyncio.Transport) -> None:
        if not transport.is_closing() and transport.get_extra_info("ssl_object") not in self._admitted:
            transport.abort()

    def _fresh_context(self) -> ssl.SSLContext:
        """A renewed certificate is taken up with no restart."""
        if (version := files.version(self._config.certificate, self._config.key)) != self._version:
            self._version = version
            try:
                self._context = _context(self._config)
            except UserError as error:
                log.warning("%s; going on with the earlier certificate", error)
        return self._context


def _context(config: RemoteConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # A resumed session has no chain to tell us who it is, so none is offered.
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    try:
        context.load_cert_chain(config.certificate, config.key, password="")
    except OSError as error:
        why = "it needs a certificate and its key in PEM, with no passphrase"
        cause = why if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot use {config.certificate} with the key {config.key}: {cause}") from None
    if config.authorities:
        if not os.path.isdir(config.authorities):
            raise UserError(f"there is no folder of trusted CAs at {config.authorities}")
        context.load_verify_locations(capath=config.authorities)
        context.verify_mode = ssl.CERT_OPTIONAL
        context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
    return context
