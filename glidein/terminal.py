"""Runs beside a job for `grid shell` and `--port`: a terminal in its sandbox, and connections to its ports.

This file travels as text to whatever Python a node has, so it imports nothing of ours and runs on 3.6.
It talks to `grid` on its standard input and output, in lines of the form `@grid OPERATION STREAM BASE64`.
Any other line is somebody else's, such as a warning of `srun`.

    both ways    data, ack COUNT, eof, close      stream 0 is the terminal, and the others are connections
    to the node  connect PORT, resize ROWS COLUMNS, ping, finish, listen
    from it      ready HOST, exit CODE, fail WHY, refused WHY, accepted
"""

import base64
import contextlib
import fcntl
import json
import os
import pty
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
import termios
import time
from pathlib import Path
from typing import Any, Optional

MARK = b"@grid "
TERMINAL = 0
MOST_STREAMS = 400
"""`select` takes only low descriptors."""
PING_SECONDS, PATIENCE_SECONDS = 20, 600
ALIVE, FINISHED = ".grid-shell-alive", ".grid-shell-finished"
"""Files in the sandbox of an interactive job, whose program waits for them."""
WAY_HOME = ".grid-way-home"
"""After `listen`, this file in the sandbox has a port of the loopback. Its streams have negative numbers."""

_PIECE = 32 << 10
_WINDOW, _TERMINAL_WINDOW = 1 << 20, 64 << 10
"""Bytes that may be on their way. The terminal's are few, so that Ctrl-C soon ends a flood."""
_OWN_NAMES = ("container", "log", "refused", "started")
"""What a plan's script writes in its folder, and by which the job's own start is judged."""


def line(operation: str, stream: int = 0, data: bytes = b"") -> bytes:
    return b"%s%s %d %s\n" % (MARK, operation.encode(), stream, base64.b64encode(data))


class Stream:
    def __init__(self, source: int, sink: int, window: int, connection: Optional[socket.socket]) -> None:
        self.source, self.sink, self.connection = source, sink, connection
        self.credit = window
        self.pending = bytearray()
        self.reading = self.writing = True


