"""A model of a site's store as agent.sh and wrapper.sh change it, and the project that jobs send."""

import functools
import io
import random
import re
import tarfile
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

from backends.runner.entries import EntryReader
from backends.shell.requests import ShellReply
from gahp.inputs import StoreEntry
from gahp.store import Store
from gahp.trees import Member
from glidein.packs import entries_of

LARGE = 200
PIECE = 128
"""Limits so small that a few hundred bytes take every way to the site."""

_BYTES = random.Random(0).randbytes
_FIRST = {f"file{n}": _BYTES(8) for n in range(9)} | {"data": _BYTES(3 * LARGE), "table": _BYTES(LARGE + 1)}
VERSIONS = {
    "first": _FIRST,
    "edited": _FIRST | {"file1": b"edited"},
    "pruned": {name: content for name, content in _FIRST.items() if name not in ("file2", "table")},
    "regrown": _FIRST | {"file1": b"edited again", "data": _BYTES(3 * LARGE), "new": b"new"},
}
"""The files of /project, by snapshot."""


@functools.cache
def home():
    """The manager's store, which has every version, and the folder that it lives in."""
    folder = tempfile.TemporaryDirectory()
    with (store := Store(Path(folder.name))).writing() as writer:
        for snapshot, files in VERSIONS.items():
            members = [
                Member(f"/{name}", 0o644, 0, len(data), writer.put(data)) for name, data in files.items()
            ]
            tree = writer.put_tree((Member("", 0o755, 0, None), *members))
            writer.keep(f"snapshots/{snapshot}", {"/project": tree})
    return store, folder


def names_in(recipes):
    return [name for recipe in recipes for name in entries_of(recipe)]


