"""A site's batch system, with its glide-ins as a second scheduler for parked jobs.

A parked job is an attempt like any other, with a ticket and a wrapper. But no batch job is made for it.
A file in its submission's folder stands for it, and a glide-in takes it by renaming that:

    parked.N                     waiting
    parked.N,by=ID,NODE,running  running, for as long as the batch job ID is
    parked.N,by=ID,NODE,stopping cancelled; its glide-in removes the file once the job has ended
    parked.N,ended=WHY,memory=MB stopped by its glide-in

Its id is `parked.SUBMISSION.N`.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from backends.dialects.base import Dialect, Ending, Entry, Phase, Submission

_ID = re.compile(r"parked\.(g[0-9a-f]{12})\.([0-9]+)")
_FILE = re.compile(
    r"^parked-file \./(g[0-9a-f]{12})/parked\.([0-9]{1,9})"
    r"(?:,(by|ended)=([^,\n]*)(?:,memory=([0-9]{1,9}))?.*)?\n",
    re.M,
)
_CANCEL = """for file; do shift; case $file in
*,running) mv "$file" "${file%,*},stopping" ;;
*,stopping) ;; *) set -- "$@" "$file" ;; esac; done; rm -f "$@" """
_ENDINGS = {"time": Ending.TIME_LIMIT, "memory": Ending.MEMORY_LIMIT}


class WithParked:
    """A Dialect that adds parked jobs to another, and otherwise behaves as that one does."""

    def __init__(self, batch: Dialect, folder: str) -> None:
        """`folder` is a shell word for the queue's folder."""
        self._batch = batch
        self._submissions = f"{folder}/submissions"
        self.task_id = f"${{GRID_PARKED_ID:-{batch.task_id}}}"
        self.task_number = f"${{GRID_PARKED_NUMBER:-{batch.task_number}}}"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def submit(self, submission: Submission) -> str:
        if not submission.request.parked:
            return self._batch.submit(submission)
        request = shlex.quote(json.dumps(asdict(submission.request)))
        return (
            f"n=0; while [ $((n += 1)) -le {submission.count} ]; do true >parked.$n || exit; done; "
            f"printf %s {request} >request.new && mv request.new request.json && "
            f"echo parked as {submission.name}"
        )

    def parse_submit(self, output: str, count: int) -> list[str] | None:
        if parked := re.fullmatch(r"parked as (g[0-9a-f]{12})\n", output):
            return [f"parked.{parked[1]}.{number}" for number in range(1, count + 1)]
        return self._batch.parse_submit(output, count)

    def query(self, ids: Collection[str]) -> str:
        real = [id for id in ids if not _ID.fullmatch(id)]
        if len(real) == len(ids):
            return self._batch.query(ids)
        # The files come first: a glide-in that had taken one by then, and is not listed afterwards, is dead.
        listing = f"(cd {self._submissions} && find . -name 'parked.*' 2>/dev/null | sed 's/^/parked-file /')"
        return f"{listing} && {{ {self._batch.query(real)}\n}}"

    def parse_query(self, output: str) -> list[Entry]:
        entries = self._batch.parse_query(_FILE.sub("", output))
        alive = {
            entry.id.partition(";")[0]
            for entry in entries
            if entry.phase is Phase.RUNNING and entry.submission
        }
        for name, number, state, value, memory in _FILE.findall(output):
            id = f"parked.{name}.{number}"
            if not state:
                entries.append(Entry(id, name, Phase.PENDING, "parked"))
            elif state == "by" and value in alive:
                entries.append(Entry(id, name, Phase.RUNNING, "in a glide-in"))
            else:
                ending = _ENDINGS.get(value, Ending.EVICTED) if state == "ended" else Ending.EVICTED
                said = "its glide-in stopped it"
                entries.append(Entry(id, name, Phase.ENDED, said, ending=ending, memory_mb=int(memory or 0)))
        return entries

    def cancel(self, ids: Sequence[str]) -> str:
        parked = [found for id in ids if (found := _ID.fullmatch(id))]
        real = [id for id in ids if not _ID.fullmatch(id)]
        files = " ".join(f"{found[1]}/parked.{found[2]} {found[1]}/parked.{found[2]},*" for found in parked)
        commands = [f"(cd {self._submissions} && set -- {files} && {_CANCEL})"] * bool(parked)
        return "\n".join([*commands, self._batch.cancel(real)] if real else commands)

    def claimant(self, task_id: str, submitted: str) -> str:
        return task_id if _ID.fullmatch(task_id) else self._batch.claimant(task_id, submitted)
