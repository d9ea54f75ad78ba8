"""Errors that batch sites and gateways share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from gahp.messages import Code
from gahp.server import Failure
from glidein.status import Cause


class NotSubmitted(Exception):
    """A launch that is certain never to reach the scheduler."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause

    @classmethod
    def after(cls, failure: Failure) -> NotSubmitted:
        return cls(Cause.SITE_FAULT if failure.code == Code.FAULT else Cause.UNSENT, str(failure))


def check_settings(owner: str, given: Iterable[str], known: list[str]) -> None:
    if unknown := set(given).difference(known):
        raise Failure(f"{owner} has no setting {min(unknown)!r}; it has {', '.join(known)}", Code.DENIED)


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write in {folder}: {error.strerror}", Code.LOCAL_FAULT) from None
