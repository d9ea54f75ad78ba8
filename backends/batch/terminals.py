"""Starts `glidein.terminal` beside a batch job, on a channel of its own, and passes its lines on."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Callable

from backends.batch.tracker import Tracker
from backends.dialects.base import NODE_NAME, Dialect
from backends.files.folder import Folder
from backends.runner import jobfile
from backends.transports.base import ShellChannel
from gahp.server import Failure
from glidein import attach
from glidein.plan import Launch

_PYTHONS = ("python3", "/usr/libexec/platform-python")
_NO_PYTHON = "the node has no Python 3, which a shell needs; give the site a python, or the job some software"
_PARKED = re.compile(r"parked\.(g[0-9a-f]{12})\.([0-9]+)")


class Terminals:
    def __init__(self, folder: Folder, parts: Callable[[], tuple[Dialect, Tracker]]) -> None:
        self._folder = folder
        self._parts = parts
        self._channels: dict[int, ShellChannel] = {}
        self._numbers = itertools.count(1)

    async def attach(self, launch: Launch, wanted: attach.Attach, on_node: bool, python: str | None) -> int:
        """Returns the session's number. Unless `on_node`, it runs on the login node, in a kept sandbox."""
        dialect, tracker = self._parts()
        state = await tracker.state_file(launch["tag"])
        if not state.runs or (on_node and state.state != "claim"):
            raise Failure("its program is not running" if on_node else "the site no longer has its sandbox")
        root = (await self._folder.run("pwd")).checked("find the sandbox").text.removesuffix("\n")
        run = f"{root}/attempts/{launch['tag']}/run.{state.runs}"
        command = _on_node([*filter(None, [python]), *_PYTHONS, f"{run}/software/env/bin/python3"])
        if on_node:
            id, host = await self._allocation(state.fields.get("id", "")), state.fields.get("host", "")
            if not NODE_NAME.fullmatch(host):
                raise Failure("the site does not say on which node it runs")
            command = dialect.enter(id, host, command)
        script = jobfile.job_file(attach.shell_plan(launch, wanted), "shell", (), "")
        channel = await self._folder.connection.dedicated(command)
        channel.write(attach.first_line(wanted, run, f"{run}/work", script))
        self._channels[session := next(self._numbers)] = channel
        return session

    async def send(self, session: int, data: str) -> None:
        if session in self._channels:
            self._channels[session].write(data.encode("latin-1"))

    async def receive(self, session: int) -> str:
        """As soon as there is anything. Nothing once the session has ended."""
        channel = self._channels.get(session)
        return (await channel.read(1 << 18)).decode("latin-1") if channel else ""

    async def detach(self, session: int) -> None:
        if channel := self._channels.pop(session, None):
            channel.close()

    async def _allocation(self, id: str) -> str:
        """A parked job runs in the batch job of the glide-in that took it."""
        if not (parked := _PARKED.fullmatch(id)):
            return id
        names = (await self._folder.run(f"ls -d submissions/{parked[1]}/parked.{parked[2]},*")).text
        if not (holder := re.search(r",by=([^,\n]+),", names)):
            raise Failure("its glide-in no longer runs it")
        return holder[1]


def _on_node(pythons: list[str]) -> str:
    """One line with no `!`, since it may pass through any login shell."""
    words = (
        '"$HOME"/' + shlex.quote(each[2:]) if each.startswith("~/") else shlex.quote(each) for each in pythons
    )
    start = f'command -v "$python" >/dev/null && exec "$python" -I -c {shlex.quote(attach.BOOTSTRAP)}'
    return shlex.join(
        ["sh", "-c", f"for python in {' '.join(words)}; do {start}; done; echo {shlex.quote(_NO_PYTHON)}"]
    )
