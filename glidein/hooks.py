"""The one way to run a hook, for the startd and the manager alike.

A hook leads a process group of its own, which ends with it. Its time and its output are limited.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import classads
from glidein import processes
from glidein.backoff import backoff
from glidein.status import printable
from glidein.threads import in_own_thread

MAX_OUTPUT = 1 << 20
_QUOTED = 200
"""How much of the end of its standard error is quoted in a reason."""


class Hook(TypedDict):
    name: str
    """What it is, in a reason: `PREPARE_JOB hook`."""
    argv: list[str]
    seconds: float


class HookError(Exception):
    def __init__(self, hook: Hook, what: str) -> None:
        super().__init__(f"the {hook['name']} {hook['argv'][0]} {what}")


class HookReply(NamedTuple):
    """Of a hook that exited by itself."""

    hook: Hook
    code: int
    output: str
    complaint: str

    def checked(self) -> HookReply:
        if self.code:
            raise HookError(self.hook, f"exited with {self.code}{self.complaint}")
        return self

    def ad(self) -> classads.ClassAd:
        try:
            ad = classads.ClassAd.parse(self.output)
            json.dumps(ad.to_json(), ensure_ascii=False, allow_nan=False).encode()  # as the link will
        except (ValueError, RecursionError) as error:
            raise HookError(self.hook, f"printed no ClassAd: {one_line(str(error)[:_QUOTED])}") from None
        return ad


class Call:
    """Making one starts the hook. Every failure is a HookError."""

    def __init__(
        self,
        hook: Hook,
        arguments: Sequence[str] = (),
        text: str = "",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._hook = hook
        argv = [os.path.expanduser(hook["argv"][0]), *hook["argv"][1:], *arguments]
        try:
            with tempfile.TemporaryFile() as stdin:  # unlike a pipe, it need not be read
                stdin.write(text.encode(errors="replace"))
                stdin.seek(0)
                self.process = subprocess.Popen(
                    argv,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise HookError(hook, f"could not start: {getattr(error, 'strerror', error)}") from None
        self.poll = self.process.poll
        """To be replaced in a program that reaps all its children itself."""

    def wait(self) -> HookReply:
        try:
            code, output, errors = self._read()
        finally:
            self._end()
            if self.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(1)
        complaint = f": {said}" if (said := one_line(errors.decode(errors="replace"))) else ""
        if code is None:
            raise HookError(self._hook, f"did not end within {self._hook['seconds']:g} s{complaint}")
        if code < 0:
            raise HookError(self._hook, f"was ended by signal {-code}{complaint}")
        return HookReply(self._hook, code, output.decode(errors="replace"), complaint)

    async def reply(self) -> HookReply:
        try:
            return await in_own_thread(self.wait)
        except RuntimeError as error:  # a login node limits a user's threads
            self._end()
            raise HookError(self._hook, f"could not start: {error}") from None
        except asyncio.CancelledError:
            self.kill()
            raise

    def kill(self) -> None:
        processes.send([-self.process.pid], signal.SIGKILL)

    def _end(self) -> None:
        self.kill()
        for pipe in filter(None, (self.process.stdout, self.process.stderr)):
            pipe.close()

    def _read(self) -> tuple[int | None, bytes, bytes]:
        """Its end is its exit, and not the end of its pipes, which a child that it left may hold open."""
        output, errors = bytearray(), bytearray()
        deadline, silences = time.monotonic() + self._hook["seconds"], 0
        with selectors.PollSelector() as selector:
            for pipe, kept in ((self.process.stdout, output), (self.process.stderr, errors)):
                assert pipe
                selector.register(pipe, selectors.EVENT_READ, kept)
            while True:
                if (code := self.poll()) is not None:
                    self.kill()
                ready = selector.select(backoff(silences, 0.001, 0.1) if code is None else 0)
                for key, _ in ready:
                    key.data.extend(data := os.read(key.fd, 1 << 16))
                    if not data:
                        selector.unregister(key.fileobj)
                del errors[:-_QUOTED]
                if len(output) > MAX_OUTPUT:
                    raise HookError(self._hook, f"printed more than {MAX_OUTPUT >> 20} MiB")
                if (code is not None and not ready) or time.monotonic() > deadline:
                    return code, bytes(output), bytes(errors)
                silences = 0 if ready else silences + 1


def one_line(text: str) -> str:
    return " ".join(printable(text, " ").split())


def differences(before: classads.ClassAd, printed: classads.ClassAd) -> dict[str, Any]:
    """What a hook changed, in JSON form. It may have printed the whole ad, or only a part."""

    def line(ad: classads.ClassAd, name: str) -> str:
        """As the hook read it. Old syntax has to write text with a line break as an expression."""
        return classads.ClassAd({"x": ad.lookup(name)}).to_old() if name in ad else ""

    return {
        name: value for name, value in printed.to_json().items() if line(before, name) != line(printed, name)
    }
