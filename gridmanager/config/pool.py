"""The `[pool]` table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from gridmanager.config.readers import Count, Line, PortNumber, Table, each


class PoolConfig(Table, frozen=True):
    listen: Line = "0.0.0.0"
    port: PortNumber | None = None
    address: Line | None = None
    limits: Annotated[Mapping[str, float], _limits] = {}


def _limits(table: Any) -> dict[str, int]:
    return {name.lower(): most for name, most in each(Count, table).items()}