class StoreFolder:
    """store/ and tmp/"""

    def __init__(self, world, cluster):
        self.world, self.cluster = world, cluster
        self.entries = {}
        """The bytes and time of each by name, the most lately used last."""
        self.uploads = defaultdict(dict)
        self.lost = set()
        """The keys that the site has ever purged or damaged."""
        self.strayed = False
        """An upload that nobody awaited has landed since the last sweep, and stays until the next."""
        self._entered = set()

    @property
    def leftovers(self):
        if self.strayed:
            return []
        budget, size = self.world.schedule.budget, sum(map(_size, self.entries))
        over = size > budget["store_size"] or len(self.entries) > budget["store_files"]
        return [*self.uploads, *[f"{len(self.entries)} entries of {size} bytes, over the budget"] * over]

    def purge(self):
        for folder in (self.entries, *self.uploads.values()):
            for name in [name for name in folder if self.world.random.random() < 0.6]:
                self.lost.add(_key(name))
                del folder[name]

    def damage(self):
        if self.entries:
            data, time = self.entries[name := self.world.random.choice(list(self.entries))]
            self.entries[name] = self.world.random.choice([data[:-1], bytes(len(data))]), time
            self.lost.add(_key(name))

    # What agent.sh does on the login node.

    def run(self, command, data, is_stray):
        if "tmp/" in command and not command.startswith(("gm_evict", "gm_remove")):
            self.strayed |= is_stray
            if self.world.fault("full store"):
                self.world.promise.harm_all()
                return ShellReply(1, b"", "No space left on device")
        elif command.startswith("gm_inventory"):
            self.strayed &= is_stray
        if piece := re.search(r"dd of=(tmp/\w+)/(\w+) .* seek=(\d+)", command):
            return self._write(piece[1], piece[2], int(piece[3]) * PIECE, data)
        function, *words = command.rpartition("&& ")[2].split()
        return getattr(self, function)(data, *words) or _reply()

    def gm_held(self, data):
        wanted = data.decode().split()
        names = (name for name in reversed(self.entries) if re.split("[-_]", name)[0] in wanted)
        return _reply(f"{len(self.entries[name][0])} {name}" for name in names)

    def gm_unpack(self, data, place):
        self.uploads[place] |= _members(data)

    def gm_enter(self, data, place, epoch):
        if self.is_overtaken(int(epoch)):
            self.gm_unpack(data, place)
            return ShellReply(1, b"", "the request came too late")
        files = self.uploads.pop(place, {}) | _members(data)
        for name in files["names"].decode().split():
            if (content := files.get(_key(name), files.get(name))) is not None:
                self.entries.pop(name, None)
                self.entries[name] = content, self.world.now
                if place in self._entered:  # a repeat, which may have found only some of the pieces
                    self.lost.add(_key(name))
        self._entered.add(place)
        return _reply()

    def gm_inventory(self, data, minutes):
        self.cluster.backlog.tidy()
        for name in sorted(self.entries.keys() & data.decode().split()):
            self.entries[name] = self.entries.pop(name)[0], self.world.now
        old = (name for name, (_, time) in self.entries.items() if time < self.world.now - 60 * int(minutes))
        listing = [*(f"entry {name}" for name in reversed(self.entries)), *(f"old {name}" for name in old)]
        return _reply([*self.needs(), *listing, *self.uploads])

    def needs(self):
        return [f"needs {tag} {' '.join(names_in(f.recipes))}" for tag, f in self.cluster.attempts.items()]

    def gm_evict(self, data, epoch, *paths):
        if self.is_overtaken(int(epoch)):
            self.world.saw("a late eviction meets a later gate")
            return ShellReply(1, b"", "the request came too late")
        waiting = (f.recipes for f in self.cluster.attempts.values() if f.state_file == "ticket")
        needed = {name for own in (*waiting, *self.world.staged_for(self.cluster)) for name in names_in(own)}
        for name in (path.removeprefix("store/") for path in paths):
            if self.entries.pop(name, None):
                self.world.saw("a sweep evicts an entry")
                self.world.promise.require(name not in needed, f"a sweep removed {name}, which is needed")
        return self.gm_remove(data, *paths)

    def is_overtaken(self, epoch):
        return any(gate > epoch for gate in self.cluster.gates)

    def gm_remove(self, data, *paths):
        for path in paths:
            self.uploads.pop(path, None)

    def _write(self, place, key, start, data):
        old = self.uploads[place].get(key, b"").ljust(start, b"\0")
        self.uploads[place][key] = old[:start] + data + old[start + len(data) :]
        return _reply()

    # What wrapper.sh does on a compute node.

    def fill(self, recipes):
        """The files of a sandbox; None if an entry is missing or damaged."""
        names, files = names_in(recipes), {}
        if bad := [name for name in names if name not in self.entries or not self.is_whole(name)]:
            for name in bad:
                self.world.promise.require(_key(name) in self.lost, f"{name} is needed, and we lost it")
                self.entries.pop(name, None)
            return None
        for recipe in recipes:
            if len(recipe["packs"]) > 1:
                self.world.saw("a sandbox is made from several packs")
            for pack in recipe["packs"]:
                files |= _members(self.entries[pack][0])
            files = {name: data for name, data in files.items() if name not in recipe["removed"]}
            files |= {name: self.entries[entry][0] for entry, name, _ in recipe["large"]}
        return {name.removeprefix("project/"): data for name, data in files.items()}

    def is_whole(self, name):
        data = self.entries[name][0]
        (reader := EntryReader(StoreEntry(_key(name), 0, "", lambda: iter([data])))).read(len(data) + 1)
        return reader.name == name


def _key(name):
    return name.partition("-")[0]


def _size(name):
    return int(name.split("-")[1])


def _reply(lines=()):
    return ShellReply(0, "\n".join(lines).encode(), "")


@functools.lru_cache(maxsize=256)
def _members(archive):
    """As tar does, it leaves nothing of one that is damaged."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r|*") as tar:
            return {one.name.removeprefix("./"): tar.extractfile(one).read() for one in tar if one.isfile()}
    except (tarfile.TarError, zlib.error):
        return {}
