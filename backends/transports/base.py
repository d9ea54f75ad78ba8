"""A transport gives byte streams to `sh` at a site."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gahp.messages import Challenge, Code
from gahp.server import Failure

Ask = Callable[[Challenge], Awaitable[list[str]]]
"""Puts prompts to the user. The answers are secrets: they go to the server and nowhere else."""


@dataclass(frozen=True)
class ShellChannel:
    """A running `sh`. Its errors are mixed into its output."""

    read: Callable[[int], Awaitable[bytes]]
    """Returns nothing once the channel is lost."""
    write: Callable[[bytes], None]
    close: Callable[[], None]


class Transport(ABC):
    @abstractmethod
    async def connect(self, ask: Ask | None) -> None:
        """Log in, unless the last login holds. Without `ask`, try nothing that could lock the account."""

    @abstractmethod
    async def open(self) -> ShellChannel:
        """Start another `sh`. Raises Failure if the site refuses one."""

    @abstractmethod
    async def forward(self, path: str) -> int:
        """A port on the site's loopback that leads to the Unix socket `path` on this computer.

        It stays the same while the login lasts. Raises Failure: FAULT if the site forbids forwarding,
        UNREACHABLE if there is no login.
        """

    @abstractmethod
    async def close(self) -> None: ...


def keys_refused(target: str) -> Failure:
    return Failure(f"{target} accepted none of your SSH keys; check that `ssh {target}` works", Code.DENIED)


def split_target(target: str) -> tuple[str | None, str, int | None]:
    """The user, host and port of `[user@]host[:port]`. An IPv6 address with a port stands in brackets."""
    user, _, place = target.removeprefix("ssh://").rpartition("@")
    host, colon, port = place.rpartition(":")
    if colon and port.isdecimal() and (":" not in host or host.startswith("[")):
        return user or None, host.strip("[]"), int(port)
    return user or None, place.strip("[]"), None
