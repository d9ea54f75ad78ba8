"""The errors of this package, and the wording that their messages share."""

from __future__ import annotations

import time

from glidein.status import printable

_LONGEST_QUOTE = 400


class CredentialError(Exception):
    """The message gives the cause and, where it can, what to do. It never holds a secret."""


class Unreachable(CredentialError):
    """The other side did not answer, or hung up."""


class Garbled(Unreachable):
    """What the other side sent is not the TLS that was due."""


class Untrusted(CredentialError):
    """The other side did not prove who it is."""


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def too_early(what: str, start: float) -> CredentialError:
    return CredentialError(
        f"{what} is not valid until {moment(start)}, and this computer's clock says {moment(time.time())}; "
        "check the clock"
    )


def quoted(text: str) -> str:
    """A server's words, as one short line with no control codes."""
    return " ".join(printable(text, " ").split())[:_LONGEST_QUOTE]
