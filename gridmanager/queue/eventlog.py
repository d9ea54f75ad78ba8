"""Writes the event table to the jobs' event logs (`log =`), in HTCondor's format."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gridmanager.errors import plain
from gridmanager.queue.queue import Queue

log = logging.getLogger(__name__)

CURSOR = "userlog"
"""The setting that has the last event that was written."""
_ROUND = "userlog round"
_END = b"\n...\n"
_MOST_EVENTS = 2000
_NO_USAGE = "Usr 0 00:00:00, Sys 0 00:00:00"


class UserLogs:
    """Each round of writing is committed before it starts, with the size of each of its logs. So if the
    manager dies or a disk fills, whatever lies beyond those sizes shows which events were written."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._cursor: int = queue.recall(CURSOR, 0)
        self._round: dict[str, Any] | None = queue.recall(_ROUND)
        self._wake = asyncio.Event()
        self._resting = asyncio.Event()
        queue.listeners.append(lambda changes: self._notice())

    async def caught_up(self) -> None:
        """Returns when the logs hold all committed events, or cannot be written for now."""
        self._notice()
        await self._resting.wait()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            try:
                stuck = not await self._write_all()
            finally:
                if not self._wake.is_set():
                    self._resting.set()
            if stuck:
                self._resting.set()
                await asyncio.sleep(2)
            else:
                await self._wake.wait()

    def _notice(self) -> None:
        self._resting.clear()
        self._wake.set()

    async def _write_all(self) -> bool:
        queue = self._queue
        while rows := queue.store.logged_events_after(self._cursor, _MOST_EVENTS):
            by_file = defaultdict(list)
            for row in rows:
                if self._round is None or row.id <= self._round["last"]:
                    by_file[json.loads(row.log)].append(row)
            if self._round is None:
                self._round = {"last": rows[-1].id, "sizes": await asyncio.to_thread(_sizes, by_file)}
                queue.remember(_ROUND, self._round)
            queue.commit()
            for path, theirs in by_file.items():
                if not await asyncio.to_thread(_append, path, theirs, self._round["sizes"][path]):
                    return False
            self._cursor, self._round = self._round["last"], None
            queue.remember(CURSOR, self._cursor)
            queue.remember(_ROUND, None)
        return True


def _sizes(paths: Iterable[str]) -> dict[str, int]:
    sizes = dict.fromkeys(paths, 0)
    for path in sizes:
        with contextlib.suppress(OSError, ValueError):
            sizes[path] = os.path.getsize(path)
    return sizes


def _append(path: str, rows: Sequence[Any], start: int) -> bool:
    """False if it is worth trying again. A log that is gone for good must not hold up the others."""
    try:
        with open(path, "a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            written: Counter[bytes] = Counter()
            if size > start:
                file.seek(start)
                written.update(event + _END for event in file.readall().split(_END))
            texts = (text.encode(errors="replace") for row in rows for text in render(row))
            for chunk in _chunks(_unwritten(texts, written)):
                if (length := file.write(chunk)) != len(chunk):
                    file.truncate(file.tell() - length)  # half an event would make the rest unreadable
                    return False
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return False
        log.warning("cannot write the event log %s: %s", path, error)
    return True


def _unwritten(texts: Iterable[bytes], written: Counter[bytes]) -> Iterator[bytes]:
    """Events can be alike to the letter, so they are counted."""
    for text in texts:
        if written[text]:
            written[text] -= 1
        else:
            yield text


def _chunks(texts: Iterator[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for text in texts:
        chunk += text
        if len(chunk) > 1 << 20:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)


def render(row: Any) -> Iterator[str]:
    data = json.loads(row.data)
    if (described := _describe(row.kind, data)) is None:
        return
    code, lines = described
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row.time))
    body = "\n".join(lines)
    for proc in range(row.proc, row.proc + data.get("count", 1)):
        yield f"{code:03d} ({row.cluster:03d}.{proc:03d}.000) {stamp} {body}\n...\n"


def _describe(kind: str, data: Mapping[str, Any]) -> tuple[int, list[str]] | None:
    def line(name: str) -> str:
        """A line break would end the field."""
        return plain(" ".join(str(data.get(name, "")).replace("\0", " ").split()))

    run = [f"\t\t{_usage(data)}  -  Run Remote Usage", f"\t\t{_NO_USAGE}  -  Run Local Usage"]
    moved = ["\t0  -  Run Bytes Sent By Job", "\t0  -  Run Bytes Received By Job"]
    match kind:
        case "submitted":
            return 0, ["Job submitted from host: <127.0.0.1:0>"]
        case "queued":
            fields = [f"    GridResource: {line('site')}", f"    GridJobId: {line('batch_id')}"]
            return 27, ["Job submitted to grid resource", *fields]
        case "started":
            return 1, [f"Job executing on host: {line('host') or line('site')}"]
        case "evicted":
            return 4, ["Job was evicted.", "\t(0) CPU times", *run, *moved, f"\tReason: {line('reason')}"]
        case "exited" if data["again"]:
            return 4, [
                "Job was evicted.",
                "\t(0) Job terminated and was requeued",
                *run,
                *moved,
                *_ending(data),
            ]
        case "exited":
            total = [text.replace("Run ", "Total ") for text in (*run, *moved)]
            return 5, ["Job terminated.", *_ending(data), *run, *total[:2], *moved, *total[2:]]
        case "noted":
            return 8, [line("text")]
        case "removed":
            return 9, ["Job was aborted.", f"\t{line('reason')}"]
        case "held":
            return 12, [
                "Job was held.",
                f"\t{line('reason')}",
                f"\tCode {data['code']} Subcode {data['subcode']}",
            ]
        case "released" | "retried":
            return 13, ["Job was released.", f"\t{line('reason')}"]
    return None


def _ending(data: Mapping[str, Any]) -> list[str]:
    if "signal" in data:
        return [f"\t(0) Abnormal termination (signal {data['signal']})", "\t(0) No core file"]
    return [f"\t(1) Normal termination (return value {data['exit_code']})"]


def _usage(data: Mapping[str, Any]) -> str:
    def clock(seconds: float) -> str:
        return f"{int(seconds // 86400)} {time.strftime('%H:%M:%S', time.gmtime(seconds % 86400))}"

    return f"Usr {clock(data.get('user_cpu', 0))}, Sys {clock(data.get('system_cpu', 0))}"
