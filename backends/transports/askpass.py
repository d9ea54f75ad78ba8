"""Passes the prompts of OpenSSH programs, including those that reach a jump host, to the user."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from backends.transports.base import Ask
from gahp.messages import Challenge

# If this program merely failed, the ssh that ran it would try an empty password, which the server counts.
_PROGRAM = """
import os, signal, socket, sys
ssh = os.getppid()
try:
    with socket.socket(socket.AF_UNIX) as helper:
        helper.connect(sys.argv[1])
        helper.sendall(os.fsencode(sys.argv[2]))
        helper.shutdown(socket.SHUT_WR)
        answer = helper.makefile("rb").read()
except OSError:
    answer = b""
sys.stdout.buffer.write(answer)
if not answer and os.getppid() == ssh != 1:
    os.kill(ssh, signal.SIGTERM)
sys.exit(not answer)
"""


@dataclass
class Askpass:
    environment: dict[str, str]
    errors: Path
    """An empty file for the caller's use, which lasts as long as the prompts are served."""
    asked: bool = False


@contextlib.asynccontextmanager
async def askpass(ask: Ask | None, private_dir: str) -> AsyncIterator[Askpass]:
    """Without `ask`, an ssh that wants to prompt is ended."""
    relays: list[asyncio.Task[None]] = []

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            result.asked = True
            instructions, _, prompt = (await reader.read()).decode(errors="replace").rpartition("\n")
            if ask:
                challenge = Challenge(instructions=instructions, prompts=[(prompt, "(yes/no" in prompt)])
                writer.write(os.fsencode((await ask(challenge))[0] + "\n"))

    with tempfile.TemporaryDirectory(dir=private_dir) as folder:
        program, address = Path(folder, "askpass"), os.path.join(folder, "s")
        command = shlex.join([sys.executable, "-Ic", _PROGRAM, address])
        # "none" marks a notice, such as "touch your security key", which takes no answer.
        program.write_text(f'#!/bin/sh\n[ "$SSH_ASKPASS_PROMPT" = none ] || exec {command} "$1"\n')
        program.chmod(0o700)
        # Before OpenSSH 8.4, it is used only if there is no terminal, and some DISPLAY.
        environment = {"SSH_ASKPASS": str(program), "SSH_ASKPASS_REQUIRE": "force"}
        result = Askpass(environment | {"DISPLAY": os.environ.get("DISPLAY", ":")}, Path(folder, "errors"))
        result.errors.touch()
        server = await asyncio.start_unix_server(
            lambda *streams: relays.append(asyncio.create_task(relay(*streams))), address
        )
        try:
            yield result
        finally:
            server.close()
            for task in relays:
                task.cancel()
