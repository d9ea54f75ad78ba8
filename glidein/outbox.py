"""Status updates and results on their way to the manager. Each is kept until the manager has recorded it.

What stays unrecorded for a moment is also saved in the site's folder, as the frames that the link would
have carried. The manager reads those if the glide-in ends before it is heard from again.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from glidein import chirp, files, wire
from glidein.durable import write_whole
from glidein.messages import Bye, CheckpointSaved, KeptOutputs, Message, Updates
from glidein.outputs import MOST_NAMES, Outputs, excess, hashes, is_worth_hashing, keep, messages
from glidein.sandboxthread import SandboxThread
from glidein.sender import Sender
from glidein.starter import Starter
from glidein.status import Cause, StatusUpdate

log = logging.getLogger(__name__)

SAVE_AFTER = 2.0
_GATHER_SECONDS = 0.08
"""Updates and results wait this long for others, so that short jobs share their messages and commits.

An ending does not wait when the startd has no more work in hand.
"""


@dataclass
class _Pending:
    starter: Starter
    outputs: Outputs
    last: Updates | CheckpointSaved
    """The message that follows the files."""
    written: float
    hashes: dict[str, str]
    saved: bool = False

    def frames(self, sent: set[str] | None = None) -> Iterator[bytes]:
        """With the hashes that were `sent` over the link, files that repeat those are only named.

        That is tried once: a manager that has lost one ends the link, and gets everything over the next.
        """
        hashes, self.hashes = ({}, self.hashes) if sent is None else (self.hashes, {})
        return wire.frames(self._messages(hashes, sent))

    def _messages(self, hashes: dict[str, str], sent: set[str] | None) -> Iterator[tuple[Message, bytes]]:
        last = self.last.copy()
        name = last["set"] = os.urandom(8).hex()
        left = list(last.get("left", ()))
        for found in self.outputs:
            try:
                for part in messages(name, found, hashes.get(found.name), sent):
                    self.written = time.time()
                    yield part
            except OSError as error:
                yield {"op": "file", "set": name, "name": found.name, "mode": 0, "withdrawn": True}, b""
                left.append(found.name.removeprefix("work/"))
                last["left"] = left[:MOST_NAMES]
                if last["op"] == "saved":  # a checkpoint is whole, or of no use
                    last["unreadable"] = f"{error.filename}: {error.strerror}"
        yield last, b""


class Outbox:
    def __init__(
        self, worker: str, folder: str | None, kept: str | None = None, at_site: bool = False
    ) -> None:
        """`folder` is for unrecorded results, and `kept` for outputs that pass their budget."""
        self.sender: Sender | None = None
        self.has_work: Callable[[], bool] = lambda: False
        self.attempts: dict[str, Starter] = {}
        """All that the manager has sent and not told us to forget."""
        self._worker = worker
        self._folder = folder
        self._kept = kept
        self._at_site = at_site
        self._sent: set[str] = set()
        """The hashes of the outputs that have crossed the present link."""
        self._preparing: set[asyncio.Future[None]] = set()
        self._host = socket.gethostname().partition(".")[0]
        self._pending: dict[str, _Pending] = {}
        self._unsent: dict[str, StatusUpdate] = {}
        self._unposted: list[Iterator[bytes]] = []
        self._under_way: set[str] = set()
        """The attempts whose checkpoints are crossing the present link."""
        self._saving = asyncio.Lock()
        self._sandboxes = SandboxThread()

    @property
    def safe(self) -> bool:
        """Whether nothing would be lost if the startd ended now."""
        saved = (pending.saved or name.endswith("+") for name, pending in self._pending.items())
        return not self._preparing and all(saved)

    def state(self) -> list[StatusUpdate]:
        """For a new link. Attempts that have ended count as running until their results arrive."""
        return [
            self.update(starter, "running" if starter.started else "queued")
            for starter in self.attempts.values()
        ]

    def connected(self, sender: Sender) -> None:
        self.sender = sender
        self._unsent.clear()
        self._unposted.clear()
        self._under_way.clear()
        self._sent = set()
        for starter in self.attempts.values():
            if starter.started and starter.tag not in self._pending:
                self.started(starter)
        for pending in self._pending.values():
            self._post(pending)

    def expect(self, starter: Starter) -> None:
        self.attempts[starter.tag] = starter
        self._sandboxes.do(starter.make_early)

    def update(
        self, starter: Starter, state: Literal["queued", "running", "finished", "gone"]
    ) -> StatusUpdate:
        update = StatusUpdate(tag=starter.tag, state=state)
        if warning := starter.warning:
            update["warning"] = warning
        if "chirp" in starter.launch and state in ("finished", "gone"):
            update["outbox"] = starter.sandbox.read(chirp.OUTBOX, 0).decode(errors="replace")
        if starter.started:
            update.update({"runs": 1, "host": self._host, "started": int(starter.started)})
            if state == "gone":
                update["ended"] = int(time.time())
        return update

    def started(self, starter: Starter) -> None:
        self._tell(self.update(starter, "running"))

    def saved(self, starter: Starter, outputs: Outputs) -> None:
        name = f"{starter.tag}+"
        self._write(name, starter, outputs, {"op": "saved", "tag": starter.tag, "at": time.time()})
        if outputs and name in self._pending:
            # Its copy of the files must last while it is being sent or saved, even if there is a newer one.
            path, inside, _ = outputs[0]
            weakref.finalize(self._pending[name], files.remove, path[: -len(inside)])

    def finished(self, starter: Starter) -> None:
        last = Updates(op="news", news=[self.update(starter, "finished") | {"result": starter.result}])
        self._hand_in(starter, last, starter.launch["outputs"], may_keep=True)

    def gone(self, starter: Starter, cause: Cause, detail: str) -> None:
        """A job that was cut short returns its streams, and its files unless it is removed."""
        end = self.update(starter, "gone") | {"cause": cause, "detail": detail}
        last = Updates(op="news", news=[end | {"memory_mb": int(starter.usage["memory_mb"])}])
        not_saved = cause == Cause.CANNOT_RUN and starter.checkpoint
        asked = cause == Cause.REVOKED or starter.fate != "evict"
        if not (starter.started and (asked or not_saved or cause.endswith("-limit"))):
            return self._write(starter.tag, starter, [], last)
        may_resume = cause == Cause.TIME_LIMIT and f"{starter.tag}+" in self._pending
        unwanted = starter.fate == "remove"
        # If it does resume, the manager takes no note of its files, so none may stay at the site.
        return self._hand_in(starter, last, [] if unwanted else starter.launch["outputs"], not may_resume)

    def _hand_in(self, starter: Starter, last: Updates, declared: list[str] | None, may_keep: bool) -> None:
        outputs, left = starter.sandbox.gather(declared)
        if left:
            last["left"] = left[:MOST_NAMES]
        if starter.stored:
            last["stored"] = starter.stored
        budget = starter.launch.get("budget") if self._kept and may_keep else None
        if outputs and declared is None:
            over = excess(outputs, budget) if budget else None
            if over or (self._at_site and is_worth_hashing(outputs)):
                self._preparing.add(
                    task := asyncio.ensure_future(self._prepare(starter, outputs, last, over))
                )
                return task.add_done_callback(self._preparing.remove)
        return self._write(starter.tag, starter, outputs, last)

    def forget(self, tags: Iterable[str]) -> None:
        """For an attempt that still runs, this takes effect when it ends."""
        for tag in tags:
            if (starter := self.attempts.pop(tag, None)) and tag in self._pending:
                self._sandboxes.do(starter.clean)
            for name in (tag, f"{tag}+"):
                # A checkpoint that is not saved may have replaced one that is.
                if (pending := self._pending.pop(name, None)) and (pending.saved or name != tag):
                    self._unsave(name)

    async def save(self, older_than: float = SAVE_AFTER) -> None:
        async with self._saving:
            due = [item for item in self._pending.items() if item[1].written <= time.time() - older_than]
            for name, pending in due:
                # While one is written, the manager may record it, or any of the rest.
                if not pending.saved and self._pending.get(name) is pending:
                    pending.saved = await self._save(name, pending.frames())
                    if name not in self._pending:
                        self._unsave(name)

    async def say_goodbye(self) -> None:
        """Called when no attempt runs any more."""
        await asyncio.gather(*self._preparing)
        goodbye = [Bye(op="bye", known=list(self.attempts))]
        if self.sender:
            self._flush()
        await self.save(older_than=0)
        if self.safe:
            await self._save("~", iter([wire.pack(goodbye)]))
        if self.sender:  # the manager takes an attempt whose result has not come by then as evicted
            self.sender.conclude(wire.pack(goodbye))

    async def _prepare(
        self, starter: Starter, outputs: Outputs, last: Updates, over: tuple[Outputs, KeptOutputs] | None
    ) -> None:
        """The node's disk goes with the glide-in, so what is kept goes to the site's folder first."""
        folder = f"{self._kept}/{starter.tag}"
        try:
            if over:
                await asyncio.to_thread(keep, over[0], folder)
                staying = {found.name for found in over[0]}
                outputs, last["kept"] = [found for found in outputs if found.name not in staying], over[1]
        except OSError as error:
            log.warning("cannot keep outputs in %s, so they go home: %s", self._kept, error.strerror)
        known = (
            await asyncio.to_thread(hashes, outputs) if self._at_site and is_worth_hashing(outputs) else {}
        )
        if starter.tag not in self.attempts:  # it was removed meanwhile
            await asyncio.to_thread(files.remove, folder)
        self._write(starter.tag, starter, outputs, last, known)

    async def _save(self, name: str, frames: Iterator[bytes]) -> bool:
        if self._folder is None:
            return False
        try:
            await asyncio.to_thread(write_whole, Path(self._folder, f"{self._worker}.{name}"), frames)
        except OSError as error:
            log.warning("cannot save a result in %s: %s", self._folder, error.strerror)
            return False
        return True

    def _unsave(self, name: str) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._folder}/{self._worker}.{name}")

    def _write(
        self,
        name: str,
        starter: Starter,
        outputs: Outputs,
        last: Updates | CheckpointSaved,
        hashes: dict[str, str] | None = None,
    ) -> None:
        if starter.tag not in self.attempts:
            if name == starter.tag:
                self._sandboxes.do(starter.clean)
            return
        pending = self._pending[name] = _Pending(starter, outputs, last, time.time(), hashes or {})
        self._post(pending)

    def _post(self, pending: _Pending) -> None:
        tag, last = pending.starter.tag, pending.last
        if self.sender is None:
            return
        if last["op"] == "saved":
            if tag not in self._under_way:
                self._under_way.add(tag)
                self.sender.stream(self._checkpoints(tag))
            return
        if pending.outputs or last.keys() & {"kept", "left"} or f"{tag}+" in self._pending:
            self._gather()
            self._unsent.pop(tag, None)
            # The checkpoint goes again, first, because streams may overtake each other.
            saved = self._pending.get(f"{tag}+") if last["news"][0]["state"] == "gone" else None
            self._unposted.append(
                itertools.chain(saved.frames() if saved else (), pending.frames(self._sent))
            )
        else:
            self._tell(last["news"][0])
        if not self.has_work():
            self._flush()

    def _checkpoints(self, tag: str) -> Iterator[bytes]:
        """One after another, skipping those that a slow link had no time for."""
        sent = None
        while (pending := self._pending.get(f"{tag}+")) and pending is not sent:
            sent = pending
            yield from pending.frames()
        self._under_way.discard(tag)

    def _tell(self, update: StatusUpdate) -> None:
        self._gather()
        self._unsent[update["tag"]] = update

    def _gather(self) -> None:
        if not self._unsent and not self._unposted:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._flush)

    def _flush(self) -> None:
        if self.sender:
            if self._unsent:
                self.sender.send({"op": "news", "news": list(self._unsent.values())})
            for frames in self._unposted:
                self.sender.stream(frames)
        self._unsent.clear()
        self._unposted.clear()
