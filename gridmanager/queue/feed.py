"""Events as they are told outside the manager, by the API and to a message broker."""

from __future__ import annotations

import json
from typing import Any

PUBLISHED = "published"
"""While there is a message broker, the setting that has the last event that it has confirmed."""


def told(row: Any) -> dict[str, Any]:
    own = {"id": row.id, "time": row.time, "kind": row.kind, "job": f"{row.cluster}.{row.proc}"}
    return {**json.loads(row.data), **own}
