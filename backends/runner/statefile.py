"""An attempt's state at a site is the name of one empty file, its state file.

    ticket ──► claim,id=…,runs=1,… ──► done,id=…,exit=3,…
      │          │   ▲ (a requeue renames it again, with runs=2)
      └──────────┴───┴──► revoked,…,cause=…

A run that fails with a retry left makes it a ticket again: ticket,…,runs=1,failures=+3.

Each step is one rename, so of any two parties that race for a state file exactly one wins. The `done` name
is the exit record: it shows whole or not at all, and can be made on a disk that is full.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from glidein.plan import start_failure
from glidein.status import Cause, Result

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
    def failures(self) -> list[int]:
        """The exit codes of the runs after which the site tried it again."""
        return [int(code) for code in re.findall("[0-9]{1,3}", self.fields.get("failures", ""))]

    @property
    def preparing(self) -> bool:
        """The latest run was still in the steps before `start`, so its program had not started."""
        return "fetching" in self.fields

    @property
    def reused(self) -> str:
        """If its batch job was submitted for another attempt: that task's log, in the submission's folder."""
        found = re.fullmatch(r"(p\d{1,9}-)?\d{1,9}", self.fields.get("reused", ""), re.ASCII)
        return f"{found[0].replace('-', '/')}.log" if found else ""

    @property
    def has_expired(self) -> bool:
        """The wrapper stopped the program at the plan's `allowed_seconds`."""
        return self.fields.get("interrupted") == "EXPIRED"

    @property
    def has_log(self) -> bool:
        """Whether the wrapper's log holds a fault or a warning for the user."""
        return "fault" in self.fields or "warned" in self.fields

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
        return self.runs, not self.preparing, "ended" in self.fields

    def revoked(self, cause: Cause, fate: str = "") -> str:
        """The name that this state file takes when it is revoked. `fate` is for the job's JOB_EXIT hook."""
        kept = [
            f"{key}={self.fields[key]}"
            for key in ("id", "runs", "host", "started", "ended", "failures", "fetching")
            if key in self.fields
        ]
        return ",".join(["revoked", *kept, f"cause={cause}", *[f"fate={fate}"] * bool(fate)])

    def fault(self, log: str) -> tuple[Cause, str] | None:
        """Why the program never ran, if it did not. `log` is the end of the wrapper's log."""
        match self.fields.get("fault"):
            case None:
                return None
            case "sandbox":
                return Cause.NODE_FAULT, log or "its sandbox could not be made"
            case "paused":
                return Cause.REVOKED, ""
            case "heritage":
                return Cause.NEEDS_HOME, ""
            case step:
                return start_failure(step, self.number("exit"), log)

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
        if memory := self.number("memory"):
            result["memory_mb"] = int(memory)
        if disk := self.number("disk"):
            result["disk_kb"] = int(disk)
        return result


TICKET = StateFile.parse("ticket")
