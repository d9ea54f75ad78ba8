"""Leaves the large outputs that have come home in the site's store, where a later job finds them.

An entry is named from the bytes that arrived here, and the wrapper checks that name before each use. So
nothing rests on what the site says of a file.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from backends.files.folder import Folder
from backends.files.store import SiteStore
from backends.runner.entries import EntryReader
from backends.runner.listing import LargeOutput
from gahp.inputs import LARGE, StoreEntry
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


class Retention:
    def __init__(self, folder: Folder, store: SiteStore) -> None:
        self._folder = folder
        self._store = store

    async def retain(self, copies: Sequence[tuple[LargeOutput, Path]], budget: StoreBudget) -> dict[str, str]:
        """Each output comes with its copy here. Returns the keys, by those copies' names."""
        chosen, room = list[tuple[LargeOutput, Path]](), budget["size"] if budget["keep"] else 0
        for file, path in copies:
            if LARGE < file.size <= room and len(chosen) < budget["files"]:
                chosen.append((file, path))
                room -= file.size
        names = [await asyncio.to_thread(_entry_name, path) for _, path in chosen]
        with contextlib.suppress(Failure):  # which costs only an upload later
            for start in range(0, len(chosen), _AT_ONCE):
                some = dict(
                    zip(names[start:], (file for file, _ in chosen[start : start + _AT_ONCE]), strict=False)
                )
                words = shlex.join(word for name, file in some.items() for word in (file.path, name))
                said = (await self._folder.run(f'set -- {words}; eval "$(cat)"', _LINK.encode())).text.split()
                await self._store.gained([file.size for name, file in some.items() if name in said], budget)
        return {path.name: name.partition("-")[0] for (_, path), name in zip(chosen, names, strict=True)}


def _entry_name(path: Path) -> str:
    digest = hashlib.sha256()

    def chunks() -> Iterator[bytes]:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(LARGE):
                digest.update(chunk)
                yield chunk

    reader = EntryReader(StoreEntry("", 0, os.fspath(path), chunks))
    while not reader.ended:
        reader.read(LARGE)
    return digest.hexdigest()[:ID_DIGITS] + reader.name
