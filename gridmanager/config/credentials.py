"""The `[credentials]` table."""

from __future__ import annotations

from typing import Annotated, Any

from gridmanager.config.readers import Table, duration


class CredentialsConfig(Table, frozen=True):
    lifetime: Annotated[float, _lifetime] = 86400
    """How long a delegated proxy lasts, in seconds."""


def _lifetime(value: Any) -> float:
    if (seconds := duration(value)) < 10:
        raise ValueError('must be at least 10 seconds; for hours, write a time such as "12h"')
    return seconds
