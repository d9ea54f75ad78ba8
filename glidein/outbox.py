"""News and results on their way to the manager. Each is kept until the manager has recorded it.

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
from typing import Any

from glidein import files, wire
from glidein.machine import Outputs
from glidein.sandboxes import Janitor
from glidein.sender import Sender
from glidein.starter import Attempt
from glidein.wire import Message

log = logging.getLogger(__name__)

SAVE_AFTER = 2.0
_GATHER_SECONDS = 0.08
"""News and results wait this long for company, so that short jobs share their messages and commits.

An ending does not wait when the startd has no more work in hand.
"""


@dataclass
class _Letter:
    attempt: Attempt
    outputs: Outputs
    last: Message
    """The news or `saved` message that follows the files."""
    written: float
    saved: bool = False

    def frames(self) -> Iterator[bytes]:
        return wire.frames(self._messages())

    def _messages(self) -> Iterator[tuple[Message, bytes]]:
        name = os.urandom(8).hex()
        try:
            for path, member, follow in self.outputs:
                for part in files.messages(name, path, member, follow):
                    self.written = time.time()
                    yield part
        except OSError as error:
            yield {**self.last, "set": name, "unreadable": f"{error.filename}: {error.strerror}"}, b""
        else:
            yield {**self.last, "set": name}, b""


class Outbox:
    def __init__(self, worker: str, folder: str | None) -> None:
        self.sender: Sender | None = None
        self.has_work: Callable[[], bool] = lambda: False
        self.attempts: dict[str, Attempt] = {}
        """All that the manager has sent and not told us to forget."""
        self._worker = worker
        self._folder = folder
        self._host = socket.gethostname().partition(".")[0]
        self._letters: dict[str, _Letter] = {}
        self._unsent: dict[str, Message] = {}
        self._unposted: list[Iterator[bytes]] = []
        self._under_way: set[str] = set()
        """The attempts whose checkpoints are crossing the present link."""
        self._saving = asyncio.Lock()
        self._janitor = Janitor()

    @property
    def safe(self) -> bool:
        """Whether nothing would be lost if the startd ended now."""
        return all(letter.saved or name.endswith("+") for name, letter in self._letters.items())

    def state(self) -> list[Message]:
        """For `hello`. Those that have ended count as running until their letters arrive."""
        return [
            self.news(attempt, "running" if attempt.program_started else "queued")
            for attempt in self.attempts.values()
        ]

    def connected(self, sender: Sender) -> None:
        self.sender = sender
        self._unsent.clear()
        self._unposted.clear()
        self._under_way.clear()
        for attempt in self.attempts.values():
            if attempt.program_started and attempt.tag not in self._letters:
                self.started(attempt)
        for letter in self._letters.values():
            self._post(letter)

    def expect(self, attempt: Attempt) -> None:
        self.attempts[attempt.tag] = attempt
        self._janitor.do(attempt.anticipate)

    def news(self, attempt: Attempt, state: str, **more: Any) -> Message:
        news = {"tag": attempt.tag, "state": state, **more}
        if attempt.warning:
            news["warning"] = attempt.warning
        if attempt.program_started:
            news.update(runs=1, host=self._host, started=int(attempt.started))
        return news

    def started(self, attempt: Attempt) -> None:
        self._tell(self.news(attempt, "running"))

    def saved(self, attempt: Attempt, outputs: Outputs) -> None:
        name = f"{attempt.tag}+"
        self._write(name, attempt, outputs, {"op": "saved", "tag": attempt.tag, "at": time.time()})
        if outputs and name in self._letters:
            # Its copy of the files must last while it is being sent or saved, even if there is a newer one.
            path, inside, _ = outputs[0]
            weakref.finalize(self._letters[name], files.remove, path[: -len(inside)])

    def finished(self, attempt: Attempt, result: dict[str, Any]) -> None:
        last: Message = {"op": "news", "news": [self.news(attempt, "finished", result=result)]}
        try:
            outputs = attempt.outputs(attempt.launch["outputs"])
        except OSError as error:
            outputs, last["unreadable"] = [], f"{error.filename}: {error.strerror}"
        self._write(attempt.tag, attempt, outputs, {**last, "left": attempt.left} if attempt.left else last)

    def gone(self, attempt: Attempt, cause: str, detail: str) -> None:
        news = self.news(attempt, "gone", cause=cause, detail=detail)
        streams = []
        with contextlib.suppress(OSError):  # they help the user to see why
            streams = attempt.outputs([]) if cause.endswith("-limit") else []
        self._write(attempt.tag, attempt, streams, {"op": "news", "news": [news]})

    def forget(self, tags: Iterable[str]) -> None:
        """For an attempt that still runs, this takes effect when it ends."""
        for tag in tags:
            if (attempt := self.attempts.pop(tag, None)) and tag in self._letters:
                self._janitor.do(attempt.clean)
            for name in (tag, f"{tag}+"):
                # A checkpoint that is not saved may have replaced one that is.
                if (letter := self._letters.pop(name, None)) and (letter.saved or name != tag):
                    self._unsave(name)

    async def save(self, older_than: float = SAVE_AFTER) -> None:
        async with self._saving:
            due = [item for item in self._letters.items() if item[1].written <= time.time() - older_than]
            for name, letter in due:
                # While one is written, the manager may record it, or any of the rest.
                if not letter.saved and self._letters.get(name) is letter:
                    letter.saved = await self._save(name, letter.frames())
                    if name not in self._letters:
                        self._unsave(name)

    async def say_goodbye(self) -> None:
        """Called when no attempt runs any more."""
        goodbye = [{"op": "bye", "known": list(self.attempts)}]
        if self.sender:
            self._flush()
        await self.save(older_than=0)
        if self.safe:
            await self._save("~", iter([wire.pack(goodbye)]))
        if self.sender:  # the manager takes an attempt whose result has not come by then as evicted
            self.sender.conclude(wire.pack(goodbye))

    async def _save(self, name: str, frames: Iterator[bytes]) -> bool:
        if self._folder is None:
            return False
        try:
            await asyncio.get_running_loop().run_in_executor(
                None, _store, self._folder, f"{self._worker}.{name}", frames
            )
        except OSError as error:
            log.warning("cannot save a result in %s: %s", self._folder, error.strerror)
            return False
        return True

    def _unsave(self, name: str) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._folder}/{self._worker}.{name}")

    def _write(self, name: str, attempt: Attempt, outputs: Outputs, last: Message) -> None:
        if attempt.tag not in self.attempts:
            if name == attempt.tag:
                self._janitor.do(attempt.clean)
            return
        letter = self._letters[name] = _Letter(attempt, outputs, last, time.time())
        self._post(letter)

    def _post(self, letter: _Letter) -> None:
        tag = letter.attempt.tag
        if self.sender is None:
            return
        if letter.last["op"] == "saved":
            if tag not in self._under_way:
                self._under_way.add(tag)
                self.sender.stream(self._checkpoints(tag))
            return
        if letter.outputs or letter.last.keys() & {"unreadable", "left"} or f"{tag}+" in self._letters:
            self._gather()
            self._unsent.pop(tag, None)
            # The checkpoint goes again, first, because streams may overtake each other.
            saved = self._letters.get(f"{tag}+") if letter.last["news"][0]["state"] == "gone" else None
            self._unposted.append(itertools.chain(saved.frames() if saved else (), letter.frames()))
        else:
            self._tell(letter.last["news"][0])
        if not self.has_work():
            self._flush()

    def _checkpoints(self, tag: str) -> Iterator[bytes]:
        """One after another, skipping those that a slow link had no time for."""
        sent = None
        while (letter := self._letters.get(f"{tag}+")) and letter is not sent:
            sent = letter
            yield from letter.frames()
        self._under_way.discard(tag)

    def _tell(self, news: Message) -> None:
        self._gather()
        self._unsent[news["tag"]] = news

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


def _store(folder: str, name: str, frames: Iterator[bytes]) -> None:
    draft = f"{folder}/.{name}"
    with open(draft, "wb") as file:
        file.writelines(frames)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, f"{folder}/{name}")
