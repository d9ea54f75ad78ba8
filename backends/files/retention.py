"""Leaves the large outputs that have come home in the site's store, where a later job finds them.

An entry is named from the bytes that arrived here, and the wrapper checks that name before each use. So
nothing rests on what the site says of a file.
"""

from __future__ import annotations

import contextlib
import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from backends.files.folder import Folder
from backends.files.store import SiteStore
from backends.runner.entries import Checksum
from backends.runner.listing import LargeOutput
from gahp.inputs import LARGE
from gahp.messages import StoreBudget
from gahp.server import Failure
from gahp.trees import ID_DIGITS

# A file with a second name, or outside our folder, is the user's and may change.
_LINK = """top=$(pwd -P) && while [ $# -gt 0 ]; do
    case $(cd "${1%/*}" && pwd -P) in "$top"/attempts/* | "$top"/kept/*)
        [ -z "$(find "$1" -prune -type f -links 1)" ] || [ -e "store/$2" ] ||
            { ln "$1" "store/$2" && echo "$2"; }
        touch -c "store/$2" ;;
    esac
    shift 2
done"""
_AT_ONCE = 200


class Arrival:
    """A large output, and its copy here, which is hashed as it comes."""

    def __init__(self, file: LargeOutput, path: Path) -> None:
        self.file, self.path = file, path
        self.sha256 = hashlib.sha256()
        self.entry = ""
        """Its name in a site's store, once it is whole."""
        self._checksum, self._left = Checksum(file.size), file.size

    def add(self, data: bytes) -> None:
        """It blocks. Raises OSError."""
        self.sha256.update(data)
        self._checksum.add(data)
        self._left -= len(data)
        if not self._left:
            self.entry = self._checksum.name(self.sha256.hexdigest()[:ID_DIGITS])


def room_of(budget: StoreBudget) -> int:
    return budget["size"] if budget["keep"] else 0


class Retention:
    def __init__(self, folder: Folder, store: SiteStore) -> None:
        self._folder = folder
        self._store = store

    async def retain(self, arrivals: Sequence[Arrival], budget: StoreBudget) -> dict[str, str]:
        """Returns the keys, by the names of the copies here."""
        chosen, room = list[Arrival](), room_of(budget)
        for each in arrivals:
            if LARGE < each.file.size <= room and len(chosen) < budget["files"]:
                chosen.append(each)
                room -= each.file.size
        with contextlib.suppress(Failure):  # which costs only an upload later
            for start in range(0, len(chosen), _AT_ONCE):
                some = {each.entry: each.file for each in chosen[start : start + _AT_ONCE]}
                words = shlex.join(word for name, file in some.items() for word in (file.path, name))
                said = (await self._folder.run(f'set -- {words}; eval "$(cat)"', _LINK.encode())).text.split()
                await self._store.gained([file.size for name, file in some.items() if name in said], budget)
        return {each.path.name: each.entry.partition("-")[0] for each in chosen}
