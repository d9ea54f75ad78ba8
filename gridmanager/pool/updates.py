"""Checks a startd's status update, which is untrusted, and makes an event of it."""

from __future__ import annotations

import math
import re
from typing import Any

from glidein.status import Cause, Result, printable
from gridmanager.jobs import events

_WHOLE_NUMBERS = ("exit_code", "signal", "ended", "memory_mb", "disk_kb")
_LONGEST_VALUE = 1 << 15


def event_of(update: Any) -> events.StatusEvent:
    """Raises ValueError, KeyError or TypeError if the update is malformed."""
    tag, state = str(update["tag"]), update["state"]
    seen: dict[str, Any] = {"runs": 1 if update.get("runs") else 0, "host": text(update.get("host", ""))}
    seen.update({name: int(number(update.get(name, 0))) for name in ("started", "ended")})
    seen["warning"] = text(update.get("warning", ""))
    seen["outbox"] = str(update.get("outbox", ""))
    if state == "finished":
        result: Any = {
            name: number(update["result"][name])
            for name in Result.__annotations__
            if name in update["result"] and name != "value"
        }
        result.update((name, int(result[name])) for name in _WHOLE_NUMBERS if name in result)
        if "value" in update["result"]:
            result["value"] = str(update["result"]["value"])[:_LONGEST_VALUE]
        if "exit_code" not in result and "signal" not in result:
            raise ValueError("a result says nothing of how the program ended")
        return events.Finished(tag, result=result, **seen)
    if state == "gone":
        seen["memory_mb"] = int(number(update.get("memory_mb", 0)))
        return events.Gone(tag, cause=Cause(update["cause"]), detail=text(update.get("detail", "")), **seen)
    return {"queued": events.Queued, "running": events.Running}[state](tag, **seen)


def stored_entry(stored: Any) -> tuple[str, int]:
    """The key and size of the one output that a startd has kept in its store."""
    ((key, size),) = dict(stored).items()
    if not re.fullmatch("[0-9a-f]{40}", key):
        raise ValueError("an entry's key is malformed")
    return key, int(number(size))


def number(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value) or not 0 <= value < 1e15:
        raise ValueError("a number is out of range")
    return value


def text(value: Any) -> str:
    return printable(str(value)[:600])
