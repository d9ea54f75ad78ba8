"""The folder `kept/` at a site: intermediate files, and outputs that passed their budget."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from backends.files.folder import Folder
from backends.files.outputs import MAX_LISTING, OutputFetcher
from backends.runner.jobfile import submission_files
from backends.runner.listing import Listing, is_size, sizes_in
from backends.shell.requests import ShellReply
from gahp.messages import Code, Delivery, StoreBudget
from gahp.server import Failure
from glidein.messages import KeptOutputs

_ABSENT = 77


class KeptFolder:
    def __init__(self, folder: Folder, fetcher: OutputFetcher) -> None:
        self._folder = folder
        self._fetcher = fetcher

    async def keep(self, tag: str, runs: int) -> None:
        """Take what the wrapper set aside out of the attempt's folder. Safe to repeat."""
        aside, place = (shlex.quote(path) for path in (f"attempts/{tag}/run.{runs}/kept", f"kept/{tag}"))
        reply = await self._folder.run(
            f"[ -d {aside} ] || [ -d {place} ] || exit {_ABSENT}; "
            f"[ ! -d {aside} ] || {{ mkdir -p kept && gm_remove {place} && mv {aside} {place}; }}"
        )
        self._checked(reply, tag, "keep outputs")

    async def fetch(self, tag: str, paths: Sequence[str], home: Path, budget: StoreBudget | None) -> Delivery:
        """Bring these paths, or all, to an empty folder on this computer. The site keeps them."""
        try:
            return await self._fetch(tag, paths, home, budget, wary=False)
        except Failure as failure:
            if failure.code != Code.FAULT:
                raise
        for part in home.iterdir():
            part.unlink()
        return await self._fetch(tag, paths, home, budget, wary=True)

    async def sizes(self, paths: Sequence[str]) -> dict[str, int | None]:
        """Of those of these paths, each TAG/NAME, that are there."""
        names = b"".join(os.fsencode(f".//./{path}\0") for path in paths)
        reply = await self._folder.run(
            "[ -d kept ] || exit 0; cd kept && LC_ALL=C QUOTING_STYLE=literal xargs -0 ls -ldn", names
        )
        if any("No such file" not in line for line in reply.errors.splitlines() if line.startswith("ls:")):
            reply.checked("look for the intermediate files")
        return sizes_in(os.fsdecode(reply.output))

    async def free(self, tag: str, paths: Sequence[str]) -> KeptOutputs | None:
        """Remove these paths, or all. Returns what remains."""
        place, remaining = f"kept/{tag}", None
        if paths:
            await self._folder.remove([f"{place}/{path}" for path in paths])
            reply = await self._wrapper(tag, "measure")
            if reply.status != _ABSENT:
                remaining = Listing.parse(self._checked(reply, tag, "look").output).delivery().get("kept")
        await self._folder.remove([_scratch(tag), *[place] * (remaining is None)])
        return remaining

    async def _fetch(
        self, tag: str, paths: Sequence[str], home: Path, budget: StoreBudget | None, wary: bool
    ) -> Delivery:
        scratch = _scratch(tag)
        reply = await self._wrapper(tag, "list", "-true" if wary else "-false", *(paths or ["."]))
        sizes = self._checked(reply, tag, "list the outputs").text.split()
        if len(sizes) != 2 or not all(is_size(size) and int(size) <= 4 * MAX_LISTING for size in sizes):
            raise Failure("the site's list of outputs is damaged or too long")
        await self._fetcher.copy(f"{scratch}/small", int(sizes[0]), home / "small", "its list of files")
        names = (home / "small").read_bytes().split(b"\0")[:-1] if int(sizes[0]) else []
        await self._fetcher.copy_packed(f"kept/{tag}", names, f"{scratch}/pack.tar", home)
        return await self._fetcher.bring(scratch, ["0", "0", "0", sizes[1]], home, budget=budget)

    async def _wrapper(self, tag: str, *words: str) -> ShellReply:
        """Run a command of today's wrapper in the kept folder. The job's own went with its attempt."""
        place, scratch = shlex.quote(f"kept/{tag}"), shlex.quote(_scratch(tag))
        return await self._folder.run(
            f"[ -d {place} ] || exit {_ABSENT}; mkdir -p {scratch} && cat >{scratch}/wrapper && "
            f'set -- "$PWD"/{scratch} && cd {place} && sh "$1/wrapper" {shlex.join(words)}',
            submission_files([])["wrapper"],
            transfer=True,
        )

    def _checked(self, reply: ShellReply, tag: str, doing: str) -> ShellReply:
        if reply.status == _ABSENT:
            place = os.path.join(self._folder.path or self._folder.word, "kept", tag)
            raise Failure(f"the site no longer has {place}", Code.PURGED)
        return reply.checked(f"{doing} at the site")


def _scratch(tag: str) -> str:
    return f"kept/{tag}.fetch"
