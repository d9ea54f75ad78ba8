"""The text that a description draws on: files, standard input and the output of commands."""

import contextlib
import io
import os
import shlex
import stat
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar

from gridmanager.errors import Invalid, shown
from gridmanager.jobs.intermediates import STAND_IN

from . import limits

T = TypeVar("T")


def split_lines(text: str) -> list[str]:
    """Split at any system's line ends. `str.splitlines` would also split at characters that are data."""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Invalid(f"line {line} has a NUL byte; save the file as plain UTF-8 text, not UTF-16")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _read(stream: IO[bytes], limit: int) -> list[str]:
    data = bytearray()
    while chunk := stream.read(16 * io.DEFAULT_BUFFER_SIZE):
        data += chunk
        if len(data) > limit:
            raise Invalid(f"it is larger than the limit of {limit // 2**20} MiB; split it")
    # Bytes that are not UTF-8 are harmless in a comment. They are refused when they reach a job.
    return split_lines(data.decode(errors="surrogateescape"))


def read_program(path: str) -> list[str] | None:
    """The lines of a file, if it is text and is no larger than a script would be."""
    with contextlib.suppress(OSError, ValueError, Invalid), open(path, "rb", opener=_never_waiting) as stream:
        if stat.S_ISREG(os.fstat(stream.fileno()).st_mode) and b"\0" not in stream.peek(512):
            return _read(stream, limits.SCRIPT_BYTES)
    return None


def _never_waiting(path: str, flags: int) -> int:
    """A named pipe would wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


class Sources:
    """Reads each source once, so that every pass over a description sees the same jobs."""

    def __init__(
        self,
        directory: str,
        environ: Mapping[str, str],
        is_here: bool = True,
        locate: Callable[[str], str] = str,
        runs_commands: bool = True,
    ) -> None:
        self.directory = directory
        self.is_here = is_here
        """False for jobs whose files must not be looked for on this computer, such as a remote user's."""
        self.locate = locate
        """Gives the path at which a file really lies, such as its copy in a snapshot."""
        self.environ = environ
        self._runs_commands = runs_commands
        self.seen: dict[str, Any] = {}
        """All that has been read, in JSON form. What is here already stands for its source."""

    def once(self, key: str, read: Callable[[], T]) -> T:
        if key not in self.seen:
            self.seen[key] = read()
        found: T = self.seen[key]
        return found

    def forget_files(self) -> None:
        """They are read again when they are next asked for."""
        stale = ("file ", "program ", "folder ")
        self.seen = {key: seen for key, seen in self.seen.items() if not key.startswith(stale)}

    def variable(self, name: str) -> str | None:
        return self.once(f"variable {name}", lambda: self.environ.get(name))

    def exists(self, name: str) -> bool:
        return self.once(f"exists {name}", lambda: os.path.exists(self.path(name)))

    def path(self, name: str) -> str:
        return self.locate(os.path.join(self.directory, name))

    def file(self, name: str, limit: int = limits.FILE_BYTES) -> list[str]:
        """The lines of a file, or of standard input for `-`."""

        def read() -> list[str]:
            if name == "-":
                return _read(sys.stdin.buffer, limit)
            with self._open(name) as stream:
                return _read(stream, limit)

        try:
            return self.once(f"file {name}", read)
        except OSError as error:
            raise Invalid(f"cannot read {shown(name)}: {error.strerror}; check the path") from None
        except Invalid as error:
            raise Invalid(f"cannot read {shown(name)}: {error}") from None

    def program(self, name: str) -> list[str] | None:
        """As `read_program`, if its files are here."""
        return self.once(f"program {name}", lambda: read_program(self.path(name)) if self.is_here else None)

    def head(self, name: str, size: int) -> bytes:
        """Up to that many bytes of a file that says for itself how it is encoded."""

        def read() -> str:
            with self._open(name) as stream:
                return stream.read(size).decode("latin-1")

        try:
            return self.once(f"bytes {name}", read).encode("latin-1")
        except OSError as error:
            raise Invalid(f"cannot read {shown(name)}: {error.strerror}; check the path") from None

    def output(self, command: str, limit: int = limits.FILE_BYTES) -> list[str]:
        """The lines that a command prints. As in HTCondor, no shell is involved."""
        try:
            return self.once(f"output {command}", lambda: self._run(shlex.split(command), limit))
        except (OSError, ValueError, Invalid) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Invalid(f"cannot use the output of {shown(command)}: {cause}") from None

    def save(self, name: str, lines: list[str]) -> None:
        try:
            with open(os.path.join(self.directory, name), "wb") as stream:
                stream.write("\n".join(lines).encode(errors="surrogateescape"))
        except OSError as error:
            raise Invalid(f"cannot write {shown(name)}: {error.strerror}; choose another file") from None

    def _open(self, name: str) -> IO[bytes]:
        if (path := self.path(name)) == STAND_IN:
            raise Invalid("it stays at a site; take it out of its job's intermediate_files")
        return open(path, "rb")

    def _run(self, argv: list[str], limit: int) -> list[str]:
        if not argv:
            raise Invalid("the command is empty")
        if not self._runs_commands:
            raise Invalid("no command is run now")
        with subprocess.Popen(
            argv, cwd=self.directory, env=self.environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as process:
            assert process.stdout
            try:
                lines = _read(process.stdout, limit)
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise Invalid(
                f"it ended with status {process.returncode}; check it, and put a pipeline inside sh -c '...'"
            )
        return lines
