"""The startd's side of `grid shell`: it runs a `terminal` for each session, and passes its lines on."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from glidein import attach, messages, terminal
from glidein.machine import Machine
from glidein.starter import Starter


class Terminals:
    def __init__(self, machine: Machine, send: Callable[[messages.Message, bytes], None]) -> None:
        self._machine = machine
        self._send = send
        self._agents: dict[int, asyncio.StreamWriter] = {}
        self._tasks: dict[int, asyncio.Future[None]] = {}

    def obey(self, message: messages.Terminal, data: bytes) -> None:
        session = message["session"]
        if "wanted" in message:
            self._tasks[session] = asyncio.ensure_future(
                self._serve(session, message["tag"], message["wanted"])
            )
        elif data and session in self._agents:
            self._agents[session].write(data)
        elif not data and session in self._tasks:
            self._tasks[session].cancel()

    def hang_up(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _serve(self, session: int, tag: str, wanted: Any) -> None:
        message = messages.Terminal(op="terminal", session=session, tag=tag)
        try:
            if (starter := self._machine.running.get(tag)) is None or starter.step != "start":
                raise OSError("its program is not running")
            ours, theirs = socket.socketpair()
            reader, self._agents[session] = await asyncio.open_connection(sock=ours)
            with theirs:
                self._agents[session].write(self._start(starter, wanted, theirs))
            while data := await reader.read(1 << 17):
                self._send(message, data)
        except OSError as error:
            self._send(message, terminal.line("fail", data=ascii(error).encode()))
        finally:
            del self._tasks[session]
            with contextlib.suppress(KeyError):
                self._agents.pop(session).close()
            self._send(message, b"")

    def _start(self, starter: Starter, wanted: attach.Attach, link: socket.socket) -> bytes:
        """It counts as one of the job's processes: it has the job's cores and limits, and ends with it."""
        script = starter.script(attach.shell_plan(starter.launch, wanted))
        first = attach.first_line(wanted, starter.sandbox.private_folder(), starter.sandbox.work, script)
        with self._machine.as_part_of(starter) as environment:
            command, fd = [sys.executable, "-I", "-c", attach.BOOTSTRAP], link.fileno()
            agent = subprocess.Popen(
                command, stdin=fd, stdout=fd, stderr=fd, cwd="/", env=environment, start_new_session=True
            )
        agent.returncode = 0  # the startd reaps it, not Popen
        return first