class Multiplexer:
    """One end of the link. A subclass has a method `on_OPERATION` for each further one that it takes."""

    def __init__(self, source: int, sink: int) -> None:
        self.streams: dict[int, Stream] = {}
        self.is_linked = True
        self.heard = time.monotonic()
        self.noise = b""
        """The last of the lines that were not ours."""
        self._source, self._sink = source, sink
        self._incoming, self._outgoing = bytearray(), bytearray()
        os.set_blocking(sink, False)

    def send(self, operation: str, stream: int = 0, data: bytes = b"") -> None:
        self._outgoing += line(operation, stream, data)

    def add_terminal(self, source: int, sink: int) -> None:
        self.streams[TERMINAL] = Stream(source, sink, _TERMINAL_WINDOW, None)

    def add_connection(self, number: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.streams[number] = Stream(connection.fileno(), connection.fileno(), _WINDOW, connection)

    def turn(self, seconds: float, others: "tuple[int, ...]" = ()) -> "list[int]":
        """Move what can be moved. Returns those of the other descriptors that can be read."""
        streams = list(self.streams.items())
        sources = [each.source for _, each in streams if each.reading and each.credit > 0]
        sinks = [each.sink for _, each in streams if each.pending] + [self._sink] * bool(self._outgoing)
        readable, writable = self.wait([self._source, *sources, *others], sinks, seconds)
        for number, stream in streams:
            try:
                if stream.pending and stream.sink in writable:
                    self._write(number, stream)
                if stream.source in readable:
                    self.read(number, stream)
            except BlockingIOError:
                pass
            except OSError:
                self.broken(number)
        self._exchange(self._source in readable)
        return [descriptor for descriptor in others if descriptor in readable]

    def wait(self, sources: "list[int]", sinks: "list[int]", seconds: float) -> "tuple[list[int], list[int]]":
        return select.select(sources, sinks, [], seconds)[:2]

    def flush(self, seconds: float) -> None:
        """Send what is left, and deliver what the terminal has yet to get."""
        deadline = time.monotonic() + seconds
        for stream in self.streams.values():
            stream.reading = False
        while time.monotonic() < deadline:
            terminal = self.streams.get(TERMINAL)
            if terminal and terminal.pending:
                with contextlib.suppress(BlockingIOError):
                    self._write(TERMINAL, terminal)
            elif self._outgoing and self.is_linked:
                self.turn(0.1)
            else:
                return

    def broken(self, number: int) -> None:
        self.send("close", number)
        self.on_close(number, b"")

    def read(self, number: int, stream: Stream) -> None:
        self.pass_on(number, stream, os.read(stream.source, _PIECE))

    def pass_on(self, number: int, stream: Stream, data: bytes) -> None:
        self.send("data" if data else "eof", number, data)
        stream.credit -= len(data)
        stream.reading = bool(data)
        self._settle(number, stream)

    def on_data(self, number: int, data: bytes) -> None:
        stream = self.streams.get(number)
        if stream:
            stream.pending += data
            self.is_linked &= len(stream.pending) <= 4 * _WINDOW  # or the other end heeds no window

    def on_ack(self, number: int, count: bytes) -> None:
        if number in self.streams:
            self.streams[number].credit += int(count)

    def on_eof(self, number: int, _: bytes) -> None:
        if number in self.streams:
            self.streams[number].writing = False
            self._settle(number, self.streams[number])

    def on_close(self, number: int, _: bytes) -> None:
        stream = self.streams.pop(number, None)
        if stream and stream.connection:
            stream.connection.close()

    def _write(self, number: int, stream: Stream) -> None:
        count = os.write(stream.sink, stream.pending[:_PIECE])
        del stream.pending[:count]
        self.send("ack", number, b"%d" % count)
        self._settle(number, stream)

    def _settle(self, number: int, stream: Stream) -> None:
        """Pass on the end of a connection's one direction, and forget it when both have ended."""
        if stream.connection and not stream.writing and not stream.pending:
            with contextlib.suppress(OSError):
                stream.connection.shutdown(socket.SHUT_WR)
            if not stream.reading:
                self.on_close(number, b"")

    def _exchange(self, has_news: bool) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                if has_news:
                    self._take(os.read(self._source, 1 << 18))
            with contextlib.suppress(BlockingIOError):
                if self._outgoing:
                    del self._outgoing[: os.write(self._sink, self._outgoing[: 1 << 18])]
        except (OSError, ValueError):
            self.is_linked = False

    def _take(self, data: bytes) -> None:
        *lines, self._incoming = (self._incoming + (data or b"\n")).split(b"\n")
        self.heard = time.monotonic()
        for each in lines:
            noise, _, ours = bytes(each).partition(MARK)
            if noise.strip():
                self.noise = (self.noise + noise.strip() + b"\n")[-1000:]
            if ours:
                operation, number, payload = ours.split(b" ")
                handler = getattr(self, "on_" + operation.decode(), None)
                if handler:
                    handler(int(number), base64.b64decode(payload))
        self.is_linked &= bool(data) and len(self._incoming) <= _WINDOW


class Agent(Multiplexer):
    """`settings` has the job's `run` and `work` folders and, for a terminal, its `script` and `size`."""

    def __init__(self, settings: "dict[str, Any]") -> None:
        super().__init__(0, 1)
        self._settings = settings
        self._pid = 0
        self._master = -1
        self._folder = ""
        self._listener: Optional[socket.socket] = None
        self._accepted = 0

    def run(self) -> None:
        try:
            self._settings["work"] = os.path.realpath(self._settings["work"])
            if not os.path.isdir(self._settings["work"]):
                raise FileNotFoundError(0, "the sandbox is not there", self._settings["work"])
            if self._settings["script"]:
                self._start_shell()
            self.send("ready", data=socket.gethostname().encode())
            while self.is_linked and time.monotonic() < self.heard + PATIENCE_SECONDS:
                listeners = (self._listener.fileno(),) if self._listener else ()
                if self.turn(0.25 if TERMINAL in self.streams or not self._pid else 0.01, listeners):
                    self._accept()
                self._notice_exit()
        except OSError as error:
            self.send("fail", data=os.fsencode(f"{error.filename}: {error.strerror}"))
            self.flush(5)
        finally:
            if self._pid:
                with contextlib.suppress(OSError):
                    os.killpg(self._pid, signal.SIGHUP)
            shutil.rmtree(self._folder, ignore_errors=True)

    def on_connect(self, number: int, port: bytes) -> None:
        """Servers are often told to listen on the node's name, and not on its loopback."""
        for host in ("localhost", socket.gethostname()):
            with contextlib.suppress(OSError):
                return self.add_connection(number, socket.create_connection((host, int(port)), 5))
        self.send("refused", number, port)
        return None

    def on_listen(self, *_: object) -> None:
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen(MOST_STREAMS)
        self._listener.setblocking(False)
        Path(self._settings["work"], WAY_HOME).write_text(str(self._listener.getsockname()[1]))

    def _accept(self) -> None:
        assert self._listener
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            if len(self.streams) >= MOST_STREAMS:
                return connection.close()
            self._accepted -= 1
            self.add_connection(self._accepted, connection)
            self.send("accepted", self._accepted)
        return None

    def on_resize(self, _: int, size: bytes) -> None:
        if self._pid:
            _resize(self._master, *map(int, size.split()))

    def on_eof(self, number: int, data: bytes) -> None:
        if number == TERMINAL:
            self.on_data(TERMINAL, b"\nexit\n")
        else:
            super().on_eof(number, data)

    def on_ping(self, *_: object) -> None:
        self._tell_job(ALIVE)

    def on_finish(self, *_: object) -> None:
        self._tell_job(FINISHED)
        self.is_linked = False

    def _tell_job(self, name: str) -> None:
        if self._settings["interactive"]:
            with contextlib.suppress(OSError):
                os.close(os.open(os.path.join(self._settings["work"], name), os.O_CREAT, 0o600))

    def _start_shell(self) -> None:
        """The script gets a folder of its own, with links to what the job's earlier steps have left."""
        run, environment = self._settings["run"], _runners_environment(self._settings["run"])
        self._folder = tempfile.mkdtemp(prefix="shell-", dir=run)
        for name in os.listdir(run):
            if name not in _OWN_NAMES and not name.startswith("shell-"):
                os.symlink(os.path.join(run, name), os.path.join(self._folder, name))
        script = os.path.join(self._folder, "shell-script")
        with open(script, "wb") as file:
            file.write(base64.b64decode(self._settings["script"]))
        self._pid, self._master = pty.fork()
        if not self._pid:
            try:
                for name in ("HUP", "INT", "QUIT", "PIPE", "TERM", "TSTP", "XFSZ"):  # some may be ignored
                    signal.signal(getattr(signal, "SIG" + name), signal.SIG_DFL)
                _resize(0, *self._settings["size"])
                os.execve(
                    "/bin/sh", ["sh", script, "start", self._folder, self._settings["work"]], environment
                )
            finally:
                os._exit(127)
        os.set_blocking(self._master, False)
        self.add_terminal(self._master, self._master)

    def _notice_exit(self) -> None:
        pid, status = os.waitpid(self._pid, os.WNOHANG) if self._pid else (0, 0)
        if not pid:
            return
        with contextlib.suppress(OSError):  # what it started may hold the terminal open, and go on writing
            for _ in range(32):
                self.send("data", TERMINAL, os.read(self._master, _PIECE))
        with contextlib.suppress(OSError), open(os.path.join(self._folder, "log"), "rb") as log:
            self.send("data", TERMINAL, log.read(2000).replace(b"\n", b"\r\n"))
        self._pid = 0
        self.on_close(TERMINAL, b"")
        os.close(self._master)
        code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
        self.send("exit", data=b"%d" % code)


def _resize(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _runners_environment(run: str) -> "dict[bytes, bytes]":
    """That with which the wrapper started the program. Ours is a step's of the scheduler, or a login's."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        status = Path("/proc", str(int(Path(run, "process").read_text())), "stat").read_bytes()
        parent = Path("/proc", str(int(status.rpartition(b")")[2].split()[1])))
        if b"/submissions/" in (parent / "cmdline").read_bytes():  # the pid may be of another node
            pairs = (pair.partition(b"=") for pair in (parent / "environ").read_bytes().split(b"\0"))
            return {name: value for name, _, value in pairs if name}
    return dict(os.environb)


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, lambda *_: sys.exit())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    Agent(json.loads(sys.argv[-1])).run()
