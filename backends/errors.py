"""Errors that batch sites and gateways share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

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


def checked_settings(
    owner: str, given: Mapping[str, Any], defaults: Mapping[str, Any], zero: bool = False
) -> dict[str, Any]:
    """The defaults, overridden by what is given. Numbers are seconds, above 0 unless `zero` allows it."""
    for name, value in given.items():
        if name not in defaults:
            raise Failure(f"{owner} has no setting {name!r}; it has {', '.join(defaults)}", Code.DENIED)
        if type(defaults[name]) is bool and isinstance(value, str | list):
            raise Failure(f"the setting {name} must be true or false, not {value!r}", Code.DENIED)
        seconds = type(value) in (int, float) and (0 < value < 1e9 or (zero and value == 0))
        if type(defaults[name]) in (int, float) and not seconds:
            raise Failure(f"the setting {name} must be a number of seconds, not {value!r}", Code.DENIED)
    return {**defaults, **given}


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write in {folder}: {error.strerror}", Code.LOCAL_FAULT) from None
