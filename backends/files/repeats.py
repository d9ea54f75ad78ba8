"""Finds the outputs of a batch job that its site has sent before. That needs GNU find and sha256sum there."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from backends.files.folder import Folder
from backends.files.pieces import Copier
from backends.files.retention import Arrival
from backends.runner.listing import LargeOutput
from gahp import archives
from gahp.arrivals import ArrivalCache
from gahp.trees import id_of
from glidein.outputs import SHARED_FILE

_SAMPLE = 4096
_DIGEST = r"""xargs -0 sh -c 'find "$@" -maxdepth 0 -printf "%y %s %m %T@ %p\0" &&
    find "$@" -maxdepth 0 -type f -size +SIZEc -exec sha256sum -z {} +' sh"""
_RECORD = re.compile(
    r"(?:([a-z]) (\d{1,18}) ([0-7]{1,4}) (-?\d{1,12}\.\d+)|([0-9a-f]{64}) ) (.+)", re.A | re.S
)


async def samples(copier: Copier, large: Sequence[LargeOutput]) -> dict[LargeOutput, str]:
    """A hash of each one's size and of a little of its middle. The site hashes only those that match one."""
    parts = await asyncio.gather(*(copier.read((file.path, file.size // 2, _SAMPLE)) for file in large))
    return {file: id_of(b"%d %b" % (file.size, part)) for file, part in zip(large, parts, strict=True)}


async def hashed(
    folder: Folder, run: str, large: Sequence[LargeOutput]
) -> tuple[list[str], list[tuple[LargeOutput, str]]] | None:
    """The names of these and the packed outputs, and the site's hash of each sizeable one, or None."""
    command = _DIGEST.replace("SIZE", str(SHARED_FILE - 1))
    names = b"".join(os.fsencode(file.name) + b"\0" for file in large)
    reply = await folder.run(
        f'cd {shlex.quote(run)} && set -- "$PWD"/small && cd work && cat "$1" - | {command}',
        names,
        transfer=True,
    )
    records = [_RECORD.fullmatch(record) for record in os.fsdecode(reply.output).split("\0")[:-1]]
    if reply.status or reply.errors.strip() or not all(records):
        return None
    hashes = {record[6]: record[5] for record in records if record and record[5]}
    entries = [record.group(6, 2, 3, 4) for record in records if record and record[1]]
    return [entry[0] for entry in entries], [
        (LargeOutput("", name, int(size), int(mode, 8), float(mtime)), hashes[name])
        for name, size, mode, mtime in entries
        if name in hashes
    ]


def recall(cache: ArrivalCache, files: Iterable[tuple[LargeOutput, str]], home: Path) -> list[LargeOutput]:
    """Those of these that came before. Each is now `large.N` in the folder. It blocks."""
    known: list[LargeOutput] = []
    for file, hash in files:
        if cache.get(hash, target := home / f"large.{len(known)}"):
            if _hash(target) == hash:  # a crash may have damaged it
                known.append(file)
            else:
                target.unlink()
    return known


def remember(cache: ArrivalCache, home: Path, large: Iterable[Arrival], seen: Iterable[str]) -> None:
    """Add what has just come to the cache. It blocks."""
    for each in large:
        cache.add(
            each.path, each.sha256.hexdigest(), copy=True
        )  # so the one that is on disk stays the user's
    for sample in seen:
        cache.note_seen(sample)
    if not (home / "pack.tar").exists():
        return
    with (home / "pack.tar").open("rb") as pack:
        for member in archives.members(pack):
            if member.kind == archives.FILE and SHARED_FILE <= member.size <= 2 << 20:
                cache.add_content(os.pread(pack.fileno(), member.size, member.start))


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
