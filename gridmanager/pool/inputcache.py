"""The inputs that one startd holds. Each crosses its link once, and is dropped when it is long unused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gahp.inputs import InputSet
from glidein import wire
from glidein.messages import FilePart, InputSent, Message
from glidein.sender import Sender

MOST_UNUSED = 32


class InputCache:
    def __init__(self, sender: Sender, held: Mapping[str, int], room: int) -> None:
        """`room` is the bytes that unused inputs may take."""
        self._sender = sender
        self._room = room
        self._sizes = dict(held)
        self._uses: Counter[str] = Counter()
        self._of: dict[str, list[str]] = {}
        self._sending: set[str] = set()
        self._unused: dict[str, None] = {}
        self._inherited = set(held)
        """Attempts from before this link may need these, so they stay until those have ended."""

    def provide(self, tag: str, input_sets: Iterable[InputSet]) -> None:
        for input_set in input_sets:
            if input_set.key not in self._sizes:
                self._sizes[input_set.key] = input_set.size
                self._sending.add(input_set.key)
                self._sender.stream(self._frames(input_set))
            self._of.setdefault(tag, []).append(input_set.key)
            self._uses[input_set.key] += 1
            self._unused.pop(input_set.key, None)

    def release(self, tag: str) -> None:
        for key in self._of.pop(tag, ()):
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key]
                if key in self._sizes and key not in self._inherited:
                    self._unused[key] = None
        self._trim()

    def release_inherited(self) -> None:
        self._unused.update(
            (key, None) for key in self._inherited if key in self._sizes and not self._uses[key]
        )
        self._inherited.clear()

    def lacks(self, key: str) -> None:
        self._sizes.pop(key, None)
        self._unused.pop(key, None)

    def _frames(self, input_set: InputSet) -> Iterator[bytes]:
        yield from wire.frames(_messages(input_set))
        self._sending.discard(input_set.key)

    def _trim(self) -> None:
        while len(self._unused) > MOST_UNUSED or sum(self._sizes[key] for key in self._unused) > self._room:
            if (key := next(iter(self._unused))) in self._sending:
                return
            self.lacks(key)
            self._sender.send({"op": "drop", "set": key})


def _messages(input_set: InputSet) -> Iterator[tuple[Message, bytes]]:
    whole: InputSent = {"op": "whole", "set": input_set.key}
    try:
        for member in input_set.members:
            head: FilePart = {"op": "file", "set": input_set.key, "name": member.name, "mode": member.mode}
            if member.size is None:
                yield {**head, "folder": True}, b""
            for start in range(0, 0 if member.size is None else member.size or 1, wire.PIECE):
                yield {**head, "start": start}, member.read(start, wire.PIECE)
    except OSError as error:
        whole["unreadable"] = f"cannot read {error.filename}: {error.strerror}"
    yield whole, b""
