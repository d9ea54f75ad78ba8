"""Shows a backlog's attempts among the scheduler's jobs, to be followed and cancelled as those are."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from backends.dialects.base import REFUSAL_CAUSES, Dialect, Entry, Phase
from glidein.status import Cause, summary
from glidein.terms import FOR_PARENTS, FOR_ROOM, IN_BACKLOG

PREFIX = "backlog."
_JOB = re.compile(
    r"^backlog-job (g[0-9a-f]{12}) (\d{1,9}) (\w+) (?:-|(p\d+):(\d{1,9}):(\d{1,4}))\n", re.M | re.A
)
_RECEIPT = re.compile(r"^backlog-receipt (\w+) (\w+) (.*\n)", re.M | re.A)
_WAITING = {"waiting": "for its turn", "blocked": FOR_PARENTS, "cramped": FOR_ROOM}
_RETURNED = {"paused": Cause.REVOKED, "doomed": Cause.NEEDS_HOME}


def backlog_id(submission: str, number: int | str) -> str:
    """An attempt has this id until a batch job claims it."""
    return f"{PREFIX}{submission}.{number}"


class WithBacklog:
    """A Dialect that adds the backlog to another, and otherwise behaves as that one does."""

    def __init__(self, batch: Dialect, folder: str) -> None:
        """`folder` is a shell word for the queue's folder."""
        self._batch = batch
        self._dispatch = f"sh {folder}/backlog/dispatch"
        self._real: dict[str, str] = {}
        """The scheduler's id of each attempt that it has from the backlog, as of the last query."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def parse_submit(self, output: str, count: int) -> list[str] | None:
        if added := re.search(r"^backlog has (g[0-9a-f]{12})$", output, re.M):
            return [backlog_id(added[1], number) for number in range(1, count + 1)]
        return self._batch.parse_submit(output, count)

    def query(self, ids: Collection[str]) -> str:
        real = [id for id in ids if not id.startswith(PREFIX)]
        if len(real) == len(ids):
            return self._batch.query(ids)
        # The backlog comes first: what it had handed over by then, and is not listed afterwards, is gone.
        listing = f"{self._dispatch} home >/dev/null 2>&1 </dev/null; {self._dispatch} list 2>/dev/null"
        return f"{listing}; {{ {self._batch.query([*real, *self._real.values()])}\n}}"

    def parse_query(self, output: str) -> list[Entry]:
        entries = self._batch.parse_query(_RECEIPT.sub("", _JOB.sub("", output)))
        by_id = {entry.id.partition(";")[0]: entry for entry in entries}
        receipts: defaultdict[tuple[str, str], str] = defaultdict(str)
        for name, part, line in _RECEIPT.findall(output):
            receipts[name, part] += line
        arrays: dict[tuple[str, str], list[str]] = {}
        self._real = {}
        for name, number, state, part, position, count in _JOB.findall(output):
            id, said = backlog_id(name, number), receipts[name, part]
            if state in _WAITING:
                entries.append(Entry(id, name, Phase.PENDING, IN_BACKLOG, _WAITING[state]))
            elif state in _RETURNED or state == "refused":
                cause = _RETURNED.get(state) or REFUSAL_CAUSES[self._batch.refusal(said)]
                entries.append(Entry(id, name, Phase.STUCK, state, summary(said), cause=cause))
            elif part:
                if (name, part) not in arrays:
                    arrays[name, part] = self._batch.parse_submit(said, int(count)) or []
                for real in arrays[name, part][int(position) - 1 : int(position)]:
                    if (entry := by_id.get(real.partition(";")[0])) and entry.submission == name:
                        self._real[id] = entry.id
                        entries.append(replace(entry, id=id))
        return entries

    def cancel(self, ids: Sequence[str]) -> str:
        real = [self._real.get(id, id) for id in ids if id in self._real or not id.startswith(PREFIX)]
        waiting = [id.removeprefix(PREFIX) for id in ids if id.startswith(PREFIX) and id not in self._real]
        commands = [f"{self._dispatch} drop {shlex.join(waiting)}"] if waiting else []
        return "; ".join(commands + ([self._batch.cancel(real)] if real else []))

    def claimant(self, task_id: str, submitted: str) -> str:
        return task_id if task_id.startswith(PREFIX) else self._batch.claimant(task_id, submitted)
