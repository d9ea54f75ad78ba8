"""The user's own files at a site, for transfers. A relative path starts at home.

Every operation is one short request that is safe to repeat. File contents pass to and from the manager in a
`carrier`, which is a file on this computer.
"""

from __future__ import annotations

import asyncio
import math
import re
import shlex
import time
from pathlib import Path
from typing import Any

from backends.shell.connection import SMALLEST_PIECE, SiteConnection
from backends.shell.requests import ShellReply
from gahp.messages import Code
from gahp.server import Failure
from glidein.backoff import backoff

_ABSENT = 44
_QUICK_BYTES = 256 << 20
"""A larger file's checksum is worked out in the background, so that it keeps no shell busy."""
# GNU and BusyBox take the first form, and the BSDs the second.
_STAT = 'stat -L -c "%i %s %Y %Z %A" "$@" 2>/dev/null || stat -L -f "%i %z %m %c %Sp" "$@"'
_MODE = 'stat -L -c %a "$2" 2>/dev/null || stat -L -f %Lp "$2"'
_CHANGED = 'LC_ALL=C stat -L -c %.9Z "$@" 2>/dev/null || LC_ALL=C stat -L -f %Fc "$@"'
_TIME = re.compile(r"[0-9]{1,18}(\.[0-9]{1,9})?")
_TICK_SECONDS = 0.011
"""By how much a kernel's times of files lag behind its clock."""
_STATUS = re.compile(r"[0-9]{1,20} ([0-9]{1,18}) (-?[0-9]{1,18}) (-?[0-9]{1,18}) (\S{10,})")
_LAST_SECOND = 2**33
"""A later time of a file is not believed."""
_ROOM = re.compile(r" ([0-9]{1,18}) +[0-9]+ +([0-9]{1,18}) +[0-9]+% ")
_SUMS = {
    "sha256": ("sha256sum", "shasum -a 256"),
    "sha512": ("sha512sum", "shasum -a 512"),
    "sha1": ("sha1sum", "shasum"),
    "md5": ("md5sum", "md5"),
}
OPERATIONS = (
    *("stat", "occupant", "walk", "read", "checksum"),
    *("make_folder", "begin", "write", "copy", "publish", "delete"),
)

Entry = dict[str, Any]


