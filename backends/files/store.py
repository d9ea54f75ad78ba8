"""The site's store. An entry crosses the network once, and again only if the site has lost or damaged it.

An entry is the file store/KEY-SIZE-CRC, where CRC is what `cksum` prints. Its time is that of its last use.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from backends.errors import NotSubmitted
from backends.files.download import download
from backends.files.folder import Folder
from backends.files.upload import Progress, Upload, unreadable
from gahp.inputs import InputSet, StoreEntry, removes_from
from gahp.messages import NO_BUDGET, Code, StoreBudget
from gahp.server import Failure
from gahp.store import Store
from glidein import packs
from glidein.packs import Recipe
from glidein.plan import Input, Launch, bare_launch
from glidein.status import Cause

_NAME = r"([0-9a-f]{12}_[0-9a-f]+_[0-9a-f]*|[0-9a-fx]+)-([0-9]{1,18})-[0-9]+"
_HELD = re.compile(rf"^ *([0-9]+) ({_NAME})$", re.M)
_ENTRY = re.compile(rf"^(old|entry) ({_NAME})$", re.M)
_TOTALS = re.compile(r"^holds ([0-9]{1,18}) ([0-9]{1,9})$", re.M)
_OTHER = re.compile(r"(cache|tmp)/[0-9a-f]{24}|submissions/g[0-9a-f]{12}|backlog")
_ANY = (1 << 63, 1 << 63)

_Sent = dict[str, str | NotSubmitted]
"""The name of each entry, or why it is not there, by its key."""


class Fencer(Protocol):
    """The site's tracker. Behind its fence, no submission or removal whose reply was lost can still land."""

    async def fence(self) -> None: ...

    def unfence(self) -> None: ...


