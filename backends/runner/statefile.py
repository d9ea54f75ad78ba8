"""An attempt's state at a site is the name of one empty file, its state file.

    ticket ──► claim,id=…,runs=1,… ──► done,id=…,exit=3,…
      │          │   ▲ (a requeue renames it again, with runs=2)
      └──────────┴───┴──► revoked,…,cause=…

Each step is one rename, so of any two parties that race for a state file exactly one wins. The `done` name
is the exit record: it shows whole or not at all, and can be made on a disk that is full.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from gahp.messages import Cause, Result

State = Literal["absent", "unreadable", "ticket", "claim", "done", "revoked"]


@dataclass(frozen=True)
class StateFile:
    name: str
    state: State
    fields: Mapping[str, str]

    @classmethod
    def parse(cls, name: str) -> StateFile:
        state, *pairs = name.split(",")
        if state not in ("ticket", "claim", "done", "revoked"):
            state = "absent" if name == "-" else "unreadable"
        return cls(name, cast(State, state), dict(pair.partition("=")[::2] for pair in pairs))

    @property
    def live(self) -> bool:
        """Whether the program may still start."""
        return self.state in ("ticket", "claim")

    @property
    def runs(self) -> int:
        return int(self.number("runs") or 0)

    @property
    def fetching(self) -> bool:
        """The latest run had not yet got the job's URLs, so its program had not started."""
        return "fetching" in self.fields

    @property
    def cause(self) -> Cause:
        try:
            return Cause(self.fields.get("cause", ""))
        except ValueError:
            return Cause.LOST

    def number(self, field: str) -> float | None:
        try:
            value = float(self.fields[field])
        except (KeyError, ValueError):
            return None
        return value if math.isfinite(value) and 0 <= value < 1e12 else None

    def follows(self, known: StateFile) -> bool:
        """Whether this can be a later name than `known`. A state file only moves forward."""
        if self == known or known.state in ("done", "revoked"):
            return False
        return not self.live or self._progress >= known._progress

    @property
    def _progress(self) -> tuple[int, bool, bool]:
        return self.runs, not self.fetching, "ended" in self.fields

    def revoked(self, cause: Cause) -> str:
        """The name that this state file takes when it is revoked."""
        kept = [
            f"{key}={self.fields[key]}" for key in ("id", "runs", "host", "fetching") if key in self.fields
        ]
        return ",".join(["revoked", *kept, f"cause={cause}"])

    def result(self) -> Result | None:
        result = Result()
        if (signal := self.number("signal")) is not None:
            result["signal"] = int(signal)
        elif (code := self.number("exit")) is not None:
            result["exit_code"] = int(code)
        else:
            return None
        if "unsure" in self.fields:
            result["unsure"] = True
        started, ended = self.number("started"), self.number("ended")
        if started is not None and ended is not None:
            result["ended"], result["wall"] = int(ended), max(ended - started, 0)
        user, system = self.number("user"), self.number("system")
        if user is not None and system is not None:
            result["user_cpu"], result["system_cpu"] = user, system
        return result


TICKET = StateFile.parse("ticket")