class UserFiles:
    def __init__(self, connection: SiteConnection) -> None:
        self._connection = connection

    async def perform(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """Its `value`, or why it was `refused`. A Failure says only that the site was not reached."""
        if operation not in OPERATIONS:
            raise Failure(f"there is no operation {operation!r}")
        try:
            return {"value": await getattr(self, operation)(**arguments)}
        except OSError as error:
            return {"refused": f"cannot use {error.filename} on this computer: {error.strerror}"}
        except Failure as failure:
            if failure.code != Code.FAULT:
                raise
            return {"refused": str(failure)}

    async def stat(self, path: str) -> Entry | None:
        # A name under a folder that cannot be searched is not known to be absent.
        absent = f'LC_ALL=C ls -dL "$1" 2>&1 | grep -q "No such file" && exit {_ABSENT}; ls -dL "$1"; exit 1'
        reply = await self._run(f'[ -e "$1" ] || {{ {absent}; }}; date +%s; {_STAT}', path)
        if reply.status == _ABSENT:
            return None
        now, _, line = reply.checked(f"read {path}").text.partition("\n")
        return _entry(line.strip(), path, now)

    async def occupant(self, path: str, probe: str) -> Entry | None:
        """As `stat`, with the latest time on our clock at which the file can have changed.

        A file server has its own clock, which is read by making the file `probe` in the same folder.
        """
        if (entry := await self.stat(path)) is None or entry.get("folder"):
            return entry
        script = f'true >"$2" || exit; {_CHANGED}; status=$?; rm -f "$2"; exit $status'
        times = (await self._run(script, path, probe)).checked(f"write {path}").text.split()
        if len(times) == 2 and all(map(_TIME.fullmatch, times)):
            changed, now = map(float, times)
            entry["modified_by"] = time.time() - (now - changed) + (_TICK_SECONDS if changed % 1 else 1)
        return entry

    async def walk(self, path: str, deep: bool) -> list[Entry]:
        each = shlex.quote(f'{_STAT} || exit; printf "\\0"; printf "%s\\0" "$@"; printf "\\0"')
        find = f"find -L . ! -name . {'' if deep else '-prune'} -exec sh -c {each} sh {{}} +"
        reply = await self._run(f'date +%s; cd "$1" && {find}', path)
        now, _, blocks = reply.checked(f"list {path}").output.partition(b"\n")
        entries, date = [], now.decode(errors="replace")
        for block in blocks.split(b"\0\0")[:-1]:
            lines, *names = block.decode(errors="surrogateescape").split("\0")
            if lines.count("\n") != len(names):
                raise Failure(f"cannot list {path}: it changed meanwhile")
            for line, name in zip(lines.splitlines(), names, strict=True):
                special = not re.search(r" [-d]\S+$", line)  # which is listed, and cannot be copied
                entries.append(
                    ({} if special else _entry(line, name, date)) | {"name": name.removeprefix("./")}
                )
        return entries

    async def read(self, path: str, offset: int, carrier: str) -> Entry | None:
        """One piece. With the last comes the file's entry as it is now."""
        piece = self._connection.piece
        part = f'tail -c +{offset + 1} "$1" | head -c {piece}' if offset else f'head -c {piece} "$1"'
        script = f'true <"$1" && {part} && echo && {{ {_STAT}; }}'
        reply = (await self._connection.transfer(_command(script, path))).checked(f"read {path}")
        data, _, line = reply.output[:-1].rpartition(b"\n")
        await asyncio.to_thread(Path(carrier).write_bytes, data)
        return None if len(data) == piece else _entry(line.decode(errors="replace"), path)

    async def checksum(self, path: str, algorithm: str) -> str | None:
        """None if the site has no program for it."""
        if algorithm not in _SUMS:
            return None
        work = " || ".join(f'{program} <"$1" 2>/dev/null' for program in _SUMS[algorithm])
        later = f'out=$(mktemp) && {{ ({work}; echo ended) >"$out" 2>&1 </dev/null & echo "in $out"; }}'
        script = (
            f'size=$(wc -c <"$1") || exit; if [ $size -le {_QUICK_BYTES} ]; then {work}; else {later}; fi; :'
        )
        said = (await self._run(script, path)).checked(f"read {path}").text
        if said.startswith("in "):
            result, looks = said[3:].removesuffix("\n"), 0
            while "ended" not in said or said.startswith("in "):
                await asyncio.sleep(backoff(looks := looks + 1, 0.25, 15, factor=1.5))
                look = 'said=$(cat "$1") || exit; echo "$said"; case $said in *ended) rm "$1" ;; esac'
                said = (await self._run(look, result)).checked(f"read the checksum of {path}").text
        return found[0] if (found := re.match(r"[0-9a-f]{32,128}\b", said)) else None

    async def make_folder(self, path: str, umask: int) -> None:
        (await self._run(_mkdir(umask), path)).checked(f"make the folder {path}")

    async def begin(
        self, folder: str, draft: str, target: str, resume: bool, umask: int
    ) -> tuple[int, int | None]:
        """Where to go on writing, and the bytes that are free."""
        script = (
            '[ ! -d "$3" ] || { echo "it is a folder; to copy into it, end its name with /" >&2; exit 1; }; '
            f'[ -d "$1" ] || {_mkdir(umask)} || exit; '
            '[ ! -f "$2" ] || chmod 600 "$2"; umask 077; '
            + (
                'if [ -f "$2" ]; then wc -c <"$2"; else echo 0; fi; '
                if resume
                else 'true >"$2" && echo 0 || exit; '
            )
            + 'LC_ALL=C df -Pk "$1" 2>/dev/null; :'
        )
        size, _, rest = (
            (await self._run(script, folder, draft, target)).checked(f"write {target}").text.partition("\n")
        )
        offset = int(size) // SMALLEST_PIECE * SMALLEST_PIECE if size.strip().isdecimal() else 0
        room = _ROOM.search(rest)
        return offset, int(room[2]) << 10 if room and int(room[1]) else None

    async def write(self, path: str, offset: int, carrier: str) -> int:
        """`offset` is in whole SMALLEST_PIECEs. Returns the size that the next piece should have."""
        data = await asyncio.to_thread(Path(carrier).read_bytes)
        script = f'umask 077; dd of="$1" bs={SMALLEST_PIECE} seek={offset // SMALLEST_PIECE} conv=notrunc'
        (await self._connection.transfer(_command(script, path), data)).checked("write")
        return self._connection.piece

    async def copy(self, source: str, draft: str, offset: int) -> int:
        """As `write`, from the same offset of another file at the site. Returns how far on to go next."""
        block = math.gcd(offset, 1 << 20)
        place = f"bs={block} skip={offset // block} seek={offset // block} count={_QUICK_BYTES // block}"
        script = f'umask 077; dd if="$1" of="$2" {place} conv=notrunc'
        (await self._connection.transfer(_command(script, source, draft))).checked(f"copy {source}")
        return _QUICK_BYTES

    async def publish(self, draft: str, target: str, mode: int, mtime_ns: int | None) -> None:
        """`mode` is narrowed by the site's umask, and by the mode of a file that is replaced.

        It is no error if the file system keeps no modes or times.
        """
        script = f'limit=777; [ ! -e "$2" ] || limit=$({_MODE}) || exit; '
        if mtime_ns is not None:
            moment = time.strftime("%Y%m%d%H%M.%S", time.gmtime(mtime_ns // 10**9))
            script += f'TZ=UTC0 touch -c -m -t {moment} "$1" 2>/dev/null; '
        script += (
            f'chmod "$(printf %o $(({mode:d} & (0$limit | 0100) & ~0$(umask))))" "$1" 2>/dev/null; '
            '[ ! -d "$2" ] && mv -f "$1" "$2"'
        )
        (await self._run(script, draft, target)).checked(f"write {target}")

    async def delete(self, path: str, tree: bool) -> None:
        script = 'rm -rf "$1"' if tree else 'rm -f "$1"'
        (await self._run(script, path.rstrip("/") or "/")).checked(f"delete {path}")

    async def _run(self, script: str, *paths: str) -> ShellReply:
        return await self._connection.run(_command(script, *paths))


def _command(script: str, *paths: str) -> str:
    words = (shlex.quote(path) if path.startswith("/") else f'"$HOME"/{shlex.quote(path)}' for path in paths)
    return f"set -- {' '.join(words)}; {script}"


def _mkdir(umask: int) -> str:
    """Makes the folder "$1" and its parents, under both this umask and the site's."""
    return f'(umask "$(printf %o $((0$(umask) | {umask & 0o077:d})))" && mkdir -p "$1")'


def _entry(line: str, path: str, date: str = "") -> Entry:
    """The fields of the manager's `FileEntry`. `date` is what the site's clock showed."""
    if not (status := _STATUS.fullmatch(line)) or status[4][0] not in "-d":
        raise Failure(f"{path} is neither a file nor a folder")
    size, mtime, ctime = map(int, status.group(1, 2, 3))
    mode = sum(0o400 >> place for place, letter in enumerate(status[4][1:10]) if letter in "rwxst")
    if status[4][0] == "d":
        return {"folder": True, "mode": mode}
    entry = {
        "size": size,
        "version": f"{size} {mtime}",
        "mode": mode,
        "mtime_ns": mtime * 10**9 if abs(mtime) < _LAST_SECOND else None,
        "identity": line[: status.end(2)],
    }
    if _TIME.fullmatch(date):
        entry["stamp"] = line[: status.end(3)] if float(date) - ctime > 1 else ""
    return entry
