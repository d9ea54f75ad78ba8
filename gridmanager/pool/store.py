"""One startd's store, as the manager runs it. An entry crosses the link once, and stays within a budget."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from gahp.inputs import InputSet, StoreEntry
from gahp.messages import StoreBudget
from glidein import wire
from glidein.messages import EntryPart, InputSent, Message
from glidein.packs import Recipe, entries_of
from glidein.sender import Sender


class StartdStore:
    def __init__(
        self, sender: Sender, held: Mapping[str, int], budget: StoreBudget, clock: Callable[[], float]
    ) -> None:
        self._sender = sender
        self._budget = budget
        self._clock = clock
        self._sizes: dict[str, int] = {}
        self._packs: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The keys of each family, the latest last."""
        self._recipes: dict[tuple[tuple[str, str], ...], list[Recipe]] = {}
        """By the inputs of a job. They hold until an entry is lost."""
        self._uses: Counter[str] = Counter()
        self._of: dict[str, list[str]] = {}
        self._sending: set[str] = set()
        self._unused: dict[str, float] = {}
        """Since when, the oldest first."""
        self._size = 0
        self._inherited = set(held)
        """Attempts from before this link may need these, so they stay until those have ended."""
        for key, size in held.items():
            self._add(key, size)

    def provide(self, tag: str, input_sets: Sequence[InputSet]) -> list[Recipe]:
        """Put on their way the entries that the startd lacks."""
        if not input_sets:
            return []
        if (job := tuple((each.family, each.id) for each in input_sets)) not in self._recipes:
            if len(self._recipes) >= 100:
                self._recipes.clear()
            self._recipes[job] = [self._plan(each, input_sets[:n]) for n, each in enumerate(input_sets)]
        self._of[tag] = [key for recipe in self._recipes[job] for key in entries_of(recipe)]
        for key in self._of[tag]:
            self._uses[key] += 1
            self._unused.pop(key, None)
        return self._recipes[job]

    def release(self, tag: str) -> None:
        for key in self._of.pop(tag, ()):
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key]
                if key in self._sizes and key not in self._inherited:
                    self._unused[key] = self._clock()
        self.trim()

    def adopt(self, key: str, size: int) -> None:
        """The startd has kept an output as an entry."""
        if key not in self._sizes:
            self._add(key, size)
            self._unused[key] = self._clock()

    def release_inherited(self) -> None:
        idle = (key for key in self._inherited if key in self._sizes and not self._uses[key])
        self._unused.update(dict.fromkeys(idle, self._clock()))
        self._inherited.clear()

    def drop(self, key: str) -> None:
        """Also answers a startd that has lost it, which then gives back the jobs that crossed its word."""
        self._sender.send({"op": "drop", "set": key})
        self._size -= self._sizes.pop(key, 0)
        self._unused.pop(key, None)
        self._recipes.clear()
        if (family := key.partition("_")[0]) in self._packs:
            self._packs[family].pop(key, None)
            if not self._packs[family]:
                del self._packs[family]

    def trim(self) -> None:
        """Drop unused entries that are too old, and the oldest of the rest until all is within the budget."""
        while self._unused:
            (key, since), budget = next(iter(self._unused.items())), self._budget
            fits = self._size <= budget["size"] and len(self._sizes) <= budget["files"]
            if key in self._sending or (fits and self._clock() < since + budget["keep"]):
                return
            self.drop(key)

    def _plan(self, input_set: InputSet, earlier: Sequence[InputSet]) -> Recipe:
        recipe, entries = input_set.plan(reversed(self._packs.get(input_set.family, {})), earlier)
        for entry in (entry for entry in entries if entry.key not in self._sizes):
            self._add(entry.key, entry.size)
            self._sending.add(entry.key)
            self._sender.stream(self._frames(entry))
        return recipe

    def _add(self, key: str, size: int) -> None:
        self._sizes[key] = size
        self._size += size
        if key.count("_") == 2:
            self._packs[key.partition("_")[0]][key] = None

    def _frames(self, entry: StoreEntry) -> Iterator[bytes]:
        yield from wire.frames(_messages(entry))
        self._sending.discard(entry.key)


def _messages(entry: StoreEntry) -> Iterator[tuple[Message, bytes]]:
    whole: InputSent = {"op": "whole", "set": entry.key}
    try:
        for chunk in entry.chunks():
            for start in range(0, len(chunk), wire.PIECE):
                yield EntryPart(op="entry", set=entry.key), chunk[start : start + wire.PIECE]
    except OSError as error:
        whole["unreadable"] = f"cannot read {error.filename}: {error.strerror}"
    yield whole, b""
