"""The `[history]` and `[metrics]` tables."""

from __future__ import annotations

from typing import Annotated, Any

from gridmanager.config.readers import PortNumber, Table, duration


class HistoryConfig(Table, frozen=True):
    keep: Annotated[float | None, _keep] = None
    """For how long a finished batch is kept. None is for ever."""


class MetricsConfig(Table, frozen=True):
    port: PortNumber | None = None


def _keep(value: Any) -> float | None:
    """`keep = 90` was surely meant in days, and must not be taken for seconds."""
    if str(value).lower() == "forever":
        return None
    if not str(value)[-1:].isalpha() or (seconds := duration(value)) < 3600:
        raise ValueError('must be "forever", or an hour or more with its unit, such as "90d"')
    return seconds
