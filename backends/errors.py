"""The error by which a launch is given back before any scheduler has heard of it."""

from __future__ import annotations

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