class SiteStore:
    def __init__(
        self, folder: Folder, progress: Progress, home: Store | None, fencer: Callable[[], Fencer]
    ) -> None:
        self.holds: tuple[int, int] | None = None
        """Its bytes and entries, when last seen."""
        self._folder = folder
        self._progress = progress
        self._home = home
        self._fencer = fencer
        self._recipes: dict[str, list[Recipe]] = {}
        """By tag, from staging until the job file that names their entries is at the site."""
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)
        self._sending: dict[str, asyncio.Task[_Sent]] = {}
        self._used: set[str] = set()
        """The entries whose times are yet to be renewed."""
        self._needed: dict[str, int] = {}
        """The size by key of the entries that attempts needed at the last sweep, or have been sent since."""
        self._looking = asyncio.Lock()
        """Held from a look at the entries until they have been claimed, or removed."""

    def recipes(self, tag: str) -> list[Recipe]:
        return self._recipes[tag]

    def forget(self, tag: str) -> None:
        for key in _keys(self._recipes.pop(tag, ())):
            self._wanted[key].discard(tag)
            if not self._wanted[key]:
                del self._wanted[key]

    async def stage(self, launches: Sequence[Launch]) -> dict[str, NotSubmitted]:
        self._recipes.update((launch["tag"], []) for launch in launches)  # first, so that `forget` finds them
        async with self._looking:  # a sweep that is under way would take their submission for an old one
            pass
        listed, failed = await asyncio.to_thread(_list, launches, self._home)
        if not listed:
            return failed
        try:
            async with self._looking:
                await self._fencer().fence()
                sending = dict(self._sending)
                prefixes = {p for each in set[InputSet]().union(*listed.values()) for p in each.prefixes}
                found: _Sent = dict(held := await self._held(prefixes))
                recipes, entries = await asyncio.to_thread(_plan, listed, held)
                failed |= self._past_budget(launches, recipes, entries)
                recipes = {
                    tag: own for tag, own in recipes.items() if tag in self._recipes and tag not in failed
                }
                entries = {
                    key: entries[key] for own in recipes.values() for key in _keys(own) if key in entries
                }
                self._recipes |= recipes
                for tag, key in ((tag, key) for tag, own in recipes.items() for key in _keys(own)):
                    self._wanted[key].add(tag)
                lacking = [entry for key, entry in entries.items() if key not in held]
                if new := [entry for entry in lacking if entry.key not in sending]:
                    started = dict.fromkeys(
                        (entry.key for entry in new), asyncio.create_task(self._send(new))
                    )
                    self._sending |= started
                    sending |= started
        except Failure as failure:
            return dict.fromkeys(listed, await self._make_room_after(failure)) | failed
        for task in dict.fromkeys(sending[entry.key] for entry in lacking):
            found |= await task
        names = {key: name for key, name in found.items() if isinstance(name, str)}
        for tag, own in recipes.items():
            if errors := [error for key in _keys(own) if isinstance(error := found[key], NotSubmitted)]:
                failed[tag] = errors[0]
            elif tag in self._recipes:
                self._recipes[tag] = [packs.renamed(recipe, names) for recipe in own]
                self._used.update(names[key] for key in _keys(own))
        return failed

    async def has(self, key: str) -> bool:
        return key in await self._held([key])

    async def stock(self, item: Input, urls: Mapping[str, str]) -> Recipe:
        """Store an input for nodes to read where it lies. `urls` has places to download entries from, by key.

        Raises Failure.
        """
        launch = bare_launch("", {}) | {"inputs": [item]}
        self._recipes[tag := launch["tag"]] = []  # so that no sweep removes what is arriving
        try:
            listed, failed = await asyncio.to_thread(_list, [launch], self._home)
            if listed and urls:
                sizes = {member.content: member.size or 0 for member in listed[tag][0].large.values()}
                if lacking := (sizes.keys() & urls.keys()) - (await self._held(sizes)).keys():
                    await download(self._folder, self._progress, {k: (sizes[k], urls[k]) for k in lacking})
            if error := (failed or await self.stage([launch])).get(tag):
                raise Failure(str(error), Code.UNREACHABLE if error.cause is Cause.UNSENT else Code.FAULT)
            (recipe,) = self._recipes[tag]
            self._used.difference_update(packs.entries_of(recipe))  # what is made from them must outlast them
            return recipe
        finally:
            self.forget(tag)

    def _past_budget(
        self,
        launches: Sequence[Launch],
        recipes: Mapping[str, list[Recipe]],
        entries: Mapping[str, StoreEntry],
    ) -> dict[str, NotSubmitted]:
        """Those that are to wait in the backlog, and whose inputs would take the store past its budget."""
        refused, size = {}, sum(self._needed.values())
        for launch in launches:
            keys = (key for key in _keys(recipes.get(launch["tag"], ())) if key in entries)
            more = {key: entries[key].size for key in keys if key not in self._needed}
            most_bytes, most_files = launch["terms"].get("budget", _ANY) if "terms" in launch else _ANY
            if more and (
                size + sum(more.values()) > most_bytes or len(self._needed) + len(more) > most_files
            ):
                refused[launch["tag"]] = NotSubmitted(Cause.NO_ROOM, "")
            else:
                self._needed |= more
                size += sum(more.values())
        return refused

    async def gained(self, sizes: Sequence[int], budget: StoreBudget) -> None:
        """Entries of these sizes have been made at the site. Older ones make room for them."""
        if self.holds is None:
            await self._held([])
        else:
            self.holds = self.holds[0] + sum(sizes), self.holds[1] + len(sizes)
        if self.holds and (self.holds[0] > budget["size"] or self.holds[1] > budget["files"]) and sizes:
            await self._sweep(budget)

    async def sweep(self, budget: StoreBudget) -> None:
        """Bring the store within its budget, and remove the submissions and uploads that are over."""
        if self._sending and not self._wanted:  # what was called off may yet add some entries
            await asyncio.wait(self._sending.values())
        await self._sweep(budget)

    async def _sweep(self, budget: StoreBudget) -> None:
        async with self._looking:
            # Whatever is on its way in could be listed without the attempts that need it.
            idle, wanted, used = not self._recipes and not self._sending, set(self._wanted), set(self._used)
            try:
                await self._fencer().fence()
            except Failure as failure:
                if failure.code != Code.FAULT:  # a full disk has no room for a gate, and needs the sweep
                    raise
            command = f"gm_inventory {int(budget['keep']) // 60}"
            text = (await self._folder.run(command, "\n".join(used).encode())).checked("read the store").text
            self._used -= used
            needed = {
                word for line in text.splitlines() if line.startswith("needs ") for word in line.split()
            }
            entries = {name: (key, int(size)) for _, name, key, size in _ENTRY.findall(text)}
            self._needed = {
                key: size for name, (key, size) in entries.items() if name in needed or key in wanted
            }
            old = {name for kind, name, _, _ in _ENTRY.findall(text) if kind == "old"}
            size, doomed = sum(size for _, size in entries.values()), list[str]()
            for name, (key, own) in reversed(entries.items()):
                over = size > budget["size"] or len(entries) - len(doomed) > budget["files"]
                if (over or name in old) and needed.isdisjoint((name, key)) and key not in wanted:
                    size -= own
                    doomed.append(f"store/{name}")
            others = (path for path in text.splitlines() if idle and _OTHER.fullmatch(path))
            await self._evict([*doomed, *(p for p in others if p.partition("/")[2] not in needed)])
            self.holds = size, len(entries) - len(doomed)

    async def _evict(self, paths: Sequence[str]) -> None:
        try:
            for start in range(0, len(paths), 1000):
                command = f"gm_evict {self._folder.epoch} {' '.join(paths[start : start + 1000])}"
                (await self._folder.run(command)).checked("tidy the store")
        except Failure:
            self._fencer().unfence()  # or it could land after a job has come to rely on one of these
            raise

    async def _make_room_after(self, failure: Failure) -> NotSubmitted:
        error = NotSubmitted.after(failure)
        if error.cause is Cause.SITE_FAULT:  # the disk may be full, and then the next try has more room
            with contextlib.suppress(Failure):
                await self._sweep(NO_BUDGET)
        return error

    async def _held(self, prefixes: Collection[str]) -> dict[str, str]:
        """The names by key, the most lately used first, of the entries that may serve and are whole."""
        reply = await self._folder.run("gm_held", "".join(f"{prefix}\n" for prefix in prefixes).encode())
        text = reply.checked("look for the inputs").text
        if totals := _TOTALS.search(reply.errors):
            self.holds = int(totals[1]), int(totals[2])
        return {key: name for size, name, key, stated in _HELD.findall(text) if size == stated}

    async def _send(self, entries: list[StoreEntry]) -> _Sent:
        try:
            upload = Upload(self._folder, self._progress, entries)
            sent = await upload.run(self._wanted.__contains__)
            size, count = self.holds or (0, 0)
            self.holds = size + upload.stored, count + sum(isinstance(name, str) for name in sent.values())
            return sent
        except Failure as failure:
            return dict.fromkeys((entry.key for entry in entries), await self._make_room_after(failure))
        finally:
            for entry in entries:
                del self._sending[entry.key]


