"""The `[notify]` table."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from msgspec.structs import replace

from gridmanager.config.readers import Line, PortNumber, Table, WholePath, duration, normal_key, read, script
from gridmanager.jobs.notification import addresses

_Occasion = Literal["finished", "failed", "held", "login", "credential"]
_PORTS = {"starttls": 587, "tls": 465, "none": 25}


class Smtp(Table, frozen=True):
    host: Line
    port: PortNumber = 587
    security: Literal["starttls", "tls", "none"] = "starttls"
    user: Line | None = None
    password_file: WholePath | None = None

    @classmethod
    def read(cls, table: Any) -> Self:
        """The port and the security each give the other's default."""
        smtp, given = super().read(table), set(map(normal_key, table))
        if (smtp.user is None) != (smtp.password_file is None):
            raise ValueError("user and password_file go together")
        if smtp.user and smtp.security == "none":
            raise ValueError('a password is not sent with security = "none"')
        if "port" not in given:
            return replace(smtp, port=_PORTS[smtp.security])
        return replace(smtp, security="tls") if smtp.port == 465 and "security" not in given else smtp


class NotifyConfig(Table, frozen=True):
    mail: Annotated[tuple[str, ...], _addresses] = ()
    webhook: Annotated[str, _webhook] | None = None
    command: Annotated[tuple[str, ...], _command] = ()
    events: Annotated[tuple[str, ...], _events] = ("finished", "held", "login", "credential")
    """What `mail`, `webhook` and `command` are told of."""
    gather: Annotated[float, _gather] = 30
    """For how many seconds a notice waits, so that later ones can share its message."""
    smtp: Smtp | None = None
    sendmail: Annotated[tuple[str, ...], _command] = ()
    sender: Annotated[str, _sender] | None = None
    users: Mapping[str, Annotated[tuple[str, ...], _addresses]] = {}
    """The addresses for jobs that name none, by their owners' names."""

    def __post_init__(self) -> None:
        if self.smtp and self.sendmail:
            raise ValueError("give smtp or sendmail, not both")
        if self.mail and not self.can_mail:
            raise ValueError('mail needs a [notify.smtp] table, or sendmail = "/usr/sbin/sendmail"')

    def __repr__(self) -> str:
        return "NotifyConfig(...)"  # the webhook is often a secret

    @property
    def can_mail(self) -> bool:
        return bool(self.smtp or self.sendmail)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else re.findall(r"[^\s,]+", script(value))


def _addresses(value: Any) -> tuple[str, ...]:
    return addresses(",".join(map(script, _listed(value))))


def _sender(value: Any) -> str:
    if len(found := _addresses(value)) != 1 or "@" not in found[0]:
        raise ValueError("must be one whole address")
    return found[0]


def _command(value: Any) -> tuple[str, ...]:
    words = list(map(script, value)) if isinstance(value, list) else shlex.split(script(value))
    if not words:
        raise ValueError("must name a program")
    return (os.path.expanduser(words[0]), *words[1:])


def _webhook(value: Any) -> str:
    """Check the URL. It is often a secret, so no message repeats it."""
    if not isinstance(value, str) or not re.fullmatch(r"https?://[^\s/]\S*", value.strip(), re.I):
        raise ValueError("must be an http:// or https:// URL")
    return value.strip()


def _events(value: Any) -> tuple[str, ...]:
    return tuple(read(_Occasion, each) for each in _listed(value))


def _gather(value: Any) -> float:
    if (seconds := duration(value)) > 3600:
        raise ValueError(f"must be an hour at most, not {value!r}")
    return seconds