def _keys(recipes: Collection[Recipe]) -> list[str]:
    return sorted({entry.partition("-")[0] for recipe in recipes for entry in packs.entries_of(recipe)})


def _list(
    launches: Sequence[Launch], home: Store | None
) -> tuple[dict[str, list[InputSet]], dict[str, NotSubmitted]]:
    """The inputs of each launch that has any. Launches that share one share its InputSet."""
    known: dict[object, InputSet] = {}
    listed, failed = {}, {}
    for launch in (launch for launch in launches if launch["inputs"]):
        try:
            for item in (item for item in launch["inputs"] if (*item.values(),) not in known):
                known[(*item.values(),)] = InputSet(item, home)
            listed[launch["tag"]] = [known[(*item.values(),)] for item in launch["inputs"]]
        except OSError as error:
            failed[launch["tag"]] = unreadable(error)
    return listed, failed


def _plan(
    listed: Mapping[str, Sequence[InputSet]], held: Collection[str]
) -> tuple[dict[str, list[Recipe]], dict[str, StoreEntry]]:
    families: defaultdict[str, list[str]] = defaultdict(list)
    for key in held:
        families[key.partition("_")[0]].append(key)
    known: dict[InputSet, Recipe] = {}
    recipes: defaultdict[str, list[Recipe]] = defaultdict(list)
    entries: dict[str, StoreEntry] = {}
    for tag, own in listed.items():
        for number, input_set in enumerate(own):
            if input_set not in known or removes_from(known[input_set]["removed"], own[:number]):
                known[input_set], needed = input_set.plan(families[input_set.family], own[:number])
                entries |= {entry.key: entry for entry in needed}
            recipes[tag].append(known[input_set])
    return recipes, entries
